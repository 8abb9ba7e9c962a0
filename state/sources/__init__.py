"""One source: its data, how long that may be believed, and what the guard makes of its past."""
