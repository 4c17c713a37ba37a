"""Weights as the products that read them see them: with a column for each output, however the file lays them out."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from strop.graph.core import Graph, Node, Variable
from strop.graph.elementwise import Cast
from strop.graph.matmul import MatMul
from strop.graph.movement import Reshape, Transpose
from strop.graph.quantization import is_rounding
from strop.graph.types import Array
from strop.graph.window import Conv


class Product(NamedTuple):
    """A dense layer or a convolution, and the views from its stored weight to its second operand."""

    node: Node
    views: tuple[Node, ...]

    def seen(self, stored: Array) -> Array:
        for view in self.views:
            (stored,) = view.evaluate(stored)
        return stored

    def stored(self, seen: Array) -> Array:
        for view in reversed(self.views):
            if isinstance(view.primitive, Transpose):
                seen = seen.transpose(np.argsort(view.primitive.order))
            else:
                seen = seen.reshape(view.inputs[0].shape)
        return seen


def products(graph: Graph) -> dict[Variable, Product]:
    """For each weight that one product reads whole, and that meets the data nowhere else."""
    varying = graph.downstream(graph.inputs)
    uses: Counter[Variable] = Counter()
    found = {}
    for node in graph.nodes:
        if varying.isdisjoint(node.inputs):
            continue
        uses.update(Graph([], [x for x in node.inputs if x not in varying]).variables)
        if isinstance(node.primitive, MatMul | Conv) and node.inputs[1] not in varying:
            source, views = node.inputs[1].node, []
            while isinstance(source.primitive, Reshape | Transpose | Cast) or is_rounding(source):
                views += [source] if source.primitive.is_view else []
                source = source.inputs[0].node
            if isinstance(source.primitive, Variable):
                found[source.primitive] = Product(node, tuple(reversed(views)))
    return {weight: product for weight, product in found.items() if uses[weight] == 1}
