"""LoRA: a frozen layer gains a product of two thin matrices, which is added into its weight when that is next used."""

from __future__ import annotations

import math
import zlib
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from strop.errors import StropError
from strop.graph import ops
from strop.graph.core import Graph, Node, Value, Values, Variable
from strop.graph.window import Conv
from strop.training.products import Product, products
from strop.training.snapshots import Snapshot


@dataclass
class Adapter:
    down: Variable  # the layer itself with `rank` outputs
    up: Variable  # from those to the layer's outputs; it starts at zero, so the model starts as it was
    product: Product


class Adapters:
    """Training programs read a layer's own weight and its adapter. Everyone else reads the two merged."""

    def __init__(self, weights: Collection[Variable], rank: int) -> None:
        self._weights, self._rank = set(weights), rank
        self.of: dict[Variable, Adapter] = {}
        self._base: Snapshot | None = None  # the weights before merging
        self._merged: dict[Variable, int] = {}  # their versions after it

    def apply(self, graph: Graph) -> Graph:
        """`graph` with an adapter beside each dense layer and each convolution that is not grouped."""
        adapters = {}
        for weight, product in products(graph).items():
            layer, shape = product.node.primitive, product.node.inputs[1].shape
            plain = layer.groups == 1 if isinstance(layer, Conv) else math.prod(shape[:-2]) == 1
            if plain and weight in self._weights:
                adapters[product.node] = self.of.get(weight) or self.of.setdefault(weight, self._new(weight, product))
        if not adapters:
            raise StropError("LoRA finds no dense layer or convolution to adapt.", remedy="Use train='all'.")

        def rule(node: Node, operands: Values) -> Value | None:
            if (adapter := adapters.get(node)) is None:
                return None
            x, weight = operands
            down = adapter.down.value.reshape(*weight.shape[:-1], adapter.up.value.shape[0])
            return node.primitive(x, weight) + ops.matmul(node.primitive(x, down), adapter.up.value)

        return graph.rewrite(rule)

    def _new(self, weight: Variable, product: Product) -> Adapter:
        operand = product.node.inputs[1]
        *inner, width = operand.shape
        rank, bound = min(self._rank, math.prod(inner), width), 1 / math.sqrt(math.prod(inner))
        down = np.random.default_rng(zlib.crc32(weight.name.encode())).uniform(-bound, bound, (math.prod(inner), rank))
        up = np.zeros((rank, width), operand.dtype)
        return Adapter(
            Variable(f"{weight.name}/down", down.astype(up.dtype)), Variable(f"{weight.name}/up", up), product
        )

    def merge(self) -> None:
        self._base = Snapshot(self.of)
        for weight, adapter in self.of.items():
            change = (adapter.down.evaluate() @ adapter.up.evaluate()).reshape(adapter.product.node.inputs[1].shape)
            weight.assign(weight.evaluate() + adapter.product.stored(change))
        self._merged = {weight: weight.version for weight in self.of}

    def part(self) -> None:
        """Undo `merge` exactly. A weight that was set since then stays, and its adapter starts again."""
        if self._base is not None:
            for weight, base in self._base.items():
                if weight.version == self._merged[weight]:
                    weight.assign(base)
                else:
                    self.of[weight].up.assign(np.zeros(()))
            self._base = None
