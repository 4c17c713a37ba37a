"""Turn a lowered graph into kernels.

Two moves do all the fusing. Backwards: elementwise work with a single customer is computed inside that customer.
Forwards: the expression that results joins the kernel that produces one of its operands, so that bias, activation,
residual and gradient mask are applied while the tile is in registers. A value reaches memory only if a later kernel
asks for it. Work goes into the outermost block in which its operands are known, which hoists it out of loops and, for
frozen weights, out of the program.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from strop.compiler.backend import Program
from strop.compiler.fusion import loops, nodes
from strop.compiler.fusion.expressions import find_expressions, place_expression
from strop.compiler.fusion.placement import Placement, finish
from strop.compiler.fusion.updates import write_back
from strop.compiler.layout import row_major
from strop.compiler.lowering.primitives import Contract, Mix, Packed, Words
from strop.compiler.steps import Argument, Block, View
from strop.graph.control import Cond, While
from strop.graph.core import Graph, Node, Value, behind_views
from strop.graph.indexing import Gather, Scatter, ScatterAdd
from strop.graph.movement import Assemble
from strop.graph.recompute import Reread
from strop.graph.scan import Scan

# Whether the backend has code for a node's arithmetic. The rest become host calls.
Supports = Callable[[Node], bool]


def fuse(program: Program, threads: int, supports: Supports) -> tuple[Block, Block]:
    """The block that prepares what depends only on frozen weights, and the program's own."""
    placement = Placement(program.updated, threads)
    graph, main = program.graph, placement.main
    arguments = [*graph.inputs, *graph.outputs[: program.returned]]
    views = [View(Argument(x.dtype, x.size, main, at), row_major(x.size)) for at, x in enumerate(arguments)]
    placement.homes.update(zip(graph.inputs, views, strict=False))

    def deliver(at: int) -> None:
        if at < program.returned:
            placement.store(graph.outputs[at], views[len(graph.inputs) + at], main)

    _Walk(placement, supports).run(graph, deliver)
    write_back(placement, graph.outputs[program.returned :], list(map(placement.variable, program.updated)), main)
    finish(placement.setup)
    finish(main)
    return placement.setup, main


class _Walk:
    def __init__(self, placement: Placement, supports: Supports) -> None:
        self.placement, self.supports = placement, supports

    def run(self, graph: Graph, deliver: Callable[[int], None]) -> None:
        """Fuse a graph. Each output is delivered as soon as it exists, so that its destination can be its home."""
        waiting: dict[Value, list[int]] = {}
        for at, output in enumerate(graph.outputs):
            if output.size:
                waiting.setdefault(behind_views(output), []).append(at)

        def announce(values: Sequence[Value]) -> None:
            for value in values:
                for at in waiting.get(value, ()):
                    deliver(at)

        for node in graph.nodes:
            if not node.inputs:
                self.placement.leaf(node)
        announce(graph.inputs)
        expressions, inlined = find_expressions(self.placement, graph, self.supports)
        for node in graph.nodes:
            if node in expressions:
                place_expression(self.placement, expressions[node])
            elif node.inputs and node not in inlined and not node.primitive.is_view:
                self.other(node)
            announce(node.outputs)

    def other(self, node: Node) -> None:
        placement = self.placement
        match node.primitive if self.supports(node) else None:
            case Contract() as contract:
                nodes.contract(placement, node, contract)
            case Mix() as mix:
                nodes.mix(placement, node, mix)
            case Packed(gap):
                nodes.packed(placement, node, gap)
            case Reread():
                placement.homes[node.outputs[0]] = placement.memory(*node.inputs)
            case Words():
                nodes.words(placement, node)
            case Assemble() as assemble:
                nodes.assemble(placement, node, assemble)
            case Gather(axis):
                nodes.gather(placement, node, axis)
            case ScatterAdd(axis):
                nodes.scatter_add(placement, node, axis)
            case Scatter() as scatter:
                nodes.scatter(placement, node, scatter)
            case Scan() as scan:
                loops.counted(placement, node, scan, self.run)
            case While() as loop:
                loops.conditional(placement, node, loop, self.run)
            case Cond() as cond:
                loops.branches(placement, node, cond, self.run)
            case _:
                nodes.host_call(placement, node)
