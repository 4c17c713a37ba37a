"""Elements with several inputs, and the rules by which they match frames in time."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import replace
from fractions import Fraction

import numpy as np

from strop.errors import ShapeError, StropError
from strop.graph.types import replace_axis
from strop.pipeline.caps import TENSORS, Allowed, Caps
from strop.pipeline.dimensions import MOST_AXES, dimensions_of, reaching, show_dimensions, with_rank
from strop.pipeline.element import MANY, Element, Mismatch, element, static
from strop.pipeline.frame import Frame
from strop.pipeline.properties import choice, indices, optional, prop, required, whole
from strop.runtime.tensors import TensorsInfo

BACKLOG_FRAMES, BACKLOG_BYTES = 256, 64 << 20  # at each input
SYNC = choice("nosync", "slowest", "basepad", "refresh")


class Join(Element):
    """Whichever thread completes a set of frames combines and emits it. Frames without times are taken in turn."""

    most_inputs = MANY
    rule = "slowest"
    base = 0
    distance: int | None = None  # for "basepad": how far off, in nanoseconds, a frame may be

    def combine(self, frames: dict[int, Frame], time: int | None) -> Frame | None:
        raise NotImplementedError

    def open(self) -> None:
        self._waiting: dict[int, deque[Frame]] = {pad: deque() for pad in self.inputs}
        self._used: dict[int, Frame] = {}  # each input's frame in the last set
        self._changed, self._done = threading.Condition(), False
        self._ended: set[int] = set()
        self._spilled: dict[int, int] = {}  # the inputs that were full at a stop, with their limits
        upstream = [_upstream(link.source) for link in self.inputs.values()]
        self._feeders = set().union(*upstream)
        self._forked = sum(map(len, upstream)) > len(self._feeders)

    def joint_rate(self) -> Fraction:
        rates = [link.caps.framerate for link in self.inputs.values()]
        if self.rule == "basepad":
            return self.inputs[self.base].caps.framerate
        return Fraction(0) if self.rule == "refresh" else min(filter(None, rates), default=Fraction(0))

    def receive(self, frame: Frame, pad: int) -> None:
        with self._changed:
            waiting, most = self._waiting[pad], min(max(BACKLOG_BYTES // (frame.nbytes or 1), 4), BACKLOG_FRAMES)
            if len(waiting) >= most:
                self._make_room(pad, most)
            if self._done:
                self.drops += 1
                return
            waiting.append(frame)
            self._advance()

    def resume(self, pad: int) -> None:
        with self._changed:
            if pad in self._spilled:
                self._make_room(pad, self._spilled.pop(pad))

    def _make_room(self, pad: int, most: int) -> None:
        waiting = self._waiting[pad]

        def ready() -> bool:
            return len(waiting) < most or self._done

        pause = 0.001
        with self.runner.blocked(ready):
            while self.runner.playing and not self._changed.wait_for(ready, pause):
                # If a tee's branches meet here and one has skipped frames, waiting for it would hold up its source.
                if self._forked and all(self.runner.is_stuck(each.thread) for each in self._feeders if each.thread):
                    break
                pause = min(2 * pause, 0.05)
        if not self.runner.playing:
            self._spilled[pad] = most
        elif len(waiting) >= most:
            self._discard(waiting)

    def finish(self, pad: int) -> None:
        with self._changed:
            self._ended.add(pad)
            self._advance()

    def _advance(self) -> None:
        while not self._done and (matched := self._match()):
            self._used, time = matched
            if (frame := self.combine(self._used, time)) is not None:
                self.emit(frame)
        if not self._done and self._is_exhausted():
            self._done = True
            for waiting in self._waiting.values():
                while waiting:
                    self._discard(waiting)
            self.emit_end()
        self._changed.notify_all()

    def _is_exhausted(self) -> bool:
        dry = [pad for pad in self._ended if not self._waiting[pad]]
        if self.rule in ("nosync", "slowest") or any(pad not in self._used for pad in dry):
            return bool(dry)
        return self.base in dry if self.rule == "basepad" else len(dry) == len(self.inputs)

    def _match(self) -> tuple[dict[int, Frame], int | None] | None:
        pads = self._waiting
        if self.rule == "refresh":
            if not any(pads.values()) or not all(waiting or pad in self._used for pad, waiting in pads.items()):
                return None
            frames = {pad: waiting.popleft() if waiting else self._used[pad] for pad, waiting in pads.items()}
            return frames, max((x.time for x in frames.values() if x.time is not None), default=None)
        if self.rule == "basepad":
            return self._match_base()
        if not all(pads.values()):
            return None
        time = max((each[0].time for each in pads.values() if each[0].time is not None), default=None)
        if self.rule == "slowest" and not all([self._settle(pad, time) for pad in pads]):  # noqa: C419 - each must drop
            return None
        return {pad: waiting.popleft() for pad, waiting in pads.items()}, time

    def _match_base(self) -> tuple[dict[int, Frame], int | None] | None:
        pads, spent = self._waiting, self._ended & self._used.keys() - {self.base}
        if not all(waiting or pad in spent for pad, waiting in pads.items()):
            return None
        time = pads[self.base][0].time
        if not all([self._settle(pad, time) for pad in pads if pad != self.base and pads[pad]]):  # noqa: C419
            return None
        frames = {}
        for pad, waiting in pads.items():
            head = waiting[0] if waiting else self._used[pad]
            if waiting and (pad == self.base or time is None or head.time is None):
                waiting.popleft()  # any other stays, because it may be the nearest to the next frame too
            elif self.distance is not None and abs((head.time or 0) - (time or 0)) > self.distance:
                head = self._used.get(pad, head)
            frames[pad] = head
        return frames, time

    def _settle(self, pad: int, time: int | None) -> bool:
        """Drop frames until the first is the nearest to `time`. False if a nearer one may yet come."""
        waiting = self._waiting[pad]
        while time is not None and (head := waiting[0].time) is not None and head < time:
            if len(waiting) == 1:
                return pad in self._ended or 2 * (time - head) < self.inputs[pad].caps.period
            if (waiting[1].time or 0) - time > time - head:
                break
            self._discard(waiting)
        return True

    def _discard(self, waiting: deque[Frame]) -> None:
        frame = waiting.popleft()
        self.drops += not any(frame is each for each in self._used.values())


def _upstream(last: Element) -> set[Element]:
    found, todo = {last}, [last]
    while todo:
        todo += (new := {link.source for link in todo.pop().inputs.values()} - found)
        found |= new
    return found


def first_tag(frames: dict[int, Frame]) -> object:
    return next((frame.tag for frame in frames.values() if frame.tag is not None), None)


class TensorJoin(Join):
    takes = (TENSORS,)
    sync_mode = prop(SYNC, "slowest")
    sync_option = optional(indices)

    def open(self) -> None:
        super().open()
        self.rule, self.base = self.sync_mode, min(self.inputs)
        if self.rule == "basepad" and self.sync_option:
            self.base, self.distance = self.sync_option[0], (*self.sync_option, None)[1]
            if self.base not in self.inputs:
                raise StropError(f"sync-option names sink_{self.base}, to which nothing is linked.")

    def wish(self, pad: int) -> Allowed:
        return Allowed.of(media=TENSORS)


@element("tensor_mux")
class Mux(TensorJoin):
    def wish(self, pad: int) -> Allowed:
        """If a model downstream takes one tensor from each input, each should have that tensor's form."""
        dimensions, types, at = self.wished.pick("dimensions"), self.wished.pick("types"), list(self.inputs).index(pad)
        if len(dimensions or ()) != len(self.inputs):
            return super().wish(pad)
        return Allowed.of(media=TENSORS, dimensions=dimensions[at : at + 1], types=types and types[at : at + 1])

    def configure(self, caps: Caps) -> Caps:
        parts = [link.caps.tensors for link in self.inputs.values()]
        tensors = None if None in parts else [each for part in parts for each in part or ()]
        return replace(caps.with_tensors(tensors), framerate=self.joint_rate(), labels=None)

    def combine(self, frames: dict[int, Frame], time: int | None) -> Frame:
        return Frame(tuple([x for frame in frames.values() for x in frame.arrays]), time, tag=first_tag(frames))


@element("tensor_merge")
class Merge(TensorJoin):
    sync_mode = prop(SYNC, "nosync")
    mode = prop(choice("linear"), "linear")
    option = required(whole(0, MOST_AXES - 1))

    def configure(self, caps: Caps) -> Caps:
        tensors = [(pad, each) for pad, link in self.inputs.items() for each in static(link.caps, pad)]
        self._rank = max(self.option + 1, *(len(each.shape) for _, each in tensors))
        axis, first = self._rank - 1 - self.option, tensors[0][1]
        shapes = [with_rank(tuple(n or 0 for n in each.shape), self._rank) for _, each in tensors]
        for (pad, each), shape in zip(tensors, shapes, strict=True):
            if each.dtype != first.dtype or replace_axis(shape, axis, 0) != replace_axis(shapes[0], axis, 0):
                others = show_dimensions(dimensions_of([None if at == axis else n for at, n in enumerate(shapes[0])]))
                raise Mismatch(f"{first.dtype} {others}, to match its first input", pad=pad)
        merged = TensorsInfo([("", first.dtype, replace_axis(shapes[0], axis, sum(x[axis] for x in shapes)))])
        return replace(caps.with_tensors(merged), framerate=self.joint_rate(), labels=None)

    def combine(self, frames: dict[int, Frame], time: int | None) -> Frame:
        arrays = [reaching(x, self._rank - 1) for frame in frames.values() for x in frame.arrays]
        return Frame((np.concatenate(arrays, -1 - self.option),), time, tag=first_tag(frames))


@element("tensor_crop")
class Crop(Join):
    """One tensor for each region, which is x, y, width and height in pixels. A frame with no region is dropped."""

    most_inputs, pad_names, takes = 2, ("raw", "info"), (TENSORS,)
    lateness = prop(whole(-1), -1)

    def wish(self, pad: int) -> Allowed:
        return Allowed.of(media=TENSORS)

    def configure(self, caps: Caps) -> Caps:
        if len(self.inputs) < 2:
            raise StropError("It needs links to both of its pads, raw and info.")
        if caps.tensors and len(caps.tensors[0].shape) < 3:
            raise Mismatch("a picture with its channels innermost")
        return caps.with_tensors(None)

    def combine(self, frames: dict[int, Frame], time: int | None) -> Frame | None:
        raw, info = frames[0], frames[1]
        if info[0].size % 4:
            raise ShapeError(f"A region is four numbers, but the info has {info[0].size}.")
        regions = info[0].reshape(-1, 4).astype(np.int64).tolist()
        crops = [raw[0][..., max(y, 0) : max(y + h, 0), max(x, 0) : max(x + w, 0), :] for x, y, w, h in regions]
        late = 0 <= self.lateness * 10**6 < abs((raw.time or 0) - (info.time or 0))
        if late or not any(crop.size for crop in crops):
            self.drops += 1
            return None
        return raw.derive(tuple([crop.copy() for crop in crops if crop.size]), result=info.result)
