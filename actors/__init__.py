"""The actors and their messages: the only owner of running state."""
