"""Nodes without a gradient. They matter only between a trained weight and the loss."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from strop.compiler.roles import weight_layers
from strop.errors import UnsupportedError
from strop.graph.core import Graph, Variable
from strop.graph.gradient import MissingGradient, linearize
from strop.graph.movement import zeros_like

NAMES_SHOWN = 8


def require_gradients(graph: Graph, trained: Sequence[Variable]) -> None:
    """One error for all the nodes that keep a gradient from reaching `trained`, with a choice that avoids them."""
    if missing := _missing(graph, trained):
        raise UnsupportedError(str(missing), remedy=_way_round(graph))


def _missing(graph: Graph, trained: Sequence[Variable]) -> MissingGradient | None:
    weights = [each.value for each in trained]
    outputs, pull = linearize(Graph(weights, graph.outputs), weights, [True] * len(weights))
    try:
        pull([zeros_like(y) for y in outputs])
    except MissingGradient as missing:
        return missing
    return None


def _way_round(graph: Graph) -> str:
    def by_layer(part: Graph) -> list[tuple[Variable, ...]]:
        return [(*layer.weights, *layer.biases) for layer in weight_layers(part)]

    weights = list(itertools.chain(*by_layer(graph)))
    missing = _missing(graph, weights)
    blocked = set(Graph([], [x for node in (missing.reasons if missing else ()) for x in node.inputs]).variables)
    free = [each.name for each in weights if each not in blocked]
    if not free:
        return "Every weight comes before one of them, so this model can be run but not trained."
    # "last:N" counts the layers of each output apart.
    branches = [by_layer(Graph(graph.inputs, [y]))[::-1] for y in graph.outputs]
    depths = [at for layers in branches for at, layer in enumerate(layers) if not blocked.isdisjoint(layer)]
    if depth := min(depths, default=0):
        choice = "head" if depth == 1 else f"last:{depth}"
        return f"Use train={choice!r}, which avoids them."
    return f"Use train={free[-NAMES_SHOWN:]!r}, which avoids them."
