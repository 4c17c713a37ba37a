"""Labels, segments and poses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from strop.errors import StropError
from strop.graph.types import Array
from strop.pipeline.caps import Caps
from strop.pipeline.decoders.base import Canvas, Decoder, Size, colour, name_of, read_lines, size_of
from strop.pipeline.dimensions import shape_of, squeezed, with_rank
from strop.pipeline.element import Mismatch, static
from strop.pipeline.properties import choice, whole

# The 14 points that NNStreamer assumes, and COCO's 17: each with the points that lines join it to.
SKELETONS = {
    14: "top 1,neck 2 5 8 11,r_shoulder 3,r_elbow 4,r_wrist,l_shoulder 6,l_elbow 7,l_wrist,r_hip 9,r_knee 10,r_ankle,"
    "l_hip 12,l_knee 13,l_ankle",
    17: "nose 1 2,l_eye 3,r_eye 4,l_ear,r_ear,l_shoulder 6 7 11,r_shoulder 8 12,l_elbow 9,r_elbow 10,l_wrist,r_wrist,"
    "l_hip 12 13,r_hip 14,l_knee 15,r_knee 16,l_ankle,r_ankle",
}
SURE = 0.5  # a point with a lower score is not drawn


class Label(NamedTuple):
    label: str
    class_index: int
    score: float


class Keypoint(NamedTuple):
    label: str
    x: float  # as a fraction of the picture
    y: float
    score: float


class Labels(Decoder):
    def __init__(self, options: Mapping[int, str], caps: Caps) -> None:
        super().__init__(options, caps)
        self._labels, self.size = self.labels(1), self.option(2, size_of, None)
        if caps.tensors:
            shape = squeezed(caps.tensors[0].shape) or (1,)
            if len(shape) > 1:
                raise Mismatch("one row of scores", remedy="Split a batch with tensor_aggregator.")
            # One line too many or too few would shift every name.
            if self._labels and shape[0] != len(self._labels):
                remedy = "Look for a title, an empty line or a background class in the file of labels."
                raise Mismatch(f"{len(self._labels)} scores, one for each label", remedy=remedy)

    def decode(self, arrays: Sequence[Array]) -> tuple[Label, tuple[Array, ...]]:
        index = int(arrays[0].argmax())
        label = Label(name_of(self._labels, index), index, float(arrays[0].flat[index]))
        return label, (np.frombuffer(label.label.encode(), np.uint8),)

    def draw(self, result: Label, size: Size) -> Array:
        canvas = Canvas(size)
        canvas.caption(f"{result.label} {result.score:.2f}", 0, 0, colour(result.class_index))
        return canvas.pixels()


class Segments(Decoder):
    """The result is [height, width]: each pixel's class, or its depth."""

    def __init__(self, options: Mapping[int, str], caps: Caps) -> None:
        super().__init__(options, caps)
        self._kind = self.option(1, choice("tflite-deeplab", "snpe-deeplab", "snpe-depth"), "tflite-deeplab")
        given, rank = shape_of(static(caps)[0].shape[::-1]), 3 if self._kind == "tflite-deeplab" else 2
        self._shape = with_rank(given[:-1] if rank == 2 and given[-1:] == (1,) else given, rank)
        if len(self._shape) != rank:
            raise Mismatch("LABELS:WIDTH:HEIGHT" if rank == 3 else "WIDTH:HEIGHT")
        self.natural = self._shape[1], self._shape[0]
        classes = max(self.option(2, whole(1, 65535), 20) + 1, *self._shape[2:], 2)
        self._palette = np.array([(0, 0, 0, 0), *((*colour(index), 160) for index in range(1, classes))], np.uint8)

    def decode(self, arrays: Sequence[Array]) -> tuple[Array, tuple[Array, ...]]:
        values = arrays[0].reshape(self._shape)
        if self._kind == "tflite-deeplab":  # a lone score is the chance of the foreground
            values = values.argmax(2) if self._shape[2] > 1 else values[..., 0] > 0.5
        values = values.astype(np.float32 if self._kind == "snpe-depth" else np.int32)
        return values, (values,)

    def draw(self, result: Array, size: Size) -> Array:
        if self._kind == "snpe-depth":
            grey = (result.clip(0) * (255 / max(result.max(), 1e-30))).astype(np.uint8)
            pixels = np.stack([grey, grey, grey, np.full_like(grey, 255)], 2)
        else:
            pixels = self._palette.take(result, 0, mode="clip")
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(size[::-1], result.shape, strict=True)
        )
        return np.asarray(pixels.take(rows, 0).take(columns, 1))


class Poses(Decoder):
    """One person: the peak of each heat map, moved by its offset."""

    def __init__(self, options: Mapping[int, str], caps: Caps) -> None:
        super().__init__(options, caps)
        self.size, self._source = self.option(1, size_of, None), self.option(2, size_of, None)
        self._offsets = self.option(4, choice("heatmap-only", "heatmap-offset"), "heatmap-only") == "heatmap-offset"
        shapes = [with_rank(shape_of(each.shape[::-1]), 3) for each in static(caps)]
        self._shape, count = shapes[0], shapes[0][-1]
        if len(self._shape) != 3 or (self._offsets and shapes[1:2] != [(*self._shape[:2], 2 * count)]):
            raise Mismatch("heat maps of K:WIDTH:HEIGHT" + " and offsets of 2K:WIDTH:HEIGHT" * self._offsets)
        if self._offsets and self._source is None:
            raise StropError("Offsets are in pixels, so option2 must give the model's WIDTH:HEIGHT.")
        usual = SKELETONS.get(count, ",".join(f"point{at}" for at in range(count))).split(",")
        lines = [line.split() for line in self.option(3, read_lines, usual) if line]
        if len(lines) != count:
            raise Mismatch(f"a heat map for each of {len(lines)} points")
        self._names = [" ".join([line[0], *(word for word in line[1:] if not word.isdecimal())]) for line in lines]
        self._bones = [(at, int(word)) for at, line in enumerate(lines) for word in line[1:] if word.isdecimal()]
        if any(other >= count for _, other in self._bones):
            raise StropError(f"{options[3]} links a point that is not among its {count}, which count from 0.")

    def decode(self, arrays: Sequence[Array]) -> tuple[list[Keypoint], tuple[Array, ...]]:
        height, width, count = self._shape
        maps, points = arrays[0].reshape(-1, count), np.arange(count)
        cells = maps.argmax(0)
        (y, x), scores = np.divmod(cells, width), maps[cells, points]
        if self._offsets and self._source:
            offsets = arrays[1].reshape(-1, 2 * count)
            x = x / max(width - 1, 1) + offsets[cells, points + count] / self._source[0]
            y = y / max(height - 1, 1) + offsets[cells, points] / self._source[1]
            scores = 0.5 + 0.5 * np.tanh(scores / 2)
        else:
            x, y = (x + 0.5) / width, (y + 0.5) / height
        table = np.stack([x, y, scores], 1).astype(np.float32)
        return [Keypoint(name, *row) for name, row in zip(self._names, table.tolist(), strict=True)], (table,)

    def draw(self, result: list[Keypoint], size: Size) -> Array:
        canvas = Canvas(size)
        places = {at: (each.x * size[0], each.y * size[1]) for at, each in enumerate(result) if each.score >= SURE}
        for first, second in self._bones:
            if first in places and second in places:
                canvas.pen.line([places[first], places[second]], "white", canvas.stroke)
        for at, (x, y) in places.items():
            reach = 2 * canvas.stroke
            canvas.pen.ellipse((x - reach, y - reach, x + reach, y + reach), colour(at))
        return canvas.pixels()
