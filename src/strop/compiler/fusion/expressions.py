"""Elementwise work and reductions: gathered backwards into expressions, which then join a kernel or start one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from strop.compiler.fusion.group import Group, Member, first_along
from strop.compiler.fusion.placement import Placement, majority_order
from strop.compiler.layout import Layout
from strop.compiler.lowering.primitives import RoundedHigh
from strop.compiler.steps import Term
from strop.graph.core import Graph, Node, Value, behind_views
from strop.graph.elementwise import Bitcast, Cast, Elementwise
from strop.graph.reduction import Reduce

# Past this many terms a kernel spills registers and compiles slowly, so a long chain is cut.
MAX_TERMS = 96


class Expression(NamedTuple):
    """Nodes computed together, the last being the one whose result matters, and the values that they read."""

    nodes: list[Node]
    leaves: list[Value]
    intermediate: bool  # only other expressions read its result


def find_expressions(
    placement: Placement, graph: Graph, supports: Callable[[Node], bool]
) -> tuple[dict[Node, Expression], set[Node]]:
    """Gather each elementwise node that has a single customer into that customer's expression."""
    depths = {value: placement.block_of(value).depth for value in graph.inputs}
    for node in graph.nodes:
        depth = max((depths[x] for x in node.inputs), default=None)
        depths.update({x: placement.block_of(x).depth if depth is None else depth for x in node.outputs})
    outputs = set(graph.outputs)
    roots: dict[Node, Node] = {}
    gathered: dict[Node, list[Node]] = {}
    for node in reversed(graph.nodes):
        if isinstance(node.primitive, Elementwise | Cast | Bitcast | RoundedHigh | Reduce) and supports(node):
            (result,) = node.outputs
            root, *others = {roots.get(reader) for reader in graph.readers[result]} or {None}
            alone = others or result in outputs or isinstance(node.primitive, Reduce)
            if (
                root is None
                or alone
                or depths[root.outputs[0]] != depths[result]
                or len(gathered[root]) > MAX_TERMS // 2
            ):
                root = node
            roots[node] = root
            gathered.setdefault(root, []).append(node)
    expressions = {}
    for root, nodes in gathered.items():
        read = [x for node in nodes[::-1] for x in node.inputs if roots.get(x.node) is not root]
        readers = graph.readers[root.outputs[0]]
        intermediate = root.outputs[0] not in outputs and all(reader in roots for reader in readers)
        expressions[root] = Expression(nodes[::-1], list(dict.fromkeys(read)), intermediate)
    return expressions, set(roots)


def place_expression(placement: Placement, expression: Expression) -> None:
    block, root = placement.innermost(expression.leaves), expression.nodes[-1]
    leaves = [leaf for leaf in expression.leaves if leaf.scalar is None]
    members = [member for leaf in leaves if (member := placement.member(leaf)) and member.group.block is block]
    for member in sorted(members, key=lambda member: -member.group.position):
        if _join(placement, expression, member.group, member.places):
            return
    shape = root.inputs[0].shape
    views = placement.together(leaves, shape if isinstance(root.primitive, Reduce) else ())
    places = majority_order(math.prod(shape), views)
    # Siblings that read the same memory, such as a cell's gates, are cheaper in one pass over it.
    last = block.steps[-1] if block.steps else None
    if isinstance(last, Group) and last.size == places.size and last.results is None and not last.scatters:
        shared = {view.buffer for view in views if view.buffer.size >= places.size}
        if any(view.buffer in shared for view in last.operands) and _join(placement, expression, last, places):
            return
    group, _, operands = placement.start(block, str(root), places, views)
    _compute(
        placement, expression, group, places, {x: group.load(view) for x, view in zip(leaves, operands, strict=True)}
    )


def _join(placement: Placement, expression: Expression, group: Group, places: Layout) -> bool:
    """Compute the expression in `group`, with its elements at `places`, if that is possible."""
    root = expression.nodes[-1]
    if len(group.terms) + len(expression.nodes) + len(expression.leaves) > MAX_TERMS:
        return False
    if isinstance(root.primitive, Reduce):
        if group.mixed:
            return False
        results = first_along(places, root.inputs[0].shape, root.primitive.axes)
        if results is None or places.size != group.size or not group.covers(results, group.results or results):
            return False
        group.admit(results, [])
    terms, outside = {}, []
    for leaf in expression.leaves:
        member, source = placement.member(leaf), placement.members.get(behind_views(leaf))
        if member and (member.group, member.places) == (group, places):
            terms[leaf] = member.term
        elif source and source.group is group:
            return False
        elif leaf.scalar is None:
            outside.append(leaf)
    views = [placement.memory(leaf) for leaf in outside]
    # Joining a group that can no longer move would store this result, where starting a new one might not.
    wide = any(view.buffer.size >= places.size > 1 for view in views)
    if expression.intermediate and group.is_read and wide and terms and not isinstance(root.primitive, Reduce):
        return False
    late = any(
        view.buffer.block is group.block and placement.written.get(view.buffer.root, 0) >= group.position
        for view in views
    )
    operands = None if late and group.is_read else group.admit(places, views)
    if operands is None:
        return False
    if late:
        placement.postpone(group)
    _compute(placement, expression, group, places, terms | dict(zip(outside, map(group.load, operands), strict=True)))
    return True


def _compute(
    placement: Placement, expression: Expression, group: Group, places: Layout, loaded: Mapping[Value, int]
) -> None:
    terms = dict(loaded)
    for leaf in expression.leaves:
        if leaf not in terms:
            terms[leaf] = group.add(Term("constant", leaf.dtype, (), leaf.scalar.tobytes()))
    for node in expression.nodes:
        primitive, (result,) = node.primitive, node.outputs
        arguments = tuple(terms[x] for x in node.inputs)
        if isinstance(primitive, Reduce):
            terms[result] = group.add(Term("reduce", result.dtype, arguments, primitive.combine))
            places = group.reduce_along(places, node.inputs[0].shape, primitive.axes)
        else:
            op = primitive.name if isinstance(primitive, Elementwise) else primitive.title.lower()
            terms[result] = group.add(Term(op, result.dtype, arguments))
    placement.members[result] = Member(group, terms[result], places)
