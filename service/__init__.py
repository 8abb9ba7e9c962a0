"""The outer application: command line, daemon, HTTP API and web page."""

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
