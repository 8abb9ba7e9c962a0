"""The journal: an SQLite file that can give the set of records of any past moment, and why it changed."""
