"""What every element is. To add one, subclass `Element` or `Source`, declare its properties, and register it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from strop.errors import ShapeError, StropError, did_you_mean, within
from strop.pipeline.caps import ANY, BYTES, TENSORS, Allowed, Caps
from strop.pipeline.frame import Frame
from strop.pipeline.mailbox import Mailbox
from strop.pipeline.properties import Property, parsed
from strop.runtime.tensors import TensorsInfo

if TYPE_CHECKING:
    from strop.pipeline.runner import Runner

MANY = 256
KINDS: dict[str, type[Element]] = {}
E = TypeVar("E", bound="type[Element]")


def element(*kinds: str) -> Callable[[E], E]:
    """Register a class under the names that descriptions use."""

    def register(cls: E) -> E:
        KINDS.update(dict.fromkeys(kinds, cls))
        return cls

    return register


class ElementError(StropError):
    """An element failed while the pipeline ran. What it raised is the cause."""


class Mismatch(ShapeError):
    """An element cannot take what arrives at `pad`. The pipeline adds both elements, and what does arrive."""

    def __init__(self, wanted: str, *, remedy: str = "", pad: int | None = None) -> None:
        super().__init__(f"It takes {wanted}.", remedy=remedy)
        self.wanted, self.remedy, self.pad = wanted, remedy, pad


@dataclass(slots=True)
class Link:
    source: Element
    target: Element
    pad: int  # the target's
    caps: Caps = Caps(BYTES)  # noqa: RUF009 - frozen
    ended: bool = False


class Stats(NamedTuple):
    frames: int  # that it has received or, for a source, made
    drops: int
    latency_us: float  # the mean time that a frame spends in this element alone


class Element:
    """Frames arrive in `receive`, on the thread of the nearest source or queue upstream, and leave by `emit`.

    A pipeline is built in three sweeps: `open`; `wish`, from the sinks upstream; and `configure`, downstream.
    """

    most_inputs: ClassVar[int] = 1
    most_outputs: ClassVar[int] = 1
    needs_output: ClassVar[bool] = True
    changes_thread: ClassVar[bool] = False  # whether what it receives is emitted by a task of its own
    pad_names: ClassVar[tuple[str, ...]] = ()  # of the inputs, if they are not sink_0, sink_1 and so on
    output_names: ClassVar[tuple[str, ...]] = ()  # the same for src_0, src_1 and so on
    takes: ClassVar[tuple[str, ...]] = ()  # media types; none means all
    ignored: ClassVar[tuple[str, ...]] = ()  # properties that GStreamer has, and that change nothing here

    def __init__(self, kind: str, name: str, runner: Runner, given: Mapping[str, str]) -> None:
        self.kind, self.name, self.runner = kind, name, runner
        self.inputs: dict[int, Link] = {}
        self.outputs: dict[int, Link] = {}
        self.frames = self.drops = 0
        self.busy = 0  # nanoseconds
        self.thread: threading.Thread | None = None  # the one that emits, if the element has its own
        self._properties = {
            attribute.strip("_").replace("_", "-"): (attribute, declared)
            for cls in reversed(type(self).__mro__)
            for attribute, declared in vars(cls).items()
            if isinstance(declared, Property)
        }
        for attribute, declared in self._properties.values():
            setattr(self, attribute, declared.default)
        for key, value in given.items():
            self.assign(key, value)
        for key, (attribute, _) in self._properties.items():
            if getattr(self, attribute) is ...:
                raise StropError(f"It needs the property {key}=...")

    def __str__(self) -> str:
        return self.name if self.name.rstrip("0123456789") == self.kind else f"{self.name} ({self.kind})"

    def assign(self, key: str, value: str) -> None:
        """Take a property from the description."""
        if key.replace("_", "-") not in ("silent", "qos", *self.ignored):
            attribute, declared = self._property(key)
            setattr(self, attribute, parsed(key, declared.read, value))

    def __getitem__(self, key: str) -> Any:
        with within(str(self)):
            return self.name if key == "name" else getattr(self, self._property(key)[0])

    def __setitem__(self, key: str, value: Any) -> None:
        with within(str(self)):
            attribute, declared = self._property(key)
            if not declared.live:
                raise StropError(f"{key} is fixed once the pipeline is built.", remedy="Set it in the description.")
            self.change(attribute, parsed(key, declared.read, value))

    def change(self, attribute: str, value: Any) -> None:
        """Set a live property, on the user's thread."""
        setattr(self, attribute, value)

    def _property(self, key: str) -> tuple[str, Property]:
        if (found := self._properties.get(key.replace("_", "-"))) is None:
            known = f"It has {', '.join(['name', *self._properties])}."
            raise StropError(
                f"There is no property {key!r}.", remedy=did_you_mean(key, self._properties, 0.75) or known
            )
        return found

    def open(self) -> None:
        """Check the properties and load what they name."""

    def wish(self, pad: int) -> Allowed:
        """What this element would like to receive. Those upstream that have a choice follow it."""
        return self.wished

    @cached_property
    def wished(self) -> Allowed:
        """What the elements downstream would like."""
        allowed = ANY
        for link in self.outputs.values():
            allowed = allowed.narrowed(link.target.wish(link.pad))
        return allowed

    def configure(self, caps: Caps) -> Caps:
        """Get ready for `caps`, those of the first input, and return the output's. Raise `Mismatch` to refuse."""
        return caps

    def output_caps(self, caps: Caps, pad: int) -> Caps:
        """For an element whose outputs differ. `caps` are what `configure` returned."""
        return caps

    def tasks(self) -> list[Callable[[], None]]:
        """What needs threads of its own; the first emits. Each must return soon after `runner.playing` turns false."""
        return []

    def wake(self) -> None:
        """The pipeline is stopping: interrupt whatever waits for something other than a mailbox or `runner.sleep`."""

    def resume(self, pad: int) -> None:
        """If a stop cut short a wait in `receive`, finish it. This comes before any new frame, on the same thread."""

    def _resume_downstream(self) -> None:
        todo, seen = list(self.outputs.values()), set[Element]()
        while todo:
            link = todo.pop()
            link.target.resume(link.pad)
            if link.target not in seen and not link.target.changes_thread:
                seen.add(link.target)
                todo += link.target.outputs.values()

    def receive(self, frame: Frame, pad: int) -> None:
        self.emit(frame)

    def emit(self, frame: Frame, pad: int = 0) -> None:
        link = self.outputs.get(pad)
        if link is not None:
            target, begin = link.target, perf_counter_ns()
            target.frames += 1
            try:
                target.receive(frame, link.pad)
            except Exception as error:
                raise target.blamed(error)  # noqa: B904 - it has its cause
            spent = perf_counter_ns() - begin
            target.busy += spent
            self.busy -= spent

    def finish(self, pad: int) -> None:
        """The stream at `pad` has ended."""
        if all(link.ended for link in self.inputs.values()):
            self.emit_end()

    def emit_end(self) -> None:
        """End the streams that leave this element."""
        if not self.outputs:
            self.runner.reached_end(self)
        for link in self.outputs.values():
            if not link.ended:
                link.ended, begin = True, perf_counter_ns()
                try:
                    link.target.finish(link.pad)
                except Exception as error:
                    raise link.target.blamed(error)  # noqa: B904 - it has its cause
                link.target.busy += (spent := perf_counter_ns() - begin)
                self.busy -= spent

    def close(self) -> None:
        """Complete files and free what is held. It is called once, when no thread is left, even if `open` failed."""

    def pump(self, mailbox: Mailbox) -> None:
        """A task that emits what is in `mailbox`."""
        runner = self.runner
        self._resume_downstream()
        while runner.playing:
            if (frame := mailbox.get()) is not None:
                self.emit(frame)
            elif mailbox.ended and not len(mailbox):
                self.emit_end()
                return

    def stats(self) -> Stats:
        return Stats(self.frames, self.drops, round(max(self.spent(), 0) / max(self.frames, 1) / 1000, 2))

    def spent(self) -> int:
        return self.busy

    def blamed(self, error: BaseException) -> ElementError:
        if isinstance(error, ElementError):
            return error
        blamed = ElementError(f"{self}: {error if isinstance(error, StropError) else repr(error)}")
        blamed.__cause__ = error
        return blamed


class Source(Element):
    """Makes frames. A live one cannot wait, so it has a second thread, and drops its oldest frame when behind."""

    most_inputs = 0
    backlog: ClassVar[int] = 2
    live = False
    _stream: Generator[Frame] | None = None
    _mailbox: Mailbox | None = None
    _making = 0

    def produce(self) -> Generator[Frame]:
        """A live source is asked anew at each start, and closed at each stop. Any other is resumed."""
        raise NotImplementedError

    def tasks(self) -> list[Callable[[], None]]:
        if not self.live:
            return [self._play]
        if self._mailbox is None:
            self._mailbox = Mailbox(self, self.backlog, leaky="downstream")
        mailbox = self._mailbox
        return [lambda: self.pump(mailbox), lambda: self._capture(mailbox)]

    def _play(self) -> None:
        stream = self._stream = self._stream or self.produce()
        self._resume_downstream()
        while self.runner.playing:
            begin = perf_counter_ns()
            frame = next(stream, None)
            self._making += perf_counter_ns() - begin
            if frame is None:
                self.emit_end()
                return
            self.frames += 1
            self.emit(frame)

    def _capture(self, mailbox: Mailbox) -> None:
        if mailbox.ended:
            return
        with closing(self.produce()) as stream:
            for frame in stream:
                self.frames += 1
                mailbox.put(frame)
                if not self.runner.playing:
                    return
        if self.runner.playing:
            mailbox.end()

    def spent(self) -> int:
        return self._making if self._mailbox is None else self._mailbox.waited

    def close(self) -> None:
        if self._stream:
            self._stream.close()


class TensorElement(Element):
    """Takes tensors, and has no wish of its own for their shapes."""

    takes = (TENSORS,)

    def wish(self, pad: int) -> Allowed:
        return Allowed.of(media=TENSORS)


def static(caps: Caps, pad: int | None = None) -> TensorsInfo:
    if caps.tensors is None:
        remedy = "Give the source caps with dimensions and types, or put tensor_converter input-dim=... between them."
        raise Mismatch("tensors of a fixed shape", remedy=remedy, pad=pad)
    return caps.tensors


def require_tensors(caps: Caps, positions: list[int]) -> None:
    if caps.tensors is not None and max(positions, default=-1) >= len(caps.tensors):
        raise Mismatch(f"at least {max(positions) + 1} tensors")
