"""`TrainingEngine`: the operations of Tizen's training-engine interface."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from strop.backends import create_backend
from strop.compiler.backend import Precision
from strop.data import Loader, as_producer
from strop.engine.handles import (
    DatasetHandle,
    Draft,
    LayerHandle,
    ModelHandle,
    OptimizerHandle,
    SchedulerHandle,
)
from strop.engine.summary import summary
from strop.errors import StropError, within
from strop.formats.base import Learned, Records
from strop.formats.nntrainer.description import MODES, RESERVED, read_description
from strop.formats.nntrainer.file import SUFFIXES, IniFile, saved_weights
from strop.formats.nntrainer.settings import OPTIMIZERS, SCHEDULERS, OptimizerSpec, RunKeys, SchedulerSpec
from strop.layers import LAYER_TYPES
from strop.layers.activations import ACTIVATIONS
from strop.layers.properties import Properties, as_texts, choice, nearest
from strop.layers.registry import LayerSpec
from strop.runtime.model import Model, load
from strop.system.settings import require_count
from strop.training.fitting import Callback, History
from strop.training.objective import Metrics
from strop.training.trainer import Trainer

Items: TypeAlias = str | Iterable[str]  # "key=value" strings
FilePath: TypeAlias = str | os.PathLike[str]


class Capacity(NamedTuple):
    """What an engine can do, with the types that users have registered."""

    backend: str
    layers: list[str]
    activations: list[str]
    losses: list[str]
    optimizers: list[str]
    schedulers: list[str]
    formats: list[str]


class TrainingEngine:
    """Properties are keywords or "key=value" strings, and are checked when set. An operation that raises changes
    nothing. Use a model and what it owns from one thread at a time.
    """

    def __init__(self, backend: str = "cpu", *, threads: int | None = None, precision: Precision = "auto") -> None:
        create_backend(backend, 1, precision)  # so that a wrong name is found now
        self.backend, self._threads, self._precision = backend, threads, precision

    def get_backend_capacity(self) -> Capacity:
        losses = ["cross", *(name for name, each in LAYER_TYPES.items() if each.is_loss)]
        tables: list[Iterable[str]] = [LAYER_TYPES, ACTIVATIONS, losses, OPTIMIZERS, SCHEDULERS]
        layers, activations, losses, optimizers, schedulers = (sorted(each) for each in tables)
        return Capacity(self.backend, layers, activations, losses, optimizers, schedulers, [*SUFFIXES])

    def create_model(self, *properties: Items, seed: int = 0, **keywords: object) -> ModelHandle:
        """`seed` decides the first weights and the dropout masks."""
        draft = Draft(seed=require_count("seed", seed, least=0))
        draft.description.model.update(as_texts(properties, keywords))
        return ModelHandle(draft)

    def open_model(self, path: FilePath, weights: FilePath | None = None, *, seed: int = 0) -> ModelHandle:
        """A model that owns the layers, optimizer and data of an INI file. It can be added to until it is compiled."""
        path = Path(path)
        if path.suffix.lower() != ".ini":
            raise StropError(f"{path} is not an INI file.", remedy="Open other models with strop.load.")
        with within(str(path)):
            description = read_description(path)
        stored = saved_weights(path, description) if weights is None else Path(weights)
        model = ModelHandle(Draft(description, path, stored, require_count("seed", seed, least=0)))
        for spec in description.layers:
            model.attach(LayerHandle(spec))
        if description.optimizer:
            model.attach(optimizer := OptimizerHandle(description.optimizer))
            if description.optimizer.scheduler:
                optimizer.attach(SchedulerHandle(description.optimizer.scheduler))
        if description.data:
            model.attach(DatasetHandle({mode: Records(each) for mode, each in description.data.items()}))
        return model

    def destroy_model(self, model: ModelHandle) -> None:
        """With its layers, optimizer and dataset."""
        ModelHandle.checked(model).destroy()

    def create_layer(self, type: str, /, *properties: Items, **keywords: object) -> LayerHandle:
        with within(f"A layer of the type {type}"):
            return LayerHandle(LayerSpec(type, as_texts(properties, keywords)))

    def set_layer_property(self, layer: LayerHandle, *properties: Items, **keywords: object) -> None:
        spec, texts = LayerHandle.checked(layer).contents, as_texts(properties, keywords)
        with within(f"[{spec.name}]" if spec.name else f"A layer of the type {spec.type.name}"):
            if isinstance(model := layer.parent, ModelHandle):
                model.require_open("change a layer")
                if (name := spec.changed(**texts).name) != spec.name:
                    _require_new_name(model, name)
            spec.properties.update(texts)

    def add_layer(self, model: ModelHandle, layer: LayerHandle) -> None:
        """A layer with no name is given its type and a number; one with no inputs reads the layer before it."""
        ModelHandle.checked(model).require_open("add a layer")
        LayerHandle.checked(layer).require_free("attach")
        spec = layer.contents
        if spec.name:
            _require_new_name(model, spec.name)
        else:
            taken, names = _layers(model), (f"{spec.type.name}{at}" for at in itertools.count())
            spec.properties.update({"name": next(name for name in names if name not in taken)})
        model.attach(layer)

    def get_layer(self, model: ModelHandle, name: str) -> LayerHandle:
        layers = _layers(ModelHandle.checked(model))
        if name.lower() not in layers:
            raise StropError(f"The model has no layer {name!r}.", remedy=nearest(name.lower(), layers))
        return layers[name.lower()]

    def destroy_layer(self, layer: LayerHandle) -> None:
        LayerHandle.checked(layer).destroy()

    def create_optimizer(self, type: str = "adam", /, *properties: Items, **keywords: object) -> OptimizerHandle:
        return OptimizerHandle(OptimizerSpec(type, as_texts(properties, keywords)))

    def set_optimizer_property(self, optimizer: OptimizerHandle, *properties: Items, **keywords: object) -> None:
        """On a compiled model, it counts from the next `train_model`."""
        OptimizerHandle.checked(optimizer).contents.properties.update(as_texts(properties, keywords))

    def add_optimizer(self, model: ModelHandle, optimizer: OptimizerHandle) -> None:
        """Any optimizer that the model had goes back to the caller."""
        ModelHandle.checked(model).require_open("set an optimizer")
        model.attach(OptimizerHandle.checked(optimizer), replacing=True)
        model.contents.description.optimizer = optimizer.contents

    def destroy_optimizer(self, optimizer: OptimizerHandle) -> None:
        """With its scheduler."""
        OptimizerHandle.checked(optimizer).destroy()

    def create_scheduler(self, type: str, /, *properties: Items, **keywords: object) -> SchedulerHandle:
        return SchedulerHandle(SchedulerSpec(type, as_texts(properties, keywords)))

    def set_scheduler_property(self, scheduler: SchedulerHandle, *properties: Items, **keywords: object) -> None:
        SchedulerHandle.checked(scheduler).contents.properties.update(as_texts(properties, keywords))

    def set_scheduler(self, optimizer: OptimizerHandle, scheduler: SchedulerHandle) -> None:
        """Any scheduler that the optimizer had goes back to the caller."""
        OptimizerHandle.checked(optimizer).attach(SchedulerHandle.checked(scheduler), replacing=True)
        optimizer.contents.scheduler = scheduler.contents

    def destroy_scheduler(self, scheduler: SchedulerHandle) -> None:
        SchedulerHandle.checked(scheduler).destroy()

    def create_dataset(self) -> DatasetHandle:
        return DatasetHandle({})

    def add_data(self, dataset: DatasetHandle, data: Any, mode: str = "train") -> None:
        """`data` is the path of a raw file, or anything else that `Trainer.fit` takes. It replaces that mode's."""
        by_mode = DatasetHandle.checked(dataset).contents
        with within("The mode"):
            mode = choice(str(mode), MODES)
        if isinstance(data, str | os.PathLike):
            path = Path(data).absolute()
            if not path.exists():
                raise StropError(f"There is no file {data}.")
            data = path if path.is_dir() or path.suffix.lower() in (".npz", ".npy", ".csv") else Records(path)
        elif not isinstance(data, Loader):
            as_producer(data)
        by_mode[mode] = data

    def set_dataset(self, model: ModelHandle, dataset: DatasetHandle) -> None:
        """Any dataset that the model had goes back to the caller."""
        ModelHandle.checked(model).attach(DatasetHandle.checked(dataset), replacing=True)

    def destroy_dataset(self, dataset: DatasetHandle) -> None:
        DatasetHandle.checked(dataset).destroy()

    def compile_model(self, model: ModelHandle, *properties: Items, **keywords: object) -> Model:
        """Join the layers and make their weights. The properties are those of [Model]. Returns `model.compiled`."""
        ModelHandle.checked(model).require_open("compile it again")
        draft, settings = model.contents, copy.copy(model.contents.description.model)
        settings.update(as_texts(properties, keywords))
        layers = [each.contents for each in model.children(LayerHandle)]
        description = dataclasses.replace(draft.description, model=settings, layers=layers)
        file = IniFile(draft.path, description, draft.weights, draft.seed)
        draft.model = load(file, threads=self._threads, precision=self._precision, backends=[self.backend])
        draft.description = description
        return draft.model

    def train_model(
        self,
        model: ModelHandle,
        *properties: Items,
        callbacks: Sequence[Callback] = (),
        memory_budget: str | int | None = None,
        **keywords: object,
    ) -> History:
        """Returns each epoch's metrics; the last also has those of any test data, as `test_loss` and so on."""
        file, data, texts = ModelHandle.checked(model).file, _data(model), as_texts(properties, keywords)
        Properties(RunKeys).update(texts)
        if "train" not in data:
            raise StropError("The model has no training data.", remedy="Call add_data and set_dataset.")
        if not (file.description.optimizer and file.training.loss):
            missing = "an optimizer" if file.training.loss else "a loss"
            raise StropError(f"The model was compiled without {missing}, so it cannot be trained.")
        file.description.optimizer.update()  # so that a fault in it is found before anything changes
        file.description.model.update(texts)
        keys = file.description.keys
        file.declare(file.training.learned if keys.continue_train else Learned())
        trainer = Trainer(model.compiled, memory_budget=memory_budget)
        saving = _Saving(file, keys)
        history = trainer.fit(data["train"], validation=data.get("valid"), callbacks=[saving, *callbacks])
        if "test" in data:
            history[-1] |= {f"test_{name}": x for name, x in trainer.evaluate(data["test"]).items()}
        return history

    def save_model(self, model: ModelHandle, path: FilePath) -> None:
        """As .bin, .ini (with a .bin beside it), .onnx or .tflite."""
        file = ModelHandle.checked(model).file
        file.description.data = {mode: x.path for mode, x in _data(model).items() if isinstance(x, Records)}
        model.compiled.save(path)

    def get_summary(self, model: ModelHandle) -> str:
        return summary(ModelHandle.checked(model).file)


@dataclasses.dataclass
class _Saving:
    """After each epoch: to `save_path`, and to `save_best_path` if validation has never been better."""

    file: IniFile
    keys: RunKeys
    best: tuple[float, float] | None = None

    def __call__(self, epoch: int, metrics: Metrics) -> None:
        if self.keys.save_path:
            self.file.save_weights(Path(self.keys.save_path))
        if self.keys.save_best_path and "val_loss" in metrics:
            rank = metrics.get("val_accuracy", 0), -metrics["val_loss"]
            if self.best is None or rank > self.best:
                self.file.save_weights(Path(self.keys.save_best_path))
                self.best = rank


def _layers(model: ModelHandle) -> dict[str, LayerHandle]:
    return {each.contents.name: each for each in model.children(LayerHandle)}


def _require_new_name(model: ModelHandle, name: str) -> None:
    if name in _layers(model):
        raise StropError(f"The model already has a layer {name!r}.")
    if name in RESERVED:
        raise StropError(f"A layer cannot be called {name!r}, which is the name of a section of an INI file.")


def _data(model: ModelHandle) -> dict[str, Any]:
    return next((each.contents for each in model.children(DatasetHandle)), {})
