"""The backend that generates vector code for this processor."""

from strop.backends.cpu.executable import CompiledProgram
from strop.backends.cpu.plan import plan_for
from strop.backends.cpu.schedule import SCRATCH_BYTES
from strop.backends.cpu.targets import choose_target
from strop.backends.cpu.workspace import Workspace
from strop.compiler.backend import Backend, Config, Precision, Program


class CpuBackend(Backend):
    config = Config("cpu")

    def __init__(self, threads: int, precision: Precision = "auto") -> None:
        super().__init__(threads, precision)
        self.target = choose_target()
        self.workspace = Workspace(threads)

    def compile(self, program: Program) -> CompiledProgram:
        return CompiledProgram(program, plan_for(program, self.target, self.threads, self.precision), self.workspace)

    def working_memory(self, program: Program) -> int:
        plan = plan_for(program, self.target, self.threads, self.precision)
        return plan.arena_bytes + sum(buffer.nbytes for buffer in plan.lasting) + self.threads * SCRATCH_BYTES
