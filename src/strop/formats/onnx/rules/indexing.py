"""Operators that read, write or mask by position."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from strop.formats import limits
from strop.formats.common.dynamic import nonzero, true_positions
from strop.formats.onnx.registry import Setting, Static, onnx_rule
from strop.formats.onnx.rules.arithmetic import remainder
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.indexing import Merge
from strop.graph.types import BOOL, INT64, replace_axis, resolve_axis

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_MERGES: dict[str, Merge] = {"none": "replace", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@onnx_rule("Gather")
def gather(table: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take(table, indices, axis)


@onnx_rule("GatherElements", since=11)
def gather_elements(table: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = resolve_axis(axis, table.ndim)
    reached = replace_axis(indices.shape, axis, table.shape[axis])
    return ops.take_along_axis(ops.crop(table, [range(n) for n in reached]), indices, axis)


@onnx_rule("GatherND", since=11)
def gather_nd(table: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return ops.gather_nd(table, indices, batch_dims)


def _merged(write: Callable[[Value, Value, Merge], Value], table: Value, updates: Value, reduction: Reduction) -> Value:
    if table.dtype == BOOL and reduction in ("add", "mul"):
        reduction = "max" if reduction == "add" else "min"
    if reduction != "mean":
        return write(table, updates, _MERGES[reduction])
    counts = write(ops.full(table.shape, 1, INT64), ops.full(updates.shape, 1, INT64), "add")
    if table.dtype.kind == "f":
        return write(table, updates, "add") / counts.astype(table.dtype)
    wide = np.dtype(f"{table.dtype.kind}8")  # narrow integers would overflow; the mean is rounded down
    total, counts = write(table.astype(wide), updates.astype(wide), "add"), counts.astype(wide)
    return ((total - remainder(total, counts)) / counts).astype(table.dtype)


@onnx_rule("Scatter", since=9)
@onnx_rule("ScatterElements", since=11)
def scatter_elements(
    table: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    axis = resolve_axis(axis, table.ndim)
    reached = replace_axis(indices.shape, axis, table.shape[axis])
    part = ops.crop(table, [range(n) for n in reached])
    written = _merged(lambda x, new, merge: ops.scatter(x, indices, new, axis, merge), part, updates, reduction)
    if reached == table.shape:
        return written
    widths = [(0, n - some) for n, some in zip(table.shape, reached, strict=True)]
    return ops.where(ops.pad(ops.full(reached, True, BOOL), widths), ops.pad(written, widths), table)


@onnx_rule("ScatterND", since=11)
def scatter_nd(table: Value, indices: Value, updates: Value, *, reduction: Reduction = "none") -> Value:
    return _merged(lambda x, new, merge: ops.scatter_nd(x, indices, new, merge), table, updates, reduction)


@onnx_rule("TensorScatter", since=24)
def write_to_cache(
    cache: Value,
    new: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    at = ops.positions(new, axis) + (0 if starts is None else starts.reshape(-1, *[1] * (new.ndim - 1)))
    at = ops.fmod(at, cache.shape[axis]) if mode == "circular" else at
    return ops.scatter(cache, ops.broadcast_to(at, new.shape), new, axis)


@onnx_rule("NonZero", since=9)
def coordinates_of_nonzeros(x: Value) -> Value:
    return nonzero(x).transpose(1, 0)


@onnx_rule("Compress", since=9)
def compress(x: Value, keep: Value, *, axis: int | None = None) -> Value:
    return ops.take(x.reshape(x.size) if axis is None else x, true_positions(keep), axis or 0)


@onnx_rule("OneHot", since=9)
def one_hot(indices: Value, depth: Static, values: Setting, *, axis: int = -1) -> Value:
    count, chosen = int(depth.item()), indices.astype(INT64)[..., None]
    limits.require_table_size(count)
    hit = ops.equal(ops.where(chosen < 0, chosen + count, chosen), ops.constant(np.arange(count)))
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
