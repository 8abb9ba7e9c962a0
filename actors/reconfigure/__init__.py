"""The path of a config change, from the request to the commit."""
