"""The command line's side of the journal: `history`, `pin`, and `--as-of` for the other commands."""
