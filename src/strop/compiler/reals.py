"""The graph that a quantised model trains with: the same values, held in floats so that gradients can pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from strop.graph import ops
from strop.graph.core import Graph, Node, Value, Values, trace
from strop.graph.elementwise import Cast
from strop.graph.quantization import Dequantize, FakeQuantize, Measured, Quantize, is_rounding
from strop.graph.scan import Scan
from strop.graph.types import FLOAT32, TensorType


def use_reals(graph: Graph) -> Graph:
    """Codes become floats. Whatever a file does to them, from reshaping to multiplying, then has a gradient."""
    return graph.rewrite(_Floating(graph))


def without_rounding(graph: Graph) -> Graph:
    """The float model that `graph` stands for. Its codes, if it has any, pass only through views."""

    def rule(node: Node, operands: Values) -> Value | None:
        result = node.outputs[0]
        if isinstance(node.primitive, Measured):
            return ops.full(result.shape, 1, result.dtype)
        if isinstance(node.primitive, Quantize):
            return operands[0]
        return operands[0].astype(result.dtype) if is_rounding(node) else None

    return graph.rewrite(rule)


class _Floating:
    def __init__(self, graph: Graph) -> None:
        self._data = graph.downstream(graph.inputs)
        self._codes: set[Value] = set()  # what is dequantised, and all of its own type that it is made from
        for node in reversed(graph.nodes):
            if isinstance(node.primitive, Dequantize):
                self._codes.add(node.inputs[0])
            elif node.outputs[0] in self._codes:
                self._codes.update(x for x in node.inputs if x.dtype == node.outputs[0].dtype)
        self._origins: dict[Value, tuple[Value, Values]] = {}  # for codes: their real values, and scale and zero

    def __call__(self, node: Node, operands: Values) -> Value | Values | None:
        primitive = node.primitive
        if isinstance(primitive, Quantize):
            x, scale, zero = operands
            if primitive.dtype.itemsize >= 4:  # a bias: its steps are too fine to matter, and its scale follows others
                real, settings = x, operands[:0]
            else:
                real = FakeQuantize(primitive.low, primitive.high, node.inputs[0] in self._data)(*operands)
                settings = operands[1:]
            codes = (real / scale + zero).astype(FLOAT32)
            self._origins[codes] = real, settings
            return codes
        if isinstance(primitive, Dequantize):
            return self._dequantized(*operands)
        if isinstance(primitive, Scan):
            return _scan(primitive, operands)
        if isinstance(primitive, Cast) and node.outputs[0] in self._codes and node.inputs[0].dtype.kind == "f":
            (x,) = operands  # codes that went through floats, as in a linear resize
            return x + ops.stop_gradient(primitive(x).astype(x.dtype) - x)
        floated = {old.dtype for new, old in zip(operands, node.inputs, strict=True) if new.dtype != old.dtype}
        if not floated:
            return None
        if isinstance(primitive, Cast):
            # NumPy does not count the 4-bit types among its integers.
            return operands[0] if "int" in primitive.dtype.name else operands[0].astype(primitive.dtype)
        return primitive.apply(*(x.astype(FLOAT32) if x.dtype in floated else x for x in operands))

    def _dequantized(self, codes: Value, *settings: Value) -> Value:
        source, dtype = codes, settings[0].dtype if settings[0].dtype.kind == "f" else FLOAT32
        while source not in self._origins and source.node.primitive.is_view:
            (source,) = source.node.inputs
        if source in self._origins:
            real, made_with = self._origins[source]
            if all(map(_same, made_with, settings)):
                return Graph([source], [codes])(real)[0].astype(dtype)
        scale, zero = (each.astype(dtype) for each in settings)
        return (codes.astype(dtype) - zero) * scale


def _same(a: Value, b: Value) -> bool:
    if a.known is not None and b.known is not None:
        return np.array_equal(a.known.ravel(), b.known.ravel())
    return _root(a) is _root(b)


def _root(x: Value) -> Value:
    while x.node.primitive.title in ("Reshape", "Cast", "stop_gradient"):
        (x,) = x.node.inputs
    return x


def _scan(scan: Scan, operands: Values) -> Values:
    def body(*inputs: Value) -> Sequence[Value]:
        outputs = scan.body.replay(inputs, _Floating(scan.body))
        carried = [y.astype(x.dtype) for x, y in zip(inputs[: scan.carried], outputs, strict=False)]
        return [*carried, *outputs[scan.carried :]]

    types = [TensorType(x.dtype, inner.shape) for x, inner in zip(operands, scan.body.inputs, strict=True)]
    return dataclasses.replace(scan, body=trace(body, types)).apply(*operands)
