"""A pipeline's threads, its state and its clock."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from strop.errors import StropError

if TYPE_CHECKING:
    from strop.pipeline.element import Element


class State(IntEnum):
    """Numbered as in Tizen."""

    NULL = 1
    READY = 2
    PAUSED = 3
    PLAYING = 4


class Runner:
    """Each start makes one thread that starts the elements' threads, outlives them, and tells the listeners."""

    def __init__(self) -> None:
        self.elements: list[Element] = []
        self.state = State.READY
        self.playing = False  # every thread watches this
        self.ended = False
        self.error: StropError | None = None
        self.reported = False  # whether the user has been handed that error
        self.listeners: dict[str, list[Callable[..., object]]] = {"state": [], "end": [], "error": []}
        self._lock = threading.RLock()
        self._stopping, self._idle = threading.Event(), threading.Event()
        self._idle.set()
        self._conditions: list[threading.Condition] = []
        self._threads: list[threading.Thread] = []  # the supervisor first
        self._blocked: dict[int | None, Callable[[], bool]] = {}
        self._finished: set[Element] = set()
        self._closing = self._released = False
        self._origin = self._played = 0

    def now(self) -> int:
        """The nanoseconds that the pipeline has spent playing."""
        return time.monotonic_ns() - self._origin if self.playing else self._played

    def sleep(self, until: int) -> None:
        """Until that time, or until the pipeline stops."""
        if (left := until - self.now()) > 0:
            self._stopping.wait(left / 1e9)

    def condition(self, lock: threading.RLock) -> threading.Condition:
        """One that is notified when the pipeline stops."""
        self._conditions.append(threading.Condition(lock))
        return self._conditions[-1]

    @contextmanager
    def blocked(self, ready: Callable[[], bool]) -> Iterator[None]:
        """Inside, this thread does nothing until `ready`."""
        self._blocked[threading.get_ident()] = ready
        try:
            yield
        finally:
            del self._blocked[threading.get_ident()]

    def is_stuck(self, thread: threading.Thread) -> bool:
        ready = self._blocked.get(thread.ident)
        return not thread.is_alive() or (ready is not None and not ready())

    @property
    def has_started(self) -> bool:
        return bool(self._threads)

    @property
    def is_inside(self) -> bool:
        """Whether this is one of the pipeline's own threads, as in a listener."""
        return threading.current_thread() in self._threads

    def start(self, owner: object) -> None:
        """`owner` is kept alive for as long as the pipeline plays."""
        if self.playing:
            return
        if self.is_inside:
            raise StropError("A pipeline cannot be started from one of its own listeners.")
        self._join()
        with self._lock:
            if self._closing:
                raise StropError("The pipeline is closed.", remedy="Make a new one.")
            self.raise_error()
            if self.ended or not self._idle.is_set():
                return
            self._stopping.clear()
            self._idle.clear()
            self._origin, self.playing, self.state = time.monotonic_ns() - self._played, True, State.PLAYING
            self._threads = [threading.Thread(target=self._supervise, args=[owner], name="strop-pipeline", daemon=True)]
            self._threads[0].start()

    def stop(self) -> None:
        self._halt()
        self._join()

    def wait(self, timeout: float | None) -> bool:
        if self.is_inside:
            raise StropError("A pipeline cannot be waited for in one of its own listeners.")
        if not self._idle.wait(timeout):
            return False
        self._join()
        self.raise_error()
        return True

    def raise_error(self) -> None:
        if self.error:
            self.reported = True
            raise self.error

    def close(self) -> None:
        with self._lock:
            self._closing = True
        self.stop()
        if self._idle.is_set():  # otherwise this is a listener, and the supervisor is still to come here
            self._shut()

    def reached_end(self, sink: Element) -> None:
        self._finished.add(sink)
        if all(each.outputs or each in self._finished for each in self.elements):
            self.ended = True
            self._halt()

    def _halt(self) -> None:
        with self._lock:
            self._played, self.playing = self.now(), False
            self._stopping.set()

    def _join(self) -> None:
        if self._threads and not self.is_inside:
            with self._lock:
                supervisor = self._threads[0]
            supervisor.join()

    def _supervise(self, _owner: object) -> None:
        try:
            self._tell("state", State.PLAYING)
            for each in self.elements:
                self._guard(each, lambda each=each: self._launch(each))
            self._stopping.wait()
            for condition in self._conditions:
                with condition:
                    condition.notify_all()
            for each in self.elements:
                self._guard(each, each.wake)
            for thread in self._threads[1:]:
                thread.join()
            if self.ended or self.error:
                self._release()
            self.state = State.PAUSED
            if self.ended and not self.error:
                self._tell("end")
            if self.error:
                self.reported |= bool(self.listeners["error"])
                self._tell("error", self.error)
            self._tell("state", State.PAUSED)
            if self._closing:
                self._shut()
        finally:
            self._idle.set()

    def _launch(self, each: Element) -> None:
        name = f"strop-{each.name}"
        threads = [threading.Thread(None, self._guard, name, [each, task], daemon=True) for task in each.tasks()]
        each.thread = threads[0] if threads else None
        for thread in threads:
            self._threads.append(thread)
            try:
                thread.start()
            except RuntimeError:
                self._threads.pop()
                raise

    def _guard(self, each: Element, task: Callable[..., None]) -> None:
        try:
            task()
        except BaseException as error:  # a listener may call sys.exit
            self.error = self.error or each.blamed(error)
            self._halt()

    def _release(self) -> None:
        with self._lock:
            released, self._released = self._released, True
        for each in () if released else self.elements:
            self._guard(each, each.close)

    def _shut(self) -> None:
        self._release()
        if self.state != State.NULL:
            self.state = State.NULL
            self._tell("state", State.NULL)

    def _tell(self, event: str, *arguments: Any) -> None:
        for listener in list(self.listeners[event]):
            try:
                listener(*arguments)
            except Exception as error:
                if self.error is None:
                    self.error = StropError(f"A listener for the pipeline's {event} raised {error!r}.")
                    self.error.__cause__ = error
                self._halt()
