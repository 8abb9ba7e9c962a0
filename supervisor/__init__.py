"""RPKI data kept in sync from RTR caches and JSON exports, and routes validated against it."""

import lazy_loader

# The public names are listed in __init__.pyi. The module of each is imported when the name is first used,
# so that a program does not wait for asyncio, TOML or ZeroMQ unless it needs them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
