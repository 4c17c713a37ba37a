"""Work that is done off the caller's thread, and what is left of a model that has been closed."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn, TypeVar

from strop.errors import StropError

T = TypeVar("T")
MOST_PENDING = 1024


class Background:
    """Runs jobs one after another, in the order given, on a thread that starts with the first."""

    def __init__(self) -> None:
        self._renew()

    def _renew(self) -> None:
        self._process, self._thread = os.getpid(), 0
        self._room = threading.Semaphore(MOST_PENDING)
        self._pool = ThreadPoolExecutor(1, "strop-background")

    def submit(self, job: Callable[[], T]) -> Future[T]:
        if self._process != os.getpid():  # a forked child has none of its parent's threads
            self._renew()
        room = self._room
        if not room.acquire(blocking=False):
            raise StropError(f"{MOST_PENDING} calls are waiting already.", remedy="Wait for some of their results.")
        future = self._pool.submit(self._do, job)
        future.add_done_callback(lambda _: room.release())
        return future

    def _do(self, job: Callable[[], T]) -> T:
        self._thread = threading.get_ident()
        return job()

    def close(self, *, wait: bool = True) -> None:
        """Take no more jobs. A job's own callback cannot wait for the rest."""
        self._pool.shutdown(wait and self._process == os.getpid() and self._thread != threading.get_ident())


class Closed:
    """Stands in for the parts of a closed model, so that the calls of an open one have nothing to check."""

    def __init__(self, path: Path) -> None:
        self.closed_path = path

    def _refuse(self, *_: object) -> NoReturn:
        raise StropError(f"The model {self.closed_path} is closed.", remedy="Load it again.")

    __getattr__ = __getitem__ = __setitem__ = __iter__ = __len__ = _refuse
