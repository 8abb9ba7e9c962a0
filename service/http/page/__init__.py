"""The status page, with its static files."""
