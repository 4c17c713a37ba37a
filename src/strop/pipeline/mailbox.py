"""The bounded queue through which frames change threads."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter_ns
from typing import TYPE_CHECKING

from strop.pipeline.frame import Frame

if TYPE_CHECKING:
    from strop.pipeline.element import Element

MOST_FRAMES = 65536
MOST_BYTES = 1 << 30


class Mailbox:
    """Holds up to `frames`, `nbytes` and a span of `nanoseconds`, where 0 means as much as Strop allows.

    When it is full, `leaky` decides: "no" waits, "upstream" drops the new frame, and "downstream" the oldest.
    A stop cannot wait, so what is then under way spills over the limit. No more is sent until that has gone.
    """

    def __init__(self, owner: Element, frames: int, nbytes: int = 0, nanoseconds: int = 0, leaky: str = "no") -> None:
        self._owner, self._runner, self.leaky = owner, owner.runner, leaky
        self._most, self._most_bytes = min(frames or MOST_FRAMES, MOST_FRAMES), min(nbytes or MOST_BYTES, MOST_BYTES)
        self._longest = nanoseconds
        self._entries: deque[tuple[Frame, int, int]] = deque()  # with its size, and when it came
        self._bytes = self._sleepers = 0
        self.ended = self.spilled = False
        self.waited = 0  # nanoseconds that frames have spent here
        self.lock = threading.RLock()
        self._changed = self._runner.condition(self.lock)

    def __len__(self) -> int:
        return len(self._entries)

    def full(self, share: int = 1) -> bool:
        entries = self._entries
        if len(entries) * share >= self._most or self._bytes * share >= self._most_bytes:
            return True
        if not self._longest or not entries:
            return False
        return ((entries[-1][0].time or 0) - (entries[0][0].time or 0)) * share >= self._longest

    def put(self, frame: Frame, *, wait: bool = True) -> None:
        """If it may not `wait` for room, the oldest frame is dropped."""
        size = frame.nbytes
        with self.lock:
            if self.full() and not self._make_room(wait):
                self._owner.drops += 1
                return
            self._entries.append((frame, size, perf_counter_ns()))
            self._bytes += size
            if self._sleepers:
                self.wake()

    def _make_room(self, wait: bool) -> bool:
        if self.leaky == "upstream":
            return False
        if self.leaky == "no":
            if wait:
                self.wait_for_room()
            if not self._runner.playing:
                self.spilled = True
                return True
        while self.full():
            self._bytes -= self._entries.popleft()[1]
            self._owner.drops += 1
        return True

    def wait_for_room(self, timeout: float | None = None) -> bool:
        """Until half is free, which costs one change of threads for many frames. The caller holds `lock`."""
        self._sleep(lambda: not self.full(2), timeout)
        return not self.full()

    def resume(self) -> None:
        with self.lock:
            if self.spilled:
                self.spilled = not self.wait_for_room()

    def get(self, *, wait: bool = True) -> Frame | None:
        """The oldest frame. None if there is none, and the stream has ended or the pipeline is not playing."""
        with self.lock:
            if not self._entries and wait:
                self._sleep(lambda: bool(self._entries) or self.ended, None)
            if not self._entries:
                return None
            frame, size, since = self._entries.popleft()
            self._bytes -= size
            self.waited += perf_counter_ns() - since
            if self._sleepers and not self.full(2):
                self.wake()
            return frame

    def end(self) -> None:
        with self.lock:
            self.ended = True
            self.wake()

    def wake(self) -> None:
        self._sleepers = 0
        self._changed.notify_all()

    def _sleep(self, ready: Callable[[], bool], timeout: float | None) -> None:
        def awake() -> bool:
            if ready() or not self._runner.playing:
                return True
            self._sleepers += 1
            return False

        with self._runner.blocked(ready):
            self._changed.wait_for(awake, timeout)
