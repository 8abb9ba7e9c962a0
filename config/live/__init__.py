"""Following config files while a supervisor runs."""
