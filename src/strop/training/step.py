"""The programs of training. A step is one of them: forward, loss, backward and the optimizer in a single call."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from strop.compiler.backend import Program
from strop.errors import ShapeError
from strop.graph import ops
from strop.graph.core import Graph, Input, Value, Values, Variable, origin
from strop.graph.gradient import value_and_gradients
from strop.graph.scan import Results
from strop.graph.types import FLOAT32, Array, TensorType, type_of
from strop.runtime.batch import Batch
from strop.training.objective import Objective
from strop.training.optimizers import Optimizer


class OptimizerState:
    """An optimizer's moments for each weight, and the number of steps that they have seen."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.steps = 0
        self.moments: dict[Variable, list[Variable]] = {}
        self.scales: dict[Variable, float] = {}  # the optimizer sees these weights in units of this size

    def moments_of(self, weight: Variable) -> list[Variable]:
        if weight not in self.moments:
            array = weight.array
            names = [f"{weight.name}/moment{at}" for at in range(self.optimizer.moments)]
            self.moments[weight] = [Variable(name, np.zeros(array.shape, array.dtype)) for name in names]
            for moment in self.moments[weight]:  # in the weight's memory order, an update is one straight sweep
                moment.arrange(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))
        return self.moments[weight]


class Problem:
    """A batch, its targets and the objective. Its programs give a vector: the mean loss, then any count of hits."""

    def __init__(
        self, batch: Batch, objective: Objective, targets: Sequence[Array], threads: int, samples: int | None = None
    ) -> None:
        """To check a whole data set, give all its `targets` and their number of `samples`."""
        self.batch = batch
        self.objective = objective
        self.threads = threads
        self.target_axes = _target_axes(batch, objective, targets, samples or batch.samples)
        self._inputs = [Input(each)() for each in batch.types]
        self._targets = [Input(type_of(each))() for each in targets]

        example = batch.example
        rows = [np.moveaxis(y, axis, 0) for y, axis in zip(targets, self.target_axes, strict=True)]
        objective.settle(example.outputs, rows)
        few = [Input(TensorType(y.dtype, (batch.example_samples, *y.shape[1:])))() for y in rows]
        self.label_ranges = [score.labels for score in objective.scores(example.outputs, few)]

    @property
    def scored(self) -> Graph:
        """The part of the model that the loss depends on."""
        example = self.batch.example
        return Graph(example.inputs, [example.outputs[term.output] for term in self.objective.terms])

    def evaluation(self) -> Program:
        metrics, _ = self._totals(())
        return Program(Graph([*self._inputs, *self._targets], [ops.stack(metrics)]))

    def step(self, weights: Sequence[Variable], state: OptimizerState) -> Program:
        """Its last input is the optimizer's coefficients. One that is not finite changes nothing and gives NaN."""
        optimizer = state.optimizer
        coefficients = Input(TensorType(FLOAT32, (len(optimizer.coefficients(0, 1)),)))()
        (loss, *hits), gradients = self._totals(weights)
        updates: dict[Variable, Value] = {}
        with origin("optimizer"):
            finite = abs(sum((ops.sum(g * g).astype(FLOAT32) for g in gradients), loss)) < math.inf
            for weight, gradient in zip(weights, gradients, strict=True):
                moments = state.moments_of(weight)
                scalars = [coefficients[at].astype(gradient.dtype) for at in range(coefficients.size)]
                unit = state.scales.get(weight, 1)
                new = optimizer.update(
                    weight.value * (1 / unit), gradient * unit, [each.value for each in moments], scalars
                )
                for variable, value in zip([weight, *moments], [new[0] * unit, *new[1:]], strict=True):
                    updates[variable] = ops.where(finite, value, variable.value)
        metrics = ops.stack([ops.where(finite, loss, math.nan), *hits])
        graph = Graph([*self._inputs, *self._targets, coefficients], [metrics, *updates.values()])
        return Program(graph, tuple(updates))

    def _totals(self, weights: Sequence[Variable]) -> tuple[Sequence[Value], Sequence[Value]]:
        """The whole batch's metrics and gradients. Each piece goes forward and straight back."""

        def piece(outputs: Values, targets: Sequence[Value]) -> Results[Value]:
            with origin("loss"):
                loss, *hits = self.objective.shares(outputs, targets, self.batch.samples)
            metrics, gradients = value_and_gradients(loss, [weight.value for weight in weights], *hits)
            return Results(summed=[*metrics, *gradients])

        targets = [ops.moveaxis(y, axis, 0) for y, axis in zip(self._targets, self.target_axes, strict=True)]
        totals = self.batch.map(piece, self._inputs, targets, self.batch.splits(self.threads, weights)[0]).summed
        cut = len(totals) - len(weights)
        return totals[:cut], totals[cut:]


def _target_axes(batch: Batch, objective: Objective, targets: Sequence[Array], samples: int) -> list[int]:
    """A target has its samples where its output has them, unless it is too flat for that, as class numbers are."""
    axes = []
    for term, name, target in zip(objective.terms, objective.names, targets, strict=True):
        axis = batch.output_axes[term.output]
        if target.shape[axis : axis + 1] != (samples,):
            axis = 0
            if target.shape[:1] != (samples,):
                problem = (
                    f"There are {samples} samples, but the targets for {name!r} have the shape {list(target.shape)}."
                )
                raise ShapeError(problem, remedy="Give one target for each sample.")
        axes.append(axis)
    return axes
