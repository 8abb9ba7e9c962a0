"""Records, tables, validation and snapshots. No I/O and no threads."""
