"""Schedules for dense layers, convolutions and their gradients.

All are one shape of work: a tile of sums stays in registers while, for each step of the reduction, a few vectors of
one operand (the panel) are multiplied by a few broadcast numbers of the other.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from strop.backends.cpu.schedule import (
    SCRATCH_BYTES,
    Schedule,
    block_reduction,
    ceil_div,
    factors,
    full_lanes,
    is_far,
    lanes_for,
    next_tile,
    share_out,
)
from strop.backends.cpu.targets import Target
from strop.compiler.steps import Access, Nest, Term
from strop.graph.types import CACHE_LINE

# A panel of this size is read at full speed from the second-level cache, beside the other operand.
PANEL_BYTES = SCRATCH_BYTES // 2
_COLUMN_DEPTH = 256


class Tiling(NamedTuple):
    cycles: float
    panel: int  # the operand that is read as vectors
    vector: int
    lanes: int
    tile: tuple[int, ...]

    def rows(self, nest: Nest) -> list[int]:
        """The kept loops over which the panel is reused."""
        return [loop for loop in nest.loops(reduced=False) if nest.accesses[self.panel].strides[loop] == 0]

    def reuse(self, nest: Nest) -> int:
        return math.prod(ceil_div(nest.sizes[loop], self.tile[loop]) for loop in self.rows(nest))

    def is_contiguous(self, nest: Nest) -> bool:
        return nest.accesses[self.panel].strides[self.vector] == 1

    def is_spread(self, nest: Nest) -> bool:
        """Whether a panel's rows lie so far apart that they crowd a few cache sets and defeat the prefetcher."""
        row = abs(nest.accesses[self.panel].strides[nest.loops(reduced=True)[-1]])
        return row > 3 * self.tile[self.vector] and row * _depth(nest) > 16384


def _depth(nest: Nest) -> int:
    return math.prod(nest.sizes[loop] for loop in nest.loops(reduced=True))


@lru_cache(maxsize=4096)
def best_tiling(nest: Nest, target: Target, packing_is_free: bool) -> Tiling | None:
    """The quickest register tile, or None if the nest is not a matrix product or is better done as dot products."""
    pair = factors(nest)
    if pair is None or not any(nest.reduced):
        return None
    kept = nest.loops(reduced=False)
    choices: list[Tiling] = []
    for vector, (broadcast, panel) in itertools.product(kept[::-1], (pair, pair[::-1])):
        still, step = nest.accesses[broadcast].strides[vector] == 0, nest.accesses[panel].strides[vector]
        if still and (step == 1 or (step and vector == kept[-1])):
            choices += _tilings(nest, target, panel, vector, packing_is_free)
    best = min(choices, key=lambda tiling: tiling.cycles, default=None)
    full, rival = full_lanes(nest, target), math.inf
    for loop, size in enumerate(nest.sizes):
        if all(nest.accesses[operand].strides[loop] == 1 for operand in pair):
            rival = min(
                rival, nest.points / size * ceil_div(size, full) + nest.reduced[loop] * 6 * nest.points / _depth(nest)
            )
    return best if best and best.cycles < rival else None


def _parts(size: int, part: int) -> list[tuple[int, int]]:
    """(extent, how many) of the tiles along one loop."""
    return [(extent, count) for extent, count in ((part, size // part), (size % part, 1)) if extent and count]


def _tilings(nest: Nest, target: Target, panel: int, vector: int, packing_is_free: bool) -> Iterator[Tiling]:
    size, depth = nest.sizes[vector], _depth(nest)
    lanes = lanes_for(size, full_lanes(nest, target))
    vectors = ceil_div(size, lanes)
    rows = [loop for loop in nest.loops(reduced=False) if nest.accesses[panel].strides[loop] == 0]
    results = nest.points // depth
    strided = sum(access.strides[vector] not in (0, 1) for access in nest.accesses[2:])
    fixed = strided * results * 1.0
    if nest.accesses[panel].strides[vector] != 1 and not packing_is_free:
        fixed += nest.points / math.prod(nest.sizes[loop] for loop in rows) * 3 / lanes
    for across in range(1, min(vectors, 8) + 1):
        # The panel's vectors need registers of their own, unless each is used only once.
        most = max(1, (target.registers - target.spare - across) // across)
        for heights in _heights([nest.sizes[loop] for loop in rows], min(most, 16)):
            tile = [1] * len(nest.sizes)
            tile[vector] = across * lanes
            for loop, height in zip(rows, heights, strict=True):
                tile[loop] = height
            shapes = [_parts(vectors, across), *(_parts(nest.sizes[loop], tile[loop]) for loop in rows)]
            total = 0.0
            for (wide, count), *stacked in itertools.product(*shapes):
                high = math.prod(extent for extent, _ in stacked)
                # Two products and two loads a cycle, four cycles for a sum to be ready, and a toll for each load.
                step = max(high * wide / 2, (high + wide) / 2, 4) + 0.12 * high + 0.25 * wide
                total += (step * depth + 12) * count * math.prod(n for _, n in stacked)
            others = results // size // math.prod(nest.sizes[loop] for loop in rows)
            variants = math.prod(map(len, shapes))  # each is more code to compile
            yield Tiling(total * others * (1 + 0.01 * variants) + fixed, panel, vector, lanes, tuple(tile))


def _heights(sizes: list[int], most: int) -> Iterator[tuple[int, ...]]:
    """Ways to spend up to `most` rows of a tile on these loops: on one, or on a short one and part of another."""
    if not sizes:
        yield ()
        return
    *outer, last = sizes
    for height in range(min(most, last), min(most, last) // 2, -1):
        if height == last:
            yield from ((*rest, height) for rest in _heights(outer, most // last))
        yield (*[1] * len(outer), height)
    if outer and last < 2 * most:
        yield from ((*rest, 1) for rest in _heights(outer, most))


def product_schedule(nest: Nest, tiling: Tiling, threads: int, paneled: bool) -> Schedule:
    """Loops and blocks around the tile. `paneled` says that the panel operand has been packed beforehand."""
    vector, tile, block = tiling.vector, list(tiling.tile), list(nest.sizes)
    rows, itemsize = tiling.rows(nest), nest.accesses[tiling.panel].dtype.itemsize
    stack = [loop for loop in nest.loops(reduced=False) if loop != vector and loop not in rows]
    packs = not paneled and (not tiling.is_contiguous(nest) or (tiling.is_spread(nest) and tiling.reuse(nest) >= 4))
    innermost = nest.loops(reduced=True)[-1]
    if nest.sizes[innermost] <= 5 and nest.sizes[innermost] * math.prod(tile) <= 160 * tiling.lanes:
        tile[innermost] = nest.sizes[innermost]
    panels = _depth(nest) * math.prod(nest.sizes[loop] for loop in (vector, *stack)) * itemsize
    other = sum(factors(nest) or ()) - tiling.panel
    # Walking down a column touches a cache line in every step, and such lines crowd into a few sets.
    columns = abs(nest.accesses[other].strides[innermost]) * itemsize >= 4 * CACHE_LINE and is_far(nest, other)
    if not packs and panels <= PANEL_BYTES and not (columns and _depth(nest) > _COLUMN_DEPTH):
        # All panels stay in cache, so each row of the other operand is read once and each result written in order.
        order = sorted([*rows, *stack, vector], key=lambda loop: (loop == vector, loop))
    else:
        order = [*stack, vector, *rows]
        limit = min(PANEL_BYTES // (tile[vector] * itemsize), _COLUMN_DEPTH if columns else PANEL_BYTES)
        if block_reduction(nest, tile, block, limit if packs or tiling.reuse(nest) > 1 else _depth(nest)):
            room = SCRATCH_BYTES // 2 // itemsize
            for loop in [vector, *rows[::-1], *stack]:
                whole = ceil_div(nest.sizes[loop], tile[loop])
                tiles = ceil_div(whole, ceil_div(whole, max(1, room // tile[loop]))) if loop in rows else 1
                block[loop] = tile[loop] * tiles
                room //= block[loop]
    share_out(nest, order, tile, block, threads)
    return Schedule(
        vector,
        tiling.lanes,
        tuple(tile),
        tuple(block),
        tuple(order),
        packs=tiling.panel if packs else None,
        paneled=tiling.panel if paneled else None,
        ahead=(*next_tile(nest, order, tile, vector), *[(other, 2 * CACHE_LINE // itemsize)] * columns),
    )


def dense_strides(sizes: list[int]) -> list[int]:
    return [math.prod(sizes[at + 1 :]) for at in range(len(sizes))]


def copy_nest(source: Access, sizes: list[int], strides: list[int]) -> Nest:
    """A nest that copies operand 0 to operand 1, which has `strides`."""
    loops: list[tuple[int, int, int]] = []
    for size, read, write in zip(sizes, source.strides, strides, strict=True):
        if loops and loops[-1][1:] == (read * size, write * size):
            loops[-1] = (loops[-1][0] * size, read, write)
        elif size > 1:
            loops.append((size, read, write))
    counts, reads, writes = zip(*loops or [(1, 0, 0)], strict=True)
    terms = (Term("load", source.dtype, (), 0), Term("store", source.dtype, (0,), 1))
    return Nest(counts, (False,) * len(counts), (Access(source.dtype, reads), Access(source.dtype, writes)), terms)
