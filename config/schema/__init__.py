"""The typed settings, and what a change to each of them does."""
