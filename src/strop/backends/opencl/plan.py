"""From a program to tiled kernels in planned memory: everything short of the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

from strop.backends.opencl.tiles import Profile, Tiling, best_tiling, inner_operands
from strop.compiler.backend import Program
from strop.compiler.fusion import fuse
from strop.compiler.lowering import lower
from strop.compiler.lowering.primitives import Methods
from strop.compiler.memory import MemoryPlan
from strop.compiler.simplify import simplify
from strop.compiler.steps import Access, Block, Buffer, Kernel, Loop, Nest, Term
from strop.graph.core import Node, trace
from strop.graph.types import replace_axis

_LEAST_DEPTH = 256  # of each part of a reduction that is split
_LEAST_REUSE = 8  # of an operand that is worth copying into a better order

_best_tiling = lru_cache(1024)(best_tiling)


class Plan:
    def __init__(self, program: Program, profile: Profile, supports: Callable[[Node], bool]) -> None:
        self.profile = profile
        graph = trace(program.graph, [value.type for value in program.graph.inputs])
        graph = lower(simplify(graph), Methods(profile.lanes, training=bool(program.updated)))
        self.setup, self.main = fuse(Program(graph, program.updated), 1, supports)
        self.tilings: dict[Kernel, Tiling] = {}
        self._schedule(self.setup)
        self._schedule(self.main)
        # What the setup leaves for the program must outlast the arena, which other programs use in between.
        read = {buffer for step in self.main.steps for buffer, _ in step.touches()}
        self.lasting = self.setup.buffers & read
        self.setup.buffers -= read
        self.memory = {block: MemoryPlan(block) for block in (self.setup, self.main)}
        self.arena_bytes = max(plan.size for plan in self.memory.values())

    def _schedule(self, block: Block) -> None:
        # Packing may add kernels to any enclosing block; they land just ahead of the step that is being visited.
        steps, block.steps = block.steps, []
        for step in steps:
            if isinstance(step, Kernel):
                self._pack(step)
                for part in self._split(step, block):
                    self._append(part, block)
                continue
            if isinstance(step, Loop):
                self._schedule(step.body)
            block.steps.append(step)

    def _tiling(self, kernel: Kernel, packable: frozenset[int] = frozenset()) -> Tiling:
        read, written = ({buffer for buffer, writes in kernel.touches() if writes == side} for side in (False, True))
        merges = any(term.op in ("add_to", "scatter") for term in kernel.nest.terms)
        return _best_tiling(kernel.nest, self.profile, not merges and read.isdisjoint(written), packable)

    def _append(self, kernel: Kernel, block: Block) -> None:
        self.tilings[kernel] = self._tiling(kernel)
        block.steps.append(kernel)

    def _pack(self, kernel: Kernel) -> None:
        """Copy an operand that is read many times, such as transposed weights, so that its vectors are contiguous."""
        nest = kernel.nest
        loaded = {term.detail for term in nest.terms if term.op == "load"}
        loaded -= {term.operand for term in nest.terms if term.writes}
        walks = {at: [loop for loop, x in enumerate(nest.accesses[at].strides) if x] for at in inner_operands(nest)}
        sizes = {at: math.prod(nest.sizes[loop] for loop in loops) for at, loops in walks.items() if at in loaded}
        packable = frozenset(
            at for at, n in sizes.items() if n * _LEAST_REUSE <= nest.points and n <= 2 * kernel.operands[at][0].size
        )
        vector, lanes, _ = self._tiling(kernel, packable)
        for at in sorted(packable):
            (dtype, strides), source = nest.accesses[at], kernel.operands[at]
            if lanes == 1 or strides[vector] in (0, 1):
                continue
            loops = sorted(walks[at], key=lambda loop: (loop == vector, nest.reduced[loop]))
            lengths = tuple(nest.sizes[loop] for loop in loops)
            block, dense = source[0].block, _dense(lengths)
            kernel.operands[at] = (block.allocate(dtype, sizes[at]), 0)
            accesses = (Access(dtype, tuple(strides[loop] for loop in loops)), Access(dtype, dense))
            terms = (Term("load", dtype, (), 0), Term("store", dtype, (0,), 1))
            copy = Nest(lengths, (False,) * len(loops), accesses, terms)
            self._append(Kernel(kernel.origin, copy, [source, kernel.operands[at]]), block)
            packed = Access(dtype, _spread(loops, dense, len(strides)))
            kernel.nest = nest = nest._replace(accesses=(*nest.accesses[:at], packed, *nest.accesses[at + 1 :]))

    def _split(self, kernel: Kernel, block: Block) -> list[Kernel]:
        """A long reduction with few results, such as a filter's gradient, as many short ones and then their total."""
        nest, reduced = kernel.nest, kernel.nest.loops(reduced=True)
        reductions, early, late = nest.stages()
        if not reductions or not reduced or not late:
            return [kernel]
        loop, depth = reduced[0], math.prod(nest.sizes[each] for each in reduced)
        tiling = self._tiling(kernel)
        length = nest.sizes[loop] // (tiling.lanes if tiling.vector == loop else 1)
        # Parts also keep their operands in cache, and their sums accurate.
        wanted = max(self.profile.items // tiling.items(nest), depth // (4 * _LEAST_DEPTH))
        parts = max((n for n in range(2, min(wanted, depth // _LEAST_DEPTH) + 1) if length % n == 0), default=1)
        if parts == 1 or nest.points < 1 << 16:
            return [kernel]
        kept, share = nest.loops(reduced=False), nest.sizes[loop] // parts
        lengths = (parts, *(nest.sizes[each] for each in kept))
        layout = _spread([0, *(each + 1 for each in kept)], _dense(lengths), len(nest.sizes) + 1)
        partial = [Access(nest.terms[at].dtype, layout) for at in reductions]
        operands = [*kernel.operands, *((block.allocate(x.dtype, math.prod(lengths)), 0) for x in partial)]
        numbers = dict(zip(reductions, range(len(nest.accesses), len(operands)), strict=True))

        stores = [Term("store", nest.terms[at].dtype, (at,), operand) for at, operand in numbers.items()]
        first = Nest(
            (parts, *replace_axis(nest.sizes, loop, share)),
            (False, *nest.reduced),
            (*(Access(dtype, (strides[loop] * share, *strides)) for dtype, strides in nest.accesses), *partial),
            (*nest.terms, *stores),
        )
        # The parts' sums are loaded ahead of all other terms, whose numbers move up.
        loads = [Term("load", nest.terms[at].dtype, (), operand) for at, operand in numbers.items()]
        moved = [
            term._replace(
                arguments=(reductions.index(at),)
                if at in numbers
                else tuple(len(loads) + each for each in term.arguments)
            )
            for at, term in enumerate(nest.terms)
        ]
        second = Nest(
            (parts, *(1 if flag else n for n, flag in zip(nest.sizes, nest.reduced, strict=True))),
            (True, *nest.reduced),
            (*(Access(dtype, (0, *strides)) for dtype, strides in nest.accesses), *partial),
            (*loads, *moved),
        )
        return [
            _pruned(kernel.origin, first, operands, [*early, *range(len(nest.terms), len(first.terms))]),
            _pruned(kernel.origin, second, operands, [len(loads) + at for at in late]),
        ]


def _pruned(origin: str, nest: Nest, operands: Sequence[tuple[Buffer, int]], writes: list[int]) -> Kernel:
    """The kernel with only the terms and operands that these writes need."""
    needed = set(writes)
    for at in reversed(range(len(nest.terms))):
        needed.update(nest.terms[at].arguments if at in needed else ())
    order = sorted(needed)
    used = sorted({operand for at in order if (operand := nest.terms[at].operand) is not None})
    terms = []
    for term in (nest.terms[at] for at in order):
        detail = term.detail
        if term.operand is not None:
            operand = used.index(term.operand)
            detail = operand if isinstance(detail, int) else detail._replace(operand=operand)
        terms.append(term._replace(arguments=tuple(map(order.index, term.arguments)), detail=detail))
    accesses = tuple(nest.accesses[at] for at in used)
    return Kernel(origin, nest._replace(accesses=accesses, terms=tuple(terms)), [operands[at] for at in used])


def _dense(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(sizes[at + 1 :]) for at in range(len(sizes)))


def _spread(loops: Sequence[int], strides: Sequence[int], count: int) -> tuple[int, ...]:
    """A stride for each of `count` loops: these for `loops`, and none for the others."""
    given = dict(zip(loops, strides, strict=True))
    return tuple(given.get(loop, 0) for loop in range(count))
