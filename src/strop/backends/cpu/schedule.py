"""How a nest is run: which loop fills the vectors, the register tile, the cache blocks and the threads' tasks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from strop.backends.cpu.scalar import COSTS
from strop.backends.cpu.targets import Target
from strop.compiler.steps import Mixing, Nest

# Each thread has this much scratch memory: half for a packed panel, half for partial sums.
SCRATCH_BYTES = 512 << 10
# A kernel of fewer cycles than this is not worth a barrier.
SHARED_CYCLES = 2500

FAR_BYTES = 256 << 10


class Schedule(NamedTuple):
    vector: int  # the loop that runs along the lanes
    lanes: int
    tile: tuple[int, ...]  # how many positions of each loop are unrolled together
    block: tuple[int, ...]  # how many make a task (kept loops) or one pass over partial sums (reduced loops)
    order: tuple[int, ...]  # the kept loops, outermost first
    sliding: int | None = None  # the operand that windows slide over; each load goes at once to every sum that needs it
    packs: int | None = None  # the operand that is copied into a contiguous panel before it is used
    paneled: int | None = None  # the operand that comes in panels: contiguous within a tile, whatever its stride
    ahead: tuple[tuple[int, int], ...] = ()  # operands to prefetch, each with the distance in elements

    def blocks(self, nest: Nest, loop: int) -> int:
        return -(-nest.sizes[loop] // self.block[loop])

    def tasks(self, nest: Nest) -> int:
        return math.prod(self.blocks(nest, loop) for loop in self.order)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def full_lanes(nest: Nest, target: Target) -> int:
    """Narrow elements do not get more lanes, so that every term of a nest has the same number."""
    # A product keeps its lanes whatever its epilogue computes in.
    wide = "" if factors(nest) else "f"
    floats = [term.dtype.itemsize for term in nest.terms if term.dtype.kind == wide or term.op == "reduce"]
    return target.vector_bytes // max([4, *floats])


def lanes_for(size: int, full: int) -> int:
    """A short loop gets a short vector."""
    return min(full, 1 << (size - 1).bit_length())


def cycles(nest: Nest, target: Target) -> float:
    """A rough time, enough to tell whether threads will help."""
    reductions, early, late = nest.stages()
    inner = nest.needs([*early, *(nest.terms[at].arguments[0] for at in reductions)])
    kept = math.prod(nest.sizes[loop] for loop in nest.loops(reduced=False))
    each = 1 if factors(nest) else 0.5 if nest.mixing else _work(nest, inner)
    return (nest.points * each + kept * _work(nest, nest.needs(late))) / full_lanes(nest, target) / 2


def _work(nest: Nest, terms: Sequence[int]) -> int:
    return sum(COSTS.get(nest.terms[at].op, 1 if nest.terms[at].operand is None else 3) for at in terms)


def factors(nest: Nest) -> tuple[int, int] | None:
    """The two operands, if the nest's inner work is nothing but a sum of their products."""
    reductions, early, _ = nest.stages()
    if len(reductions) != 1 or early or nest.terms[reductions[0]].detail != "add":
        return None
    product = nest.terms[nest.terms[reductions[0]].arguments[0]]
    loads = [nest.terms[at] for at in product.arguments]
    if not product.op.startswith(("multiply", "dot_")) or any(term.op != "load" for term in loads):
        return None
    return loads[0].detail, loads[1].detail


def is_far(nest: Nest, operand: int) -> bool:
    """Whether the operand is too large to be waiting in the nearer caches."""
    access = nest.accesses[operand]
    reach = sum((size - 1) * abs(stride) for size, stride in zip(nest.sizes, access.strides, strict=True))
    return reach * access.dtype.itemsize > FAR_BYTES


def next_tile(nest: Nest, order: Sequence[int], tile: Sequence[int], vector: int) -> list[tuple[int, int]]:
    """How far on each large operand of the epilogue will be. It is used in bursts, which no prefetcher follows."""
    moving = [loop for loop in order if loop != vector and nest.sizes[loop] > tile[loop]]
    operands = {nest.terms[at].operand for at in nest.needs(nest.stages()[2])}
    return [
        (at, access.strides[moving[-1]] * tile[moving[-1]])
        for at, access in enumerate(nest.accesses)
        if moving and at in operands and access.strides[vector] == 1 and is_far(nest, at)
    ]


def share_out(nest: Nest, order: Sequence[int], tile: Sequence[int], block: list[int], threads: int) -> None:
    """Shrink blocks, outermost first, until there are enough tasks to keep the threads evenly busy."""
    for loop in order:
        others = math.prod(ceil_div(nest.sizes[each], block[each]) for each in order if each != loop)
        tiles = ceil_div(nest.sizes[loop], tile[loop])
        tasks = others * ceil_div(nest.sizes[loop], block[loop])
        if tasks % threads == 0 or tasks >= 16 * threads:
            return
        parts = threads // math.gcd(threads, others)
        even = tiles % parts == 0 or tiles >= 16 * parts
        block[loop] = min(block[loop], tile[loop] * (ceil_div(tiles, parts) if even else 1))


def block_reduction(nest: Nest, tile: Sequence[int], block: list[int], limit: int) -> bool:
    """Cut the reduced loops, outermost first, into equal passes of about `limit` points. Returns whether it did."""
    loops = nest.loops(reduced=True)
    for at, loop in enumerate(loops):
        inner = math.prod(nest.sizes[each] for each in loops[at + 1 :])
        if nest.sizes[loop] * inner <= limit or tile[loop] == nest.sizes[loop]:
            break
        block[loop] = max(n for n in range(1, max(1, limit // inner) + 1) if nest.sizes[loop] % n == 0)
        if block[loop] * inner * 8 < limit:  # a prime length: passes would be too short to pay
            block[loop] = nest.sizes[loop]
            break
        if inner <= limit:
            break
    return any(block[loop] < nest.sizes[loop] for loop in loops)


@lru_cache(maxsize=4096)
def streaming(nest: Nest, target: Target, threads: int) -> Schedule:
    """For all but matrix products: elementwise work, copies, reductions, pooling and depthwise convolution."""
    full, kept = full_lanes(nest, target), nest.loops(reduced=False)
    tile, block = [1] * len(nest.sizes), list(nest.sizes)
    scatter = next((term for term in nest.terms if term.op == "scatter"), None)
    if scatter:
        # Updates may land on one another, so they go in order, and share a vector only where they cannot.
        table, index = (nest.accesses[at] for at in (scatter.detail.operand, nest.terms[scatter.arguments[1]].detail))
        tile[-1] = lanes_for(nest.sizes[-1], full) if table.strides[-1] and not index.strides[-1] else 1
        return Schedule(len(tile) - 1, tile[-1], tuple(tile), nest.sizes, tuple(kept))

    if nest.mixing:
        return _for_mixing(nest, nest.mixing, full, threads)

    vector = min(reversed(range(len(tile))), key=lambda loop: _cost_along(nest, loop, full))
    lanes = tile[vector] = lanes_for(nest.sizes[vector], full)
    vectors, sliding = ceil_div(nest.sizes[vector], lanes), None
    reductions = len(nest.stages()[0])
    if not reductions:
        if (across := crossing_loop(nest, vector)) is not None:
            tile[across] = min(lanes, nest.sizes[across])
    elif nest.reduced[vector]:
        tile[vector] *= min(max(1, 4 // reductions), vectors)
    else:
        sliding = _unroll_windows(nest, vector, tile, target)
        totals = reductions * math.prod(tile[loop] for loop in kept if loop != vector)
        tile[vector] *= _even_part(vectors, max(1, (4 if sliding is not None or _heavy(nest) else 8) // totals))
    order = [loop for loop in kept if loop != vector] + [vector] * (vector in kept)
    share_out(nest, order, tile, block, threads)
    # A long reduction would otherwise go through all of memory once for each vector of a row.
    row = math.prod(block[loop] for loop in kept)
    if reductions and not nest.reduced[vector] and block[vector] > tile[vector] and row * reductions <= 4096:
        block_reduction(nest, tile, block, max(32, 8192 // nest.sizes[vector]))
    return Schedule(vector, lanes, tuple(tile), tuple(block), tuple(order), sliding)


def _for_mixing(nest: Nest, mixing: Mixing, full: int, threads: int) -> Schedule:
    """A tile is all of the mixed loops, for one vector of channels."""
    mixed = {loop for result, source, _ in mixing.passes for loop in (result, source)}
    tile, block = [size if loop in mixed else 1 for loop, size in enumerate(nest.sizes)], list(nest.sizes)
    order = nest.loops(reduced=False)
    vector = next((loop for loop in reversed(order) if loop not in mixed), order[-1])
    lanes = 1 if vector in mixed else lanes_for(nest.sizes[vector], full)
    tile[vector] *= lanes
    share_out(nest, order, tile, block, threads)
    return Schedule(vector, lanes, tuple(tile), tuple(block), tuple(order))


def _heavy(nest: Nest) -> bool:
    return _work(nest, range(len(nest.terms))) > 24


def _even_part(count: int, limit: int) -> int:
    """The size of part, up to `limit`, that cuts `count` with the least left over."""
    divisor = max(n for n in range(1, limit + 1) if count % n == 0)
    return divisor if divisor * 2 >= min(limit, count) else limit


def crossing_loop(nest: Nest, vector: int) -> int | None:
    """A loop along which an operand is contiguous though it is not along `vector`, so that blocks can be transposed."""
    for term in nest.terms:
        strides = nest.accesses[term.detail].strides if term.op == "load" else None
        if strides and strides[vector] not in (0, 1) and 1 in strides and nest.sizes[strides.index(1)] >= 4:
            return strides.index(1) if _work(nest, range(len(nest.terms))) < 80 and not any(nest.reduced) else None
    return None


def _cost_along(nest: Nest, loop: int, full: int) -> float:
    """Instructions for each element, if `loop` ran along the lanes."""
    size = nest.sizes[loop]
    width = size / ceil_div(size, full)
    across = crossing_loop(nest, loop)
    reductions, _, late = nest.stages()
    afterwards = set(nest.needs(late)) if reductions else set()
    depth = math.prod(nest.sizes[each] for each in nest.loops(reduced=True))
    cost = 10 * len(reductions) / depth if nest.reduced[loop] else 0.0
    for at, term in enumerate(nest.terms):
        each = float(COSTS.get(term.op, 1))
        if term.operand is not None and (strides := nest.accesses[term.operand].strides)[loop] not in (0, 1):
            each = 6 if term.op == "load" and across is not None and strides[across] == 1 else 2 * width
        if term.op == "gather" and nest.accesses[nest.terms[term.arguments[0]].detail].strides[loop]:
            each = 4 * width
        if at in afterwards and term.op != "reduce":
            cost += each / depth / (1 if nest.reduced[loop] else width)
        else:
            cost += each / width
    return cost


def _unroll_windows(nest: Nest, vector: int, tile: list[int], target: Target) -> int | None:
    """Unroll a window's taps together with the positions that it slides over, so that each load serves several."""
    limit = target.registers // 4 if not _heavy(nest) or factors(nest) else 2
    kept, reduced = ([loop for loop in nest.loops(reduced=flag) if loop != vector] for flag in (False, True))
    if math.prod(nest.sizes[loop] for loop in reduced) <= 9 and not factors(nest):
        for loop in reduced:
            tile[loop] = nest.sizes[loop]
        return 0
    windows = _windows(nest, kept, reduced)
    for taps, positions, operand in windows[:1]:
        tile[taps] = nest.sizes[taps]
        if nest.reduced[taps]:
            tile[positions] = _even_part(nest.sizes[positions], limit)
            # A second row of results shares most of its loads with the first, if all the filter fits in registers too.
            for down, rows, _ in [
                each for each in windows if nest.reduced[each[0]] and not {taps, positions} & {*each[:2]}
            ][:1]:
                if factors(nest) and 2 * tile[positions] + tile[taps] * nest.sizes[down] < target.registers - 4:
                    tile[down], tile[rows] = nest.sizes[down], 2
            return operand
        # A filter's gradient: keep the whole window's sums in registers, if they fit.
        tile[positions] = _even_part(nest.sizes[positions], limit // 2)
        fitting = [loop for loop in kept if loop != taps and nest.sizes[loop] * tile[taps] <= target.registers // 2]
        if fitting:
            tile[fitting[-1]] = nest.sizes[fitting[-1]]
        return None
    # No window: neighbouring points still give the independent sums that hide the latency of each.
    if kept and nest.sizes[vector] <= 2 * tile[vector]:
        tile[kept[-1]] = _even_part(nest.sizes[kept[-1]], limit // 2)
    return None


def _windows(nest: Nest, kept: Sequence[int], reduced: Sequence[int]) -> list[tuple[int, int, int]]:
    """Loops of taps and of positions that walk an operand together, innermost first, each pair with that operand."""
    found = []
    for a, b in itertools.product(reversed(kept), reversed(reduced)):
        taps, positions = sorted((b, a), key=lambda loop: nest.sizes[loop])
        for operand, access in enumerate(nest.accesses):
            p, q = abs(access.strides[taps]), abs(access.strides[positions])
            if nest.sizes[taps] <= 11 and p and q and (q in (p, 2 * p) or p in (2 * q, 3 * q, 4 * q)):
                found.append((taps, positions, operand))
    return found
