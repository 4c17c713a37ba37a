"""Scans, while loops and branches. A branch is a loop that takes one step or none."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from strop.compiler.fusion.group import Member
from strop.compiler.fusion.placement import Placement, finish
from strop.compiler.fusion.updates import write_back
from strop.compiler.layout import Digit, Layout, layout_of, row_major
from strop.compiler.steps import Block, Buffer, Loop, Term, Test, View
from strop.graph.control import Cond, While
from strop.graph.core import Graph, Node, Value, trace
from strop.graph.indexing import ScatterAdd
from strop.graph.scan import Scan

# Fuses a body, and calls the function with each output's number as soon as that output exists.
Run = Callable[[Graph, Callable[[int], None]], None]

ENDLESS = 1 << 48


def counted(placement: Placement, node: Node, scan: Scan, run: Run) -> None:
    block = placement.innermost(node.inputs)
    threads = min(block.threads, scan.length) if scan.parallel else 1
    body = Block(block, block.threads if threads == 1 else 1)
    loop = Loop(str(node), body, scan.length, scan.reverse, threads)
    graph = _renewed(scan.body)
    given, takes = scan.operands(node.inputs), scan.operands(graph.inputs)
    gives, results = scan.results(graph.outputs), scan.results(node.outputs)

    for inner, outer in zip(takes.shared, given.shared, strict=True):
        placement.homes[inner] = placement.memory(outer)
    for inner, outer in zip(takes.sliced, given.sliced, strict=True):
        view = placement.memory(outer) if outer.size else View(block.allocate(outer.dtype, 0), row_major(0))
        axes = view.layout.by_axis((scan.length, inner.size)) if outer.size else [[], []]
        if axes is None or len(axes[0]) > 1:
            view, axes = placement.row_major(outer), [[Digit(scan.length, inner.size)], [Digit(inner.size, 1)]]
        moving = loop.cursor(view.buffer, inner.size, sum(digit.stride for digit in axes[0]))
        placement.homes[inner] = View(moving, layout_of(axes[1], view.layout.offset))
    _carry(placement, loop, takes.carried, given.carried, results.carried)
    for result in node.outputs:
        if not result.size:
            placement.house(result, block)

    totals = [block.allocate(x.dtype, x.size * threads) for x in gives.summed]
    shares = [loop.cursor(total, x.size, per_thread=x.size) for total, x in zip(totals, gives.summed, strict=True)]
    orders: dict[int, Layout] = {}
    for x, share in zip(gives.summed, shares, strict=True):
        if isinstance(x.node.primitive, ScatterAdd) and not graph.readers[x] and graph.outputs.count(x) == 1:
            placement.totals[x] = share
    repeats = scan.length > threads

    def deliver(at: int) -> None:
        x, result = graph.outputs[at], node.outputs[at]
        order = orders[at] = placement.order(x)
        if at >= scan.carried + scan.stacked:
            if x not in placement.totals:
                share = shares[at - scan.carried - scan.stacked]
                placement.store(x, View(share, order), body, "add_to" if repeats else "store")
        elif at >= scan.carried:
            stack = block.allocate(x.dtype, result.size)
            placement.homes[result] = View(stack, layout_of([(scan.length, x.size), *order.digits]))
            placement.store(x, View(loop.cursor(stack, x.size, x.size), order), body)

    run(graph, deliver)
    write_back(placement, gives.carried, [placement.homes[x] for x in takes.carried], body)
    finish(body)
    placement.append(block, loop)
    for at, (x, result, total) in enumerate(zip(gives.summed, results.summed, totals, strict=True)):
        if x.size:
            if repeats or x in placement.totals:
                placement.fill(total, 0, loop.position)
            _add_up(placement, result, total, orders[scan.carried + scan.stacked + at], threads)


def _add_up(placement: Placement, result: Value, shares: Buffer, order: Layout, threads: int) -> None:
    """The sum of each thread's share, always in the same order."""
    views = [View(shares, order._replace(offset=thread * result.size)) for thread in range(threads)]
    if threads == 1:
        placement.homes[result] = views[0]
        return
    group, places, operands = placement.start(shares.block, f"sum of {result.node}", order, views)
    total, *rest = map(group.load, operands)
    for term in rest:
        total = group.add(Term("add", result.dtype, (total, term)))
    placement.members[result] = Member(group, total, places)


def conditional(placement: Placement, node: Node, primitive: While, run: Run) -> None:
    block, graph, cut = placement.innermost(node.inputs), _renewed(primitive.body), primitive.carried
    loop = Loop(str(node), Block(block, block.threads), ENDLESS, False, 1)
    _carry(placement, loop, graph.inputs[:cut], node.inputs[:cut], node.outputs)
    _shelter(placement, loop, graph.inputs[cut:], node.inputs[cut:])
    placement.append(loop.body, Test(str(node), placement.homes[graph.inputs[0]], wanted=True))
    run(graph, lambda _: None)
    write_back(placement, graph.outputs, [placement.homes[x] for x in graph.inputs[:cut]], loop.body)
    finish(loop.body)
    placement.append(block, loop)


def branches(placement: Placement, node: Node, primitive: Cond, run: Run) -> None:
    block, (flag, *operands) = placement.innermost(node.inputs), node.inputs
    results = [placement.house(x, block) for x in node.outputs]

    def branch(graph: Graph, wanted: bool) -> None:
        loop = Loop(str(node), Block(block, block.threads), 1, False, 1)
        _shelter(placement, loop, graph.inputs, operands)
        placement.append(loop.body, Test(str(node), placement.memory(flag), wanted))

        def deliver(at: int) -> None:
            buffer, layout = results[at]
            placement.store(graph.outputs[at], View(loop.cursor(buffer, buffer.size), layout), loop.body)

        run(graph, deliver)
        finish(loop.body)
        placement.append(block, loop)

    branch(_renewed(primitive.then), True)
    branch(_renewed(primitive.otherwise), False)


def _carry(
    placement: Placement, loop: Loop, inside: Sequence[Value], initial: Sequence[Value], results: Sequence[Value]
) -> None:
    block = loop.body.parent
    assert block is not None
    for inner, outer, result in zip(inside, initial, results, strict=True):
        state = placement.house(result, block)
        placement.homes[inner] = View(loop.cursor(state.buffer, outer.size), state.layout)
        if outer.size:
            placement.copy(placement.memory(outer), state, block, loop.origin)


def _shelter(placement: Placement, loop: Loop, inside: Sequence[Value], outside: Sequence[Value]) -> None:
    """Hand values to a body that may not run, so that work on them stays in it. Frozen weights are still prepared."""
    for inner, outer in zip(inside, outside, strict=True):
        view = placement.homes[inner] = placement.memory(outer)
        if view.buffer.block is not placement.setup:
            placement.homes[inner] = View(loop.cursor(view.buffer, view.buffer.size), view.layout)


def _renewed(graph: Graph) -> Graph:
    """A body may be shared between loops, and each use needs values of its own."""
    return trace(graph, [x.type for x in graph.inputs])
