"""`tensor_trainer`: a stream of samples trains a model."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from strop.errors import StropError, within
from strop.graph.types import FLOAT64, Array, Shape
from strop.pipeline.caps import TENSORS, Allowed, Caps
from strop.pipeline.dimensions import dimensions_of, fitted, shape_of
from strop.pipeline.element import Mismatch, TensorElement, element, static
from strop.pipeline.elements.filter import Filter, fitting
from strop.pipeline.frame import Frame
from strop.pipeline.properties import choice, number, optional, path, prop, required, whole
from strop.runtime.model import load
from strop.runtime.tensors import TensorsInfo
from strop.system.destinations import require_destination
from strop.training import optimizers
from strop.training.trainer import Trainer

METRICS = ("loss", "accuracy", "val_loss", "val_accuracy")
OPTIMIZERS = {"sgd": optimizers.SGD, "adam": optimizers.Adam, "adamw": optimizers.AdamW}


@element("tensor_trainer")
class Training(TensorElement):
    """A frame is one sample: inputs, then labels. After each epoch it saves the model, and emits its metrics."""

    needs_output = False
    ignored = ("framework",)
    model_config = required(path)
    model_load_path = optional(path)
    model_save_path = optional(path)
    num_inputs = optional(whole(1))
    num_labels = optional(whole(1))
    num_training_samples = prop(whole(), 0)  # 0 makes the whole stream one epoch
    num_validation_samples = prop(whole(), 0)
    epochs = prop(whole(), 1)  # 0 for no end
    batch_size = optional(whole(1, 1 << 16))
    optimizer = optional(choice(*OPTIMIZERS))
    learning_rate = optional(number, live=True)
    loss = optional(str)
    train = optional(str)
    update = optional(str)  # the name of a tensor_filter that takes each saved model
    _trainer: Trainer | None = None
    _unsaved = False

    def open(self) -> None:
        if self.model_load_path and self.model_config.suffix.lower() == ".ini":
            model = load(self.model_config, weights=self.model_load_path)
        else:
            model = load(self.model_load_path or self.model_config)
        optimizer = OPTIMIZERS[self.optimizer](1e-3) if self.optimizer else None
        self._trainer = Trainer(model, self.loss, optimizer, self.train)
        if self.learning_rate is not None:
            self._trainer.learning_rate = self.learning_rate
        self.batch_size = self.batch_size or self._trainer.defaults.batch_size
        if self.model_save_path:
            require_destination(self.model_save_path)
            # An unfit format must come to light before the training.
            with TemporaryDirectory() as folder, within("model-save-path"):
                model.save(trial := Path(folder, self.model_save_path.name))
                if self.update:
                    load(trial)
        if self.num_validation_samples and not self.num_training_samples:
            raise StropError("With num-validation-samples it needs num-training-samples too.")
        self._filters = [x for x in self.runner.elements if x.name == self.update and isinstance(x, Filter)]
        if self.update and not (self._filters and self.model_save_path):
            raise StropError("update must name a tensor_filter, and needs a model-save-path.")
        self._samples: list[tuple[Array, ...]] = []
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self._seen = self._epoch = 0

    @property
    def trainer(self) -> Trainer:
        if self._trainer is None:
            raise StropError(f"{self} is closed.")
        return self._trainer

    def change(self, attribute: str, value: Any) -> None:
        self.trainer.learning_rate = value
        super().change(attribute, value)

    def wish(self, pad: int) -> Allowed:
        shapes = [(1, *each.shape[1:]) for each in self.trainer.model.inputs]
        return Allowed.of(media=TENSORS, dimensions=(*map(dimensions_of, shapes), (None,)))

    def configure(self, caps: Caps) -> Caps:
        model, tensors = self.trainer.model, static(caps)
        self._cut = cut = len(model.inputs)
        if self.num_inputs not in (None, cut):
            raise StropError(f"num-inputs is {self.num_inputs}, but the model has {cut}.")
        if len(tensors) <= cut or self.num_labels not in (None, len(tensors) - cut):
            raise Mismatch(
                f"{cut} input(s) and then {self.num_labels or 'the'} label(s)", remedy="Join them with tensor_mux."
            )
        wanted = model.inputs
        for at, each in enumerate(wanted):
            wanted = wanted.replace(at, shape=(1, *each.shape[1:]))
        self._shapes = fitting(TensorsInfo(tensors[:cut]), wanted)
        for at, label in enumerate(tensors[cut:]):
            self._shapes.append(
                _label_shape(shape_of(label.shape[::-1]), model.outputs[min(at, len(model.outputs) - 1)].shape)
            )
        return Caps(TENSORS).with_tensors([("", FLOAT64, (1, len(METRICS), 1, 1))])

    def receive(self, frame: Frame, pad: int) -> None:
        if 0 < self.epochs <= self._epoch:
            self.drops += 1
            return
        self._samples.append(frame.arrays)
        self._seen += 1
        if self._seen == self.num_training_samples + self.num_validation_samples:
            self._end_epoch()
            if self._epoch == self.epochs:
                self.emit_end()
        elif len(self._samples) == self.batch_size or self._seen == self.num_training_samples:
            self._learn()

    def _learn(self) -> None:
        samples, self._samples = self._samples, []
        if not samples:
            return
        columns = zip(zip(*samples, strict=True), self._shapes, strict=True)
        arrays = tuple(np.concatenate([x.reshape(shape) for x in column]) for column, shape in columns)
        x, y = arrays[: self._cut], arrays[self._cut :]
        if 0 < self.num_training_samples < self._seen:
            metrics = {f"val_{name}": value for name, value in self.trainer.evaluate((x, y), len(samples)).items()}
        else:
            self.trainer.step(x, y)
            metrics, self._unsaved = self.trainer.last_metrics, True
        for name, value in metrics.items():
            self._sums[name] += value * len(samples)
            self._counts[name] += len(samples)

    def _end_epoch(self) -> None:
        self._learn()
        self._save()
        for each in self._filters:
            each["model"] = self.model_save_path
        self._epoch, self._seen = self._epoch + 1, 0
        metrics = {name: self._sums.pop(name) / self._counts.pop(name) for name in list(self._sums)}
        values = np.array([metrics.get(name, -math.inf) for name in METRICS]).reshape(1, -1, 1, 1)
        self.emit(Frame((values,), result={"epoch": self._epoch, **metrics}))

    def _save(self) -> None:
        if self._unsaved and self.model_save_path:
            self._unsaved = False
            self.trainer.model.save(self.model_save_path)

    def finish(self, pad: int) -> None:
        if self._seen:
            self._end_epoch()
        self.emit_end()

    def close(self) -> None:
        self._save()
        self._trainer = None


def _label_shape(given: Shape, output: tuple[int | None, ...]) -> Shape:
    """Of a batch of one: like the output, or with a class's number in place of each row of scores."""
    for wanted in ((1, *output[1:]), (1, *output[1:-1])):
        if (shape := fitted(given, wanted)) is not None and shape[0] == 1:
            return shape
    return (1,) if math.prod(given) == 1 else given if given[0] == 1 else (1, *given)
