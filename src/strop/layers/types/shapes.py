"""Layers that move elements about."""

import math
from typing import Annotated

from strop.errors import ShapeError
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.types import INT32, Shape
from strop.layers.context import Layer
from strop.layers.properties import Axes, Axis, Count, shape
from strop.layers.registry import register_layer


@register_layer("identity", keys=())
def identity(layer: Layer, x: Value, *others: Value) -> Values:
    return x, *others


@register_layer("activation", keys=())
def activation(layer: Layer, x: Value) -> Value:
    """Any layer can have an `activation`; this one has nothing else."""
    return x


@register_layer("multiout", keys=())
def multiout(layer: Layer, x: Value) -> Values:
    return (x,) * layer.wanted


@register_layer("flatten", keys=())
def flatten(
    layer: Layer, x: Value, *, start_dimension: Axis = 1, end_dimension: Axis = 3, target_shape: str = ""
) -> Value:
    """`target_shape` follows from the other keys, and is accepted so that a file which records it opens."""
    if start_dimension > end_dimension:
        raise ShapeError(f"Key 'start_dimension': {start_dimension} is after end_dimension, {end_dimension}.")
    ones = [1] * (end_dimension - start_dimension)
    return x.reshape(*x.shape[:start_dimension], *ones, -1, *x.shape[end_dimension + 1 :])


def _target_shape(text: str) -> Shape:
    """One field may be -1."""
    fields = text.split(":")
    checked = shape(":".join("1" if each == "-1" else each for each in fields))
    return tuple(-1 if each == "-1" else n for each, n in zip([""] * (4 - len(fields)) + fields, checked, strict=True))


@register_layer("reshape", keys=())
def reshape(layer: Layer, x: Value, *, target_shape: Annotated[Shape, _target_shape]) -> Value:
    size, target = math.prod(x.shape[1:]), target_shape[1:]
    known = abs(math.prod(target))
    if target.count(-1) > 1 or (size % known if -1 in target else size != known):
        raise ShapeError(f"Key 'target_shape': A sample's {size} values do not fill {':'.join(map(str, target))}.")
    return x.reshape(x.shape[0], *target)


@register_layer("permute", keys=())
def permute(layer: Layer, x: Value, *, direction: Axes) -> Value:
    if sorted(direction) != [1, 2, 3]:
        raise ShapeError("Key 'direction': It must be 1, 2 and 3 in some order.")
    return x.transpose(0, *direction)


@register_layer("concat", keys=())
def concat(layer: Layer, x: Value, *others: Value, axis: Axis | None = None) -> Value:
    return ops.concatenate([x, *others], axis or (3 if x.shape[1] > 1 else 1))


@register_layer("split", keys=())
def split(layer: Layer, x: Value, *, axis: Axis, split_number: Count | None = None) -> Values:
    parts = split_number or x.shape[axis]
    if x.shape[axis] % parts:
        raise ShapeError(f"Key 'split_number': {parts} does not divide the axis's length, {x.shape[axis]}.")
    return ops.split(x, parts, axis)


@register_layer("slice", keys=())
def part(layer: Layer, x: Value, *, axis: Axis, start_index: Count, end_index: Count) -> Value:
    """The indices count from 1, and the end is left out."""
    if not start_index < end_index <= x.shape[axis] + 1:
        raise ShapeError(f"Key 'end_index': It must be above start_index, and at most {x.shape[axis] + 1}.")
    return x[*[slice(None)] * axis, start_index - 1 : end_index - 1]


@register_layer("gather", keys=())
def gather(layer: Layer, x: Value, indices: Value, *, axis: Axis) -> Value:
    return ops.take_along_axis(x, indices.astype(INT32), axis)


@register_layer("channel_shuffle", keys=())
def channel_shuffle(layer: Layer, x: Value, *, split_number: Count) -> Value:
    if x.shape[1] % split_number:
        raise ShapeError(f"Key 'split_number': {split_number} does not divide the {x.shape[1]} channels.")
    return x.reshape(x.shape[0], split_number, -1, *x.shape[2:]).transpose(0, 2, 1, 3, 4).reshape(*x.shape)
