"""The one typed schema, and the files and layers that fill it."""
