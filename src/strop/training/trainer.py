"""`Trainer`: its settings, and the three things that it does."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from strop.data import Augment, Batch, Loader
from strop.data.classes import numbered
from strop.data.text import IGNORED
from strop.errors import StropError
from strop.formats.base import TrainingDefaults
from strop.formats.common.arrays import as_numbers
from strop.runtime.model import Model
from strop.runtime.tensors import in_order
from strop.system.settings import require_amount, require_count
from strop.training import classes, fitting, intake, optimizers, recipe
from strop.training.budget import parse_budget
from strop.training.faults import operands, refuse
from strop.training.features import Feed
from strop.training.fitting import Callback, History, Listener
from strop.training.learner import Delegate, Learner
from strop.training.losses import Options
from strop.training.objective import LossSetting, Metrics, Objective
from strop.training.optimizers import Adam, Optimizer
from strop.training.schedules import Schedule, find_schedule
from strop.training.selection import Selection
from strop.training.step import OptimizerState
from strop.training.treatments import remaining

_UNNUMBERED = np.arange(0)  # the rows of a batch that is part of no data set


class Trainer:
    """Fine-tunes `model` in place. Use a trainer from one thread at a time.

    What the file declares is the default for every setting. Failing that, all weights train, the loss is chosen from
    the model's last operation and the first targets, and the optimizer is Adam with the additions in `recipe`.
    When the model's head is replaced, the optimizer starts afresh.
    """

    def __init__(
        self,
        model: Model,
        loss: LossSetting = None,
        optimizer: Optimizer | None = None,
        train: str | Sequence[str] | None = None,
        memory_budget: str | int | None = None,
        *,
        schedule: str | Schedule | None = None,
        clip_norm: float | None = None,
        class_weights: Sequence[float] | Mapping[str, float] | None = None,
        label_smoothing: float = 0,
        ignore_index: int = IGNORED,
    ) -> None:
        if not isinstance(model, Model):
            raise StropError(f"Cannot train {model!r}.", remedy="Pass what strop.load returns.")
        if not isinstance(optimizer, Optimizer | None):
            raise StropError(f"{optimizer!r} is not an optimizer.", remedy="Pass one such as strop.Adam(1e-3).")
        if not isinstance(ignore_index, int | np.integer):
            raise StropError(f"ignore_index must be a whole number, not {ignore_index!r}.")
        self.model, self.memory_budget = model, parse_budget(memory_budget)
        declared = model.network.file.training
        self.defaults: TrainingDefaults = declared
        self._names_optimizer, self._names_loss = optimizer is not None, loss is not None
        if optimizer is None and declared.optimizer:
            optimizer = getattr(optimizers, declared.optimizer[0])(**declared.optimizer[1])
            schedule = schedule or declared.schedule
            clip_norm = declared.clip_norm if clip_norm is None else clip_norm
        if loss is None and isinstance(declared.loss, Mapping):
            loss = declared.loss
        elif loss is None and isinstance(declared.loss, str):
            loss = {model.outputs[0].name: (declared.loss, declared.batch_size if declared.sums_losses else 1)}
        self._own_recipe = optimizer is None
        self.optimizer = optimizer or Adam(recipe.RATE, recipe.BETAS)
        self.learning_rate = self.optimizer.lr
        self.schedule = find_schedule(schedule) if schedule else recipe.schedule if self._own_recipe else None
        self._clip_norm = None if clip_norm is None else require_amount("clip_norm", clip_norm)
        self._loss, self._class_weights = loss, class_weights
        self._options = Options(int(ignore_index), require_amount("label_smoothing", label_smoothing, below=1))
        frozen = declared.frozen if train is None else ()
        self._selection = Selection(declared.train if train is None else train, model.weights, frozen)
        self._input_names = model.inputs.names
        Objective(loss, model.outputs.names)  # a fault in `loss` is found now
        self.train = train
        self.delegate: Delegate | None = None
        self._learner: Learner | None = None
        self._totals: list[float] = []

    @property
    def targets(self) -> Sequence[str]:
        """The outputs that have a loss. A new head may rename them."""
        return Objective(self._loss, self.model.outputs.names).names

    @property
    def learning_rate(self) -> float:
        """What any schedule multiplies. It may be set between steps, at no cost."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._learning_rate = require_amount("The learning rate", rate)

    @property
    def learner(self) -> Learner:
        network = self.model.network
        if self._learner is None or self._learner.network is not network:
            options = self._options._replace(class_weights=_class_weights(self._class_weights, self.model.labels))
            objective = Objective(self._loss, network.outputs.names, options)
            declared = network.file.training
            objective.treatments = remaining(declared.treatments, self._names_optimizer, self._names_loss)
            learned = None if self._names_optimizer or self._own_recipe else declared.learned
            state = OptimizerState(self.optimizer, self._clip_norm, objective.treatments, learned)
            self._learner = Learner(network, objective, self._selection, state, self._own_recipe, self.memory_budget)
        self._learner.delegate = self.delegate
        return self._learner

    def step(self, x: Any, y: Any) -> float:
        """Update the model from one batch, and return the batch's mean loss before the update."""
        learner, rate = self.learner, self._learning_rate
        names = learner.objective.names
        inputs, targets = in_order(x, self._input_names, "inputs"), in_order(y, names, "targets for")
        if self.schedule:
            rate *= require_amount("A schedule's factor", self.schedule(learner.state.steps, None))
        given = list(map(as_numbers, inputs, self._input_names)), list(map(as_numbers, targets, names))
        batch = Batch(*given, _UNNUMBERED)
        self._totals = learner.run(operands(learner, batch, "sample {}".format), rate)
        loss = self._totals[0]
        if not math.isfinite(loss):
            refuse(learner, batch, "sample {}".format, training=True)
        return loss

    @property
    def last_metrics(self) -> Metrics:
        """The loss and any accuracy of the batch that the last `step` took, before its update."""
        return self.learner.objective.means(self._totals) if self._totals else {}

    def fit(
        self,
        data: Any = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        validation: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        *,
        augment: Augment | None = None,
        keep_best: bool = False,
        patience: int | None = None,
        callbacks: Sequence[Callback] = (),
        progress: Listener | None = None,
        checkpoint_seconds: float = 60,
    ) -> History:
        """Train on `data`, shuffled anew for each epoch. `validation` is more data, or the part to hold back.

        With a `checkpoint` folder that holds a run, that run is resumed, and `epochs` is its total.
        """
        epochs = require_count("epochs", self.defaults.epochs if epochs is None else epochs, least=0)
        if data is None:
            if self.defaults.data is None:
                raise StropError("There is no data to train on.", remedy="Pass a pair (x, y), a path or a producer.")
            data, declared = self.defaults.data()
            validation = declared if validation is None else validation
        if validation is None and (keep_best or patience is not None):
            raise StropError("keep_best and patience need validation.", remedy="Pass more data, or a part such as 0.1.")
        order = {"batch_size": batch_size, "seed": seed, "augment": augment}
        loader = self._opened(data, None, order | ({} if isinstance(data, Loader) else {"shuffle": True}))
        if loader.producer.preprocessing:
            self.model.preprocessing = loader.producer.preprocessing
        held_back = None
        if isinstance(validation, Real):
            loader, held_back = loader.split(float(validation))
        elif validation is not None:
            held_back = self._opened(validation, "keep", {"batch_size": loader.batch_size})
        return fitting.Run(
            self,
            self.learner,
            loader,
            held_back,
            epochs,
            None if checkpoint is None else Path(checkpoint),
            require_amount("checkpoint_seconds", checkpoint_seconds),
            keep_best,
            None if patience is None else require_count("patience", patience),
            callbacks,
            progress,
        ).fit()

    def evaluate(self, data: Any, batch_size: int | None = None, progress: Listener | None = None) -> Metrics:
        """The mean loss over `data` and, for a classifier, the accuracy from 0 to 1. The model is not changed."""
        loader = self._opened(data, "keep", {"batch_size": batch_size})
        return fitting.evaluate(self.learner, Feed(loader), progress)

    def checked(self, data: Any) -> Loader:
        """`data` as `evaluate` would read it."""
        return self._opened(data, "keep", {})

    def _opened(self, data: Any, head: str | None, settings: Mapping[str, Any]) -> Loader:
        """Checked, and with the model's numbers for its classes. `head` is `fit_head`'s choice."""
        loader = intake.open_loader(self.model, data, self.targets, remember=head is None)
        usual: dict[str, Any] = {} if loader is data else {"batch_size": self.defaults.batch_size}
        loader = replace(loader, **usual | {name: x for name, x in settings.items() if x is not None})
        if loader.producer.classes:
            match = classes.fit_head(self.model, loader, self.targets[0], head)
            if match.action == "replaced":
                logging.getLogger("strop").warning("The model has a new head, for %s.", classes.shown(match.changed))
            loader = classes.renumbered(loader, self.model)
        intake.check(self.learner, loader)
        return loader


def _class_weights(given: object, labels: Sequence[str] | None) -> tuple[float, ...] | None:
    """By number. A class that a mapping leaves out has the weight 1."""
    if given is None:
        return None
    if isinstance(given, Mapping):
        known, numbers = numbered(list(map(str, given)), labels)
        if known != labels:
            raise StropError(f"class_weights names {list(given)}, but the model's labels are {labels}.")
        by_number = dict(zip(numbers.tolist(), given.values(), strict=True))
        given = [by_number.get(at, 1) for at in range(len(known))]
    if not isinstance(given, list | tuple | np.ndarray):
        raise StropError(f"class_weights must be a list of numbers or a dict by label, not {given!r}.")
    return tuple(require_amount("A class's weight", each) for each in given)
