"""A time limit on the runs that are made inside a `with` block, whatever lies between."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from strop.errors import DeadlineError

# When runs in this context must give up, in nanoseconds of the monotonic clock; 0 for never.
deadline: ContextVar[int] = ContextVar("deadline", default=0)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Runs inside raise DeadlineError once this much time has passed, and leave variables as they were."""
    token = deadline.set(time.monotonic_ns() + int(seconds * 1e9))
    try:
        yield
    finally:
        deadline.reset(token)


def check_deadline() -> None:
    if 0 < deadline.get() < time.monotonic_ns():
        raise DeadlineError
