"""Locks, and other things that involve threads, that survive `fork`."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class ForkSafeLock:
    """A re-entrant lock. A child finds it free, even if another thread held it.

    A fork does not wait for it: the holder may need other locks that the forking thread has already taken.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _forget_lost_holder(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


class PerProcess(Generic[T]):
    """Something that each process makes for itself. A child keeps its parent's, which might wait for lost threads."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made: dict[int, T] = {}

    def get(self) -> T:
        process = os.getpid()
        return self._made[process] if process in self._made else self._made.setdefault(process, self._make())


_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _free_locks() -> None:
    for lock in _locks:
        lock._forget_lost_holder()


os.register_at_fork(after_in_child=_free_locks)
