"""One block of a plan, ready to be launched."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence

import numpy as np

from strop.backends.cpu.assemble import Assembly
from strop.backends.cpu.driver import Fault, Field, Job, expectations
from strop.backends.cpu.plan import Plan, is_guard
from strop.backends.cpu.pool import shared_pool
from strop.backends.cpu.race import RACING_CYCLES, Race
from strop.backends.cpu.schedule import cycles
from strop.backends.cpu.targets import Target
from strop.backends.cpu.workspace import Workspace
from strop.compiler.steps import Block, Buffer, HostCall, Kernel, Loop
from strop.errors import DeadlineError, StropError
from strop.graph.indexing import out_of_range
from strop.graph.types import Array, TensorType
from strop.system.deadline import deadline

_KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_int64)] * 2, ctypes.c_int64, ctypes.c_int64)
# Looking up an enumeration's member takes as long as a small kernel.
_ARENA, _FAULT, _DEADLINE, _THREADS = map(int, (Job.ARENA, Job.FAULT, Job.DEADLINE, Job.THREADS))


class NotFinite(Exception):
    """A method that is right only for finite numbers has met one that is not."""


class Routine:
    def __init__(
        self, plan: Plan, block: Block, types: Sequence[TensorType], lasting: dict[Buffer, Array], workspace: Workspace
    ) -> None:
        """`types` are those of the arrays that a run is given."""
        self.arena, self.pool = workspace.reserve(plan), shared_pool(plan.target)
        self._words, self._expected = np.zeros(len(Job), np.int64), expectations(types)
        self._callbacks: list[object] = []
        self._errors: list[BaseException] = []
        self.assembly = Assembly(plan, block, len(types), lasting, self._callback)
        self.threads, table = self.assembly.threads, self.assembly.table
        may_race = self.threads > 1 and not self.assembly.needs_team and _cycles(block, plan.target) < RACING_CYCLES
        self.race = Race(self.threads) if may_race else None
        self.job, self.address = self._words.data, self._words.ctypes.data  # a memoryview is the quickest to index
        self.job[Job.START], self.job[Job.END] = table.ctypes.data, table.ctypes.data + table.nbytes
        self.job[Job.SLOTS], self.job[Job.ARGUMENTS] = self.assembly.slots, len(types)
        self.job[Job.THREADS], self.job[Job.POOL] = self.threads, self.pool.address
        self.job[Job.SCRATCH], self.job[Job.EXPECTED] = workspace.scratch.ctypes.data, self._expected.ctypes.data
        self.job[Job.COMMIT] = table.ctypes.data + 8 * (self.assembly.commit or len(table))

    def run(self, arrays: tuple[object, ...]) -> bool:
        """Returns False, having done nothing, unless the arrays are exactly what the program takes."""
        job, pool, race, threads, start = self.job, self.pool, self.race, self.threads, 0.0
        job[_ARENA], job[_DEADLINE] = self.arena.address, deadline.get()
        if race:
            threads = job[_THREADS] = race.threads
            race.quiet -= 1
            start = time.perf_counter()
        if threads == 1:
            pool.launch(self.address, arrays)
        else:
            with pool.lock:
                if pool.threads < threads:
                    pool.grow(threads)
                pool.launch(self.address, arrays)
        if job[_FAULT]:
            return self._fail(job[_FAULT])
        if race and ((seconds := time.perf_counter() - start) > race.alarm or race.quiet < 0):
            race.record(seconds)
        return True

    def _fail(self, fault: int) -> bool:
        job = self.job
        if fault == Fault.MISFIT:
            return False
        if fault == Fault.HOST:
            raise self._errors.pop()
        if fault == Fault.EXPIRED:
            raise DeadlineError
        if fault == Fault.SIGNAL:  # ctypes raises what this call restores
            ctypes.pythonapi.PyErr_Restore(*(ctypes.c_void_p(job[Job.RAISED + at]) for at in range(3)))
        step = self.assembly.steps[(fault - job[Job.START]) // 8]
        if is_guard(step):
            raise NotFinite
        raise StropError(f"{step.origin}: {out_of_range(job[Job.INDEX], job[Job.LENGTH])}")

    def _callback(self, step: HostCall) -> int:
        words, errors, node = self._words, self._errors, step.node

        def call(instruction: ctypes.Array[ctypes.c_int64], bases: ctypes.Array[ctypes.c_int64], *_: int) -> None:
            try:
                arrays = []
                for at, value in enumerate((*node.inputs, *node.outputs)):
                    slot, offset = instruction[Field.OPERANDS + 2 * at : Field.OPERANDS + 2 * at + 2]
                    memory = (ctypes.c_char * value.type.nbytes).from_address(bases[slot] + offset)
                    arrays.append(np.ndarray(value.shape, value.dtype, memoryview(memory)))
                results = node.evaluate(*arrays[: len(node.inputs)])
                for target, result in zip(arrays[len(node.inputs) :], results, strict=True):
                    target[...] = result
            except BaseException as error:  # it cannot travel through native code; `run` raises it
                errors[:] = [error]
                words[Job.FAULT] = Fault.HOST

        self._callbacks.append(callback := _KERNEL(call))
        return ctypes.cast(callback, ctypes.c_void_p).value or 0


def _cycles(block: Block, target: Target) -> float:
    """A rough time for one thread."""
    total = sum(cycles(step.nest, target) for step in block.steps if isinstance(step, Kernel))
    return total + sum(step.length * _cycles(step.body, target) for step in block.steps if isinstance(step, Loop))
