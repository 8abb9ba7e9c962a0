"""Ways to move bytes."""
