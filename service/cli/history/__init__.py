"""The command line's side of the journal: the `history` command, and `--as-of` for the others."""
