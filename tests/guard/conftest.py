from tests.store.conftest import cache, clock, follow, path, stack, start

__all__ = ["cache", "clock", "follow", "path", "stack", "start"]
