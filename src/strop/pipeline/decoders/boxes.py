"""Detectors' outputs as boxes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from strop.errors import StropError
from strop.formats.common.boxes import suppress
from strop.graph.types import Array
from strop.pipeline.caps import Caps
from strop.pipeline.decoders.base import Canvas, Decoder, Size, colour, name_of, read_lines, size_of
from strop.pipeline.dimensions import squeezed
from strop.pipeline.element import Mismatch, static
from strop.pipeline.properties import choice, indices, number, whole

Found = tuple[Array, Array, Array]  # corners, classes and scores
MOST_BOXES = 300
SCHEMES = ("mobilenet-ssd-postprocess", "tf-ssd", "mobilenet-ssd", "tflite-ssd", "yolov5", "yolov8", "yolov10")


class Detection(NamedTuple):
    label: str
    class_index: int
    score: float
    box: tuple[float, float, float, float]  # left, top, right and bottom, as fractions of the picture


def _settings(text: str, defaults: Sequence[float]) -> list[float]:
    """An empty field keeps its default."""
    fields = text.split(":")
    if len(fields) > len(defaults):
        raise ValueError(f"expected at most {len(defaults)} numbers")
    return [number(fields[at]) if "".join(fields[at : at + 1]) else each for at, each in enumerate(defaults)]


def _corners(centres: Array, sizes: Array) -> Array:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], 1)


class Boxes(Decoder):
    def __init__(self, options: Mapping[int, str], caps: Caps) -> None:
        super().__init__(options, caps)
        self._labels, self.size = self.labels(2), self.option(4, size_of, None)
        self._find = self.finder()

    def finder(self) -> Callable[[Sequence[Array]], Found]:
        if not (scheme := self.option(1, choice(*SCHEMES), "")):
            raise StropError(f"option1 must be one of {', '.join(SCHEMES)}.")
        if self.options.get(6, "0") != "0":
            raise StropError("Strop does not track boxes.", remedy="Leave option6 out.")
        if scheme.startswith("yolo"):
            return self._yolo(scheme)
        return self._finished() if scheme in SCHEMES[:2] else self.ssd()

    def _finished(self) -> Callable[[Sequence[Array]], Found]:
        """The model has chosen its boxes already."""
        tensors = static(self.caps)
        sizes = [math.prod(n or 0 for n in each.shape) for each in tensors]
        # TensorFlow 1 and 2 export these in different orders, and NNStreamer's default is a third.
        usual = {0: [0, 1, 2, 3], 1: [1, 3, 0, 2]}.get(sizes.index(max(sizes)), [3, 1, 2, 0])

        def read(text: str) -> tuple[list[int], float]:
            order, _, percent = text.partition(",")
            return indices(order) if order else usual, number(percent or 0) / 100

        order, floor = self.option(3, read, (usual, 0.0))
        found = [sizes[at] for at in order if at < len(sizes)]
        if len(found) != 4 or found != [4 * found[1], found[1], found[1], 1]:
            raise Mismatch(
                "boxes, classes, scores and a count", remedy="option3 gives their positions, as in 0:1:2:3,50."
            )

        def find(arrays: Sequence[Array]) -> Found:
            boxes, classes, scores, count = (arrays[at].ravel() for at in order)
            kept = np.flatnonzero(scores[: max(int(count[0]), 0)] >= floor)
            return boxes.reshape(-1, 4)[kept][:, [1, 0, 3, 2]], classes[kept], scores[kept]

        return find

    def ssd(self) -> Callable[[Sequence[Array]], Found]:
        """Steps from prior boxes, and a logit for each class, of which the first is the background."""
        name, _, rest = self.options.get(3, "").partition(":")
        if not name:
            raise StropError("option3 must name the file of prior boxes.")
        defaults = [0.5, 10, 10, 5, 5, 0.5]
        floor, *scales, overlap = self.option(3, lambda _: _settings(rest, defaults), defaults)
        try:
            priors = np.array([line.replace(",", " ").split() for line in read_lines(name) if line], np.float32).T
        except ValueError:
            priors = np.empty(0, np.float32)
        if priors.shape[1:] != (4,) or not all(scales):
            raise StropError(f"{name} must have four lines of equally many numbers, and no scale may be 0.")
        shapes = [squeezed(each.shape) for each in static(self.caps)]
        if len(shapes) != 2 or shapes[0] != priors.shape or len(shapes[1]) != 2 or shapes[1][0] != len(priors):
            raise Mismatch(f"4:1:{len(priors)} steps and CLASSES:{len(priors)} logits, to match {name}")
        least = math.log(floor / (1 - floor)) if 0 < floor < 1 else math.copysign(math.inf, floor - 0.5)

        def find(arrays: Sequence[Array]) -> Found:
            logits = arrays[1].reshape(len(priors), -1)[:, 1:]
            rows = np.flatnonzero(logits.max(1) >= least)
            steps, near = arrays[0].reshape(-1, 4)[rows] / np.array(scales), priors[rows]
            corners = _corners(steps[:, :2] * near[:, 2:] + near[:, :2], np.exp(steps[:, 2:]) * near[:, 2:])
            scores = 0.5 + 0.5 * np.tanh(logits[rows].max(1) / 2)
            return _best(corners[:, [1, 0, 3, 2]], logits[rows].argmax(1) + 1, scores, overlap)

        return find

    def _yolo(self, scheme: str) -> Callable[[Sequence[Array]], Found]:
        defaults = [0, 0.25, 0.45]
        in_pixels, floor, overlap = self.option(3, lambda text: _settings(text, defaults), defaults)
        source = self.option(5, size_of, None)
        if in_pixels and source is None:
            raise StropError("Boxes in pixels need option5, the model's WIDTH:HEIGHT.")
        scale, first = np.array(source * 2 if in_pixels and source else 1), 4 if scheme == "yolov8" else 5
        shape = static(self.caps)[0].shape
        columns = 6 if scheme == "yolov10" else first + len(self._labels) if self._labels else (shape or [0])[-1] or 0
        transposed = len(shape) > 1 and (shape[-2] == columns if self._labels else first < (shape[-2] or 0) < columns)
        if not shape or shape[-1] != columns or columns <= first or (transposed and not self._labels):
            remedy = "Put 'tensor_transform mode=transpose option=1:0:2:3' between them." if transposed else ""
            raise Mismatch(f"rows of {first} numbers and then a score for each label", remedy=remedy)

        def find(arrays: Sequence[Array]) -> Found:
            rows = arrays[0].reshape(-1, columns)
            if scheme == "yolov10":  # corners, score and class, with nothing to suppress
                rows = rows[rows[:, 4] > floor]
                return rows[:, :4] / scale, rows[:, 5], rows[:, 4]
            scores = rows[:, first:].max(1) * (rows[:, 4] if scheme == "yolov5" else 1)
            rows, scores = rows[scores > floor], scores[scores > floor]
            return _best(_corners(rows[:, :2], rows[:, 2:4]) / scale, rows[:, first:].argmax(1), scores, overlap)

        return find

    def decode(self, arrays: Sequence[Array]) -> tuple[list[Detection], tuple[Array, ...]]:
        corners, classes, scores = self._find(arrays)
        tensors = (
            np.nan_to_num(corners).clip(0, 1).astype(np.float32),
            classes.astype(np.int32),
            scores.astype(np.float32),
        )
        rows = zip(*(each.tolist() for each in tensors), strict=True)
        return [Detection(name_of(self._labels, at), at, score, tuple(box)) for box, at, score in rows], tensors

    def draw(self, result: list[Detection], size: Size) -> Array:
        canvas = Canvas(size)
        places = [np.sort(np.reshape(each.box, (2, 2)), 0).ravel() * np.subtract(size * 2, 1) for each in result]
        for each, place in zip(result, places, strict=True):
            canvas.pen.rectangle(place.tolist(), outline=colour(each.class_index), width=canvas.stroke)
        for each, place in reversed(list(zip(result, places, strict=True))):
            canvas.caption(f"{each.label} {each.score:.2f}", place[0], place[1], colour(each.class_index))
        return canvas.pixels()


def _best(corners: Array, classes: Array, scores: Array, overlap: float) -> Found:
    """A box suppresses only those of its own class, so the classes are moved apart."""
    with np.errstate(all="ignore"):
        apart = corners.astype(np.float64) + classes[:, None] * 2 * np.nan_to_num(abs(corners)).max(initial=1)
        kept = suppress(apart, scores, MOST_BOXES, overlap, -math.inf)
    return corners[kept], classes[kept], scores[kept]


class Regions(Boxes):
    """The best boxes as x, y, width and height in pixels, for `tensor_crop`."""

    def finder(self) -> Callable[[Sequence[Array]], Found]:
        self._count = self.option(1, whole(1), 1)
        if self.size is None:
            raise StropError("option4 must give the video's WIDTH:HEIGHT.")
        return self._finished() if len(static(self.caps)) == 4 else self.ssd()

    def decode(self, arrays: Sequence[Array]) -> tuple[list[Detection], tuple[Array, ...]]:
        result, (corners, _, _) = super().decode(arrays)
        pixels = np.rint(corners[: self._count] * ((self.size or (1, 1)) * 2))
        regions = np.concatenate([pixels[:, :2], (pixels[:, 2:] - pixels[:, :2]).clip(0)], 1)
        return result[: self._count], (regions.astype(np.uint32),)
