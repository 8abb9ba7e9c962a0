from tests.supervisor.conftest import cache, clock, stack, start

__all__ = ["cache", "clock", "stack", "start"]
