"""The read-only HTTP API, the metrics and the status page."""
