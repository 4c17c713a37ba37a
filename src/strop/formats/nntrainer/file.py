"""A described model as a `ModelFile`."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from strop.errors import StropError, within
from strop.formats.base import Learned, Live, ModelFile, Records, TensorInfo, TrainingDefaults
from strop.formats.nntrainer import backbone, binary
from strop.formats.nntrainer.backbone import Backbone
from strop.formats.nntrainer.description import Description, description_text, read_description
from strop.graph import noise
from strop.graph.core import Graph, Variable
from strop.graph.parameters import Treatment
from strop.graph.types import FLOAT32, TensorType
from strop.layers.assembly import Assembly
from strop.layers.context import Store
from strop.layers.registry import LayerSpec
from strop.system.files import atomic_write

SUFFIXES = (".bin", ".ini", ".onnx", ".tflite")  # of what such a model can be saved as

_STORED = {"fp32": FLOAT32, "fp16": np.dtype(np.float16)}
_WIDTH_KEYS = {"fully_connected": "unit", "conv2d": "filters", "conv1d": "filters"}


class IniFile(ModelFile):
    def __init__(self, path: Path, description: Description, weights: Path | None = None, seed: int = 0) -> None:
        """Without `weights`, each layer's initialisers draw them from `seed`."""
        self.path, self.description, self._source = path, description, weights
        self.labels, self.preprocessing = description.labels, description.preprocessing
        with within(str(path)):
            store = Store(seed, description.keys.batch_size)
            for spec in description.layers:
                if weights and spec.type.name in backbone.TYPES and (tuned := _beside(weights, spec)).exists():
                    store.held[spec.name] = Backbone(tuned)
            self._assemble(description.layers, store)
            if weights:
                self._read(weights)

    @staticmethod
    def open(path: Path, weights: Path | None = None) -> IniFile:
        with within(str(path)):
            description = read_description(path)
        return IniFile(path, description, weights or saved_weights(path, description))

    def _assemble(self, layers: list[LayerSpec], store: Store) -> None:
        keys = self.description.keys
        clip = {"clip_grad_by_norm": str(keys.clip_grad_by_norm)} if keys.clip_grad_by_norm else {}
        loss = None if keys.loss == "none" else keys.loss
        specs = [each.changed(**clip) for each in layers]
        self.assembly = assembly = Assembly(specs, store, loss, keys.input_layers, keys.label_layers)
        self.description.layers = layers
        _, outputs, _, trace = assembly.example
        names = map(assembly.input_name, assembly.inputs)
        self.inputs = [
            TensorInfo(x, FLOAT32, (None, *shape)) for x, shape in zip(names, assembly.inputs.values(), strict=True)
        ]
        self.outputs = [TensorInfo(str(port), FLOAT32, (None, *y.shape[1:])) for port, y in outputs.items()]
        self._losses = {info.name: trace.losses[info.name] for info in self.outputs if info.name in trace.losses}
        self.entries = self._entries()
        self._backbones = {name: each for name, each in store.held.items() if isinstance(each, Backbone)}
        self.weights = {each.variable.name: each.variable for each in self.entries}
        for layer, each in self._backbones.items():
            for name, variable in each.file.weights.items():
                variable.name = f"{layer}:{name}"
                self.weights[variable.name] = variable
        self.live = None
        if trace.is_live:
            self.live = Live(
                lambda types: assembly.training_graph(types[0].shape[0]),
                tuple(trace.updates),
                tuple(list(self._losses).index(name) for name in trace.labels if name in self._losses),
                Variable("random/step", np.zeros(2, noise.KEY)),
            )
        self.declare(Learned())

    def _entries(self) -> list[binary.Entry]:
        """A shared weight is stored once: at its last user if it is trained, and else at its first."""
        assembly, (weight_type, activation_type) = self.assembly, self.description.keys.model_tensor_type
        entries: dict[str, binary.Entry] = {}
        for _, name in assembly.example.trace.uses:
            variable, _, has_moments, _ = assembly.store.weights[name]
            spec = assembly.wiring.specs[variable.layer]
            stored = (spec.common.weight_dtype or weight_type) if spec.common.packed else activation_type
            if has_moments:
                entries.pop(name, None)
            dtype = FLOAT32 if spec.type.name == "batch_normalization" else _STORED[stored]
            entries[name] = binary.Entry(variable, dtype, has_moments)
        return list(entries.values())

    @property
    def _is_adam(self) -> bool:
        return self.description.optimizer is not None and self.description.optimizer.type == "adam"

    def _read(self, path: Path) -> None:
        learned, was_adam = binary.read_weights(path, self.entries)
        if self.live:
            self.live.step.assign(np.array([learned.steps, 0]))
        # Adam's corrections go by the step, and are wrong for moments that start from zero.
        is_sgd = self.description.optimizer is not None and self.description.optimizer.type == "sgd"
        if (self._is_adam and learned.stored) or (is_sgd and not was_adam):
            self.declare(learned)

    def declare(self, learned: Learned | None) -> None:
        """Work out the trainer's defaults from the description as it is now."""
        description, keys, weights = self.description, self.description.keys, self.assembly.store.weights.values()
        optimizer, schedule = description.optimizer.update() if description.optimizer else (None, None)
        frozen: set[Variable] = {each.variable for each in weights if not each.trained}
        for name, each in self._backbones.items():
            properties = self.assembly.wiring.specs[name].properties
            if not ("trainable" in properties.texts and properties["trainable"]):
                frozen.update(each.file.weights.values())
        treatments: dict[Variable, Treatment] = {}
        for variable, trained, _, treatment in weights:
            if optimizer and optimizer[0] == "AdamW" and not treatment.limit:  # NNTrainer applies it with clipping
                treatment = treatment._replace(decay=0)
            treatments[variable] = treatment if trained else treatment._replace(penalty=0)
        self.training = TrainingDefaults(
            optimizer=optimizer,
            loss=self._losses or None,
            epochs=keys.epochs,
            batch_size=keys.batch_size,
            schedule=schedule,
            output=None if keys.save_path is None else Path(keys.save_path),
            best_output=None if keys.save_best_path is None else Path(keys.save_best_path),
            data=self._data if "train" in description.data else None,
            frozen=frozen,
            treatments=treatments,
            learned=learned,
        )

    def _data(self) -> tuple[Records, Records | None]:
        data = self.description.data
        for mode in ("train", "valid"):
            if mode in data and not data[mode].exists():
                raise StropError(f"{self.path}: There is no file {data[mode]}, which it names as its {mode} data.")
        return Records(data["train"]), Records(data["valid"]) if "valid" in data else None

    def graph(self, types: Sequence[TensorType]) -> Graph:
        with within(str(self.path)):
            return self.assembly.graph(types[0].shape[0])

    @property
    def data_files(self) -> set[Path]:
        return {each.file.path for each in self._backbones.values()} | ({self._source} if self._source else set())

    @property
    def is_untrained(self) -> bool:
        return self._source is None and bool(self.entries)

    def require_trained(self, unless_none: bool = False) -> None:
        """Many INI files share a `save_path` such as model.bin, so what lies there is not read unasked."""
        for stored in filter(None, [self.training.output, self.path.with_suffix(".bin")]):
            if self._source is None and stored.is_file():
                raise StropError(
                    f"{self.path} was opened with untrained weights, but {stored} may hold its trained ones.",
                    remedy=f"Give --weights, or make one model of both: strop convert {self.path} --weights {stored} "
                    "-o NEW.ini",
                )
        if self.is_untrained and not unless_none:
            raise StropError(
                f"{self.path} has no trained weights, so its answers would be random.",
                remedy=f"Train it, or give --weights. To keep drawn ones: strop convert {self.path} -o NEW.ini",
            )

    def replace_head(
        self, classes: int, labels: list[str] | None, types: Sequence[TensorType], keep: bool = False
    ) -> None:
        old, output = self.assembly, self.graph(types)
        read = set(Graph(output.inputs, output.outputs[:1]).variables)
        names = [each.variable.layer for each in self.entries if each.variable in read]
        head = old.wiring.specs[names[-1]] if names else None
        if head is None or head.type.name not in _WIDTH_KEYS:
            raise StropError(f"{self.path}: Its last layer with weights is not a dense layer or a convolution.")
        width = {_WIDTH_KEYS[head.type.name]: str(classes), "trainable": "true"}
        kept = {name: each for name, each in old.store.weights.items() if each.variable.layer != head.name}
        store = dataclasses.replace(old.store, weights=kept)
        with within(str(self.path)):
            self._assemble([x.changed(**width) if x.name == head.name else x for x in self.description.layers], store)
        self.labels = labels
        for name, (variable, *_) in old.store.weights.items():
            if keep and variable.layer == head.name:
                array = self.weights[name].read()
                array[*map(slice, variable.value.shape)] = variable.evaluate()
                self.weights[name].assign(array)

    def save(self, path: Path) -> None:
        """A .bin file; or a .ini file, and beside it the .bin file that `open` will read with it."""
        if path.suffix.lower() == ".bin":
            return self.save_weights(path)
        if path.suffix.lower() != ".ini":
            raise StropError(f"Cannot write {path}.", remedy=f"End its name with one of {', '.join(SUFFIXES)}.")
        weights, model = path.absolute().with_suffix(".bin"), copy.copy(self.description.model)
        model.update({"save_path": str(weights)})
        tuned = self._tuned_backbones(weights)
        layers = [x.changed(model_path=str(tuned[x.name])) if x.name in tuned else x for x in self.description.layers]
        notes = {"labels": self.labels, "preprocessing": self.preprocessing}
        text = description_text(
            dataclasses.replace(self.description, model=model, layers=layers), weights.parent, notes
        )
        with atomic_write(path) as file:
            file.write(text.encode("utf-8", "surrogateescape"))
            self.save_weights(weights)
        return None

    def save_weights(self, path: Path) -> None:
        self.catch_up()
        for name, tuned in self._tuned_backbones(path).items():
            self._backbones[name].file.save(tuned)
        learned = self.training.learned if self.description.optimizer else None
        binary.write_weights(path, self.entries, learned, self._is_adam)

    def _tuned_backbones(self, weights: Path) -> dict[str, Path]:
        """Where each goes that differs from the file that its layer names, or that `weights` already has beside it."""
        tuned = {}
        for name, each in self._backbones.items():
            spec = self.assembly.wiring.specs[name]
            path = _beside(weights, spec)
            if path.exists() or each.file.path != Path(spec.properties["model_path"]) or each.is_changed:
                tuned[name] = path
        return tuned


def saved_weights(path: Path, description: Description) -> Path | None:
    """The weights that were saved with an INI file: those at its `save_path`, if that has the file's own name."""
    own, named = path.absolute().with_suffix(".bin"), description.keys.save_path
    return own if named and os.path.normpath(named) == os.path.normpath(own) and own.is_file() else None


def _beside(weights: Path, spec: LayerSpec) -> Path:
    """Where a backbone goes once it has been trained, since a .bin file has no place for its weights."""
    suffix = Path(spec.properties["model_path"]).suffix
    return weights.with_name(f"{weights.stem}.{spec.name.replace('/', '+')}{suffix}")
