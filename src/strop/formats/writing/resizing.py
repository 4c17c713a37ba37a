"""Find the resizing of pictures among lookups and weighted sums.

As an operator it is faster, and its tables of weights cannot be taken for something to train.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from strop.compiler.patterns import operands_of
from strop.formats.common.resize import Filter, pick_nearest
from strop.formats.writing.calls import along
from strop.graph.composites import Composite
from strop.graph.core import Graph, Node, Value, Values
from strop.graph.indexing import Gather
from strop.graph.movement import Broadcast, Reshape
from strop.graph.types import Array

# "repeat" is the nearest neighbour by a whole factor. The others are linear, and have ONNX's names for where they look.
Sampling: TypeAlias = Literal["repeat", "half_pixel", "align_corners", "asymmetric"]
_LINEAR: tuple[Sampling, ...] = ("half_pixel", "align_corners", "asymmetric")


@dataclass(frozen=True)
class Resize(Composite):
    lengths: tuple[tuple[int, int], ...]  # each axis in order, with its new length
    sampling: Sampling

    @property
    def axes(self) -> list[int]:
        return [axis for axis, _ in self.lengths]

    def decompose(self, x: Value) -> Value:
        for axis, length in self.lengths:
            sources = _sources(self.sampling, x.shape[axis], length)
            if self.sampling == "repeat":
                x = pick_nearest(x, axis, sources, "floor")
            else:
                x = Filter(None, antialias=False, exclude_outside=False).apply(x, axis, sources, 1)
        return x


def _sources(sampling: Sampling, old: int, new: int) -> Array:
    if sampling == "align_corners":
        return np.linspace(0, old - 1, new)
    shift = 0.5 * (sampling == "half_pixel")
    return np.asarray(np.clip((np.arange(new) + shift) * old / new - shift, 0, old - 1))


def find_resizing(graph: Graph) -> Graph:
    def rule(node: Node, operands: Values) -> Value | None:
        y = node.outputs[0]
        if y.dtype.kind != "f" or y.ndim < 4:
            return None
        if isinstance(node.primitive, Reshape):
            return _repetition(operands[0], node.primitive)
        return _interpolation(*operands) if operands_of("add", y) else None

    return graph.rewrite(rule)


def merged(resize: Resize, x: Value) -> Value | None:
    """One resize for both axes."""
    inner = x.node.primitive
    if not isinstance(inner, Resize) or inner.sampling != resize.sampling or set(inner.axes) & set(resize.axes):
        return None
    return Resize(tuple(sorted(inner.lengths + resize.lengths)), resize.sampling)(*x.node.inputs)


def _repetition(wide: Value, reshape: Reshape) -> Value | None:
    if not isinstance(wide.node.primitive, Broadcast) or (x := wide.node.inputs[0]).ndim != wide.ndim:
        return None
    grown = [axis for axis in range(x.ndim) if x.shape[axis] != wide.shape[axis]]
    if len(grown) != 1 or (at := grown[0]) < 2 or x.shape[at - 1] == 1:
        return None
    length = x.shape[at - 1] * wide.shape[at]
    if length not in reshape.shape:
        return None
    return reshape(Resize(((at - 1, length),), "repeat")(x.reshape(*x.shape[:at], *x.shape[at + 1 :])))


def _tap(term: Value) -> tuple[Value, int, Array, Array] | None:
    """The table, axis, positions and weights, if `term` is a lookup along one axis times constants along it."""
    factors = operands_of("multiply", term)
    if not factors or not isinstance(gather := factors[0].node.primitive, Gather):
        return None
    table, indices = factors[0].node.inputs
    positions, weights = (x.known if (x := along(each, [gather.axis])) else None for each in (indices, factors[1]))
    return None if positions is None or weights is None else (table, gather.axis, positions, weights)


def _interpolation(first: Value, second: Value) -> Value | None:
    if (one := _tap(first)) is None or (other := _tap(second)) is None or one[:2] != other[:2]:
        return None
    (x, axis, low, rest), (_, _, high, share) = one, other
    if not (
        np.isin(high - low, (0, 1)).all() and np.allclose(rest + share, 1) and 0 <= share.min() <= share.max() <= 1
    ):
        return None
    for sampling in _LINEAR:
        # Runtimes compute the positions in float32, and so may the file's reader have.
        if np.allclose(low + (high - low) * share, _sources(sampling, x.shape[axis], len(low)), rtol=3e-7, atol=1e-6):
            result = Resize(((axis, len(low)),), sampling)(x)
            return result if result.shape == first.shape else None
    return None
