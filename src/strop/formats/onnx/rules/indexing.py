"""Operators that read, write or mask by position."""

import math
from collections.abc import Sequence
from typing import Literal

from strop.formats.onnx.registry import Setting, Static, onnx_rule
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.indexing import ScatterAdd
from strop.graph.types import INT32, INT64, replace_axis, resolve_axis

Reduction = Literal["none", "add"]


@onnx_rule("Gather")
def gather(table: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take(table, indices, axis)


@onnx_rule("GatherElements", since=11)
def gather_elements(table: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = resolve_axis(axis, table.ndim)
    reached = replace_axis(indices.shape, axis, table.shape[axis])
    return ops.take_along_axis(ops.crop(table, [range(n) for n in reached]), indices, axis)


def _flat_positions(coordinates: Value, lengths: Sequence[int]) -> Value:
    """Tuples of coordinates, along the last axis, as positions in the flattened `lengths`."""
    flat = ops.full(coordinates.shape[:-1], 0, INT64)
    for at, n in enumerate(lengths):
        # Looking each coordinate up counts negative ones from the end, and refuses those out of range.
        flat = flat * n + ops.take(ops.constant(range(n), INT64), coordinates[..., at])
    return flat


@onnx_rule("GatherND", since=11)
def gather_nd(table: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    end = batch_dims + indices.shape[-1]
    lengths, rest = table.shape[batch_dims:end], table.shape[end:]
    rows = table.reshape(math.prod(table.shape[:batch_dims]), math.prod(lengths), math.prod(rest))
    flat = _flat_positions(indices, lengths).reshape(rows.shape[0], math.prod(indices.shape[batch_dims:-1]), 1)
    picked = ops.take_along_axis(rows, ops.broadcast_to(flat, (*flat.shape[:2], rows.shape[2])), 1)
    return picked.reshape(*indices.shape[:-1], *rest)


@onnx_rule("Scatter", since=9)
@onnx_rule("ScatterElements", since=11)
def scatter_elements(
    table: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    axis = resolve_axis(axis, table.ndim)
    reached = replace_axis(indices.shape, axis, table.shape[axis])

    def spread(x: Value) -> Value:
        widths = [(0, n - part) for n, part in zip(table.shape, reached, strict=True)]
        return ops.pad(ScatterAdd(axis, reached)(x, indices), widths)

    if reduction == "add":
        return table + spread(updates)
    # ONNX forbids writing a position twice. Exports still do, with equal values, which the mean keeps.
    writes = spread(ops.full(indices.shape, 1, INT32))
    dtype = INT32 if table.dtype.kind == "b" else table.dtype
    written = spread(updates.astype(dtype)) / ops.maximum(writes, 1).astype(dtype)
    return ops.where(writes > 0, written.astype(table.dtype), table)


@onnx_rule("ScatterND", since=11)
def scatter_nd(table: Value, indices: Value, updates: Value, *, reduction: Reduction = "none") -> Value:
    lengths, rest = table.shape[: indices.shape[-1]], table.shape[indices.shape[-1] :]
    rows = updates.reshape(math.prod(indices.shape[:-1]), math.prod(rest))
    flat = ops.broadcast_to(_flat_positions(indices, lengths).reshape(rows.shape[0], 1), rows.shape)
    flat_table = table.reshape(math.prod(lengths), rows.shape[1])
    return scatter_elements(flat_table, flat, rows, reduction=reduction).reshape(*table.shape)


@onnx_rule("OneHot", since=9)
def one_hot(indices: Value, depth: Static, values: Setting, *, axis: int = -1) -> Value:
    count, chosen = int(depth.item()), indices.astype(INT64)[..., None]
    hit = ops.equal(ops.where(chosen < 0, chosen + count, chosen), ops.constant(range(count), INT64))
    return ops.moveaxis(ops.where(hit, values[1], values[0]), -1, axis)


@onnx_rule("Trilu", since=14)
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonal, limit = ops.positions(x, -1) - ops.positions(x, -2), 0 if k is None else k.reshape()
    return ops.where(diagonal >= limit if upper else diagonal <= limit, x, 0)


@onnx_rule("ReverseSequence", since=10)
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    time = ops.positions(x, time_axis)
    lengths = lengths.reshape(*ops.positions(x, batch_axis).shape)
    sources = ops.where(time < lengths, lengths - 1 - time, time)
    return ops.take_along_axis(x, ops.broadcast_to(sources, x.shape), time_axis)
