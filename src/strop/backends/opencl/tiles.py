"""How much of a nest one work item takes: a tile of results that it keeps in registers while it reduces."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from strop.compiler.steps import Nest


class Profile(NamedTuple):
    """What matters about a kind of device."""

    lanes: int  # of the widest vector that is worth using
    sums: int  # the vectors of running sums that fit in a work item's registers
    items: int  # the work items that keep it busy
    group: int  # the work items in a group
    run: int  # the neighbouring elements that one work item should fill


def cpu_profile(cores: int, lanes: int) -> Profile:
    """A work item is a thread's whole attention. Only the widest vectors come with 32 registers."""
    return Profile(min(max(lanes, 4), 16), 16 if lanes >= 16 else 12, 4 * cores, 1, 4096)


def gpu_profile(units: int, largest_group: int) -> Profile:
    """Loads of 128 bits and about 64 registers a work item are what Mali, Adreno and desktop GPUs have in common."""
    return Profile(4, 8, 512 * units, min(64, largest_group), 64)


class Tiling(NamedTuple):
    vector: int  # the loop that a vector's lanes lie along
    lanes: int
    extents: tuple[int, ...]  # along each loop; the last tile of a loop is moved back to fit, and repeats some work

    def counts(self, nest: Nest) -> dict[int, int]:
        """The tiles along each loop that work items share out, with the vector loop running fastest."""
        loops = [loop for loop in range(len(nest.sizes)) if loop not in serial_loops(nest)]
        loops.sort(key=lambda loop: loop == self.vector)
        return {loop: -(-nest.sizes[loop] // self.extents[loop]) for loop in loops}

    def items(self, nest: Nest) -> int:
        return math.prod(self.counts(nest).values())


def serial_loops(nest: Nest) -> list[int]:
    """Those that one work item walks in order: the reduced ones, and any along which a scatter may hit one place."""
    tables = [nest.accesses[term.detail.operand] for term in nest.terms if term.op == "scatter"]
    return [loop for loop, flag in enumerate(nest.reduced) if flag or any(not x.strides[loop] for x in tables)]


def inner_operands(nest: Nest) -> list[int]:
    """The operands that are read or written at every point."""
    reductions, early, late = nest.stages()
    roots = [*early, *(nest.terms[at].arguments[0] for at in reductions)] if reductions else late
    return sorted({operand for at in nest.needs(roots) if (operand := nest.terms[at].operand) is not None})


def best_tiling(nest: Nest, profile: Profile, repeatable: bool, packable: frozenset[int] = frozenset()) -> Tiling:
    """`repeatable` says that a point may be computed twice. `packable` operands can be copied into any order."""
    inner, serial = inner_operands(nest), serial_loops(nest)
    depth = math.prod(nest.sizes[loop] for loop in serial)

    def cost(tiling: Tiling) -> float:
        vector, lanes, extents = tiling
        counts = [extent // lanes if loop == vector else extent for loop, extent in enumerate(extents)]
        moves = [0.0] * len(nest.accesses)
        for at, (_, strides) in enumerate(nest.accesses):
            apart = strides[vector] not in (0, 1)
            each = 1 if not apart else 1.1 if at in packable else 1.5 * lanes
            moves[at] = each * math.prod(count for count, stride in zip(counts, strides, strict=True) if stride)
        vectors, loads = math.prod(counts), sum(moves[at] for at in inner)
        # A sum waits for the one before it, so a small tile cannot keep the multipliers busy.
        step = max(loads, vectors, 6) + 0.3 * min(loads, vectors)
        ending = 12 + sum(moves) + vectors * (len(nest.terms) / 2 + (8 * math.log2(lanes) if vector in serial else 0))
        items = tiling.items(nest)
        idle = max(1, profile.items / (items * max(1, depth // 256)))
        return items * math.sqrt(idle) * (step * depth / (lanes if vector in serial else 1) + ending)

    return min(_tilings(nest, profile, repeatable), key=cost)


def _tilings(nest: Nest, profile: Profile, repeatable: bool) -> Iterator[Tiling]:
    sizes, serial, reductions = nest.sizes, serial_loops(nest), len(nest.stages()[0])
    indexing = [term for term in nest.terms if term.op in ("gather", "scatter")]
    indices = [nest.accesses[nest.terms[term.arguments[-1]].detail] for term in indexing]
    room = max(1, profile.sums // reductions) if reductions and not indexing else 1

    def fits(loop: int, extent: int) -> bool:
        return sizes[loop] % extent == 0 or (repeatable and loop not in serial and extent < sizes[loop])

    for vector in reversed(range(len(sizes))):
        one_index = not any(access.strides[vector] for access in indices) and (
            nest.reduced[vector] or vector not in serial
        )
        lanes = next(n for n in (16, 8, 4, 2, 1) if n == 1 or (n <= profile.lanes and one_index and fits(vector, n)))
        widths = [n for n in (1, 2, 3, 4) if n == 1 or (n <= room and vector not in serial and fits(vector, n * lanes))]
        others = [loop for loop in reversed(range(len(sizes))) if loop != vector and loop not in serial]
        for width, loops in itertools.product(widths, itertools.combinations(others, min(2, len(others)))):
            options = ([n for n in range(1, min(room // width, 12) + 1) if fits(loop, n)] for loop in loops)
            for counts in itertools.product(*options):
                if width * math.prod(counts) <= room:
                    extents = dict(zip(loops, counts, strict=True)) | {vector: width * lanes}
                    yield Tiling(vector, lanes, tuple(extents.get(loop, 1) for loop in range(len(sizes))))
