"""Several backends behind the interface of one, so that models and trainers need not know."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np

from strop.backends import create_backend
from strop.backends.reference import ReferenceBackend
from strop.compiler.backend import Backend, Config, Executable, Program
from strop.compiler.partition import Assignment, Partition, Stage, can_run
from strop.graph.core import Graph, Input, Node, Value, Values, Variable, trace
from strop.graph.host import Host
from strop.graph.scan import Scan
from strop.graph.types import Array
from strop.runtime.executors import Dataflow, ExecutorName, linear
from strop.runtime.stages import COPIES, Placed, Staged
from strop.system.forks import PerProcess
from strop.system.lazy import cached_property

# The backend that a node of the file is asked to run on, if any, from its label.
Rule = Callable[[str], "str | None"]
PIECES = "pieces"  # stands for a backend where a batch goes through in pieces, and each piece visits several


def node_label(origin: str) -> str:
    """A gradient goes where its node goes."""
    return origin.removeprefix("gradient of ")


def is_loop_over_pieces(node: Node) -> bool:
    return isinstance(node.primitive, Scan) and not node.primitive.carried and not node.origin


class MixedBackend(Backend):
    config = Config("mixed", whole_batches=True)

    def __init__(self, backends: Mapping[str, Backend], rule: Rule, executor: ExecutorName = "linear") -> None:
        """`backends` are in order of preference. One of them can run everything."""
        first = next(iter(backends.values()))
        super().__init__(first.threads, first.precision)
        self.backends, self.rule, self.executor = dict(backends), rule, executor
        self._run = Dataflow() if executor == "dataflow" else linear
        # A run must not see the weights change between its stages.
        self._turn = PerProcess(threading.Lock)

    @cached_property
    def _copier(self) -> Backend:
        """One of its own, so that a layout change need not wait for a stage on `cpu`."""
        return create_backend("cpu", 1)

    def compile(self, program: Program) -> Executable:
        return self.compile_by(self.rule, program)

    def compile_by(self, rule: Rule, program: Program, nested: bool = False) -> Executable:
        assignment, backends = self._assign(rule, program.graph), self._with_pieces(rule)
        name, *others = set(assignment.backends.values()) or [self._mover_of(program.graph)]
        if not others and name != PIECES:
            return Placed(program, name, backends[name])
        partition = self._partition(program, assignment)
        executor, turn = (linear, nullcontext) if nested else (self._run, self._turn.get)
        return Staged(partition, backends | {COPIES: self._copier}, executor, turn)

    def partition(self, program: Program, rule: Rule | None = None) -> Partition | None:
        """None if the program only passes on its inputs and weights."""
        assignment = self._assign(rule or self.rule, program.graph)
        return self._partition(program, assignment) if assignment.backends else None

    def working_memory(self, program: Program) -> int:
        """Each backend's largest stage, and as if nothing that passes between stages were ever freed."""
        partition, backends = self.partition(program), self._with_pieces(self.rule)
        steps, largest = partition.steps if partition else [], dict.fromkeys(backends, 0)
        for stage in (step for step in steps if isinstance(step, Stage)):
            largest[stage.backend] = max(largest[stage.backend], backends[stage.backend].working_memory(stage.program))
        return sum(largest.values()) + sum(x.type.nbytes for step in steps for x in step.writes if x.output is None)

    @property
    def _configs(self) -> dict[str, Config]:
        return {name: each.config for name, each in self.backends.items()} | {PIECES: _Pieces.config}

    def _with_pieces(self, rule: Rule) -> dict[str, Backend]:
        return self.backends | {PIECES: _Pieces(partial(self.compile_by, rule, nested=True))}

    def _partition(self, program: Program, assignment: Assignment) -> Partition:
        return Partition(program, assignment, self._configs, self.executor == "dataflow")

    def _mover_of(self, graph: Graph) -> str:
        return next(name for name, x in self.backends.items() if all(can_run(x.config, node) for node in graph.nodes))

    def _assign(self, rule: Rule, graph: Graph) -> Assignment:
        def choose(node: Node) -> str:
            if is_loop_over_pieces(node):
                assert isinstance(node.primitive, Scan)
                names = set(self._assign(rule, node.primitive.body).backends.values())
                if len(names) > 1 or PIECES in names:
                    return PIECES
                asked = next(iter(names), None)
            else:
                asked = rule(node_label(node.origin))
            return next(name for name in (asked, *self.backends) if name and can_run(self.backends[name].config, node))

        return Assignment(graph, choose, self._configs)


class _Pieces(ReferenceBackend):
    """Runs loops over pieces in Python, each with a compiled body."""

    config = Config(PIECES)

    def __init__(self, compile_body: Callable[[Program], Executable]) -> None:
        super().__init__(1)
        self._compile_body = compile_body

    def compile(self, program: Program) -> Executable:
        return super().compile(Program(program.graph.rewrite(self._rewrite), program.updated))

    def _rewrite(self, node: Node, operands: Values) -> Values | None:
        scan = node.primitive
        if not isinstance(scan, Scan) or not is_loop_over_pieces(node):
            return None
        # The body reads its weights itself, so that they stay where each backend has put them.
        given = [at for at, x in enumerate(operands) if at < scan.sliced or not isinstance(x.node.primitive, Variable)]
        inputs = {at: Input(scan.body.inputs[at].type)() for at in given}
        body = self._compile_body(
            Program(Graph(inputs.values(), scan.body(*(inputs.get(*each) for each in enumerate(operands)))))
        )

        def run(*arrays: Array) -> Sequence[Array]:
            return body(*(np.asarray(each, order="C") for each in arrays))

        call: Callable[..., Sequence[Value]] = Host("piece", run, tuple(y.type for y in scan.body.outputs)).apply
        calling = trace(call, [x.type for x in inputs.values()])
        return dataclasses.replace(scan, body=calling).apply(*(operands[at] for at in given))
