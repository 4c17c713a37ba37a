"""Operations that Strop's graph spells out, but that files have one operator for."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from strop.compiler.patterns import operands_of, product, rounds_to, terms
from strop.formats.writing.resizing import Resize, merged
from strop.graph import ops
from strop.graph.composites import Activation, Clip, Composite
from strop.graph.core import Graph, Node, Value, Values
from strop.graph.elementwise import Elementwise
from strop.graph.reduction import Reduce
from strop.graph.window import Pool, Window


@dataclass(frozen=True)
class Mean(Composite):
    axes: tuple[int, ...]

    def decompose(self, x: Value) -> Value:
        return ops.mean(x, self.axes, keepdims=True)


@dataclass(frozen=True)
class AveragePool(Composite):
    window: Window

    def decompose(self, x: Value) -> Value:
        return ops.average_pool(x, self.window)


@dataclass(frozen=True)
class LeakyRelu(Activation):
    def decompose(self, x: Value, slope: Value) -> Value:
        return ops.where(x < 0, x * slope, x)


@dataclass(frozen=True)
class HardSwish(Activation):
    def decompose(self, x: Value) -> Value:
        return x * ops.clip(x / 6 + 0.5, 0, 1)


def find_idioms(graph: Graph) -> Graph:
    def rule(node: Node, operands: Values) -> Value | None:
        primitive = node.primitive
        if isinstance(primitive, Resize):
            return merged(primitive, *operands)
        if not isinstance(primitive, Elementwise) or node.outputs[0].dtype.kind != "f":
            return None
        if primitive.name == "where":
            return _leaky_relu(*operands)
        if primitive.name == "divide" and (average := _average(*operands)):
            return average
        return _hard_swish(primitive(*operands)) if primitive.name in ("multiply", "divide") else None

    return graph.rewrite(rule)


def _average(total: Value, count: Value) -> Value | None:
    match total.node.primitive, total.node.inputs:
        case Reduce("add", axes), (x,) if count.scalar == math.prod(x.shape[axis] for axis in axes):
            return Mean(axes)(x)
        case Pool("add", window) as pool, (x,) if count.known is not None:
            cells = pool.evaluate(np.ones((1, *x.shape[1:-1], 1), x.dtype))
            return AveragePool(window)(x) if (count.known == cells).all() else None
    return None


def _leaky_relu(condition: Value, first: Value, second: Value) -> Value | None:
    sides = operands_of("less", condition) or operands_of("less_equal", condition)
    for (x, zero), kept, scaled in ((sides, second, first), (sides[::-1], first, second)) if sides else ():
        factors = list(operands_of("multiply", scaled))
        if zero.scalar == 0 and kept is x and x in factors:
            factors.remove(x)
            return LeakyRelu()(x, *factors)
    return None


def _hard_swish(value: Value) -> Value | None:
    """x * clip(x + 3, 0, 6) / 6, wherever the sixth is taken."""
    outer = product(value)
    if len(outer.above) != 2 or outer.below:
        return None
    for x, gate in (outer.above, outer.above[::-1]):
        clip = gate.node.primitive
        if isinstance(clip, Clip) and clip.low == 0 and x.shape == value.shape:
            parts = terms(gate.node.inputs[0], whole=[x])
            line = {(each.above, each.below): each.coefficient / clip.high for each in parts}
            found = outer.coefficient * clip.high, line.get(((x,), ()), 0), line.get(((), ()), 0)
            if len(parts) == 2 and all(map(rounds_to, found, (1, 1 / 6, 0.5), [x] * 3)):
                return HardSwish()(x)
    return None
