"""Gradients in less memory: keep only what passes between segments of a graph, and run each again on the way back."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strop.graph.composites import Activation
from strop.graph.core import Graph, Node, Value, Values, Variable
from strop.graph.gradient import linearize, or_zeros, value_and_gradients
from strop.graph.movement import full


@dataclass(frozen=True, eq=False)
class Reread(Activation):
    """Its operand, as a value that no pass takes for the same. What is computed from it is computed again."""

    def decompose(self, x: Value) -> Value:
        return x


def in_segments(count: int, loss: Value, parameters: Sequence[Value], *also: Value) -> tuple[Values, Values]:
    """What `value_and_gradients` gives, with the activations of only one of `count` segments held at a time."""
    if count == 1:
        return value_and_gradients(loss, parameters, *also)
    graph = Graph(parameters, [loss, *also])
    active = graph.downstream(parameters)
    varying = graph.downstream(x for node in graph.nodes if _is_data(node) for x in node.outputs)
    varying.add(loss)
    nodes = [
        node
        for node in graph.nodes
        if node.inputs and node.outputs[0] in active and not varying.isdisjoint(node.outputs)
    ]
    gradients = {loss: full(loss.shape, 1, loss.dtype)}
    for segment in reversed(_cut(nodes, graph, count)):
        outputs = [x for node in segment for x in node.outputs if x in gradients]
        # What depends on weights alone, such as a transpose, is part of every segment that reads it.
        inside = set(segment)
        passed = dict.fromkeys(x for node in segment for x in node.inputs if x in varying and x.node not in inside)
        part = Graph([*parameters, *passed], outputs)
        wanted = [x in active and x.dtype.kind == "f" for x in part.inputs]
        _, pull = linearize(part, [*parameters, *(Reread()(x) for x in passed)], wanted)
        for x, share in zip(part.inputs, pull([gradients.pop(x) for x in outputs]), strict=True):
            if share is not None:
                gradients[x] = gradients[x] + share if x in gradients else share
    return graph.outputs, tuple(or_zeros([gradients.get(x) for x in parameters], parameters))


def _is_data(node: Node) -> bool:
    return not node.inputs and node.outputs[0].known is None and not isinstance(node.primitive, Variable)


def _cut(nodes: list[Node], graph: Graph, count: int) -> list[list[Node]]:
    """Runs that compute about as many bytes each, cut where few bytes cross."""
    place = {node: at for at, node in enumerate(nodes)}
    made, crossing = np.zeros(len(nodes)), np.zeros(len(nodes) + 1)
    for at, node in enumerate(nodes):
        for x in node.outputs:
            made[at] += x.type.nbytes * (not node.primitive.is_view)
            crossing[at + 1 : max((place.get(reader, at) for reader in graph.readers[x]), default=at) + 1] += (
                x.type.nbytes
            )
    shares = np.concatenate([[0], made.cumsum() / max(made.sum(), 1) * count])
    cuts = {0, len(nodes)}
    for goal in range(1, count):
        near = np.flatnonzero(abs(shares - goal) < 0.4)
        cuts.update(sorted(near.tolist(), key=lambda at: (crossing[at], abs(shares[at] - goal)))[:1])
    return [nodes[start:stop] for start, stop in itertools.pairwise(sorted(cuts))]
