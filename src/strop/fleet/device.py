"""One device's part in federated training, whatever carries its messages."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from strop.data import Loader
from strop.errors import StropError
from strop.graph.types import Array
from strop.system.destinations import require_destination
from strop.training.fitting import Listener, Progress
from strop.training.objective import Metrics
from strop.training.trainer import Trainer

_ALIKE = "Give every device the same model file and the same `train`."


class Device:
    """A trainer, the data that stays with it, and where the fleet's model is written. `options` are `fit`'s.

    Every device starts from the same file, so only what training changes has to travel.
    """

    def __init__(
        self, trainer: Trainer, data: Any, output: str | os.PathLike[str], validation: Any = None, **options: Any
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise StropError(f"{trainer!r} is not a trainer.", remedy="Pass a strop.Trainer.")
        self._trainer, self._output = trainer, Path(output)
        self._options: dict[str, Any] = {"epochs": 1} | options
        file, remedy = trainer.model.network.file, "Each round starts from it, so it cannot be the output."
        require_destination(self._output, sparing=[file.path, *file.data_files], remedy=remedy)
        if "checkpoint" in options:
            raise StropError("A round keeps no checkpoint: the server holds the fleet's progress.")
        # Left to itself, `fit` would give each device a head for the classes that it happens to have.
        self._data = trainer.checked(data)
        if not isinstance(data, Loader):
            self._data = replace(self._data, shuffle=True)
        if steps := self._data.producer.preprocessing:
            trainer.model.preprocessing = steps
        self._validation = None if validation is None else trainer.checked(validation)
        with closing(self._data.batches()) as batches:
            first = next(batches)
        trainer.learner.prepare(trainer.learner.arrays(first.inputs, first.targets))

    def tensors(self) -> dict[str, Array]:
        """All that training changes, by name: trained weights or LoRA's adapters, live statistics, and int8 ranges."""
        return {name: each.read() for name, each in self._trainer.learner.changing().items()}

    def train(self, tensors: Mapping[str, Array], round: int, rate: float | None = None) -> tuple[int, Metrics]:
        """Train from the fleet's tensors. Gives the number of samples, and the last epoch's metrics."""
        self._adopt(tensors)
        if rate is not None:
            self._trainer.learning_rate = rate
        count = _Count(self._options.get("progress"))
        options: dict[str, Any] = self._options | {"seed": (self._options.get("seed") or 0) + round, "progress": count}
        history = self._trainer.fit(self._data, **options)
        return count.samples, history[-1] if history else {}

    def evaluate(self, tensors: Mapping[str, Array]) -> tuple[int, Metrics]:
        """Write the model with the fleet's tensors, and judge it on the validation or else the training data."""
        self._adopt(tensors)
        self._trainer.model.save(self._output)
        count = _Count(None)
        metrics = self._trainer.evaluate(self._validation or replace(self._data, augment=None), progress=count)
        return count.samples, metrics

    def _adopt(self, tensors: Mapping[str, Array]) -> None:
        """No tensors stand for the file's own. A refusal changes nothing."""
        if not tensors:
            return
        learner = self._trainer.learner
        own = learner.changing()
        if differing := own.keys() ^ tensors.keys():
            raise StropError(f"The fleet and this device disagree on training {min(differing)!r}.", remedy=_ALIKE)
        for name, array in tensors.items():
            if array.shape != (shape := own[name].value.shape):
                raise StropError(f"The fleet's {name!r} is {list(array.shape)}, not {list(shape)}.", remedy=_ALIKE)
            if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
                raise StropError(f"The fleet's {name!r} holds something other than finite numbers.")
        learner.restore({own[name]: array for name, array in tensors.items()})


class _Count:
    """Counts a pass's samples, which a stream does not tell beforehand."""

    def __init__(self, listener: Listener | None) -> None:
        self.samples, self._listener = 0, listener

    def __call__(self, progress: Progress) -> None:
        self.samples = progress.done
        if self._listener:
            self._listener(progress)
