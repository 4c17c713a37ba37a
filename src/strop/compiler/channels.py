"""Which values of a graph are images, and the order of their axes in each backend's layout."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypeAlias

from strop.compiler.backend import OperandLayout
from strop.graph.core import Graph, Node, Value
from strop.graph.movement import Broadcast, Reshape, Transpose
from strop.graph.window import Conv, ConvFilterGradient, ConvTranspose, Pool, Unpool

# For each axis that is longer than 1, its place in (samples, rows, columns, ..., channels).
Roles: TypeAlias = Mapping[int, float]
_CHANNELS = math.inf


def slides_a_window(node: Node) -> bool:
    """Only these care where the channels are."""
    return isinstance(node.primitive, Conv | ConvTranspose | ConvFilterGradient | Pool | Unpool)


def find_images(graph: Graph) -> dict[Value, Roles]:
    """What windows give, and all that is made from it and keeps its axes."""
    images: dict[Value, Roles] = {}
    for node in graph.nodes:
        primitive, y = node.primitive, node.outputs[0]
        x = next((x for x in node.inputs if x in images), None)
        if slides_a_window(node):
            if not isinstance(primitive, ConvFilterGradient):
                images[y] = {axis: _CHANNELS if axis == y.ndim - 1 else axis for axis in _long_axes(y)}
        elif x is None or primitive.multiple or isinstance(primitive, Broadcast):
            continue
        elif isinstance(primitive, Transpose):
            images[y] = {axis: images[x][primitive.order[axis]] for axis in _long_axes(y)}
        elif isinstance(primitive, Reshape):
            if [n for n in x.shape if n != 1] == [n for n in y.shape if n != 1]:
                images[y] = {new: images[x][old] for new, old in zip(_long_axes(y), _long_axes(x), strict=True)}
        elif x.ndim == y.ndim and set(_long_axes(y)) <= images[x].keys():
            images[y] = {axis: images[x][axis] for axis in _long_axes(y)}
    return images


def axis_order(value: Value, roles: Roles | None, layout: OperandLayout) -> tuple[int, ...]:
    """The axes, outermost first. Those of length 1 stay put, so that layouts that do not differ compare equal."""
    if roles is None:
        return tuple(range(value.ndim))
    first = layout == "channels_first"
    moved = iter(sorted(roles, key=lambda axis: 0.5 if first and roles[axis] == _CHANNELS else roles[axis]))
    return tuple(next(moved) if axis in roles else axis for axis in range(value.ndim))


def _long_axes(value: Value) -> list[int]:
    return [axis for axis, length in enumerate(value.shape) if length != 1]
