"""Putting off Ctrl-C and SIGTERM until work has reached a point where it can stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Gives a list that gains a signal when one comes. It is delivered after the block; a second one, at once."""
    received: list[int] = []
    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM) if on_main_thread}
    handlers = {each: handler for each, handler in handlers.items() if handler not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for each, handler in handlers.items():
            signal.signal(each, handler)

    def note(number: int, _frame: object) -> None:
        received.append(number)
        restore()

    for each in handlers:
        signal.signal(each, note)
    try:
        yield received
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
