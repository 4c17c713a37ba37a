"""A bounded cache of things that are slow to build and quick to use, such as compiled programs."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from strop.system.forks import ForkSafeLock

T = TypeVar("T")

# Building a program settles where weights lie in memory, so one thread builds at a time.
building = ForkSafeLock()


class Cache(Generic[T]):
    """Keeps the `limit` most recently used entries. A hit takes no lock."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: OrderedDict[Hashable, T] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, build: Callable[..., T], *arguments: object) -> T:
        try:
            self._entries.move_to_end(key)
            return self._entries[key]
        except KeyError:
            pass
        with building:
            if key not in self._entries:
                self._entries[key] = build(*arguments)
                if len(self._entries) > self._limit:
                    self._entries.popitem(last=False)
            return self._entries[key]
