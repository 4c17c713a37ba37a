"""The backend that generates vector code for this processor."""

import weakref

from strop.backends.cpu import jit
from strop.backends.cpu.executable import CompiledProgram
from strop.backends.cpu.plan import Plan, plan_for
from strop.backends.cpu.targets import choose_target
from strop.backends.cpu.workspace import Workspace
from strop.compiler.backend import Backend, Config, Precision, Program


class CpuBackend(Backend):
    config = Config("cpu")

    def __init__(self, threads: int, precision: Precision = "auto") -> None:
        super().__init__(threads, precision)
        self.target = choose_target()
        self.workspace = Workspace(threads)
        self._plans: weakref.WeakKeyDictionary[Program, Plan] = weakref.WeakKeyDictionary()

    def _plan(self, program: Program) -> Plan:
        if program not in self._plans:
            self._plans[program] = plan_for(program, self.target, self.threads, self.precision)
        return self._plans[program]

    def compile(self, program: Program) -> CompiledProgram:
        with jit.session():
            return CompiledProgram(program, self._plan(program), self.workspace)

    def working_memory(self, program: Program) -> int:
        """What this program keeps is still there while the others run."""
        plan = self._plan(program)
        return plan.working_bytes + max(0, self.workspace.most_resident - plan.resident_bytes)

    def compiling_memory(self) -> tuple[int, int]:
        return jit.compiler_memory()

    def release(self) -> None:
        # A busy arena is in use, perhaps by the very call that a signal handler has interrupted.
        if self.workspace.lock.acquire(blocking=False):
            self.workspace.release()
            self.workspace.lock.release()
