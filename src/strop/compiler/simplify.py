"""Tidy a graph without changing what it computes: merge views, drop neutral operands, share repeated work."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from itertools import compress

from strop.graph import ops
from strop.graph.control import Cond, While, with_bodies
from strop.graph.core import Constant, Graph, Node, Primitive, Value, Values
from strop.graph.elementwise import Elementwise
from strop.graph.movement import Broadcast, Reshape, Slice, Transpose
from strop.graph.scan import Scan
from strop.graph.types import compact


def simplify(graph: Graph) -> Graph:
    seen: dict[Hashable, Values] = {}
    needed = _needed(graph)

    def rule(node: Node, operands: Values) -> Sequence[Value] | None:
        primitive = node.primitive
        if isinstance(primitive, Scan):
            return _pruned(node, primitive, operands, [value in needed for value in node.outputs])
        if isinstance(primitive, Cond | While):
            return with_bodies(primitive, simplify).apply(*operands)
        if operands and (shorter := _shorten(primitive, operands)) is not None:
            node = shorter.node
            if len(node.outputs) > 1 or not node.inputs:
                return (shorter,)
            return seen.setdefault((node.primitive, node.inputs), node.outputs)
        if isinstance(primitive, Constant) and node.outputs[0].scalar is not None:
            return seen.setdefault((node.outputs[0].type, compact(primitive.array).tobytes()), node.outputs)
        if operands and (primitive, operands) not in seen:
            seen[primitive, operands] = primitive.apply(*operands)
        return seen.get((primitive, operands))

    return graph.rewrite(rule)


def _shorten(primitive: Primitive, operands: Values) -> Value | None:
    """A cheaper way to the same result, if there is one."""
    x = operands[0]
    inner, source = x.node.primitive, x.node.inputs
    match primitive, inner:
        case Reshape(shape), Reshape():
            return ops.reshape(source[0], shape)
        case Transpose(order), Transpose(first):
            return ops.transpose(source[0], [first[axis] for axis in order])
        case Broadcast(shape), Broadcast():
            return ops.broadcast_to(source[0], shape)
        case Slice(region), Slice(first) if all(each.step > 0 for each in region):
            return ops.crop(source[0], [a[b.start : b.stop : b.step] for a, b in zip(first, region, strict=True)])
        case Elementwise(name), _ if len(operands) == 2:
            return _without_neutral(name, *operands)
    return None


def _without_neutral(name: str, a: Value, b: Value) -> Value | None:
    if (name, b.scalar) in (("add", 0), ("subtract", 0), ("multiply", 1), ("divide", 1), ("power", 1)):
        return a
    if (name, a.scalar) in (("add", 0), ("multiply", 1)):
        return b
    if (name, b.scalar) == ("power", 2):
        return a * a
    if (name, b.scalar) == ("power", 3):
        return a * a * a
    if (name, b.scalar) == ("power", 0.5):
        return ops.sqrt(a)
    return None


def _needed(graph: Graph) -> set[Value]:
    """The values that the outputs depend on, seeing through scans to the operands that each result needs."""
    needed = set(graph.outputs)
    for node in reversed(graph.nodes):
        wanted = [value in needed for value in node.outputs]
        if any(wanted):
            scan = node.primitive
            needed.update(compress(node.inputs, _live(scan, wanted)[0]) if isinstance(scan, Scan) else node.inputs)
    return needed


def _live(scan: Scan, wanted: Sequence[bool]) -> tuple[list[bool], list[bool]]:
    """Which operands and results stay. What is carried stays whole."""
    gives = [at < scan.carried or want for at, want in enumerate(wanted)]
    read = _needed(Graph(scan.body.inputs, compress(scan.body.outputs, gives)))
    return [at < scan.carried or value in read for at, value in enumerate(scan.body.inputs)], gives


def _pruned(node: Node, scan: Scan, operands: Values, wanted: Sequence[bool]) -> list[Value]:
    """The scan with a simplified body and without the results that nobody reads."""
    takes, gives = _live(scan, wanted)
    body = simplify(Graph(scan.body.inputs, compress(scan.body.outputs, gives)))
    smaller = dataclasses.replace(
        scan,
        body=Graph(compress(body.inputs, takes), body.outputs),
        sliced=sum(scan.operands(takes).sliced),
        stacked=sum(scan.results(gives).stacked),
    )
    results = iter(smaller.apply(*compress(operands, takes)))
    return [next(results) if keep else ops.zeros_like(old) for old, keep in zip(node.outputs, gives, strict=True)]
