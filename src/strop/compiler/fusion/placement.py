"""Where each value of a graph can be found: in memory, or still in the registers of the group that computes it."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from strop.compiler.fusion.group import Group, Member
from strop.compiler.layout import Layout, cuts_of, in_order, layout_of_array, nested, row_major
from strop.compiler.steps import Block, Buffer, Fill, Step, Stored, View
from strop.graph.core import Constant, Node, Value, Variable, behind_views
from strop.graph.types import Array, compact

S = TypeVar("S", bound=Step)


class Placement:
    def __init__(self, updated: Sequence[Variable], threads: int) -> None:
        self.setup = Block(None, threads)
        self.main = Block(self.setup, threads)
        self.updated = set(updated)
        self.totals: dict[Value, Buffer] = {}  # scatters that can add straight into a loop's total
        self.members: dict[Value, Member] = {}
        self.homes: dict[Value, View] = {}
        self.written: dict[Buffer, float] = {}  # the position of the last step that writes to each buffer
        self._positions = itertools.count(1)

    def variable(self, variable: Variable) -> View:
        if variable.value not in self.homes:
            block, array = self.main if variable in self.updated else self.setup, variable.array
            self.homes[variable.value] = View(Stored(array.dtype, array.size, block, variable), layout_of_array(array))
        return self.homes[variable.value]

    def leaf(self, node: Node) -> None:
        if isinstance(node.primitive, Variable):
            self.variable(node.primitive)
        else:
            assert isinstance(node.primitive, Constant)
            array = node.primitive.array
            plain = np.require(compact(array), requirements=["C", "A"])
            layout = layout_of_array(np.broadcast_to(plain, array.shape))
            self.homes[node.outputs[0]] = View(Stored(plain.dtype, plain.size, self.setup, plain), layout)

    def house(self, value: Value, block: Block) -> View:
        """Give the value new row-major memory, which the caller will fill."""
        self.homes[value] = View(block.allocate(value.dtype, value.size), row_major(value.size))
        return self.homes[value]

    def innermost(self, values: Sequence[Value]) -> Block:
        return max(map(self.block_of, values), key=lambda block: block.depth, default=self.setup)

    def append(self, block: Block, step: S) -> S:
        block.steps.append(step)
        self.postpone(step)
        self.written.update({buffer: step.position for buffer, writes in step.touches() if writes})
        return step

    def postpone(self, step: Step) -> None:
        step.position = self.now()

    def now(self) -> int:
        return next(self._positions)

    def block_of(self, value: Value) -> Block:
        """The outermost block in which the value is known."""
        source = behind_views(value)
        return self.members[source].group.block if source in self.members else self.homes[source].buffer.block

    def member(self, value: Value) -> Member | None:
        """The value as one that a group has in registers, if views have neither dropped nor repeated any of it."""
        if not value.node.primitive.is_view:
            return self.members.get(value)
        (source,) = value.node.inputs
        member = self.member(source) if value.size == source.size else None
        places = member and member.places.viewed(value.node.primitive, source.shape)
        if member is None or places is None or not member.group.covers(places, member.places):
            return None
        return member._replace(places=places)

    def memory(self, value: Value) -> View:
        if value not in self.homes:
            if value in self.members:
                member = self.members[value]
                fresh = member.term not in member.group.homes
                self.homes[value] = member.group.home(member, value.dtype)
                if fresh:
                    self.written[self.homes[value].buffer] = member.group.position
            else:
                view, (source,) = value.node.primitive, value.node.inputs
                seen = self.memory(source)
                layout = seen.layout.viewed(view, source.shape)
                if layout is None:
                    seen = self.row_major(source)
                    layout = seen.layout.viewed(view, source.shape)
                assert layout is not None
                self.homes[value] = View(seen.buffer, layout)
        return self.homes[value]

    def row_major(self, value: Value) -> View:
        """The value in plain order, which any view and any loops can walk. This may take a copy."""
        plain = row_major(value.size)
        if not value.size or (self.order(value) == plain and self.memory(value).layout.digits == plain.digits):
            return self.memory(value)
        block = self.block_of(value)
        copy = View(block.allocate(value.dtype, value.size), plain)
        self.store(value, copy, block)
        return copy

    def order(self, value: Value) -> Layout:
        """The gapless layout in which the value is cheapest to write."""
        member = self.member(value)
        return (member.places if member else self.memory(value).layout).packed()

    def store(self, value: Value, target: View, block: Block, op: str = "store") -> Step:
        """Have the value written to `target` each time `block` runs: by its own group if possible, else by a copy."""
        member = self.member(value)
        if member and member.group.block is block and (admitted := member.group.admit(member.places, [target])):
            group = member.group
            group.write(op, member.term, admitted[0])
            if op == "store":
                group.homes.setdefault(member.term, admitted[0])
        else:
            source = self.memory(value)
            if not nested(source.layout.cuts | target.layout.cuts):
                source = self.row_major(value)
            group = self.copy(source, target, block, str(value.node), op)
        self.written[target.buffer] = max(group.position, self.written.get(target.buffer, 0))
        return group

    def copy(self, source: View, target: View, block: Block, origin: str, op: str = "store") -> Group:
        group, _, (loaded, stored) = self.start(block, origin, target.layout.packed(), [source, target])
        group.write(op, group.load(loaded), stored)
        self.written[target.buffer] = group.position
        return group

    def start(
        self, block: Block, origin: str, places: Layout, views: Sequence[View]
    ) -> tuple[Group, Layout, list[View]]:
        """A new group over the elements that the views share, and the views as its operands."""
        group = self.append(block, Group(origin, block, places.size))
        operands = group.admit(places, views)
        assert operands is not None
        return group, places, operands

    def together(self, values: Sequence[Value], shape: Sequence[int] = ()) -> list[View]:
        """Values of one size in layouts that one set of loops can walk, with a loop ending at each axis of `shape`."""
        cuts, views = cuts_of(shape), []
        for value in values:
            view = self.memory(value)
            if not nested(cuts | view.layout.cuts):
                view = self.row_major(value)
            cuts |= view.layout.cuts
            views.append(view)
        return views

    def fill(self, buffer: Buffer, value: float, before: float, runs: Array | None = None) -> None:
        """Fill all of a buffer, or some runs of it, ahead of the step at position `before`."""
        whole = np.array([[0, buffer.size]])
        fill = Fill("fill", buffer, value, whole if runs is None else runs, runs is not None, position=before - 0.5)
        buffer.block.steps.append(fill)
        self.written[buffer] = max(before - 0.5, self.written.get(buffer, 0))


def majority_order(size: int, views: Sequence[View]) -> Layout:
    """The order in which to visit elements, so that most operands are read straight through."""
    whole = [view.layout for view in views if all(digit.stride for digit in view.layout.digits)]
    votes = Counter(in_order(layout.digits) for layout in whole)
    return votes.most_common(1)[0][0] if votes else row_major(size)


def finish(block: Block) -> None:
    """Drop the groups that nobody reads, and turn the rest into kernels, in order."""
    steps = sorted((x for x in block.steps if not isinstance(x, Group) or x.is_read), key=lambda x: x.position)
    block.steps = [step.finish() if isinstance(step, Group) else step for step in steps]
