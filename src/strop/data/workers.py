"""Running iterators ahead of their reader, on threads."""

import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")
# A worker that waits on a sensor or a socket cannot be interrupted, and must not hold up Ctrl-C.
SECONDS_TO_STOP = 2.0


class _Worker(threading.Thread, Generic[T]):
    def __init__(self, items: Iterator[T], ahead: int) -> None:
        super().__init__(name="strop-loader", daemon=True)
        self.items, self.room, self.stopping = items, threading.Semaphore(ahead), False
        self.results: SimpleQueue[T | BaseException] = SimpleQueue()

    def run(self) -> None:
        try:
            while self.room.acquire() and not self.stopping:
                self.results.put(next(self.items))
        except BaseException as error:  # StopIteration too
            self.results.put(error)


def in_turn(sources: Sequence[Iterator[T]], ahead: int) -> Generator[T, None, None]:
    """An item from each source in turn, until all have ended. Each runs at most `ahead` items before the reader."""
    workers = [_Worker(source, ahead) for source in sources]
    for worker in workers:
        worker.start()
    try:
        turns = deque(workers)
        while turns:
            worker = turns.popleft()
            result = worker.results.get()
            if isinstance(result, StopIteration):
                continue
            if isinstance(result, BaseException):
                raise result
            worker.room.release()
            turns.append(worker)
            yield result
    finally:
        for worker in workers:
            worker.stopping = True
            worker.room.release()
        for worker in workers:
            if worker is not threading.current_thread():  # the garbage collector may close this on any thread
                worker.join(SECONDS_TO_STOP)
