"""Reading files of routes."""
