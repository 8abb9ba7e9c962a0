"""The actors that talk to RTR caches and fetch exports."""
