"""Operators that pick elements by position, or put them there."""

from collections.abc import Callable, Sequence

import numpy as np

from strop.errors import ShapeError, UnsupportedError
from strop.formats.base import contents, known_contents
from strop.formats.common.dynamic import nonzero, true_positions
from strop.formats.limits import require_table_size
from strop.formats.tflite.registry import Setting, Static, tflite_rule
from strop.formats.tflite.tensors import Tensor
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.indexing import Merge
from strop.graph.types import INT32, INT64, resolve_axis


@tflite_rule("SLICE")
def box(x: Value, begin: Setting, size: Static) -> Value:
    """A size of -1 reaches the end."""
    if known_contents(begin) is None and (size >= 0).all():
        return ops.dynamic_slice(x, [begin[axis] for axis in range(x.ndim)], size.tolist())
    axes = zip(contents(begin).tolist(), size.tolist(), x.shape, strict=True)
    return ops.crop(x, [range(start, n if count < 0 else start + count) for start, count, n in axes])


@tflite_rule("STRIDED_SLICE")
def strided_slice(
    x: Value,
    begin: Static,
    end: Static,
    strides: Static,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    """With `offset`, each end counts from its beginning."""
    keys: list[object] = []
    for at, (start, stop, step) in enumerate(zip(begin.tolist(), end.tolist(), strides.tolist(), strict=True)):
        first = None if begin_mask >> at & 1 else start
        if ellipsis_mask >> at & 1:
            keys.append(...)
        elif new_axis_mask >> at & 1:
            keys.append(None)
        elif shrink_axis_mask >> at & 1:
            keys.append(first or 0)
        else:
            keys.append(slice(first, None if end_mask >> at & 1 else stop + start * offset, step))
    return x[tuple(keys)]


@tflite_rule("REVERSE_V2")
def reverse(x: Value, axes: Static) -> Value:
    flipped = {resolve_axis(axis, x.ndim) for axis in axes.ravel().tolist()}
    return x[tuple(slice(None, None, -1 if axis in flipped else 1) for axis in range(x.ndim))]


@tflite_rule("REVERSE_SEQUENCE")
def reverse_sequence(x: Value, lengths: Setting, *, seq_dim: int = 0, batch_dim: int = 0) -> Value:
    ends = lengths.astype(INT64).reshape(-1, *[1] * (x.ndim - resolve_axis(batch_dim, x.ndim) - 1))
    at = ops.positions(x, seq_dim)
    return ops.take_along_axis(x, ops.broadcast_to(ops.where(at < ends, ends - 1 - at, at), x.shape), seq_dim)


@tflite_rule("GATHER")
def gather(table: Value, indices: Setting, *, axis: int = 0, batch_dims: int = 0) -> Value:
    if not batch_dims:
        return ops.take(table, indices, axis)
    axis, shared = resolve_axis(axis, table.ndim), batch_dims + indices.ndim * (batch_dims < 0)
    if not 0 <= shared <= axis:
        raise ShapeError(f"It cannot gather along axis {axis} with {batch_dims} batch axes.")
    before, after = table.shape[:axis], table.shape[axis + 1 :]
    flat = indices.reshape(*indices.shape[:shared], *[1] * (axis - shared), -1, *[1] * len(after))
    picked = ops.take_along_axis(table, ops.broadcast_to(flat, (*before, flat.shape[axis], *after)), axis)
    return picked.reshape(*before, *indices.shape[shared:], *after)


@tflite_rule("GATHER_ND")
def gather_nd(table: Value, indices: Setting) -> Value:
    return ops.gather_nd(table, indices)


@tflite_rule("EMBEDDING_LOOKUP")
def embedding_lookup(indices: Setting, table: Value) -> Value:
    return ops.take(table, indices)


@tflite_rule("SCATTER_ND")
def scatter_nd(indices: Setting, updates: Value, shape: Static) -> Value:
    require_table_size(*shape.tolist())
    table = ops.full(shape.tolist(), 0, updates.dtype)
    return ops.scatter_nd(table, indices, updates, "maximum" if updates.dtype == bool else "add")


@tflite_rule("SPARSE_TO_DENSE")
def sparse_to_dense(
    indices: Setting, shape: Static, values: Setting, default: Setting, *, validate_indices: bool = False
) -> Value:
    require_table_size(*shape.tolist())
    places = indices.reshape(-1, shape.size)
    table = ops.broadcast_to(default.reshape(), shape.tolist())
    return ops.scatter_nd(table, places, ops.broadcast_to(values, places.shape[:1]))


@tflite_rule("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(x: Setting, update: Value, starts: Setting) -> Value:
    return ops.dynamic_update(x, update, [starts[axis] for axis in range(x.ndim)])


@tflite_rule("ONE_HOT")
def one_hot(indices: Setting, depth: Static, on: Setting, off: Setting, *, axis: int = 0) -> Value:
    require_table_size(depth.item())
    hit = ops.equal(indices[..., None], np.arange(depth.item()))
    return ops.moveaxis(ops.where(hit, on.reshape(), off.reshape()), -1, axis)


@tflite_rule("MATRIX_DIAG")
def matrix_diag(diagonal: Value, *, zero: int) -> Value:
    return matrix_set_diag(ops.full((*diagonal.shape, diagonal.shape[-1]), zero, diagonal.dtype), diagonal)


@tflite_rule("MATRIX_SET_DIAG")
def matrix_set_diag(x: Value, diagonal: Value) -> Value:
    rows = ops.pad(diagonal, [*[(0, 0)] * (x.ndim - 2), (0, x.shape[-2] - diagonal.shape[-1])])
    return ops.where(ops.equal(ops.positions(x, -2), ops.positions(x, -1)), rows[..., None], x)


@tflite_rule("TOPK_V2")
def top_k(x: Value, k: Static, *, outputs: Sequence[Tensor]) -> Values:
    best, positions = ops.top_k(x, k.item())
    return best, positions.astype(outputs[1].dtype)


@tflite_rule("WHERE")
def where(mask: Setting) -> Value:
    return nonzero(mask)


@tflite_rule("UNIQUE")
def unique(x: Value, *, outputs: Sequence[Tensor], idx_out_type: int = 2) -> Values:
    """The distinct elements in the order in which they first appear, and each element's place among them."""
    order = ops.argsort(x)
    ordered = ops.take(x, order)
    starts = ops.pad(~ops.equal(ordered[1:], ordered[:-1]), [(1, 0)], True)
    # The sort is stable, so each run of equal elements starts with the earliest.
    earliest = ops.take(order, true_positions(starts))
    run = ops.take(ops.cumsum(starts.astype(INT64)) - 1, ops.argsort(order))
    places = ops.take(ops.argsort(ops.argsort(earliest)), run)
    return ops.take(x, ops.sort(earliest)), places.astype(outputs[1].dtype)


def _segments(data: Value, ids: Value, count: int, merge: Merge) -> Value:
    """Rows with a negative id are dropped: they go to a spare segment."""
    if ids.shape != data.shape[: ids.ndim]:
        raise ShapeError(f"The segment ids {ids.type} do not fit {data.type}.")
    limits = np.finfo(data.dtype) if data.dtype.kind == "f" else np.iinfo(data.dtype)
    start = {"add": 0, "multiply": 1, "maximum": limits.min, "minimum": limits.max}[merge]
    table = ops.full((count + 1, *data.shape[ids.ndim :]), start, data.dtype)
    require_table_size(*table.shape)
    return ops.scatter_nd(table, ops.where(ids < 0, count, ids)[..., None], data, merge)[:count]


@tflite_rule("SEGMENT_SUM")
def segment_sum(data: Value, ids: Setting) -> Value:
    return _segments(data, ids, contents(ops.max(ids)).item() + 1, "add")


def _segment_rule(merge: Merge) -> Callable[..., Value]:
    def rule(data: Value, ids: Setting, count: Static) -> Value:
        return _segments(data, ids, count.item(), merge)

    return rule


tflite_rule("UNSORTED_SEGMENT_SUM")(_segment_rule("add"))
tflite_rule("UNSORTED_SEGMENT_PROD")(_segment_rule("multiply"))
tflite_rule("UNSORTED_SEGMENT_MAX")(_segment_rule("maximum"))
tflite_rule("UNSORTED_SEGMENT_MIN")(_segment_rule("minimum"))


@tflite_rule("EMBEDDING_LOOKUP_SPARSE")
def embedding_bags(
    ids: Setting, indices: Setting, shape: Static, weights: Setting, table: Value, *, combiner: int = 0
) -> Value:
    """The weighted sum of each bag's rows: as it is, or over the sum of the weights, or over their norm."""
    if combiner not in (0, 1, 2):
        raise UnsupportedError(f"There is no combiner {combiner}.")
    bags = shape[:-1].tolist()
    require_table_size(*bags, *table.shape[1:])

    def total(x: Value) -> Value:
        return ops.scatter_nd(ops.full((*bags, *x.shape[1:]), 0), indices.astype(INT32)[:, :-1], x, "add")

    weights = weights.reshape(-1, *[1] * (table.ndim - 1))
    y = total(ops.take(table, ids) * weights)
    if not combiner:
        return y
    divisor = total(weights) if combiner == 1 else ops.sqrt(total(weights * weights))
    return y / ops.where(ops.equal(divisor, 0), 1, divisor)
