"""Immutable sets of records, held as sorted columns."""
