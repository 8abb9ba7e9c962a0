"""The RPKI-to-Router protocol, both ends, without I/O."""
