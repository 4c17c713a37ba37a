"""A compiled program."""

from __future__ import annotations

import numpy as np

from strop.backends.cpu import jit
from strop.backends.cpu.costs import costs
from strop.backends.cpu.driver import Field, Job
from strop.backends.cpu.plan import Plan, plan_for
from strop.backends.cpu.routine import NotFinite, Routine
from strop.backends.cpu.workspace import Workspace
from strop.compiler.backend import Cost, Executable, Program
from strop.compiler.steps import Stored
from strop.graph.core import Variable, changed, last_change
from strop.graph.types import Array
from strop.system.lazy import cached_property


class CompiledProgram(Executable):
    def __init__(self, program: Program, plan: Plan, workspace: Workspace) -> None:
        self.program, self.plan, self.workspace, self.updated = program, plan, workspace, program.updated
        self._takes = [value.type for value in program.graph.inputs]
        gives = [value.type for value in program.graph.outputs[: program.returned]]
        self._gives = [(each.shape, each.dtype) for each in gives]
        self._lasting = {buffer: workspace.lasting(buffer) for buffer in plan.lasting}
        self._setup = Routine(plan, plan.setup, [], self._lasting, workspace)
        self._main = Routine(plan, plan.main, [*self._takes, *gives], self._lasting, workspace)
        read = [x.source for step in plan.setup.steps for x, _ in step.touches() if isinstance(x, Stored)]
        self._frozen = list({x for x in read if isinstance(x, Variable)})
        self._prepared: list[int] | None = None  # the versions of those, when the setup last ran
        self._checked: object = None  # the last change to any variable, when they were last looked at

    def __call__(self, *inputs: Array) -> list[Array]:
        results = self.attempt(inputs)
        if results is None:  # an equal dtype may be of another class, as C's long long is beside its long
            pairs = zip(inputs, self._takes, strict=True)
            results = self.attempt(tuple(x.view(t.dtype, np.ndarray) if x.dtype == t.dtype else x for x, t in pairs))
        if results is None:
            found = ", ".join(f"{x.dtype}{list(x.shape)}" for x in inputs)
            raise ValueError(f"The program needs C-contiguous {', '.join(map(str, self._takes))}, not {found}.")
        return results

    def attempt(self, inputs: tuple[object, ...]) -> list[Array] | None:
        results = []
        for shape, dtype in self._gives:
            results.append(np.empty(shape, dtype))
        try:
            with self.workspace.lock:
                if self.plan.paged:
                    self.workspace.release()
                    self.workspace.paged_arena.grow(self.plan.arena_bytes)  # a forked child has none yet
                if self._checked is not last_change[0]:
                    self._prepare()
                try:
                    if not self._main.run((*inputs, *results)):
                        return None
                finally:  # Ctrl-C is raised as the run returns
                    if self.updated:
                        changed(self.updated)
        except NotFinite:
            return self._unguarded.attempt(inputs)
        return results

    def _prepare(self) -> None:
        latest = last_change[0]
        versions = [variable.version for variable in self._frozen]
        if versions != self._prepared:
            self._prepared = None
            self._setup.run(())
            self._prepared = versions
        self._checked = latest

    @cached_property
    def _unguarded(self) -> CompiledProgram:
        plan = plan_for(self.program, self.plan.target, self.plan.main.threads, "float32")
        with jit.session():
            return CompiledProgram(self.program, plan, self.workspace)

    def profile(self, *inputs: Array, runs: int = 10) -> list[Cost]:
        assembly, job = self._main.assembly, self._main.job
        counters = np.array(list(assembly.steps), int) + Field.NANOSECONDS
        race, self._main.race = self._main.race, None  # one team throughout
        assembly.table[counters], job[Job.TIMED] = 0, 1
        try:
            for _ in range(runs):
                self(*inputs)
        finally:
            job[Job.TIMED], self._main.race = 0, race
        seconds = assembly.table[counters] / 1e9 / runs / job[Job.THREADS]
        return list(costs(self.plan.main, dict(zip(assembly.steps.values(), seconds.tolist(), strict=True))))
