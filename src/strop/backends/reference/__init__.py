"""The backend that runs each primitive's NumPy meaning: slow, plain, and the judge of the others."""

import numpy as np

from strop.compiler.backend import Backend, Config, Executable, Program
from strop.graph.types import Array


class Interpreted(Executable):
    def __init__(self, program: Program) -> None:
        self.program = program

    def __call__(self, *inputs: Array) -> list[Array]:
        # A result may be a view of an input or of a variable that is about to change.
        results = [np.array(each, order="C") for each in self.program.graph.evaluate(*inputs)]
        for variable, contents in zip(self.program.updated, results[self.program.returned :], strict=True):
            variable.assign(contents)
        return results[: self.program.returned]


class ReferenceBackend(Backend):
    config = Config("reference")

    def compile(self, program: Program) -> Executable:
        return Interpreted(program)

    def working_memory(self, program: Program) -> int:
        return program.unplanned_bytes
