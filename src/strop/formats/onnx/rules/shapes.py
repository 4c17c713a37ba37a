"""Operators that measure a tensor or rearrange its elements."""

import math
from typing import Literal

import numpy as np

from strop.errors import ShapeError
from strop.formats import limits
from strop.formats.onnx.registry import Ints, Setting, Static, onnx_rule
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.movement import broadcast_shapes
from strop.graph.reduction import resolve_axes
from strop.graph.types import INT64, Array, TensorType, resolve_axis


def listed(array: Array | None) -> list[int] | None:
    """A static input as the attribute that it replaced."""
    return None if array is None else [int(each) for each in array.flat]


@onnx_rule("Shape")
def shape_of(x: TensorType, *, start: int = 0, end: int | None = None) -> Value:
    return ops.constant(x.shape[start:end], INT64)


@onnx_rule("Size")
def size_of(x: TensorType) -> Value:
    return ops.constant(x.size, INT64)


@onnx_rule("Reshape", since=5)
def reshape(x: Value, shape: Static, *, allowzero: int = 0) -> Value:
    return ops.reshape(x, [n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape.tolist())])


@onnx_rule("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.ndim else resolve_axis(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@onnx_rule("Squeeze")
def squeeze(x: Value, *, axes: Ints | None = None) -> Value:
    gone = resolve_axes(axes or [axis for axis, n in enumerate(x.shape) if n == 1], x.ndim)
    if any(x.shape[axis] != 1 for axis in gone):
        raise ShapeError(f"Cannot squeeze the axes {list(gone)} of {x.type}: their lengths must be 1.")
    return ops.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in gone])


@onnx_rule("Squeeze", since=13)
def squeeze_by_input(x: Value, axes: Static | None = None) -> Value:
    return squeeze(x, axes=listed(axes))


@onnx_rule("Unsqueeze")
def unsqueeze(x: Value, *, axes: Ints) -> Value:
    shape = list(x.shape)
    for axis in resolve_axes(axes, x.ndim + len(axes)):
        shape.insert(axis, 1)
    return ops.reshape(x, shape)


@onnx_rule("Unsqueeze", since=13)
def unsqueeze_by_input(x: Value, axes: Static) -> Value:
    return unsqueeze(x, axes=axes.ravel().tolist())


@onnx_rule("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return ops.transpose(x, range(x.ndim)[::-1] if perm is None else perm)


@onnx_rule("Expand", since=8)
def expand(x: Value, shape: Static) -> Value:
    return ops.broadcast_to(x, broadcast_shapes(x.shape, tuple(shape.tolist())))


@onnx_rule("Tile", since=6)
def tile(x: Value, repeats: Static) -> Value:
    pairs = list(zip(repeats.tolist(), x.shape, strict=True))
    limits.require_tensor_size([count * n for count, n in pairs], x.dtype.itemsize)
    spaced = ops.reshape(x, [length for n in x.shape for length in (1, n)])
    repeated = ops.broadcast_to(spaced, [length for pair in pairs for length in pair])
    return ops.reshape(repeated, [count * n for count, n in pairs])


@onnx_rule("Concat", since=4)
def concat(*parts: Value, axis: int) -> Value:
    # Exporters start lists with an empty tensor whose other axes need not match.
    return ops.concatenate([part for part in parts if part.size] or parts, axis)


@onnx_rule("Split", since=2)
def split(x: Value, *, axis: int = 0, split: Ints | None = None, outputs: int) -> Values:
    return ops.split(x, split or outputs, axis)


@onnx_rule("Split", since=13)
def split_by_input(x: Value, lengths: Static | None = None, *, axis: int = 0, outputs: int) -> Values:
    return ops.split(x, listed(lengths) or outputs, axis)


@onnx_rule("Split", since=18)
def split_unevenly(
    x: Value, lengths: Static | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> Values:
    """Without `lengths`, the last part may be shorter than the others."""
    total, count = x.shape[resolve_axis(axis, x.ndim)], num_outputs or outputs
    if count != outputs:
        raise ShapeError(f"It names {outputs} outputs, but num_outputs is {count}.")
    most = -(-total // count)
    return ops.split(x, listed(lengths) or [len(range(total)[at * most :][:most]) for at in range(count)], axis)


@onnx_rule("Slice", since=10)
def strided_slice(
    x: Value, starts: Static, ends: Static, axes: Static | None = None, steps: Static | None = None
) -> Value:
    region = [range(n) for n in x.shape]
    bounds = listed(axes) or range(starts.size), starts.tolist(), ends.tolist(), listed(steps) or [1] * starts.size
    for axis, start, end, step in zip(*bounds, strict=True):
        n = x.shape[resolve_axis(axis, x.ndim)]
        # Unlike Python, ONNX clamps a start before the front to the first element even when going backwards.
        taken = range(n)[max(start, -n) : end : step]
        region[axis] = taken if len(taken) > 1 else range(taken.start, taken.start + len(taken))
    return ops.crop(x, region)


@onnx_rule("Slice")
def slice_by_attributes(x: Value, *, starts: Ints, ends: Ints, axes: Ints = ()) -> Value:
    return strided_slice(x, np.array(starts), np.array(ends), np.array(axes))


PadMode = Literal["constant", "reflect", "edge", "wrap"]


@onnx_rule("Pad", since=11)
def pad(
    x: Value, pads: Static, fill: Setting | None = None, axes: Static | None = None, *, mode: PadMode = "constant"
) -> Value:
    widths = [(0, 0)] * x.ndim
    for axis, (low, high) in zip(listed(axes) or range(x.ndim), pads.reshape(2, -1).T.tolist(), strict=True):
        widths[resolve_axis(axis, x.ndim)] = (low, high)
    if mode != "constant":
        x = ops.pad(x, [(min(low, 0), min(high, 0)) for low, high in widths])
        for axis, (low, high) in enumerate(widths):
            limits.require_table_size(x.shape[axis] + max(low, 0) + max(high, 0))
            sources = np.pad(np.arange(x.shape[axis]), (max(low, 0), max(high, 0)), mode)
            x = ops.take(x, ops.constant(sources), axis)
        return x
    if fill is None or fill.size == 0:
        return ops.pad(x, widths)
    if fill.scalar is not None:
        return ops.pad(x, widths, fill.scalar.item())
    return ops.where(ops.pad(ops.full(x.shape, True, bool), widths), ops.pad(x, widths), fill.reshape())


@onnx_rule("Pad", since=2)
def pad_by_attributes(x: Value, *, pads: Ints, mode: PadMode = "constant", value: float = 0.0) -> Value:
    return pad(x, np.array(pads), ops.constant(value, x.dtype), mode=mode)


@onnx_rule("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@onnx_rule("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(*order).reshape(batch, channels * blocksize**2, rows, columns)
