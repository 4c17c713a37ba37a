"""The programs of training. A step is one of them: forward, loss, backward and the optimizer in a single call."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from strop.compiler.backend import Backend, Program
from strop.errors import ShapeError
from strop.formats.base import Learned
from strop.graph import ops
from strop.graph.core import Graph, Input, Value, Values, Variable, origin
from strop.graph.parameters import Treatment
from strop.graph.recompute import in_segments
from strop.graph.scan import Results
from strop.graph.types import FLOAT32, Array, TensorType, type_of
from strop.runtime.batch import Batch
from strop.training.budget import Approach, within_budget
from strop.training.objective import Objective
from strop.training.optimizers import Optimizer
from strop.training.treatments import penalties, shortening, treated

BATCHES_AHEAD = 2


class OptimizerState:
    """An optimizer's moments for each weight, and the number of steps that they have seen."""

    def __init__(
        self,
        optimizer: Optimizer,
        clip_norm: float | None = None,
        treatments: Mapping[Variable, Treatment] | None = None,
        learned: Learned | None = None,
    ) -> None:
        """It carries on from `learned`, and keeps that up to date."""
        self.optimizer = optimizer
        self.clip_norm = clip_norm  # longer gradients, taken all together, are shortened to this
        self.treatments, self.learned = treatments or {}, learned or Learned()
        self.moments = self.learned.moments
        self.strides: dict[Variable, Variable] = {}  # factors on the rate, which broadcast against these weights

    @property
    def steps(self) -> int:
        return self.learned.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self.learned.steps = steps

    def moments_of(self, weight: Variable) -> list[Variable]:
        if weight not in self.moments:
            array = weight.array
            names = [f"{weight.name}/moment{at}" for at in range(self.optimizer.moments)]
            self.moments[weight] = [Variable(name, np.zeros(array.shape, array.dtype)) for name in names]
            for moment in self.moments[weight]:  # in the weight's memory order, an update is one straight sweep
                moment.arrange(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))
            for moment, stored in zip(self.moments[weight], self.learned.stored.pop(weight, ()), strict=False):
                moment.assign(stored)
        return self.moments[weight]

    def updates(self, weight: Variable, gradient: Value, coefficients: Value) -> dict[Variable, Value]:
        moments = self.moments_of(weight)
        scalars = [coefficients[at].astype(gradient.dtype) for at in range(coefficients.size)]
        if weight in self.strides:
            scalars[0] = scalars[0] * self.strides[weight].value
        new = self.optimizer.update(weight.value, gradient, [each.value for each in moments], scalars)
        return dict(zip([weight, *moments], new, strict=True))


class Problem:
    """A batch, its targets and the objective. Its programs give a vector: the batch's totals, led by its loss."""

    def __init__(
        self,
        batch: Batch,
        objective: Objective,
        targets: Sequence[Array],
        backend: Backend,
        samples: int | None = None,
        memory_budget: int | None = None,
    ) -> None:
        """To let more than one batch choose the loss, give their `targets` and their number of `samples`."""
        self.batch = batch
        self.objective = objective
        self.backend = backend
        self.memory_budget = memory_budget
        self.target_axes = [
            target_axis(name, target, batch.output_axes[term.output], samples or batch.samples)
            for term, name, target in zip(objective.terms, objective.names, targets, strict=True)
        ]
        self._inputs = [Input(each)() for each in batch.types]
        self._targets = [Input(type_of(each))() for each in targets]
        self._rows = [ops.moveaxis(y, axis, 0) for y, axis in zip(self._targets, self.target_axes, strict=True)]

        example = batch.example
        rows = [np.moveaxis(y, axis, 0) for y, axis in zip(targets, self.target_axes, strict=True)]
        objective.settle(example.outputs, rows)
        few = [Input(TensorType(y.dtype, (batch.example_samples, *y.shape[1:])))() for y in rows]
        self._scores = objective.scores(example.outputs, few)
        self.label_ranges = [score.labels for score in self._scores]

    @property
    def scored(self) -> Graph:
        """The part of the model that the loss depends on."""
        example = self.batch.example
        return Graph(example.inputs, [example.outputs[term.output] for term in self.objective.terms])

    @property
    def classifies(self) -> bool:
        return any(score.hits is not None for score in self._scores)

    def evaluation(self) -> Program:
        def build(approach: Approach) -> Program:
            return Program(Graph([*self._inputs, *self._targets], [ops.stack(self._totals((), approach)[0])]))

        return self._within_budget(build, ())

    def _within_budget(self, build: Callable[[Approach], Program], weights: Sequence[Variable]) -> Program:
        # The loader reads batches ahead, and a checkpoint copies one weight at a time.
        spare = BATCHES_AHEAD * sum(x.nbytes for x in self.batch.types)
        spare += max((x.value.type.nbytes for x in weights), default=0)
        splits = self.batch.splits(self.backend.threads, weights)
        return within_budget(build, splits, self.backend, self.memory_budget, spare, bool(weights))

    def by_sample(self) -> Program:
        """Each sample's own first loss. If that gives it one class: also the output, and its log-probabilities."""

        def piece(outputs: Values, targets: Sequence[Value]) -> Results[Value]:
            score = self.objective.scores(outputs, targets)[0]
            each = score.losses.size // score.losses.shape[0]
            means = ops.mean(score.losses.reshape(score.losses.shape[0], each), 1)
            if score.log_probabilities is None or each > 1:
                return Results(stacked=[means])
            return Results(stacked=[means, outputs[self.objective.terms[0].output], score.log_probabilities])

        def build(approach: Approach) -> Program:
            results = self.batch.map(piece, self._inputs, self._rows, approach.split).stacked
            return Program(Graph([*self._inputs, *self._targets], results))

        return self._within_budget(build, ())

    def step(self, weights: Sequence[Variable], state: OptimizerState) -> Program:
        """Its last input is the optimizer's coefficients. One that is not finite changes nothing and gives NaN."""
        return self._within_budget(partial(self._step, weights, state), weights)

    def _step(self, weights: Sequence[Variable], state: OptimizerState, approach: Approach) -> Program:
        return self._updating([*self._inputs, *self._targets], weights, state, *self._totals(weights, approach))

    def divisors(self) -> Program:
        """From the targets, the vector that `gradients` needs for each share of this batch."""
        return Program(Graph(self._targets, [ops.stack(self.objective.divisors(self._scores, self._rows))]))

    def gradients(self, weights: Sequence[Variable]) -> Program:
        """A step's first half, on a share of a batch whose `divisors` are its last input.

        It gives the totals and the gradients, which add up over the shares, and then the model's new states.
        """
        whole = Input(self.divisors().graph.outputs[0].type)()

        def build(approach: Approach) -> Program:
            totals, gradients, states = self._totals(weights, approach, [whole[at] for at in range(whole.size)])
            return Program(Graph([*self._inputs, *self._targets, whole], [ops.stack(totals), *gradients, *states]))

        return self._within_budget(build, weights)

    def update(self, weights: Sequence[Variable], state: OptimizerState) -> Program:
        """A step's second half. It takes what `gradients` gives, and the optimizer's coefficients."""
        vector = Input(TensorType(FLOAT32, (1 + 2 * self.divisors().graph.outputs[0].size,)))()
        gradients, states = ([Input(x.value.type)() for x in group] for group in (weights, self.batch.updated))
        totals = [vector[at] for at in range(vector.size)]
        return self._updating([vector, *gradients, *states], weights, state, totals, gradients, states)

    def _updating(
        self, inputs: Sequence[Value], weights: Sequence[Variable], state: OptimizerState, *results: Sequence[Value]
    ) -> Program:
        coefficients = Input(TensorType(FLOAT32, (len(state.optimizer.coefficients(0, 1)),)))()
        (loss, *totals), gradients, states = results
        updates: dict[Variable, Value] = {}
        with origin("optimizer"):
            squares = sum((ops.sum(g * g).astype(FLOAT32) for g in gradients), ops.constant(0.0))
            finite = abs(squares + loss) < math.inf
            if state.clip_norm is not None:
                gradients = [g * shortening(squares, state.clip_norm).astype(g.dtype) for g in gradients]
            gradients = treated(weights, gradients, state.treatments)
            for variable, value in zip(self.batch.updated, states, strict=True):
                updates[variable] = ops.where(finite, value, variable.value)
            for weight, gradient in zip(weights, gradients, strict=True):
                for variable, value in state.updates(weight, gradient, coefficients).items():
                    updates[variable] = ops.where(finite, value, variable.value)
        vector = ops.stack([ops.where(finite, loss, math.nan), *totals])
        graph = Graph([*inputs, coefficients], [vector, *updates.values()])
        return Program(graph, tuple(updates))

    def _totals(
        self, weights: Sequence[Variable], approach: Approach, whole: Sequence[Value] = ()
    ) -> tuple[Sequence[Value], ...]:
        """The batch's totals, gradients and new states. Each piece goes forward and straight back.

        If it is a share of a larger batch, `whole` is that one's divisors.
        """
        objective = self.objective
        with origin("loss"):
            divisors = objective.divisors(self._scores, self._rows)

        def piece(outputs: Values, targets: Sequence[Value]) -> Results[Value]:
            with origin("loss"):
                sums = objective.sums(outputs, targets)
                share = objective.loss(sums, whole or divisors)
            values, gradients = in_segments(approach.segments, share, [weight.value for weight in weights], *sums)
            return Results(summed=[*values[1:], *gradients])

        states, _, summed = self.batch.map(piece, self._inputs, self._rows, approach.split)
        sums, gradients = list(summed[: len(divisors)]), summed[len(divisors) :]
        with origin("loss"):
            for penalty in penalties(objective.treatments):  # in the first sum, so that means over batches have it
                sums[0] = sums[0] + penalty * divisors[0] / objective.terms[0].weight
            return [objective.loss(sums, whole or divisors), *sums, *divisors], gradients, states


def target_axis(name: str, target: Array, output_axis: int, samples: int) -> int:
    """A target has its samples where its output has them, unless it is too flat for that, as class numbers are."""
    for axis in (output_axis, 0):
        if target.shape[axis : axis + 1] == (samples,):
            return axis
    problem = f"There are {samples} samples, but the targets for {name!r} have the shape {list(target.shape)}."
    raise ShapeError(problem, remedy="Give one target for each sample.")
