"""The daemon's watches, which warn about routes before traffic is lost."""
