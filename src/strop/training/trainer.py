"""`Trainer`: steps, epochs and evaluation."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from strop.compiler.backend import Executable
from strop.data.examples import Examples
from strop.data.npz import pick, read_arrays
from strop.errors import StropError
from strop.graph.types import FLOAT32, Array
from strop.runtime.cache import Cache, building
from strop.runtime.model import Model
from strop.runtime.network import PROGRAMS_KEPT
from strop.runtime.settings import require_amount, require_count
from strop.runtime.tensors import in_order
from strop.training import optimizers, recipe
from strop.training.faults import require_finite_inputs
from strop.training.intake import as_target, checked_examples
from strop.training.objective import LossSetting, Objective
from strop.training.optimizers import Adam, Optimizer
from strop.training.ranges import watching_ranges
from strop.training.selection import Selection
from strop.training.step import OptimizerState, Problem

Data: TypeAlias = tuple[Any, Any] | str | os.PathLike[str]
Metrics: TypeAlias = dict[str, float]
METRICS = ("loss", "accuracy")


class Progress(NamedTuple):
    """How far a pass over the data has come, and its running metrics."""

    epoch: int | None  # counted from 1; None in evaluation
    done: int
    total: int
    metrics: Metrics


Listener: TypeAlias = Callable[[Progress], None]


class Trainer:
    """Fine-tunes `model` in place. Use a trainer from one thread at a time.

    What the file declares is the default for every setting. Failing that, all weights train, for 5 epochs in batches
    of 32; the loss is chosen from the model's last operation and the first targets; and the optimizer is Adam with
    the additions in `recipe`. After `model.replace_head` the optimizer starts afresh.
    """

    def __init__(
        self,
        model: Model,
        loss: LossSetting = None,
        optimizer: Optimizer | None = None,
        train: str | Sequence[str] | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise StropError(f"Cannot train {model!r}.", remedy="Pass what strop.load returns.")
        if not isinstance(optimizer, Optimizer | None):
            raise StropError(f"{optimizer!r} is not an optimizer.", remedy="Pass one such as strop.Adam(1e-3).")
        self.model = model
        self.defaults = declared = model.network.file.training
        if optimizer is None and declared.optimizer:
            optimizer = getattr(optimizers, declared.optimizer[0])(**declared.optimizer[1])
        if loss is None and declared.loss:
            loss = {model.outputs[0].name: (declared.loss, declared.batch_size if declared.sums_losses else 1)}
        train = declared.train if train is None else train
        self.optimizer = optimizer or Adam(recipe.RATE)
        self.learning_rate = self.optimizer.lr
        self._own_recipe = optimizer is None
        self._loss = loss
        self._selection = Selection(train, model.weights)
        self._start()

    def _start(self) -> None:
        self._network = self.model.network
        self._input_names = self._network.inputs.names
        self._objective = Objective(self._loss, self._network.outputs.names)
        self._state = OptimizerState(self.optimizer)
        self._programs: Cache[Executable] = Cache(PROGRAMS_KEPT)

    @property
    def learning_rate(self) -> float:
        """May be set between steps, at no cost."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._learning_rate = require_amount("The learning rate", rate)

    def step(self, x: Any, y: Any) -> float:
        """Update the model from one batch, and return the batch's mean loss before the update."""
        inputs, targets = self._split(x, y)
        loss = self._run(inputs, targets, self._learning_rate)[0]
        if not math.isfinite(loss):
            examples = self._examples((x, y))
            self._refuse(examples, np.arange(examples.count))
        return loss

    def fit(
        self,
        data: Data,
        epochs: int | None = None,
        batch_size: int | None = None,
        validation: Data | None = None,
        seed: int = 0,
        progress: Listener | None = None,
    ) -> list[Metrics]:
        """Train on `data`, shuffled anew for each epoch. Returns each epoch's metrics."""
        epochs = require_count("epochs", self.defaults.epochs if epochs is None else epochs, least=0)
        batch_size = require_count("batch_size", self.defaults.batch_size if batch_size is None else batch_size)
        shuffle = np.random.default_rng(require_count("seed", seed, least=0))
        examples = self._examples(data)
        held_back = None if validation is None else self._examples(validation)
        rates: Iterator[float] = (self._learning_rate for _ in itertools.count())
        if self._own_recipe and epochs:
            rates = recipe.falling(self._learning_rate, epochs * math.ceil(examples.count / batch_size))
            if not self._state.moments:
                self._temper(examples, batch_size, shuffle)
        history = []
        for epoch in range(1, epochs + 1):
            history.append(self._sweep(examples, examples.batches(batch_size, shuffle), rates, epoch, progress))
            if held_back is not None:
                scores = self._sweep(held_back, held_back.batches(batch_size), None, None, progress)
                history[-1] |= {f"val_{name}": value for name, value in scores.items()}
        return history

    def evaluate(self, data: Data, batch_size: int = 32, progress: Listener | None = None) -> Metrics:
        """The mean loss over `data` and, for a classifier, the accuracy from 0 to 1. The model is not changed."""
        examples = self._examples(data)
        return self._sweep(examples, examples.batches(require_count("batch_size", batch_size)), None, None, progress)

    def _temper(self, examples: Examples, batch_size: int, shuffle: np.random.Generator) -> None:
        """Calm an overconfident classifier, if its head is among the weights to train."""
        wanted = max(1, min(recipe.PROBE_SAMPLES, examples.count) // batch_size)
        probes = [examples.take(rows) for rows in itertools.islice(examples.batches(batch_size, shuffle), wanted)]
        with building:
            scored = self._problem(self._arrays(*probes[0])).scored
            trained = self._selection.variables(scored)
            head = Selection("head", ()).variables(scored)
        if set(head) <= set(trained) and len(self._run(*probes[0], None)) == len(METRICS):
            recipe.temper(head, lambda: sum(self._run(*probe, None)[0] for probe in probes))

    def _sweep(
        self,
        examples: Examples,
        batches: Iterable[Array],
        rates: Iterator[float] | None,
        epoch: int | None,
        progress: Listener | None,
    ) -> Metrics:
        """One pass over the data, which trains if it has `rates`."""
        totals, done = [0.0] * len(METRICS), 0

        def means() -> Metrics:
            return {name: total / done for name, total in zip(METRICS, totals, strict=False)}

        for rows in batches:
            metrics = self._run(*examples.take(rows), None if rates is None else next(rates))
            if not math.isfinite(metrics[0]):
                self._refuse(examples, rows, training=rates is not None)
            metrics[0] *= len(rows)
            totals = [total + value for total, value in zip(totals, metrics, strict=False)]
            done += len(rows)
            if progress:
                progress(Progress(epoch, done, examples.count, means()))
        return means()

    def _run(self, inputs: Sequence[Any], targets: Sequence[Any], rate: float | None) -> list[float]:
        """One batch's mean loss and any count of hits, from one call. With a `rate`, that call is a training step."""
        arrays = self._arrays(inputs, targets)
        key = (rate is None, *[(array.shape, array.dtype) for array in arrays])
        program = self._programs.get(key, self._compile, arrays, rate is not None)
        if rate is not None:
            arrays.append(np.array(self.optimizer.coefficients(rate, self._state.steps + 1), FLOAT32))
        metrics: list[float] = program(*arrays)[0].tolist()
        if rate is not None and math.isfinite(metrics[0]):
            self._state.steps += 1
        return metrics

    def _arrays(self, inputs: Sequence[Any], targets: Sequence[Any]) -> list[Array]:
        return [*self._network.inputs.conform(inputs), *map(as_target, targets, self._objective.names)]

    def _problem(self, arrays: Sequence[Array], training: bool = True) -> Problem:
        cut, network = len(self._input_names), self._network.training if training else self._network.scoring
        batch = network.batch([each.shape for each in arrays[:cut]])
        return Problem(batch, self._objective, arrays[cut:], self._network.backend.threads)

    def _compile(self, arrays: Sequence[Array], training: bool) -> Executable:
        network, backend = self._network, self._network.backend
        if not training:
            return network.following(lambda: backend.compile(self._problem(arrays, training=False).evaluation()))
        problem = self._problem(arrays)
        if self._own_recipe and not self._state.moments:
            self._state.scales = recipe.step_scales(problem.scored)
        trained = self._selection.variables(problem.scored)
        step = backend.compile(problem.step(trained, self._state))
        return watching_ranges(step, network, problem.batch, trained, lambda: self._state.steps)

    def _split(self, x: Any, y: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        if self._network is not self.model.network:
            self._start()
        return in_order(x, self._input_names, "inputs"), in_order(y, self._objective.names, "targets for")

    def _examples(self, data: Data) -> Examples:
        """All of `data`, checked before any of it is used, so that a bad sample does not end a run halfway."""
        if isinstance(data, str | os.PathLike):
            path = Path(data)
            arrays = read_arrays(path)
            pair = pick(arrays, self._input_names, "x", path), pick(arrays, self._objective.names, "y", path)
            try:
                return self._examples(pair)
            except StropError as error:
                raise type(error)(f"{path}: {error}") from error
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise StropError(f"Cannot use a {type(data).__name__} as data.", remedy="Pass a pair (x, y) or a path.")
        inputs, targets = self._split(*data)
        with building:
            return checked_examples(self._network.scoring, self._objective, inputs, targets)

    def _refuse(self, examples: Examples, rows: Array, training: bool = True) -> NoReturn:
        require_finite_inputs(examples, rows)
        if not training:
            raise StropError(f"The model's loss is not finite on samples {rows[0]} to {rows[-1]}.")
        raise StropError(
            f"The loss or its gradient is not finite in step {self._state.steps + 1}, so that step changed nothing.",
            remedy="Lower the learning rate, or check that the inputs have the scale that the model expects.",
        )
