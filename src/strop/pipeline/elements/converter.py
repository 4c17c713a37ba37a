"""From media to tensors, and from a stream of tensors to windows over it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from strop.data.settings import preprocessing_for
from strop.data.sound import SoundPreprocessing
from strop.errors import ShapeError, StropError
from strop.formats.base import TensorInfo
from strop.graph.types import FLOAT32, Array, replace_axis
from strop.pipeline import formats
from strop.pipeline.caps import AUDIO, BYTES, TENSORS, TEXT, VIDEO, Allowed, Caps, parse_types, show_tensors
from strop.pipeline.dimensions import MOST_AXES, MOST_VALUES, parse_dimensions, reaching, shape_of, squeezed, with_rank
from strop.pipeline.element import Element, Mismatch, TensorElement, element, static
from strop.pipeline.frame import Frame
from strop.pipeline.mending import picture_size
from strop.pipeline.properties import boolean, optional, prop, required, whole
from strop.runtime.tensors import TensorsInfo

COUNT = whole(1, MOST_VALUES)


class Window:
    """Cuts arrays, joined along `axis`, into windows of `length` that start `hop` apart."""

    def __init__(self, axis: int, length: int, hop: int) -> None:
        self._axis, self._length, self._hop = axis, length, hop
        self._parts: deque[tuple[Array, int | None, float]] = deque()  # with a time, and the time from step to step
        self.held = 0  # negative while a hop reaches beyond what has come

    def feed(self, array: Array, time: int | None, step: float) -> Iterator[tuple[Array, int | None]]:
        """Each window that is now complete, with the time of its start."""
        self._parts.append((array, time, step))
        owed, self.held = -self.held, self.held + array.shape[self._axis]
        self._skip(owed)
        while self.held >= self._length:
            pieces, left = [], self._length
            for part, _, _ in self._parts:
                pieces.append(part[(slice(None),) * self._axis + (slice(left),)])
                if not (left := left - pieces[-1].shape[self._axis]):
                    break
            window = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, self._axis), self._parts[0][1]
            self.held -= self._hop
            self._skip(self._hop)
            yield window

    def _skip(self, count: int) -> None:
        while count > 0 and self._parts:
            part, time, step = self._parts.popleft()
            if part.shape[self._axis] > count:
                rest = part[(slice(None),) * self._axis + (slice(count, None),)]
                self._parts.appendleft((rest, None if time is None else time + round(count * step), step))
            count -= part.shape[self._axis]


@element("tensor_converter")
class Converter(Element):
    frames_per_tensor = optional(COUNT)
    input_dim = optional(parse_dimensions)
    input_type = optional(parse_types)
    set_timestamp = prop(boolean, True)

    def wish(self, pad: int) -> Allowed:
        """Pictures of the size that a model downstream takes, or else anything that can be converted."""
        if self.input_dim:
            return Allowed()
        wanted, rate = self.wished.pick("dimensions"), self.wished.pick("framerate")
        video = Allowed.of(media=VIDEO, format=list(formats.PACKED))
        if wanted and (size := picture_size(wanted[0])):
            pixels = {1: ["GRAY8"], 3: ["RGB", "BGR"], 4: [name for name in formats.PACKED if len(name) == 4]}
            video = Allowed.of(media=VIDEO, format=pixels[size[0]], width=size[1], height=size[2])
        elif wanted and len(wanted[0]) == 3 and len(squeezed(wanted[0])) == 2:
            video = Allowed.of(media=VIDEO, format="GRAY8", width=wanted[0][0], height=wanted[0][1])
        if rate and self.frames_per_tensor in (None, 1):
            video = video.narrowed(Allowed.of(framerate=rate))
        return Allowed(*video.options, {"media": [AUDIO]}, {"media": [TENSORS, TEXT, BYTES]})

    def configure(self, caps: Caps) -> Caps:
        self._caps, self._window, self._count, self._sent = caps, None, self.frames_per_tensor or 1, 0
        if caps.media == VIDEO:
            if caps.format not in formats.PACKED:
                raise Mismatch("packed pixels, such as RGB", remedy="Put videoconvert between them.")
            _, dtype, shape = formats.array_info(caps)
            result = caps.with_tensors([("", dtype, (self._count, *shape))]).at_rate(caps.framerate / self._count)
        elif caps.media == AUDIO:
            wanted = squeezed((self.wished.pick("dimensions") or [()])[0])
            if self.frames_per_tensor is None and caps.channels == len(wanted) == 1:
                self._count = wanted[0] or 1
            tensor = ("", formats.array_info(caps).dtype, (self._count, caps.channels))
            result = caps.with_tensors([tensor]).at_rate(Fraction(caps.rate, self._count))
        else:
            result = caps if caps.tensors and not self.input_dim else caps.with_tensors(self._declared())
        self._info, self._rate = static(result), result.framerate
        if caps.media == BYTES:
            self._count = sum(self._info.sizes)
        if caps.media in (AUDIO, BYTES) or (caps.media == VIDEO and self._count > 1):
            self._window = Window(0, self._count, self._count)
        self._step = 1e9 / caps.rate if caps.media == AUDIO else 0
        return result

    def _declared(self) -> TensorsInfo:
        types = self.input_type or ((np.dtype(np.uint8),) if self._caps.media == TEXT else ())
        if self.input_dim is None and (wanted := self.wished.fixed().tensors):
            return wanted
        if self.input_dim is None or len(types) != len(self.input_dim):
            raise StropError(f"To convert {self._caps} it needs input-dim and input-type, one of each for a tensor.")
        outer = (self._count,) if self._count > 1 and self._caps.media == BYTES else ()
        return TensorsInfo(("", x, (*outer, *shape_of(each))) for x, each in zip(types, self.input_dim, strict=True))

    def receive(self, frame: Frame, pad: int) -> None:
        media = self._caps.media
        if media in (TENSORS, TEXT):
            self._send(frame, self._shaped(frame), frame.time)
            return
        array = frame.loaded().arrays[0][None] if media == VIDEO else frame.arrays[0]
        if self._window is None:
            self._send(frame, (array,), frame.time)
            return
        for window, time in self._window.feed(array, frame.time, self._step):
            self._send(frame, from_bytes(window, self._info) if media == BYTES else (window,), time)

    def _shaped(self, frame: Frame) -> tuple[Array, ...]:
        info = self._info
        if self._caps.media == TEXT:
            text = frame[0][: (size := sum(info.sizes))]
            return from_bytes(np.pad(text, (0, size - len(text))), info)
        if frame.info.dtypes != info.dtypes or frame.info.sizes != info.sizes:
            raise ShapeError(f"It takes {show_tensors(info)}, but got {show_tensors(frame.info)}.")
        return tuple(x.reshape(shape_of(each.shape[::-1])) for x, each in zip(frame, info, strict=True))

    def _send(self, frame: Frame, arrays: tuple[Array, ...], time: int | None) -> None:
        if time is None and self.set_timestamp:
            time = int(self._sent * 10**9 / self._rate) if self._rate else self.runner.now()
        self._sent += 1
        self.emit(Frame(arrays, time, None, None, frame.tag))

    def finish(self, pad: int) -> None:
        if self._window and self._window.held > 0:
            if self._caps.media == BYTES:
                problem = f"The stream ends with {self._window.held} bytes, where a frame has {self._count}."
                raise ShapeError(problem, remedy="Check input-dim and input-type.")
            self.drops += 1
        self.emit_end()


def from_bytes(data: Array, info: TensorsInfo) -> tuple[Array, ...]:
    """The tensors that lie end to end in `data`."""
    parts = np.split(data, np.cumsum(info.sizes)[:-1]) if len(info) > 1 else [data]
    return tuple(x.view(each.dtype).reshape(shape_of(each.shape[::-1])) for x, each in zip(parts, info, strict=True))


@element("tensor_aggregator")
class Aggregator(TensorElement):
    frames_in = prop(COUNT, 1)
    frames_out = prop(COUNT, 1)
    frames_flush = prop(whole(0, MOST_VALUES), 0)
    frames_dim = optional(whole(0, MOST_AXES - 1))
    concat = prop(boolean, True)

    def configure(self, caps: Caps) -> Caps:
        if len(tensors := static(caps)) != 1:
            raise Mismatch("one tensor", remedy="Choose one with tensor_demux.")
        _, dtype, given = tensors[0]
        self._dim = max(len(given) - 1, 0) if self.frames_dim is None else self.frames_dim
        shape = with_rank(shape_of(given[::-1]), max(len(given), self._dim + 1))
        axis = len(shape) - 1 - self._dim
        each, spare = divmod(shape[axis], self.frames_in)
        if spare:
            raise Mismatch(f"a multiple of frames-in={self.frames_in} along axis {self._dim}")
        hop = self.frames_flush or self.frames_out
        self._window, self._step = Window(axis, each * self.frames_out, each * hop), caps.period / shape[axis]
        self._shape = replace_axis(shape, axis, each * self.frames_out)
        self._apart, self._axis = (*shape[:axis], self.frames_out, each, *shape[axis + 1 :]), axis
        if math.prod(self._shape) > MOST_VALUES:
            raise ShapeError(f"A window of {list(self._shape)} has more than {MOST_VALUES} values.")
        return caps.with_tensors([("", dtype, self._shape)]).at_rate(caps.framerate * self.frames_in / hop)

    def receive(self, frame: Frame, pad: int) -> None:
        for window, time in self._window.feed(reaching(frame.arrays[0], self._dim), frame.time, self._step):
            if not self.concat:  # the frames lie one after another in memory, under the same dimensions
                window = np.moveaxis(window.reshape(self._apart), self._axis, 0).reshape(self._shape)
            self.emit(Frame((window,), time, tag=frame.tag))


@element("tensor_features")
class Features(TensorElement):
    """A window of sound becomes what `strop train` makes of a clip with the same `preprocessing`."""

    preprocessing = required(str)

    def configure(self, caps: Caps) -> Caps:
        steps = preprocessing_for([TensorInfo("sound", FLOAT32, (1, None, None))], "sound", self.preprocessing)
        assert isinstance(steps, SoundPreprocessing)
        tensors, self._steps = static(caps), steps
        if len(tensors) != 1 or squeezed(tensors[0].shape) != (steps.samples,) or tensors[0].dtype.kind == "u":
            remedy = f"Make such windows of one channel at {steps.rate} Hz with tensor_aggregator."
            raise Mismatch(f"{steps.samples} signed samples", remedy=remedy)
        self._scale = np.float32(1 if tensors[0].dtype.kind == "f" else 256.0 ** -tensors[0].dtype.itemsize * 2)
        return caps.with_tensors([("", FLOAT32, (1, *steps.plain_shape))])

    def receive(self, frame: Frame, pad: int) -> None:
        self.emit(frame.derive((self._steps.from_samples(frame[0].ravel() * self._scale, self._steps.rate)[None],)))
