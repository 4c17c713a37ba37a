"""Turn a lowered graph into kernels.

Two moves do all the fusing. Backwards: elementwise work with a single customer is computed inside that customer.
Forwards: the expression that results joins the kernel that produces one of its operands, so that bias, activation,
residual and gradient mask are applied while the tile is in registers. A value reaches memory only if a later kernel
asks for it. Work goes into the outermost block in which its operands are known, which hoists it out of loops and, for
frozen weights, out of the program.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from strop.compiler.backend import Program
from strop.compiler.group import Group, Member
from strop.compiler.layout import Digit, Layout, in_order, layout_of, layout_of_array, row_major
from strop.compiler.lower import Contract
from strop.compiler.placement import Placement, majority_order, viewed_value
from strop.compiler.steps import Argument, Block, Buffer, Cursor, HostCall, Loop, Step, Stored, Term, View
from strop.graph.core import Constant, Graph, Node, Value, Variable, trace
from strop.graph.elementwise import Cast, Elementwise
from strop.graph.indexing import Gather, ScatterAdd
from strop.graph.movement import Assemble, Slice, as_slices
from strop.graph.reduction import Reduce
from strop.graph.scan import Scan
from strop.graph.types import Shape, compact

# Past this many terms a kernel spills registers and compiles slowly, so a long chain is cut.
MAX_TERMS = 96

# Whether the backend has code for a node. The rest become host calls.
Supports = Callable[[Node], bool]


class Expression(NamedTuple):
    """Nodes computed together, the last being the one whose result matters, and the values that they read."""

    nodes: list[Node]
    leaves: list[Value]
    intermediate: bool  # only other expressions read its result


def fuse(program: Program, threads: int, supports: Supports) -> tuple[Block, Block]:
    """The block that prepares what depends only on frozen weights, and the program's own."""
    fuser = _Fuser(program.updated, threads, supports)
    graph, main = program.graph, fuser.main
    arguments = [*graph.inputs, *graph.outputs[: program.returned]]
    views = [View(Argument(x.dtype, x.size, main, at), row_major(x.size)) for at, x in enumerate(arguments)]
    fuser.homes.update(zip(graph.inputs, views, strict=False))

    def deliver(at: int) -> None:
        if at < program.returned:
            fuser.store(graph.outputs[at], views[len(graph.inputs) + at], main)

    fuser.run(graph, main, deliver)
    targets = [fuser.stored(variable) for variable in program.updated]
    fuser.write_back(graph.outputs[program.returned :], targets, main)
    _finish(fuser.setup)
    _finish(main)
    return fuser.setup, main


def _finish(block: Block) -> None:
    steps = [step for step in block.steps if not isinstance(step, Group) or step.is_read]
    block.steps = [
        step.finish() if isinstance(step, Group) else step for step in sorted(steps, key=lambda s: s.position)
    ]


class _Fuser(Placement):
    def __init__(self, updated: Sequence[Variable], threads: int, supports: Supports) -> None:
        super().__init__()
        self.setup = Block(None, threads)
        self.main = Block(self.setup, threads)
        self.updated = set(updated)
        self.supports = supports
        self.totals: dict[Value, Buffer] = {}  # scatters that can add straight into a loop's total

    def stored(self, variable: Variable) -> View:
        if variable.value not in self.homes:
            block = self.main if variable in self.updated else self.setup
            array = variable.array
            self.homes[variable.value] = View(Stored(array.dtype, array.size, block, variable), layout_of_array(array))
        return self.homes[variable.value]

    def run(self, graph: Graph, block: Block, deliver: Callable[[int], None]) -> None:
        """Fuse a graph. Each output is delivered as soon as it exists, so that its destination can be its home."""
        waiting: dict[Value, list[int]] = {}
        for at, output in enumerate(graph.outputs):
            if output.size:
                waiting.setdefault(viewed_value(output), []).append(at)

        def announce(values: Sequence[Value]) -> None:
            for value in values:
                for at in waiting.get(value, ()):
                    deliver(at)

        for node in graph.nodes:
            if not node.inputs:
                self.leaf(node)
        announce(graph.inputs)
        expressions, inlined = self.expressions(graph)
        for node in graph.nodes:
            if node in expressions:
                self.expression(expressions[node])
            elif node.inputs and node not in inlined and not node.primitive.is_view:
                self.other(node, block)
            announce(node.outputs)

    def leaf(self, node: Node) -> None:
        if isinstance(node.primitive, Variable):
            self.stored(node.primitive)
        else:
            assert isinstance(node.primitive, Constant)
            array = node.primitive.array
            plain = np.require(compact(array), requirements=["C", "A"])
            layout = layout_of_array(np.broadcast_to(plain, array.shape))
            self.homes[node.outputs[0]] = View(Stored(plain.dtype, plain.size, self.setup, plain), layout)

    def expressions(self, graph: Graph) -> tuple[dict[Node, Expression], set[Node]]:
        """Gather each elementwise node that has a single customer into that customer's expression."""
        depths = {value: self.block_of(value).depth for value in graph.inputs}
        for node in graph.nodes:
            depth = max((depths[x] for x in node.inputs), default=None)
            depths.update({x: self.block_of(x).depth if depth is None else depth for x in node.outputs})
        outputs = set(graph.outputs)
        roots: dict[Node, Node] = {}
        gathered: dict[Node, list[Node]] = {}
        for node in reversed(graph.nodes):
            if isinstance(node.primitive, Elementwise | Cast | Reduce) and self.supports(node):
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

    def innermost(self, values: Sequence[Value]) -> Block:
        return max(map(self.block_of, values), key=lambda block: block.depth)

    def expression(self, expression: Expression) -> None:
        block, root = self.innermost(expression.leaves), expression.nodes[-1]
        leaves = [leaf for leaf in expression.leaves if leaf.scalar is None]
        members = [member for leaf in leaves if (member := self.member(leaf)) and member.group.block is block]
        for member in sorted(members, key=lambda member: -member.group.position):
            if self.join(expression, member.group, member.places):
                return
        shape = root.inputs[0].shape
        views = self.together(leaves, shape if isinstance(root.primitive, Reduce) else ())
        places = majority_order(math.prod(shape), views)
        # Siblings that read the same memory, such as a cell's gates, are cheaper in one pass over it.
        last = block.steps[-1] if block.steps else None
        if isinstance(last, Group) and last.size == places.size and last.results is None and not last.scatters:
            shared = {view.buffer for view in views if view.buffer.size >= places.size}
            if any(view.buffer in shared for view in last.operands) and self.join(expression, last, places):
                return
        group, _, operands = self.start(block, str(root), places, views)
        self.compute(expression, group, places, {x: group.load(view) for x, view in zip(leaves, operands, strict=True)})

    def join(self, expression: Expression, group: Group, places: Layout) -> bool:
        """Compute the expression in `group`, with its elements at `places`, if that is possible."""
        root = expression.nodes[-1]
        if len(group.terms) + len(expression.nodes) + len(expression.leaves) > MAX_TERMS:
            return False
        if isinstance(root.primitive, Reduce):
            results = _first_along(places, root.inputs[0].shape, root.primitive.axes)
            if results is None or places.size != group.size or not group.covers(results, group.results or results):
                return False
            group.admit(results, [])
        terms, outside = {}, []
        for leaf in expression.leaves:
            member, source = self.member(leaf), self.members.get(viewed_value(leaf))
            if member and (member.group, member.places) == (group, places):
                terms[leaf] = member.term
            elif source and source.group is group:
                return False
            elif leaf.scalar is None:
                outside.append(leaf)
        views = [self.memory(leaf) for leaf in outside]
        # Joining a group that can no longer move would store this result, where starting a new one might not.
        wide = any(view.buffer.size >= places.size > 1 for view in views)
        if expression.intermediate and group.is_read and wide and terms and not isinstance(root.primitive, Reduce):
            return False
        late = any(
            view.buffer.block is group.block and self.written.get(view.buffer, 0) >= group.position for view in views
        )
        operands = None if late and group.is_read else group.admit(places, views)
        if operands is None:
            return False
        if late:
            self.postpone(group)
        self.compute(expression, group, places, terms | dict(zip(outside, map(group.load, operands), strict=True)))
        return True

    def compute(self, expression: Expression, group: Group, places: Layout, loaded: Mapping[Value, int]) -> None:
        terms = dict(loaded)
        for leaf in expression.leaves:
            if leaf not in terms:
                terms[leaf] = group.add(Term("constant", leaf.dtype, (), leaf.scalar.tobytes()))
        for node in expression.nodes:
            primitive, (result,) = node.primitive, node.outputs
            arguments = tuple(terms[x] for x in node.inputs)
            if isinstance(primitive, Reduce):
                terms[result] = group.add(Term("reduce", result.dtype, arguments, primitive.combine))
                places = self.reduce_along(group, places, node.inputs[0].shape, primitive.axes)
            else:
                op = primitive.name if isinstance(primitive, Elementwise) else "cast"
                terms[result] = group.add(Term(op, result.dtype, arguments))
        self.members[result] = Member(group, terms[result], places)

    def reduce_along(self, group: Group, places: Layout, shape: Shape, axes: Sequence[int]) -> Layout:
        results = _first_along(places, shape, axes)
        assert results is not None
        group.admit(results, [])
        group.results = results
        return results

    def other(self, node: Node, block: Block) -> None:
        match node.primitive if self.supports(node) else None:
            case Contract(axes):
                self.product(node, axes)
            case Assemble() as assemble:
                self.assemble(node, assemble)
            case Gather(axis):
                self.gather(node, axis)
            case ScatterAdd(axis):
                self.scatter(node, axis)
            case Scan() as scan:
                self.loop(node, scan, self.innermost(node.inputs))
            case _:
                block = self.innermost(node.inputs)
                outputs = [View(block.allocate(x.dtype, x.size), row_major(x.size)) for x in node.outputs]
                inputs = [self.row_major(x) if x.size else self.memory(x) for x in node.inputs]
                self.append(block, HostCall(str(node), node, inputs, outputs))
                self.homes.update(zip(node.outputs, outputs, strict=True))

    def product(self, node: Node, axes: Sequence[int]) -> None:
        (result,), shape = node.outputs, node.inputs[0].shape
        views = self.together(node.inputs, shape)
        group, places, operands = self.start(self.innermost(node.inputs), str(node), row_major(math.prod(shape)), views)
        product = group.add(Term("multiply", result.dtype, tuple(map(group.load, operands))))
        total = group.add(Term("reduce", result.dtype, (product,), "add"))
        self.members[result] = Member(group, total, self.reduce_along(group, places, shape, axes))
        group.is_product = True

    def assemble(self, node: Node, assemble: Assemble) -> None:
        """Each part's kernel writes straight into its region, so padding and concatenating copy nothing."""
        (result,), block = node.outputs, self.innermost(node.inputs)
        parts = [(part, region) for part, region in zip(node.inputs, assemble.regions, strict=True) if part.size]
        model = max((part for part, _ in parts), key=lambda part: (part.known is None, part.size), default=None)
        axes = model and self.order(model).by_axis(model.shape)
        strides = [min((digit.stride for digit in axis), default=0) for axis in axes] if axes else [0] * result.ndim
        whole = in_order([Digit(*each) for each in zip(result.shape, strides, strict=True)])
        buffer = block.allocate(result.dtype, result.size)
        first = math.inf
        for part, region in parts:
            layout = whole.viewed(Slice(region), result.shape)
            assert layout is not None
            first = min(first, self.store(part, View(buffer, layout), block).position)
        if sum(part.size for part, _ in parts) < result.size:
            self.fill(buffer, assemble.fill, first if parts else next(self._positions), _gaps(assemble, whole))
        self.homes[result] = View(buffer, whole)

    def indexed(self, table: View, shape: Shape, axis: int, points: Shape) -> tuple[View, tuple[int, int]] | None:
        """The table as seen from each point with index 0, and the length and stride of the indexed axis."""
        axes = table.layout.by_axis(shape)
        if axes is None or len(axes[axis]) > 1:
            return None
        walks = [digits if at != axis and digits else [Digit(points[at], 0)] for at, digits in enumerate(axes)]
        seen = layout_of((digit for digits in walks for digit in digits), table.layout.offset)
        return View(table.buffer, seen), (shape[axis], sum(digit.stride for digit in axes[axis]))

    def gather(self, node: Node, axis: int) -> None:
        (table, indices), (result,) = node.inputs, node.outputs
        found = self.indexed(self.memory(table), table.shape, axis, result.shape)
        found = found or self.indexed(self.row_major(table), table.shape, axis, result.shape)
        assert found is not None
        rows, indexed_axis = found
        views = [rows, *self.together([indices], [digit.size for digit in rows.layout.digits])]
        group, places, (rows, index) = self.start(self.innermost(node.inputs), str(node), row_major(result.size), views)
        term = group.add(Term("gather", result.dtype, (group.load(index),), (group.operand(rows), *indexed_axis)))
        self.members[result] = Member(group, term, places)

    def scatter(self, node: Node, axis: int) -> None:
        (result,), points = node.outputs, node.inputs[0].shape
        block = self.innermost(node.inputs)
        buffer = self.totals.get(result) or block.allocate(result.dtype, result.size)
        self.homes[result] = View(buffer, row_major(result.size))
        if result not in self.totals:
            self.fill(buffer, 0, next(self._positions))
        if math.prod(points):
            found = self.indexed(self.homes[result], result.shape, axis, points)
            assert found is not None
            views = [*self.together(node.inputs, points), found[0]]
            block = buffer.block
            group, _, (updates, index, rows) = self.start(block, str(node), row_major(math.prod(points)), views)
            arguments = (group.load(updates), group.load(index))
            group.add(Term("scatter", result.dtype, arguments, (group.operand(rows), *found[1])))
            self.written[buffer] = group.position

    def loop(self, node: Node, scan: Scan, block: Block) -> None:
        threads = min(block.threads, scan.length) if scan.parallel else 1
        body = Block(block, block.threads if threads == 1 else 1)
        loop = Loop(str(node), body, scan.length, scan.reverse, threads)
        # A body may be shared between loops, and each use needs values of its own.
        graph = _renewed(scan.body)
        given, takes = scan.operands(node.inputs), scan.operands(graph.inputs)
        gives, results = scan.results(graph.outputs), scan.results(node.outputs)

        def cursor(parent: Buffer, size: int, per_step: int = 0, per_thread: int = 0) -> Cursor:
            loop.cursors.append(Cursor(parent.dtype, size, body, parent, per_step, per_thread))
            return loop.cursors[-1]

        for inner, outer in zip(takes.shared, given.shared, strict=True):
            self.homes[inner] = self.memory(outer)
        for inner, outer in zip(takes.sliced, given.sliced, strict=True):
            view = self.memory(outer) if outer.size else View(block.allocate(outer.dtype, 0), row_major(0))
            axes = view.layout.by_axis((scan.length, inner.size)) if outer.size else [[], []]
            if axes is None or len(axes[0]) > 1:
                view, axes = self.row_major(outer), [[Digit(scan.length, inner.size)], [Digit(inner.size, 1)]]
            moving = cursor(view.buffer, inner.size, sum(digit.stride for digit in axes[0]))
            self.homes[inner] = View(moving, layout_of(axes[1], view.layout.offset))
        for inner, outer, result in zip(takes.carried, given.carried, results.carried, strict=True):
            state = self.homes[result] = View(block.allocate(outer.dtype, outer.size), row_major(outer.size))
            self.homes[inner] = View(cursor(state.buffer, outer.size), state.layout)
            if outer.size:
                self.copy(*self.together([outer]), state, block, str(node))
        for result in node.outputs:
            if not result.size:
                self.homes[result] = View(block.allocate(result.dtype, 0), row_major(0))

        totals = [block.allocate(x.dtype, x.size * threads) for x in gives.summed]
        shares = [cursor(total, x.size, per_thread=x.size) for total, x in zip(totals, gives.summed, strict=True)]
        orders: dict[int, Layout] = {}
        for x, share in zip(gives.summed, shares, strict=True):
            if isinstance(x.node.primitive, ScatterAdd) and not graph.readers[x] and graph.outputs.count(x) == 1:
                self.totals[x] = share
        repeats = scan.length > threads

        def deliver(at: int) -> None:
            x, result = graph.outputs[at], node.outputs[at]
            order = orders[at] = self.order(x)
            if at >= scan.carried + scan.stacked:
                if x not in self.totals:
                    share = shares[at - scan.carried - scan.stacked]
                    self.store(x, View(share, order), body, "add_to" if repeats else "store")
            elif at >= scan.carried:
                stack = block.allocate(x.dtype, result.size)
                self.homes[result] = View(stack, layout_of([(scan.length, x.size), *order.digits]))
                self.store(x, View(cursor(stack, x.size, x.size), order), body)

        self.run(graph, body, deliver)
        self.write_back(gives.carried, [self.homes[x] for x in takes.carried], body)
        _finish(body)
        self.append(block, loop)
        for at, (x, result, total) in enumerate(zip(gives.summed, results.summed, totals, strict=True)):
            if x.size:
                if repeats or x in self.totals:
                    self.fill(total, 0, loop.position)
                self.add_up(result, total, orders[scan.carried + scan.stacked + at], threads)

    def add_up(self, result: Value, shares: Buffer, order: Layout, threads: int) -> None:
        """The sum of each thread's share, always in the same order."""
        views = [View(shares, order._replace(offset=thread * result.size)) for thread in range(threads)]
        if threads == 1:
            self.homes[result] = views[0]
            return
        group, places, operands = self.start(shares.block, f"sum of {result.node}", order, views)
        total, *rest = map(group.load, operands)
        for term in rest:
            total = group.add(Term("add", result.dtype, (total, term)))
        self.members[result] = Member(group, total, places)

    def write_back(self, values: Sequence[Value], targets: Sequence[View], block: Block) -> None:
        """Replace each target's contents, in place where no later step needs the old ones."""
        changing = {target.buffer for target in targets}
        pairs = [
            (x, target) for x, target in zip(values, targets, strict=True) if x.size and self.homes.get(x) != target
        ]
        copies = {}
        for x, target in pairs:
            if self.member(x) is None:
                source = self.memory(x)
                if source.buffer in changing or not _walkable(source, target):
                    copies[target] = View(block.allocate(x.dtype, x.size), row_major(x.size))
                    self.store(x, copies[target], block)
        last_use: dict[Buffer, Step] = {}
        for step in sorted(block.steps, key=lambda step: step.position):
            last_use.update({buffer: step for buffer, _ in step.touches()})
        for x, target in pairs:
            member = self.member(x)
            if not (member and member.group.block is block and _overwrite(member, target, last_use.get(target.buffer))):
                source = copies.get(target) or self.memory(x)
                self.copy(source if _walkable(source, target) else self.row_major(x), target, block, str(x.node))


def _overwrite(member: Member, target: View, last_use: Step | None) -> bool:
    """Let the member's group write over `target`, if by then each old element is needed only at its own point."""
    group = member.group
    if last_use is not None and last_use.position > group.position:
        return False
    admitted = group.admit(member.places, [target])
    if not admitted or any(view.buffer is target.buffer and view != admitted[0] for view in group.operands):
        return False
    reads_all_along = group.results is not None and admitted[0] in group.operands
    if reads_all_along and member.places.size == group.size:
        return False
    if any(term.op == "gather" and group.operands[term.detail[0]].buffer is target.buffer for term in group.terms):
        return False
    group.write("store", member.term, admitted[0])
    return True


def _walkable(a: View, b: View) -> bool:
    return a.layout.refine(b.layout.cuts) is not None


def _renewed(graph: Graph) -> Graph:
    return trace(graph, [x.type for x in graph.inputs])


def _first_along(places: Layout, shape: Shape, axes: Sequence[int]) -> Layout | None:
    return places.viewed(Slice(tuple(range(1 if axis in axes else n) for axis, n in enumerate(shape))), shape)


def _gaps(assemble: Assemble, layout: Layout) -> np.ndarray | None:
    """The runs of memory that no region covers; None if they are so scattered that filling everything is quicker."""
    axes = layout.by_axis(assemble.shape)
    assert axes is not None
    order = sorted(range(len(axes)), key=lambda axis: -sum(digit.stride for digit in axes[axis]))
    unit = 1
    while all(region[order[-1]] == range(assemble.shape[order[-1]]) for region in assemble.regions) and len(order) > 1:
        unit *= assemble.shape[order.pop()]
    empty = np.ones([assemble.shape[axis] for axis in order], bool)
    for region in assemble.regions:
        empty[as_slices(tuple(region[axis] for axis in order))] = False
    edges = np.flatnonzero(np.diff(empty.ravel(), prepend=False, append=False)).reshape(-1, 2) * unit
    runs = np.stack([edges[:, 0], edges[:, 1] - edges[:, 0]], axis=1)
    return None if len(runs) * 64 > layout.size else runs
