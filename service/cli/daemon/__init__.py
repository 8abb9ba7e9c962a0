"""The commands that run, find and administer a daemon."""
