"""Store each weight once, in the layout that its first reader wants."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from strop.compiler.simplify import simplify
from strop.formats.writing.calls import without_repeats
from strop.graph import ops
from strop.graph.core import Graph, Node, Primitive, Value, Values, Variable
from strop.graph.movement import Reshape, Transpose
from strop.graph.quantization import Dequantize
from strop.graph.types import Array, TensorType, type_of


@dataclass(frozen=True, eq=False)
class Stored(Primitive):
    """A weight as the file will hold it."""

    name: str
    array: Array

    def infer(self) -> TensorType:
        return type_of(self.array)


class Storage:
    """The weights of one file, over all its subgraphs. A tied weight's other readers get views of the one tensor."""

    def __init__(self) -> None:
        self._originals: dict[Variable, Value] = {}  # each variable, as a view of what is stored for it

    def store(self, graph: Graph) -> Graph:
        def rule(node: Node, operands: Values) -> Values | None:
            if not operands or isinstance(node.primitive, Reshape | Transpose):
                return None
            return node.primitive.apply(*map(self._read, operands))

        return simplify(Graph(graph.inputs, map(self._read, graph.rewrite(rule).outputs)))

    def _read(self, x: Value) -> Value:
        views, source = [], x
        while isinstance(source.node.primitive, Reshape | Transpose):
            views.append(source.node)
            (source,) = source.node.inputs
        variable = source.node.primitive
        if not isinstance(variable, Variable):
            return x
        if variable in self._originals:
            return Graph([source], [x])(self._originals[variable])[0]
        stored = original = Stored(variable.name, Graph([], [x]).evaluate()[0])()
        for node in views:
            view, shape = node.primitive, node.inputs[0].shape
            if isinstance(view, Transpose):
                original = ops.transpose(original, np.argsort(view.order).tolist())
            original = ops.reshape(original, shape)
        self._originals[variable] = original
        return stored


def dequantize_last(graph: Graph) -> Graph:
    """Views move onto the codes. Runtimes find an integer kernel only where a Dequantize feeds a layer directly."""

    def rule(node: Node, operands: Values) -> Value | None:
        view = node.primitive
        if not isinstance(view, Reshape | Transpose) or not isinstance(operands[0].node.primitive, Dequantize):
            return None
        codes, *settings = operands[0].node.inputs
        arrays = [each.known for each in settings if each.known is not None]
        if len(arrays) < len(settings):
            return None
        moved = (without_repeats(view.evaluate(np.broadcast_to(each, codes.shape))) for each in arrays)
        return Dequantize()(view(codes), *map(ops.constant, moved))

    return graph.rewrite(rule)
