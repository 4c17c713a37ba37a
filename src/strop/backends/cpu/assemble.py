"""Write a planned block as the driver's table of instructions, with barriers only where threads could collide."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from strop.backends.cpu import jit
from strop.backends.cpu.driver import DIVIDED, SHARED, Op, Slot
from strop.backends.cpu.kernel import fill_kernel, nest_kernel, release_kernel
from strop.backends.cpu.paging import Release
from strop.backends.cpu.plan import Plan
from strop.backends.cpu.schedule import SHARED_CYCLES, cycles
from strop.compiler.memory import MemoryPlan
from strop.compiler.steps import (
    Alias,
    Argument,
    Block,
    Buffer,
    Cursor,
    Fill,
    HostCall,
    Kernel,
    Loop,
    Step,
    Stored,
    Test,
)
from strop.graph.core import Variable
from strop.graph.types import Array

_FILL_RUN = 1 << 14  # the most elements in one task of a fill


class Address(NamedTuple):
    slot: int
    offset: int


class _Use(NamedTuple):
    """Bytes that a step has touched since the last barrier."""

    slot: int
    start: int
    stop: int
    writes: bool
    owner: int
    buffer: Buffer | None = None
    gaps: bool = False  # only the buffer's padding, which no kernel writes

    @property
    def region(self) -> Buffer | int:
        """Only uses of one region can collide. Memory at a fixed address belongs to one buffer."""
        return self.buffer if self.buffer and self.slot == Slot.ZERO else self.slot


class Assembly:
    def __init__(
        self, plan: Plan, block: Block, arguments: int, lasting: Mapping[Buffer, Array], host: Callable[[HostCall], int]
    ) -> None:
        self.plan, self.host = plan, host
        self.addresses = {buffer: Address(Slot.ZERO, array.ctypes.data) for buffer, array in lasting.items()}
        self.kept: list[Any] = []  # whatever the table points to
        self.steps: dict[int, Step] = {}  # by the word at which their instruction starts
        self.threads = 1
        self.needs_team = False  # whether a smaller team would add in another order
        self.slots = Slot.ARGUMENTS + arguments
        self.commit: int | None = None  # the word at which variables begin to change
        self._words: list[int] = []
        self._block(block, plan.memory[block], Slot.ARENA)
        self.table = np.array(self._words, np.int64)

    def address(self, buffer: Buffer, element: int = 0) -> Address:
        if isinstance(buffer, Argument):
            start = Address(Slot.ARGUMENTS + buffer.position, 0)
        elif isinstance(buffer, Alias):
            start = self.address(buffer.parent)
        elif isinstance(buffer, Stored):
            start = self._keep(buffer.source.array if isinstance(buffer.source, Variable) else buffer.source)
        else:
            start = self.addresses[buffer]
        return Address(start.slot, start.offset + element * buffer.dtype.itemsize)

    def _keep(self, array: Array) -> Address:
        self.kept.append(array)
        return Address(Slot.ZERO, array.ctypes.data)

    def _new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def _is_large(self, step: Step) -> bool:
        """Whether the step is worth sharing among threads."""
        if isinstance(step, Loop):
            return step.threads > 1 or (step.body.threads > 1 and any(map(self._is_large, step.body.steps)))
        if isinstance(step, Kernel):
            return (
                self.plan.schedules[step].tasks(step.nest) > 1 and cycles(step.nest, self.plan.target) >= SHARED_CYCLES
            )
        return isinstance(step, Fill) and step.runs[:, 1].sum() > 2 * _FILL_RUN

    def _block(self, block: Block, memory: MemoryPlan, slot: int, *, alone: bool = False) -> None:
        self.addresses |= {x: Address(slot, at) for x, at in memory.offsets.items() if isinstance(x, Buffer)}
        large = [block.threads > 1 and not alone and self._is_large(step) for step in block.steps]
        team = block.threads if any(large) else 1
        self.threads = max(self.threads, team)
        turns = itertools.cycle(range(team))
        pending: dict[Buffer | int, list[_Use]] = {}
        for step, is_large, next_is_large in zip(block.steps, large, [*large[1:], False], strict=False):
            # Padding is best written by the threads that will write what lies beside it.
            shared = is_large or isinstance(step, Test) or (isinstance(step, Fill) and next_is_large)
            owner = SHARED if shared else 0
            if self.commit is None and step.commits:
                # A fault or a timeout must stop all of the changes or none, so every thread has to know of it by now.
                self._words += [Op.BARRIER, 2]
                pending, self.commit = {}, len(self._words)
            if isinstance(step, Release):
                self._words += [Op.BARRIER, 2]
                self._step(step, 0, memory, slot)
                self._words += [Op.BARRIER, 2]
                continue
            if team > 1:
                uses = [self._use(step, buffer, writes) for buffer, writes in step.touches()]
                if isinstance(step, Loop):
                    uses.append(_Use(slot, memory.offsets[step], memory.offsets[step] + memory.bytes_of(step), True, 0))
                waits = {old.owner for new in uses for old in pending.get(new.region, ()) if _collide(old, new)}
                if not shared and not any(isinstance(x, HostCall | Test) for x in step.walk()):
                    # A small step follows the one that it depends on; unrelated ones are dealt round.
                    owner = (
                        next(iter(waits)) if len(waits) == 1 and SHARED not in waits else 0 if waits else next(turns)
                    )
                if waits and (shared or waits != {owner}):
                    self._words += [Op.BARRIER, 2]
                    pending = {}
                for use in uses:
                    pending.setdefault(use.region, []).append(use._replace(owner=owner))
            self._step(step, owner, memory, slot)
        if team > 1 and block not in (self.plan.main, self.plan.setup):
            self._words += [Op.BARRIER, 2]

    def _use(self, step: Step, buffer: Buffer, writes: bool) -> _Use:
        slot, start = self.address(buffer)
        return _Use(slot, start, start + buffer.nbytes, writes, 0, buffer, isinstance(step, Fill) and step.only_gaps)

    def _step(self, step: Step, owner: int, memory: MemoryPlan, slot: int) -> None:
        start = len(self._words)
        self.steps[start] = step
        if isinstance(step, Loop):
            self._loop(step, owner, memory.bodies[step], Address(slot, memory.offsets[step]))
        elif isinstance(step, Test):
            self._words += [
                Op.TEST,
                0,
                owner,
                step.wanted,
                0,
                0,
                *self.address(step.flag.buffer, step.flag.layout.offset),
            ]
        else:
            function, tasks, operands = self._call(step)
            self._words += [Op.KERNEL, 0, owner, tasks, function, 0, *itertools.chain(*operands)]
        self._words[start + 1] = len(self._words) - start

    def _call(self, step: Step) -> tuple[int, int, list[Address]]:
        """The function, its number of tasks and its operands."""
        if isinstance(step, HostCall):
            return self.host(step), 1, [self.address(x.buffer, x.layout.offset) for x in (*step.inputs, *step.outputs)]
        if isinstance(step, Kernel):
            schedule = self.plan.schedules[step]
            code = jit.load(self.plan.target, nest_kernel, step.nest, schedule)
            tasks, operands = schedule.tasks(step.nest), [self.address(*operand) for operand in step.operands]
        elif isinstance(step, Release):
            code = jit.load(self.plan.target, release_kernel)
            tasks, operands = 1, [Address(Slot.ARENA, 0), Address(Slot.ARENA, self.plan.arena_bytes)]
        else:
            assert isinstance(step, Fill)
            number = np.array(step.value, step.buffer.dtype)
            code = jit.load(self.plan.target, fill_kernel, np.dtype(f"V{number.itemsize}"))
            runs = [
                (at, min(_FILL_RUN, a + n - at)) for a, n in step.runs.tolist() for at in range(a, a + n, _FILL_RUN)
            ]
            tasks, operands = (
                len(runs),
                [self.address(step.buffer), self._keep(number), self._keep(np.array(runs, np.int64))],
            )
        self.kept.append(code)
        return code.addresses["kernel"], tasks, operands

    def _loop(self, loop: Loop, owner: int, memory: MemoryPlan, arena: Address) -> None:
        slot = self._new_slot()
        cursors = [(slot, *arena, 0, memory.size if loop.threads > 1 else 0)]
        for cursor in loop.cursors:
            if cursor.size and (
                cursor.parent.root in self.addresses or isinstance(cursor.parent.root, Argument | Stored)
            ):
                cursors.append(self._cursor(cursor, loop))
        mode = DIVIDED if loop.threads > 1 else owner
        self.needs_team |= mode == DIVIDED and any(cursor.per_thread for cursor in loop.cursors)
        self._words += [Op.LOOP, 0, mode, loop.length, len(cursors), 0, *itertools.chain(*cursors)]
        self._block(loop.body, memory, slot, alone=mode != SHARED)

    def _cursor(self, cursor: Cursor, loop: Loop) -> tuple[int, int, int, int, int]:
        self.addresses[cursor] = Address(self._new_slot(), 0)
        first, per_step = (
            (cursor.per_step * (loop.length - 1), -cursor.per_step) if loop.reverse else (0, cursor.per_step)
        )
        itemsize = cursor.dtype.itemsize
        per_thread = cursor.per_thread * itemsize if loop.threads > 1 else 0
        return self.addresses[cursor].slot, *self.address(cursor.parent, first), per_step * itemsize, per_thread


def _collide(a: _Use, b: _Use) -> bool:
    if a.gaps and b.writes and a.buffer is b.buffer:
        return False
    return (a.writes or b.writes) and a.start < b.stop and b.start < a.stop
