"""The nodes that start a kernel of their own, or need none."""

from __future__ import annotations

import math

import numpy as np

from strop.compiler.fusion.group import Member
from strop.compiler.fusion.placement import Placement
from strop.compiler.layout import Digit, Layout, in_order, layout_of, row_major
from strop.compiler.lowering.primitives import Contract, Mix
from strop.compiler.steps import Alias, HostCall, Indexing, Mixing, Term, View
from strop.graph.core import Node, Value
from strop.graph.host import Host
from strop.graph.indexing import Scatter
from strop.graph.movement import Assemble, Slice, as_slices
from strop.graph.types import Array, Shape


def host_call(placement: Placement, node: Node) -> None:
    block, inputs = placement.innermost(node.inputs), list(map(placement.row_major, node.inputs))
    if isinstance(node.primitive, Host) and node.primitive.random:
        block = max(block, placement.main, key=lambda each: each.depth)
    placement.append(block, HostCall(str(node), node, inputs, [placement.house(x, block) for x in node.outputs]))


def contract(placement: Placement, node: Node, primitive: Contract) -> None:
    (result,), shape = node.outputs, node.inputs[0].shape
    views, block = placement.together(node.inputs, shape), placement.innermost(node.inputs)
    group, places, operands = placement.start(block, str(node), row_major(math.prod(shape)), views)
    product = group.add(Term(primitive.product, result.dtype, tuple(map(group.load, operands))))
    total = group.add(Term("reduce", result.dtype, (product,), "add"))
    placement.members[result] = Member(group, total, group.reduce_along(places, shape, primitive.axes))
    group.is_product = True


def mix(placement: Placement, node: Node, primitive: Mix) -> None:
    (x,), (result,) = node.inputs, node.outputs
    views = placement.together([x], x.shape)
    group, places, (operand,) = placement.start(placement.block_of(x), str(node), row_major(x.size), views)

    def cut(axis: int) -> int:
        if x.shape[axis] == 1:
            return 0
        group.mixed.append((math.prod(x.shape[axis + 1 :]), math.prod(x.shape[axis:])))
        group.cuts.update(group.mixed[-1])
        return group.mixed[-1][0]

    mixing = Mixing(tuple((cut(a), cut(b), matrix) for a, b, matrix in primitive.passes), primitive.guarded)
    total = group.add(Term("reduce", x.dtype, (group.load(operand),), mixing))
    results = group.reduce_along(places, x.shape, [source for _, source, _ in primitive.passes])
    placement.members[result] = Member(group, total, results)
    group.is_product = True


def packed(placement: Placement, node: Node, gap: int) -> None:
    (x,), (result,) = node.inputs, node.outputs
    if not gap:
        placement.homes[result] = placement.row_major(x)
        return
    block, rows, row = placement.block_of(x), x.shape[0], x.size // x.shape[0]
    placement.homes[result] = View(
        block.allocate(x.dtype, rows * (row + gap)), layout_of([(rows, row + gap), (row, 1)])
    )
    placement.store(x, placement.homes[result], block)


def words(placement: Placement, node: Node) -> None:
    (x,), (result,) = node.inputs, node.outputs
    buffer, layout = placement.row_major(x)
    if layout.offset % x.shape[-1]:
        buffer, layout = View(buffer.block.allocate(x.dtype, x.size), row_major(x.size))
        placement.store(x, View(buffer, layout), buffer.block)
    alias = Alias(result.dtype, buffer.size // x.shape[-1], buffer.block, buffer)
    placement.homes[result] = View(alias, row_major(result.size)._replace(offset=layout.offset // x.shape[-1]))


def assemble(placement: Placement, node: Node, primitive: Assemble) -> None:
    """Each part's kernel writes straight into its region, so padding and concatenating copy nothing."""
    (result,), block = node.outputs, placement.innermost(node.inputs)
    parts = [(part, region) for part, region in zip(node.inputs, primitive.regions, strict=True) if part.size]
    model = max((part for part, _ in parts), key=lambda part: (part.known is None, part.size), default=None)
    axes = model and placement.order(model).by_axis(model.shape)
    strides = [min((digit.stride for digit in axis), default=0) for axis in axes] if axes else [0] * result.ndim
    whole = in_order([Digit(*each) for each in zip(result.shape, strides, strict=True)])
    buffer = block.allocate(result.dtype, result.size)
    first = math.inf
    for part, region in parts:
        layout = whole.viewed(Slice(region), result.shape)
        assert layout is not None
        first = min(first, placement.store(part, View(buffer, layout), block).position)
    if sum(part.size for part, _ in parts) < result.size:
        placement.fill(buffer, primitive.fill, first if parts else placement.now(), _gaps(primitive, whole))
    placement.homes[result] = View(buffer, whole)


def _indexed(table: View, shape: Shape, axis: int, points: Shape) -> tuple[View, tuple[int, int]] | None:
    """The table as seen from each point with index 0, and the length and stride of the indexed axis."""
    axes = table.layout.by_axis(shape)
    if axes is None or len(axes[axis]) > 1:
        return None
    walks = [digits if at != axis and digits else [Digit(points[at], 0)] for at, digits in enumerate(axes)]
    seen = layout_of((digit for digits in walks for digit in digits), table.layout.offset)
    return View(table.buffer, seen), (shape[axis], sum(digit.stride for digit in axes[axis]))


def gather(placement: Placement, node: Node, axis: int) -> None:
    (table, indices), (result,) = node.inputs, node.outputs
    found = _indexed(placement.memory(table), table.shape, axis, result.shape)
    found = found or _indexed(placement.row_major(table), table.shape, axis, result.shape)
    assert found is not None
    rows, indexed_axis = found
    views = [rows, *placement.together([indices], [digit.size for digit in rows.layout.digits])]
    group, places, (rows, index) = placement.start(
        placement.innermost(node.inputs), str(node), row_major(result.size), views
    )
    term = group.add(Term("gather", result.dtype, (group.load(index),), Indexing(group.operand(rows), *indexed_axis)))
    placement.members[result] = Member(group, term, places)


def scatter_add(placement: Placement, node: Node, axis: int) -> None:
    (updates, indices), (result,) = node.inputs, node.outputs
    if result in placement.totals:
        placement.homes[result] = View(placement.totals[result], row_major(result.size))
    else:
        placement.fill(placement.house(result, placement.innermost(node.inputs)).buffer, 0, placement.now())
    _merge(placement, result, updates, indices, axis, "add")


def scatter(placement: Placement, node: Node, primitive: Scatter) -> None:
    (table, indices, updates), (result,), block = node.inputs, node.outputs, placement.innermost(node.inputs)
    placement.copy(placement.memory(table), placement.house(result, block), block, str(node))
    _merge(placement, result, updates, indices, primitive.axis, primitive.merge)


def _merge(placement: Placement, table: Value, updates: Value, indices: Value, axis: int, merge: str) -> None:
    if not updates.size:
        return
    home = placement.homes[table]
    found = _indexed(home, table.shape, axis, updates.shape)
    assert found is not None
    views = [*placement.together([updates, indices], updates.shape), found[0]]
    group, _, (new, index, rows) = placement.start(home.buffer.block, str(table.node), row_major(updates.size), views)
    indexing = Indexing(group.operand(rows), *found[1], merge)
    group.add(Term("scatter", table.dtype, (group.load(new), group.load(index)), indexing))
    placement.written[home.buffer] = group.position


def _gaps(assemble: Assemble, layout: Layout) -> Array | None:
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
