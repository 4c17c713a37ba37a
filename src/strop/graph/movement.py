"""Operations that rearrange elements and compute nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.errors import ShapeError
from strop.graph.core import Constant, Gradients, Primitive, Value, Values
from strop.graph.types import FLOAT32, Array, Shape, TensorType, replace_axis, resolve_axis

# The positions taken along each axis.
Region = tuple[range, ...]


def as_slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0) for r in region)


def whole(shape: Shape) -> Region:
    return tuple(map(range, shape))


def _require_inside(region: Region, shape: Shape) -> None:
    if len(region) != len(shape) or any(r and not (0 <= r[0] < n and 0 <= r[-1] < n) for r, n in zip(region, shape)):  # noqa: B905
        raise ShapeError(f"The region {list(region)} does not lie inside the shape {list(shape)}.")


@dataclass(frozen=True)
class Reshape(Primitive):
    shape: Shape
    is_view = True

    def infer(self, x: TensorType) -> TensorType:
        if math.prod(self.shape) != x.size or min(self.shape, default=0) < 0:
            raise ShapeError(f"Cannot reshape {list(x.shape)} ({x.size} elements) to {list(self.shape)}.")
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def gradient(self, upstream: Value, result: Value, x: Value) -> Gradients:
        return (reshape(upstream, x.shape),)

    def batch(self, size: int, batched: Sequence[bool], x: Value) -> Value:
        return reshape(x, (size, *self.shape))


@dataclass(frozen=True)
class Transpose(Primitive):
    order: tuple[int, ...]
    is_view = True

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.order) != list(range(len(x.shape))):
            raise ShapeError(f"{list(self.order)} is not an order of the axes of {x}.")
        return x.with_shape([x.shape[axis] for axis in self.order])

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)

    def gradient(self, upstream: Value, result: Value, x: Value) -> Gradients:
        return (transpose(upstream, [self.order.index(axis) for axis in range(x.ndim)]),)

    def batch(self, size: int, batched: Sequence[bool], x: Value) -> Value:
        return transpose(x, (0, *(axis + 1 for axis in self.order)))

    def carry_axis(self, operand: int, axis: int, types: Sequence[TensorType]) -> int:
        return self.order.index(axis)


@dataclass(frozen=True)
class Broadcast(Primitive):
    """Repeat along new leading axes and axes of length 1, as NumPy does."""

    shape: Shape
    is_view = True

    def infer(self, x: TensorType) -> TensorType:
        if broadcast_shapes(x.shape, self.shape) != self.shape:
            raise ShapeError(f"Cannot broadcast {list(x.shape)} to {list(self.shape)}.")
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)

    def gradient(self, upstream: Value, result: Value, x: Value) -> Gradients:
        from strop.graph.reduction import sum  # each is the other's gradient

        padded = (1,) * (result.ndim - x.ndim) + x.shape
        return (reshape(sum(upstream, [axis for axis, n in enumerate(padded) if n != self.shape[axis]]), x.shape),)

    def batch(self, size: int, batched: Sequence[bool], x: Value) -> Value:
        new_axes = (1,) * (len(self.shape) + 1 - x.ndim)
        return broadcast_to(reshape(x, (size, *new_axes, *x.shape[1:])), (size, *self.shape))

    def carry_axis(self, operand: int, axis: int, types: Sequence[TensorType]) -> int:
        return axis + len(self.shape) - len(types[0].shape)


@dataclass(frozen=True)
class Slice(Primitive):
    region: Region
    is_view = True

    def infer(self, x: TensorType) -> TensorType:
        _require_inside(self.region, x.shape)
        return x.with_shape([len(positions) for positions in self.region])

    def evaluate(self, x: Array) -> Array:
        return x[as_slices(self.region)]

    def gradient(self, upstream: Value, result: Value, x: Value) -> Gradients:
        return (Assemble(x.shape, (self.region,))(upstream),)

    def batch(self, size: int, batched: Sequence[bool], x: Value) -> Value:
        return Slice((range(size), *self.region))(x)

    def carry_axis(self, operand: int, axis: int, types: Sequence[TensorType]) -> int | None:
        return axis if self.region[axis] == range(types[0].shape[axis]) else None


@dataclass(frozen=True)
class Assemble(Primitive):
    """Place each operand in its own region of a new tensor, and `fill` elsewhere. Pad and concatenate are this."""

    shape: Shape
    regions: tuple[Region, ...]  # they never overlap
    fill: float = 0

    def infer(self, *parts: TensorType) -> TensorType:
        for part, region in zip(parts, self.regions, strict=True):
            _require_inside(region, self.shape)
            if part != parts[0].with_shape([len(positions) for positions in region]):
                raise ShapeError(f"Cannot join {' and '.join(map(str, parts))} into the shape {list(self.shape)}.")
        return parts[0].with_shape(self.shape)

    def evaluate(self, *parts: Array) -> Array:
        result = np.full(self.shape, self.fill, parts[0].dtype)
        for part, region in zip(parts, self.regions, strict=True):
            result[as_slices(region)] = part
        return result

    def gradient(self, upstream: Value, result: Value, *parts: Value) -> Gradients:
        return [crop(upstream, region) for region in self.regions]

    def batch(self, size: int, batched: Sequence[bool], *parts: Value) -> Value:
        regions = tuple((range(size), *region) for region in self.regions)
        return Assemble((size, *self.shape), regions, self.fill)(*with_batch(size, batched, parts))

    def carry_axis(self, operand: int, axis: int, types: Sequence[TensorType]) -> int | None:
        return axis if all(region[axis] == range(self.shape[axis]) for region in self.regions) else None


def full(shape: Sequence[int], fill: float, dtype: Any = FLOAT32) -> Value:
    return broadcast_to(Constant(np.array(fill, dtype))(), shape)


def zeros_like(x: Value) -> Value:
    return full(x.shape, 0, x.dtype)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """One length may be -1."""
    shape = tuple(map(int, shape))
    rest = -math.prod(shape)
    if shape.count(-1) == 1 and rest > 0 and x.size % rest == 0:
        shape = replace_axis(shape, shape.index(-1), x.size // rest)
    return x if shape == x.shape else Reshape(shape)(x)


def expand_dims(x: Value, axis: int) -> Value:
    axis = resolve_axis(axis, x.ndim + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def transpose(x: Value, order: Sequence[int]) -> Value:
    order = tuple(resolve_axis(axis, x.ndim) for axis in order)
    return x if order == tuple(range(x.ndim)) else Transpose(order)(x)


def moveaxis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.ndim))
    order.insert(resolve_axis(destination, x.ndim), order.pop(resolve_axis(source, x.ndim)))
    return transpose(x, order)


def broadcast_shapes(*shapes: Shape) -> Shape:
    if len(set(shapes) - {()}) <= 1:
        return max(shapes)
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"The shapes {' and '.join(str(list(each)) for each in shapes)} do not broadcast.") from None


def broadcast_to(x: Value, shape: Sequence[int]) -> Value:
    shape = tuple(map(int, shape))
    if shape == x.shape:
        return x
    if min(shape, default=0) < 0:
        raise ShapeError(f"The shape {list(shape)} has a negative length.")
    return Broadcast(shape)(x)


def with_batch(size: int, batched: Sequence[bool], inputs: Sequence[Value]) -> list[Value]:
    """The inputs, each with a leading batch axis."""
    return [x if has else broadcast_to(x, (size, *x.shape)) for x, has in zip(inputs, batched, strict=True)]


def crop(x: Value, region: Sequence[range]) -> Value:
    return x if tuple(region) == whole(x.shape) else Slice(tuple(region))(x)


def index(x: Value, key: Any) -> Value:
    """NumPy's basic indexing: integers, slices, None and one ellipsis."""
    keys = list(key) if isinstance(key, tuple) else [key]
    at = keys.index(...) if ... in keys else len(keys)
    spare = x.ndim - sum(each is not None and each is not ... for each in keys)
    if spare < 0:
        raise ShapeError(f"Too many indices for {x.type}.")
    keys[at : at + 1] = [slice(None)] * spare
    region: list[range] = []
    shape = []
    for each in keys:
        if each is None:
            shape.append(1)
        elif isinstance(each, slice):
            region.append(range(x.shape[len(region)])[each])
            shape.append(len(region[-1]))
        else:
            position = each + x.shape[len(region)] if each < 0 else each
            region.append(range(position, position + 1))
    return reshape(crop(x, region), shape)


def split(x: Value, parts: int | Sequence[int], axis: int = 0) -> Values:
    """Cut along `axis` into a number of equal parts, or parts of the given lengths."""
    axis = resolve_axis(axis, x.ndim)
    lengths = [x.shape[axis] // parts] * parts if isinstance(parts, int) else parts
    if sum(lengths) != x.shape[axis] or min(lengths) < 0:
        raise ShapeError(f"Cannot split axis {axis} of {x.type} into {parts}.")
    return tuple(crop(x, region) for region in _side_by_side(x.shape, lengths, axis))


def concatenate(parts: Sequence[Value], axis: int = 0) -> Value:
    if len(parts) == 1:
        return parts[0]
    axis = resolve_axis(axis, min(part.ndim for part in parts))
    lengths = [part.shape[axis] for part in parts]
    shape = replace_axis(parts[0].shape, axis, sum(lengths))
    return Assemble(shape, _side_by_side(shape, lengths, axis))(*parts)


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    return concatenate([expand_dims(part, axis) for part in parts], axis)


def _side_by_side(shape: Shape, lengths: Sequence[int], axis: int) -> tuple[Region, ...]:
    before, after = whole(shape[:axis]), whole(shape[axis + 1 :])
    bounds = itertools.pairwise(itertools.accumulate(map(int, lengths), initial=0))
    return tuple((*before, range(start, stop), *after) for start, stop in bounds)


def pad(x: Value, widths: Sequence[tuple[int, int]], fill: float = 0) -> Value:
    """Add (before, after) cells to each axis. A negative width removes cells."""
    if len(widths) != x.ndim:
        raise ShapeError(f"Cannot pad {x.type} with widths for {len(widths)} axes.")
    axes = [(n, int(low), int(n + low + high)) for n, (low, high) in zip(x.shape, widths, strict=True)]
    shape = tuple(length for _, _, length in axes)
    if min(shape, default=0) < 0:
        raise ShapeError(f"The widths {list(widths)} remove more cells than {x.type} has.")
    region = tuple(range(max(low, 0), min(low + n, length)) for n, low, length in axes)
    if not all(region):
        return full(shape, fill, x.dtype)
    x = crop(x, [range(kept.start - low, kept.stop - low) for kept, (_, low, _) in zip(region, axes, strict=True)])
    return x if shape == x.shape else Assemble(shape, (region,), fill)(x)
