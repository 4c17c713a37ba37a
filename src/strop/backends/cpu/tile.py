"""The straight-line code for one register tile of a nest."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache

import numpy as np

from strop.backends.cpu import scalar
from strop.backends.cpu.builder import Builder, Pointer, Reg
from strop.backends.cpu.driver import report_fault
from strop.backends.cpu.schedule import Schedule, crossing_loop
from strop.compiler.steps import Nest, Term
from strop.graph.types import CACHE_LINE, INT32, INT64, replace_axis

# A position inside a tile, along each loop.
Point = tuple[int, ...]


class Tile:
    """Terms are emitted on demand and remembered by address, so overlapping windows and broadcasts load once."""

    def __init__(
        self,
        code: Builder,
        nest: Nest,
        schedule: Schedule,
        pointers: Sequence[Pointer],
        extents: Sequence[int],
        call: Sequence[Pointer],
        lanes: int,
    ) -> None:
        self.code, self.nest, self.schedule = code, nest, schedule
        self.pointers, self.extents, self.call, self.lanes = pointers, extents, call, lanes
        self.values: dict[tuple[int, Point], Reg] = {}
        self.loaded: dict[tuple[int, int, int], Reg] = {}

    def points(self, loops: Sequence[int]) -> list[Point]:
        """Every position along `loops`, a vector at a time, with the vector loop running fastest."""
        vector = self.schedule.vector
        ranges = [
            range(0, extent if loop in loops else 1, self.schedule.lanes if loop == vector else 1)
            for loop, extent in enumerate(self.extents)
        ]
        return sorted(itertools.product(*ranges), key=lambda p: (p[:vector], p[vector + 1 :], p[vector]))

    def width(self, point: Point) -> int:
        vector = self.schedule.vector
        return min(self.lanes, self.extents[vector] - point[vector])

    def locate(self, operand: int, point: Point) -> tuple[int, int]:
        """The point's offset from the operand's pointer, and the stride between its lanes."""
        strides, vector = list(self.nest.accesses[operand].strides), self.schedule.vector
        if operand == self.schedule.paneled:
            strides[vector] = 1
        return sum(at * stride for at, stride in zip(point, strides, strict=True)), strides[vector]

    def value(self, at: int, point: Point) -> Reg:
        if (at, point) not in self.values:
            term = self.nest.terms[at]
            if term.op == "constant":
                result = self.code.constant(np.frombuffer(term.detail, term.dtype)[0], term.dtype, self.lanes)
            elif term.op == "load":
                result = self.load(term.detail, point)
            elif term.op == "gather":
                result = self.gather(term, point)
            elif term.op == "roundedhigh":
                result = scalar.rounded_high(*(self.value(each, point) for each in term.arguments))
            elif term.op in ("cast", "bitcast"):
                convert = scalar.cast if term.op == "cast" else scalar.bitcast
                result = convert(self.value(term.arguments[0], point), term.dtype)
            else:
                result = scalar.apply(term.op, *(self.value(each, point) for each in term.arguments))
            self.values[at, point] = result
        return self.values[at, point]

    def load(self, operand: int, point: Point) -> Reg:
        offset, stride = self.locate(operand, point)
        key = (operand, offset, self.width(point) if stride else 0)
        if key not in self.loaded:
            across = None if stride in (0, 1) or self.lanes == 1 else crossing_loop(self.nest, self.schedule.vector)
            if (
                across is not None
                and self.nest.accesses[operand].strides[across] == 1
                and 1 < self.extents[across] <= self.lanes
            ):
                corner = offset - point[across]
                for at, column in enumerate(self.transposed(operand, corner, stride, key[2], self.extents[across])):
                    self.loaded[operand, corner + at, key[2]] = column
            else:
                pointer = self.code.offset(self.pointers[operand], offset)
                self.loaded[key] = self.code.load(pointer, self.lanes, self.width(point), stride)
        return self.loaded[key]

    def prefetch(self, terms: Sequence[int], points: Sequence[Point]) -> None:
        """Ask for the lines that these terms will need further on, as the schedule says."""
        ahead, lines = dict(self.schedule.ahead), {}
        for term in (self.nest.terms[at] for at in terms):
            if term.operand in ahead:
                for offset in (self.locate(term.operand, point)[0] + ahead[term.operand] for point in points):
                    lines[term.operand, offset * term.dtype.itemsize // CACHE_LINE] = offset
        for (operand, _), offset in lines.items():
            self.code.prefetch(self.code.offset(self.pointers[operand], offset))

    def transposed(self, operand: int, corner: int, stride: int, rows: int, columns: int) -> list[Reg]:
        """The columns of a block whose rows are contiguous: log2(lanes) rounds of interleaving pairs of rows."""
        code, lanes = self.code, self.lanes
        block = [
            code.load(code.offset(self.pointers[operand], corner + at * stride), lanes, columns) for at in range(rows)
        ]
        block += [block[0].like(0)] * (lanes - rows)
        step = 1
        while step < lanes:
            low = [at + lanes - step if at & step else at for at in range(lanes)]
            high = [at + step for at in low]
            for at in range(lanes):
                if not at & step:
                    a, b = block[at], block[at + step]
                    block[at], block[at + step] = code.shuffle(a, b, low), code.shuffle(a, b, high)
            step *= 2
        return block[:columns]

    def mix(self, at: int) -> None:
        """Compute all of the tile's results for a reduction that is a Mixing: one matrix, then the next."""
        term, code = self.nest.terms[at], self.code
        passes = term.detail.passes

        @cache
        def after(count: int, point: Point) -> Reg:
            if not count:
                return self.value(term.arguments[0], point)
            result, source, matrix = passes[count - 1]
            row, point = (matrix[0], point) if result < 0 else (matrix[point[result]], replace_axis(point, result, 0))
            parts = [
                (n, after(count - 1, point if source < 0 else replace_axis(point, source, cell)))
                for cell, n in enumerate(row)
                if n
            ]
            (n, x), *rest = sorted(parts, key=lambda part: part[0] != 1)
            total = x if n == 1 else x * n
            for n, x in rest:
                total = total + x if n == 1 else total - x if n == -1 else total + x * n
            return total

        points = self.points(self.nest.loops(reduced=False))
        for point in points:
            self.values[at, point] = after(len(passes), point)
        if term.detail.guarded:
            results = [self.values[at, point] for point in points]
            while len(results) > 1:
                results = [*results[2:], results[0] + results[1]]
            wrong = code.convert("zext", (results[0] * 0).differs(0), INT32)
            with code.when(scalar.across_lanes("bitwise_or", wrong).differs(0)):
                report_fault(code, self.call, code.constant(0), 0)

    def position(self, term: Term, point: Point, lane: int) -> Pointer:
        """Where an index points. One that is out of range is reported, and replaced by one that is not."""
        code, (operand, length, stride, _) = self.code, term.detail
        source = self.nest.terms[term.arguments[-1]].detail
        offset, step = self.locate(source, point)
        given = code.read(self.pointers[source], offset + lane * step)
        index = given if given.dtype == INT64 else scalar.cast(given, INT64)
        wrapped = code.select(index < 0, index + length, index) if given.dtype.kind == "i" else index
        wrong = (wrapped < 0) | (wrapped >= length)
        with code.when(wrong):
            report_fault(code, self.call, index, length)
        offset, step = self.locate(operand, point)
        return code.offset(self.pointers[operand], code.select(wrong, 0, wrapped) * stride + (offset + lane * step))

    def gather(self, term: Term, point: Point) -> Reg:
        if self.locate(self.nest.terms[term.arguments[0]].detail, point)[1] == 0:
            stride = self.locate(term.detail.operand, point)[1]
            return self.code.load(self.position(term, point, 0), self.lanes, self.width(point), stride)
        picked = [self.code.load(self.position(term, point, lane)) for lane in range(self.width(point))]
        return self.code.from_lanes(picked, self.lanes)

    def write(self, writes: Sequence[int], point: Point) -> None:
        """All of a point's values are computed before any is written, so a result may replace an operand."""
        code, width = self.code, self.width(point)
        terms = [self.nest.terms[at] for at in writes]
        for term, value in [(term, self.value(term.arguments[0], point)) for term in terms]:
            assert term.operand is not None
            offset, stride = self.locate(term.operand, point)
            scatters = term.op == "scatter"
            pointer = self.position(term, point, 0) if scatters else code.offset(self.pointers[term.operand], offset)
            merge = term.detail.merge if scatters else "add" if term.op == "add_to" else "replace"
            if merge != "replace":
                value = scalar.apply(merge, code.load(pointer, self.lanes, width, stride), value)
            code.store(pointer, value, width, stride)
