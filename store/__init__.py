"""The last complete state, on disk."""
