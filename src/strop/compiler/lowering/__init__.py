"""Rewrite composites, products and windows as the few things that loop nests can do."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from strop.compiler.lowering import narrow, windows, winograd
from strop.compiler.lowering.primitives import Methods
from strop.compiler.lowering.recurrent import sums_afterwards
from strop.graph import ops
from strop.graph.composites import Composite
from strop.graph.control import Cond, While
from strop.graph.core import Graph, Node, Value, Values
from strop.graph.elementwise import Elementwise
from strop.graph.matmul import MatMul
from strop.graph.ordering import Cumulative
from strop.graph.quantization import Requantize
from strop.graph.recompute import Reread
from strop.graph.reduction import Reduce, neutral
from strop.graph.scan import Results, Scan, scan
from strop.graph.window import Conv, ConvFilterGradient, ConvTranspose, Pool, Unpool


def lower(graph: Graph, methods: Methods) -> Graph:
    return graph.rewrite(lambda node, operands: _lower_node(node, operands, graph, methods))


def _lower_node(node: Node, operands: Values, graph: Graph, methods: Methods) -> Value | Sequence[Value] | None:
    primitive, result = node.primitive, node.outputs[0]
    if operands and all(each.size == 0 for each in node.outputs):
        return [ops.zeros_like(each) for each in node.outputs]
    match primitive:
        case Requantize(twice=True) if methods.fixed_point and (quick := narrow.requantize(node, graph, *operands)):
            return quick
        case Reread():
            return None
        case Composite():
            return lower(Graph(operands, [primitive.decompose(*operands)]), methods).outputs
        case Scan(length=0):
            return [*operands[: primitive.carried], *map(ops.zeros_like, node.outputs[primitive.carried :])]
        case Scan() if later := sums_afterwards(primitive, operands):
            return lower(Graph(operands, later), methods).outputs
        case Scan() | While():
            return dataclasses.replace(primitive, body=lower(primitive.body, methods)).apply(*operands)
        case Cond(then, otherwise):
            return Cond(lower(then, methods), lower(otherwise, methods)).apply(*operands)
        case Cumulative():
            return _cumulative(primitive, *operands)
        case Reduce(combine) if operands[0].size == 0:
            return ops.full(result.shape, neutral(combine, result.dtype), result.dtype)
        case Reduce() if operands[0].shape == result.shape:
            return operands[0]
        case MatMul() | Conv() | ConvTranspose() | ConvFilterGradient():
            if any(each.size == 0 for each in operands):
                return ops.zeros_like(result)
            a, b = operands
            if isinstance(primitive, ConvTranspose) and (apart := windows.by_phases(primitive, a, b)):
                return lower(Graph(operands, [apart]), methods).outputs
            quicker = winograd.product(primitive, a, b, methods) or narrow.product(primitive, a, b, methods)
            return quicker or windows.direct(primitive, a, b)
        case Pool():
            return ops.reshape(windows.pool(primitive, *operands), result.shape)
        case Unpool(pool):
            return ops.reshape(windows.unpool(pool, *operands), result.shape)
    return None


def _cumulative(cumulative: Cumulative, x: Value) -> Value:
    def step(carried: Sequence[Value], sliced: Sequence[Value]) -> Results[Value]:
        total = Elementwise(cumulative.combine)(carried[0], sliced[0])
        return Results([total], [total])

    lines = ops.moveaxis(x, cumulative.axis, 0)
    start = ops.full(lines.shape[1:], neutral(cumulative.combine, x.dtype), x.dtype)
    return ops.moveaxis(scan(step, [start], [lines], reverse=cumulative.reverse).stacked[0], 0, cumulative.axis)
