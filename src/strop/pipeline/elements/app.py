"""Where frames enter from Python, and where they leave for it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from strop.errors import StropError, within
from strop.graph.types import Array
from strop.pipeline import formats
from strop.pipeline.caps import ANY, AUDIO, TENSORS, VIDEO, Allowed, Caps, parse_caps
from strop.pipeline.element import Element, Source, element
from strop.pipeline.frame import Frame
from strop.pipeline.intake import conformed
from strop.pipeline.mailbox import Mailbox
from strop.pipeline.properties import boolean, prop, whole
from strop.pipeline.runner import State
from strop.runtime.tensors import TensorsData, TensorsInfo

Listener = TypeVar("Listener", bound=Callable[[Frame], object])
BACKLOG_BYTES = 64 << 20
READER_DUE = 1.0  # seconds for which a full sink waits for its first reader


@element("appsrc")
class AppSource(Element):
    most_inputs = 0
    ignored = ("block", "format", "emit-signals", "stream-type")
    caps = prop(parse_caps, ANY)
    is_live = prop(boolean, False)
    do_timestamp = prop(boolean, False)
    max_buffers = prop(whole(), 1024)
    max_bytes = prop(whole(), BACKLOG_BYTES)

    def configure(self, caps: Caps) -> Caps:
        self._caps = caps = self.caps.narrowed(self.wished).fixed()
        self.info = caps.tensors  # what `push` takes; None if any tensors will do
        if caps.media in (VIDEO, AUDIO):
            self.info = TensorsInfo([formats.array_info(caps)])
        self._lone = self.info[0] if self.info and len(self.info) == 1 else None
        self._mailbox = Mailbox(self, self.max_buffers, self.max_bytes, leaky="downstream" if self.is_live else "no")
        self._samples = 0
        return caps

    def push(self, data: Any, time: int | None = None) -> None:
        """Send a copy of an array, of several, or of a `TensorsData`, as the frame at `time` in nanoseconds.

        When the backlog is full this waits, unless the source is live.
        """
        lone, mailbox, runner = self._lone, self._mailbox, self.runner
        if lone and type(data) is np.ndarray and data.shape == lone.shape and data.dtype == lone.dtype:
            arrays: tuple[Array, ...] = (data.copy(),)
        else:
            with within(str(self)):
                arrays = tuple([array.copy() for array in self._arrays(data)])
        with mailbox.lock:
            if mailbox.full() or mailbox.ended or not runner.playing:
                self._require_room()
            frame = Frame(arrays, self._time(arrays) if time is None else int(time))
            self.frames += 1
            mailbox.put(frame)

    def end(self) -> None:
        """Say that no more frames will come. Those pushed so far still go through."""
        self._mailbox.end()

    def _require_room(self) -> None:
        if not self.is_live and threading.current_thread() is not self.thread and not self._mailbox.ended:
            self._mailbox.wait_for_room()
        self.runner.raise_error()
        if self._mailbox.ended or self.runner.ended:
            raise StropError(f"{self} cannot take a frame after the end of its stream.")
        if self.runner.state == State.NULL:
            raise StropError(f"{self} cannot take a frame: the pipeline is closed.")
        if self._mailbox.full() and not self.is_live:
            remedy = "Start the pipeline, or push from a thread other than the source's own."
            raise StropError(f"{self} is full, and nothing is there to empty it.", remedy=remedy)

    def _arrays(self, data: Any) -> tuple[Array, ...]:
        if self._caps.media not in (TENSORS, VIDEO, AUDIO):
            raw = data.encode() if isinstance(data, str) else data
            return (np.frombuffer(b"".join(x.tobytes() for x in TensorsData(raw)), np.uint8),)
        return conformed(data, self.info)

    def _time(self, arrays: tuple[Array, ...]) -> int | None:
        caps = self._caps
        if self.do_timestamp or self.is_live:
            return self.runner.now()
        if caps.media == AUDIO:
            self._samples += len(arrays[0])
            return (self._samples - len(arrays[0])) * 10**9 // caps.rate
        rate = caps.framerate
        return self.frames * 10**9 * rate.denominator // rate.numerator if rate.numerator else None

    def tasks(self) -> list[Callable[[], None]]:
        return [lambda: self.pump(self._mailbox)]

    def spent(self) -> int:
        return self._mailbox.waited


def has_live_source(elements: Iterable[Element]) -> bool:
    return any(getattr(each, "is_live", isinstance(each, Source) and each.live) for each in elements)


@element("tensor_sink", "appsink")
class AppSink(Element):
    """Frames go to the listeners. While there are none, or someone is iterating, they are also kept to be read."""

    most_outputs = 0
    ignored = ("emit-signals", "async", "wait-on-eos")
    caps = prop(parse_caps, ANY)
    sync = prop(boolean, False, live=True)
    drop = prop(boolean, False)
    max_buffers = prop(whole(), 0)
    emit_signal = prop(boolean, True, live=True)
    signal_rate = prop(whole(0, 500), 0, live=True)

    def open(self) -> None:
        leaky = "downstream" if self.drop else "no"
        self._mailbox = Mailbox(self, self.max_buffers or 4096, BACKLOG_BYTES, leaky=leaky)
        self._listeners: tuple[Callable[[Frame], object], ...] = ()
        self._readers = self._unread = self._due = 0

    def wish(self, pad: int) -> Allowed:
        return self.caps

    def configure(self, caps: Caps) -> Caps:
        formats.require_allowed(caps, self.caps)
        self.info = caps.tensors  # None unless tensors of fixed shapes arrive
        return caps

    def listen(self, listener: Listener) -> Listener:
        """Call `listener(frame)` on the streaming thread. The first listener also gets the frames that are waiting."""
        with self._mailbox.lock:
            if not self._readers:
                self._require_all()
                while (frame := self._mailbox.get(wait=False)) is not None:
                    listener(frame)
            self._listeners += (listener,)
        return listener

    def unlisten(self, listener: Callable[[Frame], object]) -> None:
        self._listeners = tuple(each for each in self._listeners if each != listener)

    def __iter__(self) -> Iterator[Frame]:
        """Frames until the stream ends or the pipeline stops. An element's error is raised after the last."""
        if not self.runner.has_started:
            raise StropError(f"{self} has no frames, because the pipeline has not been started.")
        mailbox = self._mailbox
        with mailbox.lock:
            self._require_all()
            self._readers += 1
        try:
            while (frame := mailbox.get()) is not None:
                yield frame
            if not self.runner.playing and not self.runner.is_inside:
                self.runner.wait(None)
                while (frame := mailbox.get(wait=False)) is not None:  # it was under way
                    yield frame
        finally:
            self._readers -= 1

    def _require_all(self) -> None:
        lost, self._unread = self._unread, 0
        if lost and not has_live_source(self.runner.elements) and not self.drop:
            remedy = "Listen or iterate before they pile up, or set drop=true to keep only the latest."
            raise StropError(f"{self} dropped {lost} frames while nothing was reading it.", remedy=remedy)

    def receive(self, frame: Frame, pad: int) -> None:
        if (self.sync or self.signal_rate or not self.emit_signal) and not self._is_due(frame):
            self.drops += 1
            return
        frame, listeners = frame.sealed(), self._listeners
        if not listeners or self._readers:
            listeners = self._keep(frame)
        for listener in listeners:
            listener(frame)

    def _keep(self, frame: Frame) -> tuple[Callable[[Frame], object], ...]:
        """Returns the listeners that have yet to see it."""
        mailbox = self._mailbox
        with mailbox.lock:
            self._await_reader()
            if self._readers or not self._listeners:
                before = self.drops
                mailbox.put(frame, wait=False)
                self._unread += self.drops - before
            return self._listeners

    def resume(self, pad: int) -> None:
        with self._mailbox.lock:
            if self._mailbox.spilled:
                self._await_reader()
                self._mailbox.spilled = not self.runner.playing

    def _await_reader(self) -> None:
        """A sink that nobody reads must not hold up the rest for ever."""
        mailbox = self._mailbox
        while mailbox.full() and not self.drop and self.runner.playing and (self._readers or not self._unread):
            if not mailbox.wait_for_room(READER_DUE) and not self._readers:
                break

    def _is_due(self, frame: Frame) -> bool:
        if self.sync and frame.time:
            self.runner.sleep(frame.time)
        if self.signal_rate:
            if self.runner.now() < self._due:
                return False
            self._due = self.runner.now() + 10**9 // self.signal_rate
        return self.emit_signal

    def finish(self, pad: int) -> None:
        self._mailbox.end()
        self.emit_end()


@element("fakesink")
class FakeSink(Element):
    most_outputs = 0
    ignored = ("sync", "async")

    def receive(self, frame: Frame, pad: int) -> None:
        pass
