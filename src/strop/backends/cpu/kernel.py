"""The one kernel generator: the loops that a schedule puts around a nest's register tile.

for each task                    (a block of the kept loops)
  for each pass                  (a block of the reduced loops; sums wait in scratch memory between passes)
    for each tile of the block   (packing a panel on the way in, if the schedule says so)
      reduce in registers, then compute and write the results
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from strop.backends.cpu import dots, scalar
from strop.backends.cpu.builder import BYTE, Builder, Pointer, Reg
from strop.backends.cpu.driver import kernel_function, operand_pointer, scratch_pointer
from strop.backends.cpu.products import copy_nest, dense_strides
from strop.backends.cpu.schedule import SCRATCH_BYTES, Schedule, ceil_div, streaming
from strop.backends.cpu.tile import Point, Tile
from strop.compiler.steps import Access, Nest
from strop.graph.reduction import neutral
from strop.graph.types import INT32, DType, replace_axis
from strop.system import paging

_LONG_SUM = 2048


def nest_kernel(code: Builder, nest: Nest, schedule: Schedule) -> None:
    with kernel_function(code) as (call, first, stop):
        pointers = [operand_pointer(code, call, at, access.dtype) for at, access in enumerate(nest.accesses)]
        loops = _Loops(code, nest, schedule, call)
        code.count(first, stop, 1, lambda task, _: loops.task(task, pointers))


def fill_kernel(code: Builder, dtype: DType) -> None:
    """Each task fills one run. The operands are the buffer, the number, and the table of (start, length)."""
    lanes = code.target.vector_bytes // dtype.itemsize
    with kernel_function(code) as (call, first, stop):
        buffer, number = (operand_pointer(code, call, at, dtype) for at in range(2))
        runs = operand_pointer(code, call, 2, first.dtype)
        one = code.load(number)
        many = code.splat(one, lanes)

        def run(task: Reg) -> None:
            start, length = code.offset(buffer, code.read(runs, task * 2)), code.read(runs, task * 2 + 1)
            whole = length & -lanes
            code.each(0, whole, lambda at: code.store(code.offset(start, at), many), lanes)
            code.each(whole, length, lambda at: code.store(code.offset(start, at), one))

        code.each(first, stop, run)


def release_kernel(code: Builder) -> None:
    """The operands are the start of the arena and its end."""
    with kernel_function(code) as (call, _, _):
        start, end = (operand_pointer(code, call, at, BYTE) for at in range(2))
        code.call(
            paging.ADVISE,
            (INT32, 1),
            start,
            code.address(end) - code.address(start),
            code.constant(paging.LET_GO, INT32),
        )


class _Place(NamedTuple):
    """Where the enclosing loops have got to."""

    pointers: tuple[Pointer, ...]
    extents: tuple[int, ...]  # of the tile
    partial: Reg | int = 0  # the tile's offset among the partial sums


class _Loops:
    def __init__(self, code: Builder, nest: Nest, schedule: Schedule, call: Sequence[Pointer]) -> None:
        self.code, self.schedule, self.call = code, schedule, call
        self.given = self.nest = nest
        self.kept, self.reduced = nest.loops(reduced=False), nest.loops(reduced=True)
        self.reductions, self.early, self.late = nest.stages()
        self.passes = math.prod(schedule.blocks(nest, loop) for loop in self.reduced)
        self.starts: dict[int, Reg | int] = {}
        self.pass_number = code.constant(0)
        self.fresh: list[Reg] = []  # for each total of the tile: what it starts from,
        self.combines: list[str] = []  # and how it grows
        # Partial sums lie in the order of the loops, with whole vectors even at a ragged edge.
        padded = [-(-schedule.block[loop] // schedule.tile[loop]) * schedule.tile[loop] for loop in self.kept]
        spacing = dense_strides([size for loop, size in zip(self.kept, padded, strict=True) if loop != schedule.vector])
        row = padded[self.kept.index(schedule.vector)] if schedule.vector in self.kept else 1
        self.partial_strides = dict.fromkeys(range(len(nest.sizes)), 0) | {schedule.vector: 1}
        self.partial_strides |= {
            loop: row * each for loop, each in zip((x for x in self.kept if x != schedule.vector), spacing, strict=True)
        }
        self.partial_size = math.prod(padded)
        if self.passes > 1:
            assert (
                self.partial_size * sum(nest.terms[at].dtype.itemsize for at in self.reductions) <= SCRATCH_BYTES // 2
            )
        if schedule.packs is not None:
            # Inside the tile, the operand is the panel in scratch memory.
            *depths, _ = dense_strides(
                [*(schedule.block[loop] for loop in self.reduced), schedule.tile[schedule.vector]]
            )
            strides = dict(zip(self.reduced, depths, strict=True)) | {schedule.vector: 1}
            accesses = list(nest.accesses)
            accesses[schedule.packs] = accesses[schedule.packs]._replace(
                strides=tuple(strides.get(x, 0) for x in range(len(nest.sizes)))
            )
            self.nest = nest._replace(accesses=tuple(accesses))

    def advance(self, nest: Nest, place: _Place, loop: int, by: Reg | int) -> _Place:
        moved = [
            self.code.offset(pointer, by * access.strides[loop]) if access.strides[loop] else pointer
            for pointer, access in zip(place.pointers, nest.accesses, strict=True)
        ]
        return place._replace(pointers=tuple(moved))

    def decode(self, number: Reg | int, loops: Sequence[int]) -> dict[int, Reg | int]:
        """Where each loop's block starts, in the task or pass with this number."""
        starts: dict[int, Reg | int] = dict.fromkeys(loops, 0)
        for loop in reversed(loops):
            if (count := self.schedule.blocks(self.given, loop)) > 1:
                number = self.code.integer(number)
                starts[loop] = number % count * self.schedule.block[loop]
                number = number / count
        return starts

    def task(self, number: Reg | int, pointers: Sequence[Pointer]) -> None:
        self.starts = self.decode(number, self.schedule.order)
        start = _Place(tuple(pointers), (1,) * len(self.nest.sizes))

        def one_pass(number: Reg, _: object) -> None:
            self.pass_number, place = number, start
            for loop, at in self.decode(number, self.reduced).items():
                place = self.advance(self.given, place, loop, at)
            self.tiles(self.given, place, self.schedule.order)

        if self.passes == 1:
            self.tiles(self.given, start, self.schedule.order)
        else:
            self.code.count(0, self.passes, 1, one_pass)

    def tiles(self, nest: Nest, place: _Place, loops: Sequence[int]) -> None:
        """Walk the task's block a tile at a time. A ragged last tile gets code of its own."""
        if not loops:
            self.tile(place)
            return
        code, schedule, loop = self.code, self.schedule, loops[0]
        size, step, block, start = nest.sizes[loop], schedule.tile[loop], schedule.block[loop], self.starts[loop]
        whole = size - size % step

        def visit(at: Reg | int, extent: int) -> None:
            inner = self.advance(nest, place, loop, at)._replace(extents=replace_axis(place.extents, loop, extent))
            if self.passes > 1:
                inner = inner._replace(partial=(at - start) * self.partial_strides[loop] + inner.partial)
            if loop == schedule.vector and schedule.packs is not None:
                self.tiles(self.nest, self.pack(inner, schedule.packs), loops[1:])
            else:
                self.tiles(nest, inner, loops[1:])

        if isinstance(start, int):
            if whole == step:
                visit(0, step)
            elif whole:
                code.count(0, whole, step, lambda at, _: visit(at, step))
            if size > whole:
                visit(whole, size - whole)
        elif block == step and size == whole:
            visit(start, step)
        else:
            stop = start + block
            code.each(start, code.select(stop < whole, stop, whole), lambda at: visit(at, step), step)
            if size > whole:
                with code.when(stop > whole):
                    visit(whole, size - whole)

    def pack(self, place: _Place, operand: int) -> _Place:
        loops, source = [*self.reduced, self.schedule.vector], self.given.accesses[operand]
        sizes = [*(self.schedule.block[loop] for loop in self.reduced), place.extents[self.schedule.vector]]
        reads, writes = ([access.strides[loop] for loop in loops] for access in (source, self.nest.accesses[operand]))
        copy = copy_nest(Access(source.dtype, tuple(reads)), sizes, writes)
        panel = scratch_pointer(self.code, self.call)._replace(dtype=source.dtype)
        _Loops(self.code, copy, streaming(copy, self.code.target, 1), self.call).task(
            0, [place.pointers[operand], panel]
        )
        return place._replace(pointers=tuple(panel if at == operand else x for at, x in enumerate(place.pointers)))

    def open(self, place: _Place, lanes: int) -> Tile:
        return Tile(self.code, self.nest, self.schedule, place.pointers, place.extents, self.call, lanes)

    def tile(self, place: _Place) -> None:
        code, schedule, terms = self.code, self.schedule, self.nest.terms
        across = schedule.vector in self.reduced
        tile = self.open(place, 1 if across else schedule.lanes)
        points = tile.points(self.kept)
        if self.nest.mixing:
            tile.mix(*self.reductions)
            for point in points:
                tile.write(self.late, point)
            return
        # Along the vector loop, each vector of a tile has a sum of its own, so that they do not wait for each other.
        strands = range(0, schedule.tile[schedule.vector], schedule.lanes) if across else [0]
        keys = [(at, point, strand) for at in self.reductions for point in points for strand in strands]
        totals = [
            code.constant(neutral(terms[at].detail, terms[at].dtype), terms[at].dtype, schedule.lanes)
            for at, _, _ in keys
        ]
        self.fresh = list(totals)
        self.combines = [terms[at].detail for at, _, _ in keys]
        if schedule.ahead:
            with code.when(self.pass_number.equals(self.passes - 1)):
                tile.prefetch(self.nest.needs(self.late), points)
        if keys:
            totals = self.reduce(place, self.reduced, totals, lambda inner, sums: self.accumulate(inner, keys, sums))
        if self.passes > 1:
            slots, first = [self.partial(place, at, point) for at, point, _ in keys], self.pass_number.equals(0)
            earlier = [code.load(slot, schedule.lanes) for slot in slots]
            totals = [code.select(first, x, y) for x, y in zip(totals, self.combined(earlier, totals), strict=True)]

        def finish() -> None:
            for (at, point, strand), total in zip(keys, totals, strict=True):
                tile.values[at, point] = (
                    scalar.apply(terms[at].detail, tile.values[at, point], total) if strand else total
                )
            for at, point in list(tile.values) if across else ():
                tile.values[at, point] = scalar.across_lanes(terms[at].detail, tile.values[at, point])
            for point in points:
                tile.write(self.late, point)

        if self.passes == 1:
            finish()
            return
        with code.when(self.pass_number < self.passes - 1):
            for slot, total in zip(slots, totals, strict=True):
                code.store(slot, total)
        with code.when(self.pass_number.equals(self.passes - 1)):
            finish()

    def combined(self, these: Sequence[Reg], those: Sequence[Reg]) -> list[Reg]:
        return list(map(scalar.apply, self.combines, these, those))

    def partial(self, place: _Place, reduction: int, point: Point) -> Pointer:
        before = sum(self.nest.terms[at].dtype.itemsize for at in self.reductions if at < reduction)
        scratch = scratch_pointer(self.code, self.call)._replace(dtype=BYTE)
        start = self.code.offset(scratch, SCRATCH_BYTES // 2 + before * self.partial_size)
        tile = self.code.offset(start._replace(dtype=self.nest.terms[reduction].dtype), place.partial)
        return self.code.offset(tile, sum(at * self.partial_strides[loop] for loop, at in enumerate(point)))

    def reduce(
        self, place: _Place, loops: Sequence[int], totals: list[Reg], body: Callable[[_Place, list[Reg]], list[Reg]]
    ) -> list[Reg]:
        if not loops:
            return body(place, totals)
        loop = loops[0]
        size, step = self.schedule.block[loop], self.schedule.tile[loop]
        whole = size - size % step

        def visit(at: Reg | int, extent: int, sums: list[Reg]) -> list[Reg]:
            inner = self.advance(self.nest, place, loop, at)._replace(extents=replace_axis(place.extents, loop, extent))
            return self.reduce(inner, loops[1:], sums, body)

        def apart(start: Reg | int, stop: Reg | int, sums: list[Reg]) -> list[Reg]:
            part = self.code.count(start, stop, step, lambda at, sums: visit(at, step, sums), self.fresh)
            return self.combined(sums, part)

        # Rounding errors pile up in a long sum, so it is made of shorter ones that each start from nothing.
        inner = math.prod(ceil_div(self.schedule.block[each], self.schedule.tile[each]) for each in loops[1:])
        run = step * max(1, _LONG_SUM // 4 // inner)
        if whole == step:
            totals = visit(0, step, totals)
        elif whole // step * inner > _LONG_SUM and totals[0].dtype.kind == "f":

            def one_run(at: Reg, sums: list[Reg]) -> list[Reg]:
                return apart(at, self.code.select(at + run < whole, at + run, whole), sums)

            totals = self.code.count(0, whole, run, one_run, totals)
        elif whole:
            totals = self.code.count(0, whole, step, lambda at, sums: visit(at, step, sums), totals)
        return visit(whole, size - whole, totals) if size > whole else totals

    def accumulate(self, place: _Place, keys: list[tuple[int, Point, int]], totals: list[Reg]) -> list[Reg]:
        code, schedule = self.code, self.schedule
        tile, sums = self.open(place, schedule.lanes), dict(zip(keys, totals, strict=True))
        across = schedule.vector in self.reduced
        kept, reduced = tile.points(self.kept), tile.points(self.reduced)
        pairs = [(a, b) for b in reduced for a in kept]
        if schedule.sliding is not None:
            pairs.sort(key=lambda pair: sum(tile.locate(schedule.sliding or 0, each)[0] for each in pair))
        tile.prefetch(self.nest.needs([self.nest.terms[at].arguments[0] for at in self.reductions]), kept[:1])
        for result, step in pairs:
            point = tuple(a + b for a, b in zip(result, step, strict=True))
            for at in self.reductions:
                term, key = self.nest.terms[at], (at, result, step[schedule.vector] if across else 0)
                inner = self.nest.terms[term.arguments[0]]
                is_dot = inner.op in code.target.dots
                values = [tile.value(each, point) for each in (inner if is_dot else term).arguments]
                if across and tile.width(point) < schedule.lanes:
                    valid = code.first_lanes(tile.width(point), schedule.lanes)
                    values = [code.select(valid, x, neutral(term.detail, x.dtype)) for x in values]
                combine = partial(dots.accumulate, inner.op) if is_dot else partial(scalar.apply, term.detail)
                sums[key] = combine(sums[key], *values)
            tile.write(self.early, point)
        return list(sums.values())
