"""Operators that measure tensors, make them, or move their elements about."""

import math
from collections.abc import Sequence

import numpy as np

from strop.errors import ShapeError
from strop.formats.base import contents
from strop.formats.limits import require_table_size
from strop.formats.tflite.registry import Setting, Static, tflite_rule
from strop.formats.tflite.rules.activations import fused
from strop.formats.tflite.tensors import Tensor
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.movement import Assemble
from strop.graph.types import INT32, resolve_axis


@tflite_rule("SHAPE")
def shape_of(x: Value, *, outputs: Sequence[Tensor], out_type: int = 0) -> Value:
    return ops.constant(x.shape, outputs[0].dtype)


@tflite_rule("RANK")
def rank(x: Value) -> Value:
    return ops.constant(x.ndim, INT32)


@tflite_rule("RESHAPE")
def reshape(x: Value, shape: Static | None, *, new_shape: Sequence[int] | None = None) -> Value:
    if shape is not None and shape.ndim == 1:
        return ops.reshape(x, shape.tolist())
    # Early converters wrote a scalar's shape as [0].
    return ops.reshape(x, () if new_shape is None or (new_shape == (0,) and x.size) else new_shape)


@tflite_rule("SQUEEZE")
def squeeze(x: Value, *, squeeze_dims: Sequence[int] | None = None) -> Value:
    axes = {resolve_axis(axis, x.ndim) for axis in squeeze_dims or ()}
    return ops.reshape(x, [n for axis, n in enumerate(x.shape) if (axis not in axes if axes else n != 1)])


@tflite_rule("EXPAND_DIMS")
def expand_dims(x: Value, axis: Static) -> Value:
    return ops.expand_dims(x, axis.item())


@tflite_rule("TRANSPOSE")
def transpose(x: Value, order: Static) -> Value:
    return ops.transpose(x, order.tolist())


@tflite_rule("BROADCAST_TO")
def broadcast_to(x: Value, shape: Static) -> Value:
    return ops.broadcast_to(x, shape.tolist())


@tflite_rule("BROADCAST_ARGS")
def broadcast_args(a: Static, b: Static) -> Value:
    return ops.constant(np.broadcast_shapes(a.tolist(), b.tolist()), a.dtype)


@tflite_rule("FILL")
def fill(shape: Static, value: Setting) -> Value:
    return ops.broadcast_to(value.reshape(), shape.tolist())


@tflite_rule("RANGE")
def number_range(start: Static, limit: Static, step: Static) -> Value:
    count = math.ceil((limit.item() - start.item()) / step.item())
    require_table_size(count)
    return ops.constant(start.item() + np.arange(count) * step.item(), start.dtype)


@tflite_rule("TILE")
def tile(x: Value, multiples: Static) -> Value:
    pairs = list(zip(multiples.tolist(), x.shape, strict=True))
    spaced = ops.reshape(x, [n for length in x.shape for n in (1, length)])
    return ops.reshape(ops.broadcast_to(spaced, [n for pair in pairs for n in pair]), [m * n for m, n in pairs])


@tflite_rule("PAD", "PADV2")
def pad(x: Value, widths: Static, fill: Setting | None, *, zero: int) -> Value:
    if fill is None or fill.scalar is not None:
        return ops.pad(x, widths.tolist(), zero if fill is None else fill.scalar.item())
    inside = ops.pad(ops.full(x.shape, True, bool), widths.tolist())
    return ops.where(inside, ops.pad(x, widths.tolist()), fill.reshape())


@tflite_rule("MIRROR_PAD")
def mirror_pad(x: Value, widths: Static, *, mode: int = 0) -> Value:
    for axis, (pair, n) in enumerate(zip(widths.tolist(), x.shape, strict=True)):
        if max(pair) > n:
            raise ShapeError(f"Cannot mirror {max(pair)} cells of an axis of length {n}.")
        x = ops.take(x, ops.constant(np.pad(np.arange(n), pair, "symmetric" if mode else "reflect")), axis)
    return x


@tflite_rule("DILATE")
def dilate(x: Value, dilations: Static, fill: Setting) -> Value:
    axes = zip(x.shape, dilations.tolist(), strict=True)
    region = tuple(range(0, (n - 1) * step + 1, step) for n, step in axes)
    return Assemble(tuple(each.stop for each in region), (region,), contents(fill).item())(x)


@tflite_rule("DEPTH_TO_SPACE")
def depth_to_space(x: Value, *, block_size: int) -> Value:
    n, height, width, _ = x.shape
    blocks = x.reshape(n, height, width, block_size, block_size, -1).transpose(0, 1, 3, 2, 4, 5)
    return blocks.reshape(n, height * block_size, width * block_size, -1)


@tflite_rule("SPACE_TO_DEPTH")
def space_to_depth(x: Value, *, block_size: int) -> Value:
    n, height, width, depth = x.shape
    rows, columns = height // block_size, width // block_size
    blocks = x.reshape(n, rows, block_size, columns, block_size, depth).transpose(0, 1, 3, 2, 4, 5)
    return blocks.reshape(n, rows, columns, -1)


@tflite_rule("SPACE_TO_BATCH_ND")
def space_to_batch(x: Value, block: Static, widths: Static, *, zero: int) -> Value:
    rank = block.size
    x = ops.pad(x, [(0, 0), *widths.tolist(), *[(0, 0)] * (x.ndim - rank - 1)], zero)
    space = [n // k for n, k in zip(x.shape[1:], block.tolist(), strict=False)]
    tiles = x.reshape(x.shape[0], *np.stack([space, block], 1).ravel(), -1)
    order = (*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank + 2, 2))
    return tiles.transpose(*order).reshape(-1, *space, *x.shape[rank + 1 :])


@tflite_rule("BATCH_TO_SPACE_ND")
def batch_to_space(x: Value, block: Static, crops: Static) -> Value:
    rank = block.size
    space, rest = x.shape[1 : rank + 1], x.shape[rank + 1 :]
    tiles = x.reshape(*block.tolist(), -1, *space, math.prod(rest))
    order = (rank, *(at for axis in range(rank) for at in (rank + 1 + axis, axis)), 2 * rank + 1)
    whole = tiles.transpose(*order).reshape(-1, *(block * space).tolist(), *rest)
    return ops.pad(whole, [(0, 0), *(-crops).tolist(), *[(0, 0)] * len(rest)])


@tflite_rule("CONCATENATION")
def concatenation(first: Value, *others: Value, axis: int = 0, fused_activation_function: int = 0) -> Value:
    return fused(ops.concatenate([first, *others], axis), fused_activation_function)


@tflite_rule("PACK")
def pack(*parts: Value, values_count: int, axis: int) -> Value:
    if len(parts) != values_count:
        raise ShapeError(f"It should pack {values_count} tensors, but has {len(parts)}.")
    return ops.stack(parts, axis)


@tflite_rule("UNPACK")
def unpack(x: Value, *, outputs: Sequence[Tensor], num: int, axis: int) -> Values:
    if not x.shape[axis] == num == len(outputs):
        raise ShapeError(f"Cannot unpack axis {axis} of {x.type} into {len(outputs)} tensors.")
    return tuple(ops.moveaxis(x, axis, 0)[at] for at in range(num))


@tflite_rule("SPLIT")
def split(axis: Static, x: Value, *, outputs: Sequence[Tensor], num_splits: int) -> Values:
    if num_splits != len(outputs):
        raise ShapeError(f"It should give {num_splits} tensors, but has {len(outputs)} outputs.")
    return ops.split(x, num_splits, axis.item())


@tflite_rule("SPLIT_V")
def split_v(x: Value, sizes: Static, axis: Static, *, num_splits: int) -> Values:
    rest = x.shape[axis.item()] - sizes[sizes != -1].sum()
    return ops.split(x, np.where(sizes == -1, rest, sizes).reshape(num_splits).tolist(), axis.item())
