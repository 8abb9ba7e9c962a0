"""The daemon: a supervisor with its config files and listeners."""
