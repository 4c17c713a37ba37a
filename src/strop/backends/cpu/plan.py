"""From a program to scheduled kernels in planned memory: everything short of machine code."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

from strop.backends.cpu import scalar
from strop.backends.cpu.paging import insert_releases
from strop.backends.cpu.products import PANEL_BYTES, Tiling, best_tiling, copy_nest, dense_strides, product_schedule
from strop.backends.cpu.schedule import SCRATCH_BYTES, SHARED_CYCLES, Schedule, ceil_div, cycles, streaming
from strop.backends.cpu.targets import Target
from strop.compiler.backend import Precision, Program
from strop.compiler.fusion import fuse
from strop.compiler.lowering import lower
from strop.compiler.lowering.primitives import Methods, Words
from strop.compiler.memory import MemoryPlan
from strop.compiler.simplify import simplify
from strop.compiler.steps import Access, Block, Buffer, Kernel, Loop, Step, Stored
from strop.graph.control import Cond, While
from strop.graph.core import Node, Variable, trace
from strop.graph.elementwise import Bitcast, Cast, Elementwise
from strop.graph.indexing import Gather
from strop.graph.movement import Assemble
from strop.graph.recompute import Reread
from strop.graph.scan import Scan
from strop.graph.types import BOOL


@dataclass(eq=False)
class Panels(Buffer):
    """A packed copy of an operand. Programs that pack a weight the same way have the same `identity`."""

    identity: Hashable | None


def _supports(target: Target, node: Node) -> bool:
    primitive, types = node.primitive, [value.dtype for value in (*node.inputs, *node.outputs)]
    if isinstance(primitive, Cast):
        return scalar.has_cast(types[0], types[1], target)
    if isinstance(primitive, Bitcast):
        return BOOL not in types
    if isinstance(primitive, Elementwise) and not scalar.has_code(primitive.name):
        return False
    moves = isinstance(primitive, Assemble | Gather | Words | Reread | Scan | While | Cond) or primitive == Elementwise(
        "where"
    )
    return moves or scalar.ELEMENT_TYPES.issuperset(types)


def plan_for(program: Program, target: Target, threads: int, precision: Precision) -> Plan:
    """The quickest plan that, if it can be done, is within the program's room."""
    if not program.may_page:
        plan = Plan(program, target, threads, precision)
        if plan.working_bytes <= program.room:
            return plan
    return Plan(program, target, threads, "float32", frugal=True)


def is_guard(step: Step) -> bool:
    return isinstance(step, Kernel) and step.nest.mixing is not None and step.nest.mixing.guarded


class Plan:
    def __init__(
        self, program: Program, target: Target, threads: int, precision: Precision, frugal: bool = False
    ) -> None:
        """A `frugal` plan keeps no packed copies of weights, and pages if it must and may."""
        self.target, self._frugal = target, frugal
        dots = frozenset(dot for dot in target.dots if dot != "dot_bf16" or precision == "bfloat16")
        methods = Methods(
            target.vector_bytes // 4, precision != "float32", dots, fixed_point=True, training=bool(program.updated)
        )
        graph = trace(program.graph, [value.type for value in program.graph.inputs])
        graph = lower(simplify(graph), methods)
        self.setup, self.main = fuse(Program(graph, program.updated), threads, partial(_supports, target))
        self.schedules: dict[Kernel, Schedule] = {}
        self._schedule(self.setup)
        self._schedule(self.main)
        # What the setup leaves for the program must outlast the arena, which other programs use in between.
        read = {buffer for step in self.main.steps for buffer, _ in step.touches()}
        self.lasting = self.setup.buffers & read
        self.setup.buffers -= read
        self.memory = {block: MemoryPlan(block) for block in (self.setup, self.main)}
        self.arena_bytes = self.resident_bytes = max(plan.size for plan in self.memory.values())
        self.paged = program.may_page and self.working_bytes > program.room
        if self.paged:
            window = program.room - (self.working_bytes - self.resident_bytes)
            self.resident_bytes = max(insert_releases(*each, window) for each in self.memory.items())

    @property
    def working_bytes(self) -> int:
        return self.resident_bytes + sum(buffer.nbytes for buffer in self.lasting) + self.main.threads * SCRATCH_BYTES

    def _schedule(self, block: Block) -> None:
        # Packing may add kernels to any enclosing block; they land here just ahead of the step that is being visited.
        steps, block.steps = block.steps, []
        for step in steps:
            if isinstance(step, Loop):
                self._schedule(step.body)
            elif isinstance(step, Kernel):
                self._schedule_kernel(step, block)
            block.steps.append(step)

    def _schedule_kernel(self, kernel: Kernel, block: Block) -> None:
        threads = block.threads if cycles(kernel.nest, self.target) >= SHARED_CYCLES else 1
        tiling = best_tiling(kernel.nest, self.target, True)
        if tiling and (self._frugal or kernel.operands[tiling.panel][0].block is block):
            tiling = best_tiling(kernel.nest, self.target, False)
        if tiling is None:
            self.schedules[kernel] = streaming(kernel.nest, self.target, threads)
            return
        paneled = self._worth_packing_early(kernel, tiling, block)
        if paneled:
            self._pack_early(kernel, tiling)
        self.schedules[kernel] = product_schedule(kernel.nest, tiling, threads, paneled)

    def _worth_packing_early(self, kernel: Kernel, tiling: Tiling, block: Block) -> bool:
        """Packing inside the kernel costs no memory, and little time if each panel serves many tiles."""
        nest, source = kernel.nest, kernel.operands[tiling.panel][0]
        if self._frugal or source.block is block or (tiling.is_contiguous(nest) and not tiling.is_spread(nest)):
            return False
        return source.nbytes <= PANEL_BYTES or tiling.reuse(nest) < 32

    def _pack_early(self, kernel: Kernel, tiling: Tiling) -> None:
        """Copy the operand into panels once, in the block where it last changes, and read those instead."""
        nest, vector, width = kernel.nest, tiling.vector, tiling.tile[tiling.vector]
        (source, offset), access = kernel.operands[tiling.panel], nest.accesses[tiling.panel]
        stack = [loop for loop in nest.loops(reduced=False) if access.strides[loop] and loop != vector]
        depth = nest.loops(reduced=True)
        loops = [*stack, vector, *depth]
        sizes = [ceil_div(nest.sizes[loop], width) if loop == vector else nest.sizes[loop] for loop in loops] + [width]
        reads = [access.strides[loop] * (width if loop == vector else 1) for loop in loops] + [access.strides[vector]]
        writes, at = dense_strides(sizes), len(stack)
        weight = source.source if isinstance(source, Stored) and isinstance(source.source, Variable) else None
        identity = weight and (weight, offset, nest.sizes[vector], *sizes, *reads)
        panels = Panels(source.dtype, math.prod(sizes), source.block, identity)
        source.block.buffers.add(panels)
        whole, rest = divmod(nest.sizes[vector], width)
        for first, count, columns in ((0, whole, width), (whole, 1, rest)):
            if count and columns:
                copy = copy_nest(
                    Access(access.dtype, tuple(reads)), [*sizes[:at], count, *sizes[at + 1 : -1], columns], writes
                )
                operands = [(source, offset + first * reads[at]), (panels, first * writes[at])]
                packing = Kernel(f"packing for {kernel.origin}", copy, operands)
                self._schedule_kernel(packing, source.block)
                source.block.steps.append(packing)
        strides = dict(zip(loops, writes, strict=False)) | {vector: writes[at] // width}
        accesses = list(nest.accesses)
        accesses[tiling.panel] = access._replace(strides=tuple(strides.get(x, 0) for x in range(len(nest.sizes))))
        kernel.nest = nest._replace(accesses=tuple(accesses))
        kernel.operands[tiling.panel] = (panels, 0)
