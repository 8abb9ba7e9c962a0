"""The base class of everything that is used in a `with` block and closed at the end of it."""

from abc import ABC, abstractmethod
from typing import Self


class Closing(ABC):
    """A `with` block gives the object itself, and calls its `close` however the block ends."""

    @abstractmethod
    def close(self) -> object: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
