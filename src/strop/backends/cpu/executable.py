"""A compiled program, and the memory that the programs of one backend share."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Hashable
from functools import cached_property

import numpy as np

from strop.backends.cpu.assemble import Assembly
from strop.backends.cpu.costs import costs
from strop.backends.cpu.driver import Fault, Field, Job
from strop.backends.cpu.plan import Panels, Plan, is_guard
from strop.backends.cpu.pool import shared_pool
from strop.backends.cpu.schedule import SCRATCH_BYTES
from strop.compiler.backend import Cost, Executable, Program
from strop.compiler.steps import Block, Buffer, HostCall, Stored
from strop.errors import DeadlineError, StropError
from strop.graph.core import Variable
from strop.graph.indexing import out_of_range
from strop.graph.types import Array, aligned_empty
from strop.system.deadline import deadline

_KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_int64)] * 2, ctypes.c_int64, ctypes.c_int64)


class Workspace:
    """One arena serves all of a model's programs, so they take turns: whoever holds `lock`."""

    def __init__(self, threads: int) -> None:
        self.lock = threading.Lock()
        self.scratch = aligned_empty(threads * SCRATCH_BYTES)
        self.arena = aligned_empty(0)
        self.address = self.arena.ctypes.data
        self.panels: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()
        _workspaces.add(self)

    def reserve(self, size: int) -> None:
        with self.lock:
            if size > self.arena.size:
                self.arena = aligned_empty(size)
                self.address = self.arena.ctypes.data

    def lasting(self, buffer: Buffer) -> Array:
        array = aligned_empty(buffer.nbytes)
        return (
            self.panels.setdefault(buffer.identity, array) if isinstance(buffer, Panels) and buffer.identity else array
        )


_workspaces: weakref.WeakSet[Workspace] = weakref.WeakSet()


def _release_workspaces() -> None:
    """The thread that held a lock when the process forked does not exist in the child."""
    for workspace in _workspaces:
        workspace.lock = threading.Lock()


os.register_at_fork(after_in_child=_release_workspaces)


class _NotFinite(Exception):
    """A method that is right only for finite numbers has met one that is not."""


class _Routine:
    """One block of a plan, ready to be launched."""

    def __init__(
        self, plan: Plan, block: Block, arguments: int, lasting: dict[Buffer, Array], workspace: Workspace
    ) -> None:
        self.workspace, self.pool = workspace, shared_pool(plan.target)
        self._words = np.zeros(len(Job), np.int64)
        self._callbacks: list[object] = []
        self._errors: list[BaseException] = []
        self.assembly = Assembly(plan, block, arguments, lasting, self._callback)
        self.threads, table = self.assembly.threads, self.assembly.table
        self.job, self.address = self._words.data, self._words.ctypes.data  # a memoryview is the quickest to index
        self.job[Job.START], self.job[Job.END] = table.ctypes.data, table.ctypes.data + table.nbytes
        self.job[Job.SLOTS], self.job[Job.ARGUMENTS] = self.assembly.slots, arguments
        self.job[Job.THREADS], self.job[Job.POOL] = self.threads, self.pool.address
        self.job[Job.SCRATCH] = workspace.scratch.ctypes.data
        self.job[Job.COMMIT] = table.ctypes.data + 8 * (self.assembly.commit or len(table))

    def run(self, arrays: tuple[Array, ...]) -> None:
        job, pool = self.job, self.pool
        job[_ARENA], job[_DEADLINE] = self.workspace.address, deadline.get()
        if self.threads == 1:
            pool.launch(self.address, arrays)
        else:
            with pool.lock:
                if pool.threads < self.threads:
                    pool.grow(self.threads)
                pool.launch(self.address, arrays)
        if job[_FAULT]:
            self._raise(job[_FAULT])

    def _raise(self, fault: int) -> None:
        job = self.job
        if fault == Fault.HOST:
            raise self._errors.pop()
        if fault == Fault.EXPIRED:
            raise DeadlineError
        if fault == Fault.SIGNAL:  # ctypes raises what this call restores
            ctypes.pythonapi.PyErr_Restore(*(ctypes.c_void_p(job[Job.RAISED + at]) for at in range(3)))
        step = self.assembly.steps[(fault - job[Job.START]) // 8]
        if is_guard(step):
            raise _NotFinite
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


_ARENA, _FAULT, _DEADLINE = int(Job.ARENA), int(Job.FAULT), int(Job.DEADLINE)


class CompiledProgram(Executable):
    def __init__(self, program: Program, plan: Plan, workspace: Workspace) -> None:
        self.program, self.plan, self.workspace, self.updated = program, plan, workspace, program.updated
        self._takes = [(value.dtype, value.shape) for value in program.graph.inputs]
        self._gives = [(value.shape, value.dtype) for value in program.graph.outputs[: program.returned]]
        self._lasting = {buffer: workspace.lasting(buffer) for buffer in plan.lasting}
        self._setup = _Routine(plan, plan.setup, 0, self._lasting, workspace)
        self._main = _Routine(plan, plan.main, len(self._takes) + len(self._gives), self._lasting, workspace)
        stored = {
            x.source
            for step in plan.setup.steps
            for x, _ in step.touches()
            if isinstance(x, Stored) and isinstance(x.source, Variable)
        }
        self._frozen = list(stored)
        self._prepared: list[int] | None = None  # the versions of those, when the setup last ran
        workspace.reserve(plan.arena_bytes)

    def __call__(self, *inputs: Array) -> list[Array]:
        # Native code trusts these, so they are checked even though callers have promised.
        for array, (dtype, shape) in zip(inputs, self._takes, strict=True):
            if array.shape != shape or array.dtype != dtype or not array.flags.c_contiguous:
                raise ValueError(
                    f"The program needs a C-contiguous {dtype}{list(shape)}, not {array.dtype}{list(array.shape)}."
                )
        results = [np.empty(shape, dtype) for shape, dtype in self._gives]
        try:
            with self.workspace.lock:
                versions = [variable.version for variable in self._frozen]
                if versions != self._prepared:
                    self._prepared = None
                    self._setup.run(())
                    self._prepared = versions
                for variable in self.updated:
                    variable.version += 1
                self._main.run((*inputs, *results))
        except _NotFinite:
            return self._unguarded(*inputs)
        return results

    @cached_property
    def _unguarded(self) -> CompiledProgram:
        plan = Plan(self.program, self.plan.target, self.plan.main.threads, "float32")
        return CompiledProgram(self.program, plan, self.workspace)

    def profile(self, *inputs: Array, runs: int = 10) -> list[Cost]:
        assembly, job = self._main.assembly, self._main.job
        counters = np.array(list(assembly.steps), int) + Field.NANOSECONDS
        assembly.table[counters], job[Job.TIMED] = 0, 1
        try:
            for _ in range(runs):
                self(*inputs)
        finally:
            job[Job.TIMED] = 0
        seconds = assembly.table[counters] / 1e9 / runs / assembly.threads
        return list(costs(self.plan.main, dict(zip(assembly.steps.values(), seconds.tolist(), strict=True))))
