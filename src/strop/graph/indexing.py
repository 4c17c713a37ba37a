"""Reading and writing at positions that are themselves data. A negative position counts from the end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from strop.errors import ShapeError
from strop.graph.core import Gradients, Primitive, Value
from strop.graph.elementwise import FUNCTIONS, cast, constant, equal, maximum, minimum, where
from strop.graph.movement import broadcast_to, expand_dims, full, index, reshape, with_batch
from strop.graph.reduction import positions
from strop.graph.types import INT64, Array, Shape, TensorType, replace_axis, resolve_axis

Merge = Literal["replace", "add", "multiply", "maximum", "minimum"]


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


@dataclass(frozen=True)
class Scatter(Primitive):
    """A copy of the table, with each update merged in where Gather would read it. Of two writes, the later stays.

    The indices and the updates have one shape, which differs from the table's only along `axis`.
    """

    axis: int
    merge: Merge = "replace"

    def infer(self, table: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        _require_fit(table.shape, indices, self.axis)
        if updates != table.with_shape(replace_axis(table.shape, self.axis, indices.shape[self.axis])) or (
            updates.shape != indices.shape
        ):
            raise ShapeError(f"Cannot write {updates} at {indices} along axis {self.axis} of {table}.")
        return table

    def evaluate(self, table: Array, indices: Array, updates: Array) -> Array:
        result, places = np.array(table, order="C"), _coordinates(table.shape, indices, self.axis)
        if self.merge == "replace":
            # NumPy does not promise which of two writes stays, so the last is found first.
            last = np.full(table.shape, -1)
            order: Array = np.indices(indices.shape, sparse=True)[self.axis]
            np.maximum.at(last, places, np.broadcast_to(order, indices.shape))
            result[places] = np.take_along_axis(updates, last[places], self.axis)
        else:
            ufunc: Any = FUNCTIONS[self.merge].meaning
            ufunc.at(result, places, updates)
        return result

    def gradient(self, upstream: Value, result: Value, table: Value, indices: Value, updates: Value) -> Gradients:
        def read(x: Value) -> Value:
            return Gather(self.axis)(x, indices)

        def total(in_table: Value, in_updates: Value) -> Value:
            return in_table + ScatterAdd(self.axis, table.shape)(in_updates, indices)

        if self.merge == "add":
            return upstream, None, read(upstream)
        if self.merge == "replace":
            order = broadcast_to(positions(indices, self.axis), indices.shape)
            last = self(full(table.shape, -1, INT64), indices, order)
            return where(last < 0, upstream, 0), None, where(equal(read(last), order), read(upstream), 0)
        if self.merge == "multiply":  # the product of the others, without dividing by a zero
            a, b = (cast(equal(x, 0), x.dtype) for x in (table, updates))
            zeros, whole = total(a, b), upstream * self(table + a, indices, updates + b)
            to_table = where(zeros > a, 0, whole / (table + a))
            return to_table, None, where(read(zeros) > b, 0, read(whole) / (updates + b))
        a, b = cast(equal(table, result), table.dtype), cast(equal(updates, read(result)), table.dtype)
        share = upstream / total(a, b)
        return a * share, None, b * read(share)

    def batch(self, size: int, batched: Sequence[bool], *inputs: Value) -> Value:
        return Scatter(self.axis + 1, self.merge)(*with_batch(size, batched, inputs))

    def carry_axis(self, operand: int, axis: int, types: Sequence[TensorType]) -> int | None:
        return None if axis == self.axis else axis


def scatter(table: Value, indices: Value, updates: Value, axis: int, merge: Merge = "replace") -> Value:
    """The counterpart of `take_along_axis`."""
    axis = resolve_axis(axis, table.ndim)
    if merge == "add":  # a scatter into zeros fuses with what is around it
        return table + ScatterAdd(axis, table.shape)(updates, indices)
    return Scatter(axis, merge)(table, indices, updates)


def _flat_positions(coordinates: Value, lengths: Sequence[int]) -> Value:
    """Tuples of coordinates, along the last axis, as positions in the flattened `lengths`."""
    flat = full(coordinates.shape[:-1], 0, INT64)
    for at, n in enumerate(lengths):
        # Looking each coordinate up counts negative ones from the end, and refuses those out of range.
        flat = flat * n + take(constant(np.arange(n), INT64), coordinates[..., at])
    return flat


def gather_nd(table: Value, indices: Value, batch_dims: int = 0) -> Value:
    """The parts of `table` at tuples of coordinates, which lie along the last axis of `indices`."""
    end = batch_dims + indices.shape[-1]
    lengths, rest = table.shape[batch_dims:end], table.shape[end:]
    rows = table.reshape(math.prod(table.shape[:batch_dims]), math.prod(lengths), math.prod(rest))
    flat = _flat_positions(indices, lengths).reshape(rows.shape[0], math.prod(indices.shape[batch_dims:-1]), 1)
    picked = take_along_axis(rows, broadcast_to(flat, (*flat.shape[:2], rows.shape[2])), 1)
    return picked.reshape(*indices.shape[:-1], *rest)


def scatter_nd(table: Value, indices: Value, updates: Value, merge: Merge = "replace") -> Value:
    """The counterpart of `gather_nd`."""
    lengths, rest = table.shape[: indices.shape[-1]], table.shape[indices.shape[-1] :]
    rows = updates.reshape(math.prod(indices.shape[:-1]), math.prod(rest))
    flat = broadcast_to(_flat_positions(indices, lengths).reshape(rows.shape[0], 1), rows.shape)
    return scatter(table.reshape(math.prod(lengths), rows.shape[1]), flat, rows, 0, merge).reshape(*table.shape)


def _run_from(start: Value, count: int, length: int) -> Value:
    """`count` consecutive positions, moved if need be so that they lie within `length`."""
    if not 0 <= count <= length:
        raise ShapeError(f"A part of length {count} does not fit in an axis of length {length}.")
    return minimum(maximum(cast(start, INT64).reshape(), 0), length - count) + constant(range(count), INT64)


def dynamic_slice(x: Value, starts: Sequence[Value], shape: Sequence[int]) -> Value:
    """The box of `shape` with its corner at `starts`, one scalar for each axis. A box that sticks out is moved in."""
    for axis, (start, count, length) in enumerate(zip(starts, shape, x.shape, strict=True)):
        if count != length:
            x = take(x, _run_from(start, count, length), axis)
    return x


def dynamic_update(x: Value, box: Value, starts: Sequence[Value]) -> Value:
    """`x` with `box` where `dynamic_slice` would read it."""
    axis = next((at for at, (n, whole) in enumerate(zip(box.shape, x.shape, strict=True)) if n != whole), None)
    if axis is None:
        return box
    run = _run_from(starts[axis], box.shape[axis], x.shape[axis])
    slab = dynamic_update(take(x, run, axis), box, starts)
    return Scatter(axis)(x, broadcast_to(run.reshape(run.size, *[1] * (x.ndim - axis - 1)), slab.shape), slab)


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
