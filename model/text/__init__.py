"""Prefixes, AS numbers, times and exports, read from text and written as text."""
