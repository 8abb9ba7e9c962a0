"""The commands that take a file of routes."""
