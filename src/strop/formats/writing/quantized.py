"""A quantised file as float layers between Quantize and Dequantize, the form in which other runtimes take it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from strop.compiler.simplify import simplify
from strop.formats.base import ModelFile
from strop.graph import ops
from strop.graph.core import Graph, Node, Value, Values, Variable
from strop.graph.quantization import Dequantize, FakeQuantize, Quantize, behind_views
from strop.graph.scan import Scan
from strop.graph.types import TensorType

_CODE_TYPES = [np.dtype(name) for name in ("uint8", "int8", "uint16", "int16")]


def between_codes(file: ModelFile, types: Sequence[TensorType]) -> Graph:
    """The graph that trains, on the stored integers instead of the masters, and with the file's own output types.

    The graph that runs is no use here: it spells out one runtime's integer arithmetic.
    """
    quantization = file.quantization
    assert quantization is not None
    graph = file.real_graph(types)
    quantization.settle()
    stored = {each.master: each.grid.dequantize(each.codes.value) for each in quantization.weights.values()}
    live = {grid.live_scale: ops.constant(grid.scale) for grid in quantization.activations}
    replaced: dict[Variable, Value] = stored | live
    rounded = set(stored.values())

    def rule(node: Node, operands: Values) -> Value | Values | None:
        primitive = node.primitive
        if isinstance(primitive, Variable):
            return replaced.get(primitive)
        if isinstance(primitive, Scan):
            return dataclasses.replace(primitive, body=primitive.body.rewrite(rule)).apply(*operands)
        if isinstance(primitive, FakeQuantize):
            return operands[0] if behind_views(operands[0]) in rounded else _through_codes(primitive, *operands)
        return None

    outputs = list(simplify(graph.rewrite(rule)).outputs)
    for at, grid in quantization.outputs.items():
        source = behind_views(outputs[at])
        if isinstance(source.node.primitive, Dequantize) and _is_on(source.node.inputs, grid.quantize(source)):
            (outputs[at],) = Graph([source], [outputs[at]])(source.node.inputs[0])
        else:
            outputs[at] = Quantize(grid.dtype, grid.low, grid.high)(outputs[at], *grid.operands())
    return Graph(graph.inputs, outputs)


def _through_codes(snap: FakeQuantize, x: Value, scale: Value, zero: Value) -> Value | None:
    dtype = next((t for t in _CODE_TYPES if np.iinfo(t).min <= snap.low and snap.high <= np.iinfo(t).max), None)
    if dtype is None or scale.known is None:  # a scale that is measured on each call stays arithmetic
        return None
    return Dequantize()(Quantize(dtype, snap.low, snap.high)(x, scale, zero), scale, zero)


def _is_on(dequantized: Values, wanted: Value) -> bool:
    """Whether these codes, scale and zero point are those that the Quantize of `wanted` would give."""
    pairs = zip(dequantized[1:], wanted.node.inputs[1:], strict=True)
    return dequantized[0].dtype == wanted.dtype and all(a.scalar is not None and a.scalar == b.scalar for a, b in pairs)
