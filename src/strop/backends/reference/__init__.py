"""The backend that runs each primitive's NumPy meaning: slow, plain, and the judge of the others."""

import timeit
from functools import partial

import numpy as np

from strop.compiler.backend import Backend, Config, Cost, Executable, Program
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

    def profile(self, *inputs: Array, runs: int = 10) -> list[Cost]:
        graph, costs = self.program.graph, []
        held = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            run = partial(node.evaluate, *(held[x] for x in node.inputs))
            held.update(zip(node.outputs, run(), strict=True))
            if node.inputs and not node.primitive.is_view:
                costs.append(Cost(str(node), node.primitive.title, timeit.timeit(run, number=runs) / runs))
        return costs


class ReferenceBackend(Backend):
    config = Config("reference")

    def compile(self, program: Program) -> Executable:
        return Interpreted(program)

    def working_memory(self, program: Program) -> int:
        return program.unplanned_bytes
