"""Reading an image between its cells, at positions that are data. Both the image and the positions get gradients."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from strop.graph import ops
from strop.graph.core import Value
from strop.graph.types import INT64

Kernel = Literal["nearest", "linear", "cubic"]
_CUBIC = -0.75  # the coefficient of Keys' cubic, as in PyTorch


class Tap(NamedTuple):
    """A cell along one axis for each position, as a whole float, and how much it counts."""

    cell: Value
    weight: Value


def taps(position: Value, kernel: Kernel) -> list[Tap]:
    if kernel == "nearest":
        return [Tap(ops.round(position), ops.full(position.shape, 1, position.dtype))]
    below = ops.floor(position)
    t = position - below
    if kernel == "linear":
        return [Tap(below, 1 - t), Tap(below + 1, t)]

    def near(d: Value) -> Value:
        return ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1

    def far(d: Value) -> Value:
        return _CUBIC * (((d - 5) * d + 8) * d - 4)

    return [Tap(below - 1, far(t + 1)), Tap(below, near(t)), Tap(below + 1, near(1 - t)), Tap(below + 2, far(2 - t))]


def weighted_cells(image: Value, axes: Sequence[Sequence[Tap]]) -> Iterator[Value]:
    """For each choice of one tap on every axis, those cells times their weights. Cells outside the image are zero.

    The image is [batch, *space, channels], taps broadcast to [batch, *points], and results add channels to that.
    """
    batch, *space, channels = image.shape
    table = image.reshape(batch, math.prod(space), channels)
    for choice in itertools.product(*axes):
        flat, weight = ops.constant(0, INT64), ops.constant(1, image.dtype)
        for (cell, share), n in zip(choice, space, strict=True):
            inside = (cell >= 0) & (cell < n)
            flat = flat * n + ops.where(inside, cell, 0).astype(INT64)
            weight = weight * ops.where(inside, share, 0).astype(image.dtype)
        rows = flat.reshape(batch, math.prod(flat.shape[1:]), 1)
        cells = ops.take_along_axis(table, ops.broadcast_to(rows, (*rows.shape[:2], channels)), 1)
        yield cells.reshape(*flat.shape, channels) * weight[..., None]


def interpolate(image: Value, axes: Sequence[Sequence[Tap]]) -> Value:
    return functools.reduce(ops.add, weighted_cells(image, axes))
