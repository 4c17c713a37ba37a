"""The backend that generates vector code for this processor."""

from strop.backends.cpu.executable import CompiledProgram, Workspace
from strop.backends.cpu.plan import Plan
from strop.backends.cpu.schedule import SCRATCH_BYTES
from strop.backends.cpu.targets import choose_target
from strop.compiler.backend import Backend, Program


class CpuBackend(Backend):
    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.target = choose_target()
        self.workspace = Workspace(threads)

    def compile(self, program: Program) -> CompiledProgram:
        return CompiledProgram(program, Plan(program, self.target, self.threads), self.workspace)

    def working_memory(self, program: Program) -> int:
        plan = Plan(program, self.target, self.threads)
        return plan.arena_bytes + sum(buffer.nbytes for buffer in plan.lasting) + self.threads * SCRATCH_BYTES
