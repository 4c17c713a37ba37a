"""A format's own operators as nodes of the graph, so that a writer's rules can mix them with `ops`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.compiler.patterns import unbroadcast
from strop.graph import ops
from strop.graph.control import FLAG
from strop.graph.core import Graph, Input, Node, Primitive, Rule, Value, Values
from strop.graph.movement import broadcast_shapes
from strop.graph.types import Array, DType, TensorType, compact


@dataclass(frozen=True, eq=False)
class Call(Primitive):
    """An operator as the file will have it. It has no meaning here, so it is never folded."""

    operator: str
    types: tuple[TensorType, ...]
    options: Mapping[str, Any]
    multiple = True

    @property
    def title(self) -> str:
        return self.operator

    def apply(self, *inputs: Value) -> Values:
        return Node(self, inputs, self.types).outputs


def call(operator: str, result: TensorType, /, *inputs: Value, **options: Any) -> Value:
    return Call(operator, (result,), options)(*inputs)


def called(x: Value, *operators: str) -> Call | None:
    """The call that gives `x`, if it is to one of `operators`."""
    primitive = x.node.primitive
    return primitive if isinstance(primitive, Call) and primitive.operator in operators else None


def broadcasting(operator: str, dtype: DType, /, *inputs: Value, **options: Any) -> Value:
    """Call an operator that broadcasts by itself, on operands that have not been repeated for it."""
    operands = [bare(x) for x in inputs]
    result = call(operator, TensorType(dtype, broadcast_shapes(*(x.shape for x in operands))), *operands, **options)
    return ops.broadcast_to(result, broadcast_shapes(*(x.shape for x in inputs)))


def bare(x: Value) -> Value:
    """The least that broadcasts to `x`."""
    if x.known is None:
        return unbroadcast(x)
    array = compact(x.known)
    if array.shape == x.shape and array.size > 1:
        return x
    return ops.constant(array.reshape(()) if array.size == 1 else array)


def with_rank(x: Value, rank: int) -> Value:
    return x.reshape(*[1] * (rank - x.ndim), *x.shape)


def along(x: Value, axes: Sequence[int]) -> Value | None:
    """`x` with only `axes` left, if it repeats itself along all the others."""
    least = with_rank(bare(x), x.ndim)
    if any(n > 1 for axis, n in enumerate(least.shape) if axis not in axes):
        return None
    return ops.broadcast_to(least.reshape(*(least.shape[axis] for axis in axes)), [x.shape[axis] for axis in axes])


def without_repeats(array: Array) -> Array:
    """The array with length 1 for each axis along which its bits do not change."""
    array = compact(array)
    for axis, length in enumerate(array.shape):
        lines = np.moveaxis(array, axis, 0)
        if length > 1 and all(line.tobytes() == lines[0].tobytes() for line in lines[1:]):
            array = array.take([0], axis)
    return array


def lower(graph: Graph, rule: Rule) -> Graph:
    """`Graph.rewrite`, with the rule also applied to the nodes that it makes."""

    def again(node: Node, operands: Values) -> Values | None:
        start = Input(FLAG)().node.serial
        made = rule(node, operands)
        if made is None:
            return None
        results = [made] if isinstance(made, Value) else made
        older = _frontier(results, start)
        return Graph(older, results).replay(older, again)

    return graph.rewrite(again)


def _frontier(results: Sequence[Value], start: int) -> list[Value]:
    """The values from before `start` that `results` are made of."""
    seen: dict[Value, None] = {}
    pending = list(results)
    while pending:
        value = pending.pop()
        if value not in seen and value.node.serial > start:
            pending.extend(value.node.inputs)
        seen[value] = None
    return [value for value in seen if value.node.serial < start]
