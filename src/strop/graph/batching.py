"""The batching transform: from a graph for one sample to a graph for many."""

from __future__ import annotations

from collections.abc import Sequence

from strop.graph.core import Graph, Node, Value, Values
from strop.graph.movement import with_batch


def vectorize(graph: Graph, size: int, batched: Sequence[bool], inputs: Sequence[Value]) -> Values:
    """Apply `graph` to each of `size` samples. The `batched` inputs, and all outputs, have a new leading axis."""
    varying = graph.downstream(value for value, has in zip(graph.inputs, batched, strict=True) if has)

    def rule(node: Node, operands: Values) -> Value | Sequence[Value] | None:
        flags = [value in varying for value in node.inputs]
        return node.primitive.batch(size, flags, *operands) if any(flags) else None

    return tuple(with_batch(size, [value in varying for value in graph.outputs], graph.replay(inputs, rule)))
