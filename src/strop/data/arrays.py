"""Producers whose samples are rows of arrays."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from strop.data.classes import classes_in
from strop.data.examples import Column, Examples
from strop.data.producer import Producer, Sample, Source, digest, spread
from strop.data.shapes import Dims, fitted, matched
from strop.errors import ShapeError
from strop.graph.types import Array

BYTES_AT_ONCE = 1 << 22
BYTES_HASHED = 1 << 26  # of each array; the fingerprint of a larger one covers evenly spaced rows

Axes = Sequence[int | None] | None


class Tabular(Producer):
    """The whole contract, for a producer that can give its `examples`."""

    thread_safe = True

    @abstractmethod
    def examples(self, input_dims: Dims, label_dims: Dims) -> Examples: ...

    def size(self, input_dims: Dims, label_dims: Dims) -> int:
        return self.examples(input_dims, label_dims).count

    def finalize(self, input_dims: Dims, label_dims: Dims, user_data: Any = None) -> Source:
        examples = self.examples(input_dims, label_dims)

        def read(index: int) -> Sample:
            x, y = (
                tuple(array if axis is None else np.moveaxis(array, axis, 0)[index] for _, array, axis in side)
                for side in (examples.inputs, examples.targets)
            )
            return x, y

        return read

    def class_numbers(self, input_dims: Dims, label_dims: Dims) -> Array | None:
        examples = self.examples(input_dims, label_dims)
        if not examples.targets or examples.targets[0].axis is None:
            return None
        return classes_in(_pieces(examples.targets[0], np.arange(examples.count)))

    def fingerprint(self, input_dims: Dims, label_dims: Dims, user_data: Any = None) -> str:
        examples, parts = self.examples(input_dims, label_dims), []
        for column in (*examples.inputs, *examples.targets):
            most = math.ceil(examples.count * BYTES_HASHED / max(1, column.array.nbytes))
            parts.append(digest(_pieces(column, spread(examples.count, most))))
        return digest(parts)


class Arrays(Tabular):
    """Samples in memory, or in `numpy.memmap`s. `x` and `y` are each an array, or a tuple or dict of arrays.

    `input_axes` and `label_axes` give the axis that counts samples in each array, in the model's order: 0 by default,
    1 for a time-major input, and None for an array that all samples share. Nothing is copied or converted.
    """

    def __init__(self, x: Any, y: Any = None, *, input_axes: Axes = None, label_axes: Axes = None) -> None:
        self.x, self.y, self.input_axes, self.label_axes = x, y, input_axes, label_axes

    def examples(self, input_dims: Dims, label_dims: Dims) -> Examples:
        inputs = _columns(self.x, None if self.preprocessing else input_dims, self.input_axes, "input")
        targets = _columns(self.y, label_dims, self.label_axes, "label")
        counts = [(name, array.shape[axis]) for name, array, axis in (*inputs, *targets) if axis is not None]
        if len({count for _, count in counts}) != 1:
            listed = ", ".join(f"{name!r} has {count}" for name, count in counts)
            raise ShapeError(f"The arrays must have the same number of samples, but {listed or 'none counts them'}.")
        return Examples(inputs, targets, counts[0][1])


def _columns(given: Any, dims: Dims, axes: Axes, role: str) -> list[Column]:
    found, columns = matched(given, dims, role), []
    if axes is not None and len(axes) != len(found):
        raise ShapeError(f"There are {len(found)} {role}s, but {role}_axes has {len(axes)} entries.")
    for (slot, array), axis in zip(found, axes or [0] * len(found), strict=True):
        if axis is not None and not 0 <= axis < array.ndim:
            raise ShapeError(f"{slot.name!r} has shape {list(array.shape)}, so no axis {axis} to count samples.")
        if axis is None:
            array = array.reshape(fitted(array.shape, slot))
        else:
            rows = np.moveaxis(array, axis, 0)
            array = np.moveaxis(rows.reshape(len(rows), *fitted(rows.shape[1:], slot)), 0, axis)
        columns.append(Column(slot.name, array, axis))
    return columns


def _pieces(column: Column, rows: Array) -> Iterator[Array]:
    """Those rows, samples first, a few megabytes at a time."""
    if column.axis is None:
        yield column.array
        return
    step = max(1, BYTES_AT_ONCE * column.array.shape[column.axis] // max(1, column.array.nbytes))
    for start in range(0, len(rows), step):
        yield np.moveaxis(column.take(rows[start : start + step]), column.axis, 0)
