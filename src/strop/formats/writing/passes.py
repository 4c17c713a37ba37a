"""The passes from any graph to one of calls, stored tensors, branches and loops."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from strop.compiler.simplify import simplify
from strop.errors import UnsupportedError
from strop.formats.writing.calls import Call, lower, without_repeats
from strop.formats.writing.dilation import find_dilation
from strop.formats.writing.idioms import find_idioms
from strop.formats.writing.layout import cancel_transposes
from strop.formats.writing.resizing import find_resizing
from strop.formats.writing.weights import Storage, Stored, dequantize_last
from strop.graph import ops
from strop.graph.control import Cond, While
from strop.graph.core import Constant, Graph, Input, Node, Rule, Value, Values, Variable, trace
from strop.graph.elementwise import Elementwise
from strop.graph.movement import Assemble
from strop.graph.quantization import Dequantize
from strop.graph.scan import Scan
from strop.graph.types import compact

# Protobuf and FlatBuffers both hold less than 2 GiB. The margin is for what describes the graph.
MOST_BYTES_INSIDE = (1 << 31) - (1 << 26)


class Target(NamedTuple):
    """A format's rules, in the order of their use. What they leave of branches and loops is written as subgraphs."""

    name: str
    layers: Rule  # for operators that want their operands in some layout
    fuse: Callable[[Node, Value, Values], Value | None]  # joins a node to an operand that nothing else reads
    operators: Rule  # for all else but views
    views: Rule


def prepare(graph: Graph, target: Target, storage: Storage) -> Graph:
    """Bodies are left as they are, for the writer to prepare when it comes to them."""
    graph = simplify(lower(trace(graph, [x.type for x in graph.inputs]), _tidy))
    graph = find_idioms(simplify(cancel_transposes(find_resizing(find_dilation(graph)))))
    graph = simplify(cancel_transposes(lower(graph, target.layers)))
    graph = simplify(dequantize_last(_fused(graph, target)))
    graph = lower(storage.store(simplify(lower(graph, target.operators))), target.views)
    for node in graph.nodes:
        if not isinstance(node.primitive, Call | Stored | Constant | Scan | Cond | While):
            raise unwritable(node, target.name, f"it has no operator for {node.primitive.title}")
    return graph


def unwritable(node: Node, format_name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"Cannot write node {node} as {format_name}: {reason}.", remedy="Keep the model in its own format."
    )


class Names:
    """Hands out each name once, and numbers those that are asked for again."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._uses = Counter(taken)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            name = f"{wanted}_{self._uses[wanted]}"
            self._uses[wanted] += 1
        self._uses[name] = 1
        return name


def _fused(graph: Graph, target: Target) -> Graph:
    def rule(node: Node, operands: Values) -> Value | None:
        for at, old in enumerate(node.inputs):
            alone = len(graph.readers[old]) == 1 and old not in graph.outputs
            if alone and (fused := target.fuse(node, operands[at], operands[:at] + operands[at + 1 :])):
                return fused
        return None

    return graph.rewrite(rule)


def _tidy(node: Node, operands: Values) -> Value | Sequence[Value] | None:
    """Remove what no file needs: marks for training, repeats in constants, and work on empty tensors."""
    primitive = node.primitive
    if isinstance(primitive, Constant):
        array = primitive.array
        if array.size == 0 or (least := without_repeats(array)).shape == compact(array).shape:
            return None
        return ops.constant(np.broadcast_to(least, array.shape))
    if not operands:
        return None
    if primitive == Elementwise("stop_gradient"):
        # As constants, running statistics fold into plain factors, which are safe to train in the new file.
        return ops.constant(Graph([], operands).evaluate()[0]) if is_weight(operands[0]) else operands
    if primitive == Elementwise("where") and operands[0].known is not None and operands[2].scalar == 0:
        variable = operands[1].node.primitive
        if isinstance(variable, Variable):  # a sparse weight, whose mask matters only to training
            return Variable(variable.name, np.where(operands[0].known, variable.evaluate(), 0)).value
    if all(y.size == 0 for y in node.outputs):
        return [ops.zeros_like(y) for y in node.outputs]
    if all(x.size == 0 for x in operands):
        return [ops.constant(each) for each in node.evaluate(*(np.empty(x.shape, x.dtype) for x in operands))]
    if isinstance(primitive, Assemble) and any(x.size == 0 for x in operands):
        regions = tuple(region for region, x in zip(primitive.regions, operands, strict=True) if x.size)
        return dataclasses.replace(primitive, regions=regions)(*(x for x in operands if x.size))
    if isinstance(primitive, Scan) and primitive.length == 0:
        return [*operands[: primitive.carried], *map(ops.zeros_like, node.outputs[primitive.carried :])]
    return _with_weights_inside(primitive, operands) if isinstance(primitive, Scan | While | Cond) else None


def is_weight(x: Value) -> bool:
    primitive = x.node.primitive
    if primitive.is_view or isinstance(primitive, Dequantize):
        return all(each.known is not None or is_weight(each) for each in x.node.inputs)
    return isinstance(primitive, Variable)


def _with_weights_inside(primitive: Scan | While | Cond, operands: Values) -> Values | None:
    """A body that reads its weights itself has them stored in its own layout, not transposed on every step."""
    own = 1 if isinstance(primitive, Cond) else primitive.carried + getattr(primitive, "sliced", 0)
    inside = [at >= own and is_weight(x) for at, x in enumerate(operands)]
    if not any(inside):
        return None

    def bound(body: Graph) -> Graph:
        pairs = list(zip(operands, inside, strict=True))[len(operands) - len(body.inputs) :]
        values = [x if weight else Input(x_in.type)() for (x, weight), x_in in zip(pairs, body.inputs, strict=True)]
        return Graph([x for x, (_, weight) in zip(values, pairs, strict=True) if not weight], body(*values))

    kept = [x for x, weight in zip(operands, inside, strict=True) if not weight]
    if isinstance(primitive, Cond):
        return Cond(bound(primitive.then), bound(primitive.otherwise)).apply(*kept)
    return dataclasses.replace(primitive, body=bound(primitive.body)).apply(*kept)
