"""Reading and adding at positions that are themselves data. A negative position counts from the end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strop.errors import ShapeError
from strop.graph.core import Gradients, Primitive, Value
from strop.graph.movement import broadcast_to, expand_dims, index, reshape, with_batch
from strop.graph.types import Array, Shape, TensorType, resolve_axis


def out_of_range(position: int, length: int) -> str:
    return f"the index {position} is out of range for an axis of length {length}."


def _require_fit(table: Shape, indices: TensorType, axis: int) -> None:
    fits = len(table) == len(indices.shape) and all(
        at == axis or n in (1, indices.shape[at]) for at, n in enumerate(table)
    )
    if not fits or indices.dtype.kind not in "iu" or (table[axis] == 0 and indices.size):
        raise ShapeError(f"Cannot index axis {axis} of the shape {list(table)} with {indices}.")


def _coordinates(table: Shape, indices: Array, axis: int) -> tuple[Array, ...]:
    wrong = indices[(indices < -table[axis]) | (indices >= table[axis])]
    if wrong.size:
        raise IndexError(out_of_range(wrong[0], table[axis]))
    grid = np.indices([1 if at == axis else n for at, n in enumerate(table)], sparse=True)
    return (*grid[:axis], indices, *grid[axis + 1 :])


@dataclass(frozen=True)
class Gather(Primitive):
    """NumPy's take_along_axis. The result has the indices' shape; the table's other axes may have length 1."""

    axis: int

    def infer(self, table: TensorType, indices: TensorType) -> TensorType:
        _require_fit(table.shape, indices, self.axis)
        return table.with_shape(indices.shape)

    def evaluate(self, table: Array, indices: Array) -> Array:
        return table[_coordinates(table.shape, indices, self.axis)]

    def gradient(self, upstream: Value, result: Value, table: Value, indices: Value) -> Gradients:
        return ScatterAdd(self.axis, table.shape)(upstream, indices), None

    def batch(self, size: int, batched: Sequence[bool], table: Value, indices: Value) -> Value:
        (indices,) = with_batch(size, batched[1:], [indices])
        return Gather(self.axis + 1)(table if batched[0] else expand_dims(table, 0), indices)

    def carry_axis(self, operand: int, axis: int, types: Sequence[TensorType]) -> int | None:
        return None if (operand, axis) == (0, self.axis) else axis


@dataclass(frozen=True)
class ScatterAdd(Primitive):
    """The adjoint of Gather: a table of zeros, with each update added where Gather would read it."""

    axis: int
    shape: Shape

    def infer(self, updates: TensorType, indices: TensorType) -> TensorType:
        _require_fit(self.shape, indices, self.axis)
        if updates.shape != indices.shape:
            raise ShapeError(f"The updates {updates} and the indices {indices} differ in shape.")
        return updates.with_shape(self.shape)

    def evaluate(self, updates: Array, indices: Array) -> Array:
        table = np.zeros(self.shape, updates.dtype)
        np.add.at(table, _coordinates(self.shape, indices, self.axis), updates)
        return table

    def gradient(self, upstream: Value, result: Value, updates: Value, indices: Value) -> Gradients:
        return Gather(self.axis)(upstream, indices), None

    def batch(self, size: int, batched: Sequence[bool], *inputs: Value) -> Value:
        return ScatterAdd(self.axis + 1, (size, *self.shape))(*with_batch(size, batched, inputs))

    def carry_axis(self, operand: int, axis: int, types: Sequence[TensorType]) -> int | None:
        return axis if axis != self.axis and self.shape[axis] == types[0].shape[axis] else None


def take_along_axis(x: Value, indices: Value, axis: int) -> Value:
    return Gather(resolve_axis(axis, x.ndim))(x, indices)


def take(x: Value, indices: Value, axis: int = 0) -> Value:
    """NumPy's take: `axis` is replaced by the axes of `indices`."""
    axis = resolve_axis(axis, x.ndim)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    run = _as_run(indices, x.shape[axis])
    if run is not None:
        picked = index(x, (*[slice(None)] * axis, run))
    else:
        spread = broadcast_to(reshape(indices, (indices.size, *[1] * len(after))), (*before, indices.size, *after))
        picked = Gather(axis)(x, spread)
    return reshape(picked, (*before, *indices.shape, *after))


def _as_run(indices: Value, length: int) -> slice | None:
    """Constant, consecutive indices are a slice, which is free."""
    known = indices.known
    if known is None or known.size == 0 or known.dtype.kind not in "iu":
        return None
    first = int(known.flat[0])
    start = first + length if first < 0 else first
    count = math.prod(known.shape)
    if 0 <= start <= length - count and np.array_equal(known.ravel(), np.arange(first, first + count)):
        return slice(start, start + count)
    return None
