"""A kernel under construction: a set of points, and the terms computed at each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from strop.compiler.layout import Layout, bounds_of, nested, pull, push, row_major
from strop.compiler.steps import Access, Block, Buffer, Kernel, Mixing, Nest, Step, Term, View
from strop.graph.movement import Slice
from strop.graph.types import DType, Shape

# A product's innermost loop fills its vectors; nothing that joins it may cut that loop shorter than this.
_SHORTEST_CUT = 16


class Member(NamedTuple):
    """A value that a group computes: its term, and the point at which each of its elements appears."""

    group: Group
    term: int
    places: Layout


@dataclass(eq=False)
class Group(Step):
    """Points are numbered in the order in which results will lie in memory."""

    block: Block
    size: int
    is_product: bool = False
    results: Layout | None = None  # if the group reduces, the points at which its results appear
    cuts: set[int] = field(default_factory=set)
    mixed: list[tuple[int, int]] = field(default_factory=list)  # the cuts around each loop that must stay whole
    terms: list[Term] = field(default_factory=list)
    operands: list[View] = field(default_factory=list)  # with layouts over the points
    homes: dict[int, View] = field(default_factory=dict)  # where later steps can find a term

    def touches(self) -> Iterator[tuple[Buffer, bool]]:
        return ((self.operands[x.operand].buffer.root, x.writes) for x in self.terms if x.operand is not None)

    @property
    def is_read(self) -> bool:
        """Until something is stored, nothing depends on the group, and it can still be moved later."""
        return any(term.writes for term in self.terms)

    @property
    def may_fail(self) -> bool:
        return any(term.may_fail for term in self.terms)

    @property
    def scatters(self) -> bool:
        return any(term.op == "scatter" for term in self.terms)

    def covers(self, places: Layout, stage: Layout) -> bool:
        """Whether `places`, a view of `stage`, still shows each of its elements exactly once."""
        return places.sorted() == stage.sorted() and nested(self.cuts | bounds_of(places))

    def admit(self, places: Layout, views: Sequence[View]) -> list[View] | None:
        """The views as operands of this group, if its loops can be split to walk them all."""
        pulled = [pull(places, view.layout, self.size) for view in views]
        layouts = [layout for layout in pulled if layout is not None]
        cuts = self.cuts.union(bounds_of(places), *(layout.cuts for layout in layouts))
        if len(layouts) < len(views) or not nested(cuts):
            return None
        if any(low < cut < high for low, high in self.mixed for cut in cuts):
            return None
        if self.is_product and self.results is not None and self.results.digits:
            row = self.results.sorted().digits[-1].stride
            if any(row < cut < min(row * _SHORTEST_CUT, min(c for c in self.cuts if c > row)) for cut in cuts):
                return None
        self.cuts = cuts
        return [View(view.buffer, layout) for view, layout in zip(views, layouts, strict=True)]

    def reduce_along(self, places: Layout, shape: Shape, axes: Sequence[int]) -> Layout:
        """Make this a group that reduces. Returns the places of the results."""
        self.results = first_along(places, shape, axes)
        assert self.results is not None
        self.admit(self.results, [])
        return self.results

    def add(self, term: Term) -> int:
        if term.writes or term not in self.terms:
            self.terms.append(term)
            return len(self.terms) - 1
        return self.terms.index(term)

    def operand(self, view: View) -> int:
        if view not in self.operands:
            self.operands.append(view)
        return self.operands.index(view)

    def load(self, view: View) -> int:
        return self.add(Term("load", view.buffer.dtype, (), self.operand(view)))

    def write(self, op: str, term: int, view: View) -> None:
        self.add(Term(op, view.buffer.dtype, (term,), self.operand(view)))

    def home(self, member: Member, dtype: DType) -> View:
        """Where the member can be read. It is stored only once someone asks."""
        if member.term not in self.homes:
            buffer = self.block.allocate(dtype, member.places.size)
            layout = pull(member.places, member.places.packed(), self.size)
            assert layout is not None
            self.homes[member.term] = View(buffer, layout)
            self.write("store", member.term, self.homes[member.term])
        home = self.homes[member.term]
        return View(home.buffer, push(member.places, home.layout))

    def finish(self) -> Kernel:
        """Turn the points into loops: one for each run between cuts that some operand needs."""
        kept = row_major(self.size) if self.results is None else pull(self.results, self.results, self.size)
        assert kept is not None
        layouts = [kept, *(view.layout for view in self.operands)]
        cuts = set().union(*(layout.cuts for layout in layouts), *self.mixed)
        loops, *walks = (layout.refine(cuts) or [] for layout in layouts)
        accesses = [
            Access(view.buffer.dtype, tuple(digit.stride for digit in walk) or (0,))
            for view, walk in zip(self.operands, walks, strict=True)
        ]
        sizes = tuple(loop.size for loop in loops) or (1,)
        # A mix has named its loops by the cuts at which they start.
        numbers = {cut: at for at, cut in enumerate(sorted(cuts, reverse=True)[1:])} | {0: -1}
        terms = [
            x._replace(
                detail=x.detail._replace(passes=tuple((numbers[a], numbers[b], m) for a, b, m in x.detail.passes))
            )
            if isinstance(x.detail, Mixing)
            else x
            for x in self.terms
        ]
        nest = Nest(sizes, tuple(loop.stride == 0 for loop in loops) or (False,), tuple(accesses), tuple(terms))
        return Kernel(
            self.origin, nest, [(view.buffer, view.layout.offset) for view in self.operands], position=self.position
        )


def first_along(places: Layout, shape: Shape, axes: Sequence[int]) -> Layout | None:
    return places.viewed(Slice(tuple(range(1 if axis in axes else n) for axis, n in enumerate(shape))), shape)
