"""Locks that survive `fork`."""

import os
import threading


class ForkSafeLock:
    """A re-entrant lock for the life of the process. A child finds it free, even if another thread held it.

    A fork does not wait for it: the holder may need other locks that the forking thread has already taken.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._forget_lost_holder)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _forget_lost_holder(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()
