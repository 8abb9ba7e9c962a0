"""The supervisor actor, which decides and publishes, and the helpers that only it uses."""
