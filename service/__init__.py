"""The outer application: command line, daemon, HTTP API and web page."""
