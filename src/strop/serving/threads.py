"""The threads that gRPC's calls run on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeAlias

_Inbox: TypeAlias = SimpleQueue[Callable[[], object] | None]


class CallThreads:
    """Stands for a ThreadPoolExecutor. It starts a thread only when none is idle.

    grpcio gives each future a callback that takes the server's lock, which its polling thread holds nearly all the time
    under load. Finished threads queue for it, so new ones are started, until 16 clients look like hundreds of calls.
    Here the future is done from the start, so the callback runs in the polling thread, and calls are counted in `busy`.
    """

    def __init__(self) -> None:
        self._threads: dict[_Inbox, threading.Thread] = {}
        self._idle: list[_Inbox] = []
        self._done: Future[None] = Future()
        self._done.set_result(None)

    @property
    def busy(self) -> int:
        return len(self._threads) - len(self._idle)

    def submit(self, function: Callable[..., object], *arguments: object) -> Future[None]:
        """Only the polling thread calls this."""
        if self._idle:
            inbox = self._idle.pop()
        else:
            inbox = SimpleQueue()
            self._threads[inbox] = threading.Thread(target=self._work, args=[inbox], name="strop-grpc", daemon=True)
            self._threads[inbox].start()
        inbox.put(partial(function, *arguments))
        return self._done

    def _work(self, inbox: _Inbox) -> None:
        while call := inbox.get():
            call()
            del call  # it holds the request
            self._idle.append(inbox)

    def shutdown(self) -> None:
        for inbox in self._threads:
            inbox.put(None)
        for thread in self._threads.values():
            thread.join()
