"""What is trained in one network, the optimizer's state, and the compiled programs that work on a batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from strop.compiler.backend import Executable
from strop.formats.common.arrays import as_numbers
from strop.formats.common.halves import as_saved
from strop.formats.quantized import Grid
from strop.graph.core import Variable
from strop.graph.types import FLOAT32, INT64, Array
from strop.runtime.cache import Cache, building
from strop.runtime.network import PROGRAMS_KEPT, Network
from strop.runtime.tensors import as_array
from strop.training import recipe
from strop.training.lora import Adapters
from strop.training.objective import Objective
from strop.training.ranges import watching_ranges
from strop.training.selection import Selection
from strop.training.snapshots import Snapshot
from strop.training.step import OptimizerState, Problem

if TYPE_CHECKING:
    from strop.training.features import Part


# Stands in for `Learner.program`, so that other processes can do a batch's work.
Delegate: TypeAlias = Callable[["Learner", Sequence[Array], bool], Executable]


class Plan(NamedTuple):
    """What the first batch settles."""

    network: Network  # what is differentiated
    trained: list[Variable]
    head: list[Variable]  # a classifier's last layer, if all of it is trained
    adapters: Adapters | None


class Learner:
    """A `tail` stands for the model after a frozen trunk, and then the inputs are that trunk's results."""

    def __init__(
        self,
        network: Network,
        objective: Objective,
        selection: Selection,
        state: OptimizerState,
        own_recipe: bool,
        memory_budget: int | None,
    ) -> None:
        self.network, self.objective, self.state, self.own_recipe = network, objective, state, own_recipe
        self._selection, self.memory_budget, self._file = selection, memory_budget, network.file
        self.plan: Plan | None = None
        self.delegate: Delegate | None = None
        self.origins: set[str] = set()  # digests of the weights that its checkpointed runs began from
        self._programs: Cache[Executable] = Cache(PROGRAMS_KEPT)
        self._merge = self._merge_adapters  # one object, so that it can be recognised

    def arrays(self, inputs: Sequence[Any], targets: Sequence[Any]) -> list[Array]:
        return [*self.network.inputs.conform(inputs), *map(as_target, targets, self.objective.names)]

    def program(self, arrays: Sequence[Array], training: bool, tail: Part | None = None) -> Executable:
        if training and self.plan is None:
            self.prepare(arrays)
        if self.delegate:
            return self.delegate(self, arrays, training)
        key = (training, self.plan is None, tail, *[(array.shape, array.dtype) for array in arrays])
        return self._programs.get(key, self._compile, arrays, training, tail)

    def run(self, arrays: list[Array], rate: float | None, tail: Part | None = None) -> list[float]:
        """One batch's totals, from one call. With a `rate`, that call is a training step."""
        program = self.program(arrays, rate is not None, tail)
        if self._file.pending is not self._merge:
            self.claim_weights()
        if rate is None:
            if tail is None and self._file.quantization:  # the integers are made from the merged weights
                self._file.catch_up()
            return list(program(*arrays)[0].tolist())
        state = self.state
        coefficients = np.array(state.optimizer.coefficients(rate, state.steps + 1), FLOAT32)
        totals: list[float] = program(*arrays, coefficients)[0].tolist()
        state.steps += math.isfinite(totals[0])
        return totals

    def claim_weights(self) -> None:
        """Leave the file's weights as this learner's programs expect them: others' adapters merged, and its own not."""
        file = self._file
        if file.pending is not None and file.pending is not self._merge:
            file.catch_up()
        if file.pending is None and self.plan and self.plan.adapters:
            self.plan.adapters.part()
            file.pending = self._merge

    def _merge_adapters(self) -> None:
        assert self.plan and self.plan.adapters
        self.plan.adapters.merge()

    def problem(self, arrays: Sequence[Array], network: Network, tail: Part | None = None) -> Problem:
        cut = len(arrays) - len(self.objective.terms)
        batch = tail.batch(len(arrays[0])) if tail else network.batch([each.shape for each in arrays[:cut]])
        return Problem(batch, self.objective, arrays[cut:], network.backend, memory_budget=self.memory_budget)

    def prepare(self, arrays: Sequence[Array]) -> Plan:
        """Settle what is trained, given any batch."""
        if self.plan is None:
            self.claim_weights()
            with building:
                self.plan = self._planned(arrays)
        self.claim_weights()
        return self.plan

    def _planned(self, arrays: Sequence[Array]) -> Plan:
        network, adapters = self.network.training, None
        problem = self.problem(arrays, network)
        trained = self._selection.variables(problem.scored)
        head = Selection("head", ()).variables(problem.scored) if problem.classifies else []
        if self._selection.rank:
            # Random weights are no base for a small correction.
            whole = head if self.is_new(head) else []
            adapters = Adapters([each for each in trained if each not in whole], self._selection.rank)
            base = network
            network = Network(self._file, base.backend, lambda types: adapters.apply(base.graph(types)))
            problem = self.problem(arrays, network)
            read = set(problem.scored.variables)
            trained = [x for each in adapters.of.values() for x in (each.down, each.up) if x in read] + whole
        if self.own_recipe:
            self.state.strides = recipe.strides(problem.scored, trained, adapters)
            if self._file.quantization:
                self._file.quantization.scatter(trained)
        return Plan(network, trained, head if set(head) <= set(trained) else [], adapters)

    def memory(self, arrays: Sequence[Array]) -> dict[str, int]:
        """The bytes that a step on such a batch needs."""
        plan = self.prepare(arrays)
        with building:
            program = self.problem(arrays, plan.network).step(plan.trained, self.state)
            working = self.network.backend.working_memory(program)
        weights = {*self._file.weights.values(), *plan.trained}
        held = {"weights": weights, "moments": set(program.updated) - weights}
        sizes = {name: sum(each.value.type.nbytes for each in group) for name, group in held.items()}
        return sizes | {"working": working, "total": sum(sizes.values()) + working}

    def changing(self) -> dict[str, Variable]:
        """All that steps change in the model, by name."""
        assert self.plan is not None
        scales = {f"scale/{at}": grid.live_scale for at, grid in enumerate(self._grids())}
        live = (*self._file.live.updated, self._file.live.step) if self._file.live else ()
        return {each.name: each for each in (*self.plan.trained, *live)} | scales

    def restore(self, snapshot: Snapshot | Mapping[Variable, Array]) -> None:
        self.claim_weights()
        for variable, array in snapshot.items():
            variable.assign(array)
        for grid in self._grids():
            if self._file.quantization and not np.array_equal(grid.scale, scale := grid.live_scale.read()):
                grid.scale = scale
                self._file.quantization.widen(grid, 1)

    def _grids(self) -> list[Grid]:
        return [grid for grid in self._file.quantization.activations if grid.movable] if self._file.quantization else []

    def is_new(self, head: Sequence[Variable]) -> bool:
        """Whether it is still as `replace_head` drew it."""
        return self.network.has_new_head and not any(each.version for each in head)

    def _compile(self, arrays: Sequence[Array], training: bool, tail: Part | None) -> Executable:
        network, backend = self.network, self.network.backend
        if training and (plan := self.plan):
            problem = self.problem(arrays, plan.network, tail)
            step = backend.compile(problem.step(plan.trained, self.state))
            return watching_ranges(step, network, problem.batch, plan.trained, lambda: self.state.steps)
        if tail is None and self._file.quantization:
            self._file.catch_up()
            return network.following(lambda: backend.compile(self.problem(arrays, network.scoring).evaluation()))
        if self.plan and not self._file.live:
            network = self.plan.network
        elif self.plan and (adapters := self.plan.adapters):
            network = Network(self._file, backend, lambda types: adapters.apply(self.network.graph(types)))
        else:
            network = network.scoring
        program = self.problem(arrays, network, tail).evaluation()
        return backend.compile(replace(program, graph=as_saved(program.graph, self._file.halves)))


def as_target(value: Any, name: str) -> Array:
    """Targets reach a program as float32 or as int64."""
    array = value if type(value) is np.ndarray else as_numbers(value, name)
    return as_array(array, FLOAT32 if array.dtype.kind == "f" else INT64, name)
