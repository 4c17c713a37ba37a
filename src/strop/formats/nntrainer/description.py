"""All that an INI file says, from its sections and back to them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from strop.errors import StropError, within
from strop.formats import limits
from strop.formats.nntrainer import backbone, syntax
from strop.formats.nntrainer.settings import ModelKeys, OldDataKeys, OptimizerSpec, SchedulerSpec, SetKeys
from strop.layers.properties import Properties
from strop.layers.registry import CommonKeys, LayerSpec

MODES = ("train", "valid", "test")
RESERVED = ("model", "optimizer", "learningratescheduler", "dataset", *(f"{mode}_set" for mode in MODES))
MOST_LAYERS = 100_000

_OLD_OPTIMIZER_KEYS = ("learning_rate", "decay_rate", "decay_steps", "beta1", "beta2", "epsilon")
# What INI has no key for goes into comments, which NNTrainer passes over.
_NOTE = re.compile(r"^# strop 1 (labels|preprocessing): (.*?)\r?$", re.MULTILINE)


@dataclass
class Description:
    model: Properties = field(default_factory=lambda: Properties(ModelKeys))
    layers: list[LayerSpec] = field(default_factory=list)
    optimizer: OptimizerSpec | None = None
    data: dict[str, Path] = field(default_factory=dict)  # by mode
    labels: list[str] | None = None
    preprocessing: str | None = None

    @property
    def keys(self) -> ModelKeys:
        return self.model.call(ModelKeys)


def read_description(path: Path) -> Description:
    text = syntax.read_text(path)
    sections, folder = syntax.parse(text), path.absolute().parent
    if "model" not in sections:
        raise StropError("It has no [Model] section.", remedy="A file of layers alone can only be a backbone.")
    description = Description(layers=list(_layers(sections, folder, (path.resolve(),))))
    model = dict(sections["model"])
    old_type, old_keys = model.pop("optimizer", None), {k: model.pop(k) for k in _OLD_OPTIMIZER_KEYS if k in model}
    for ignored in ("tensor_format", "tensor_type"):  # as in NNTrainer, where they work only through its API
        model.pop(ignored, None)
    with within("[model]"):
        description.model.update(model)
        if "save_path" in model:
            description.model.update({"save_path": str(folder / model["save_path"])})
        if old_type is not None:
            if "optimizer" in sections:
                raise StropError("Key 'optimizer': There is an [Optimizer] section too.", remedy="Keep one of them.")
            description.optimizer = OptimizerSpec(old_type, {})
            properties = description.optimizer.properties
            properties.update({key: x for key, x in old_keys.items() if key in properties.keys})
            description.optimizer.update()
    description.optimizer = description.optimizer or _optimizer(sections)
    description.data = _data(sections, folder)
    _read_notes(description, text)
    return description


def _typed(section: Mapping[str, str], default: str | None = None) -> tuple[str, dict[str, str]]:
    texts = dict(section)
    if (type_name := texts.pop("type", default)) is None:
        raise StropError("The key 'type' is missing.")
    return "".join(type_name.split()), texts


def _optimizer(sections: syntax.Sections) -> OptimizerSpec | None:
    if "optimizer" not in sections:
        return None
    with within("[optimizer]"):
        optimizer = OptimizerSpec(*_typed(sections["optimizer"], "adam"))
    if "learningratescheduler" in sections:
        with within("[learningratescheduler]"):
            optimizer.scheduler = SchedulerSpec(*_typed(sections["learningratescheduler"]))
            optimizer.scheduler.rates()
    with within("[optimizer]"):
        optimizer.update()
    return optimizer


def _data(sections: syntax.Sections, folder: Path) -> dict[str, Path]:
    data = {}
    if "dataset" in sections:
        with within("[dataset]"):
            properties = Properties(OldDataKeys)
            properties.update(sections["dataset"])
            data = {mode: folder / name for mode in MODES if (name := properties[f"{mode}data"])}
    for mode in MODES:
        if (section := f"{mode}_set") in sections:
            with within(f"[{section}]"):
                properties = Properties(SetKeys)
                properties.update(sections[section])
                path = Path(properties["path"]).absolute()  # NNTrainer looks only in the working folder
                data[mode] = path if os.path.exists(path) else folder / properties["path"]  # noqa: PTH110
    return data


def _layers(sections: syntax.Sections, folder: Path, opened: tuple[Path, ...]) -> Iterator[LayerSpec]:
    """`opened` are the file and those that it is a backbone of."""
    names: set[str] = set()
    for name, section in sections.items():
        if name not in RESERVED:
            with within(f"[{name}]"):
                for spec in _section_layers(name, section, folder, opened):
                    if spec.name in names:
                        raise StropError(f"There is already a layer {spec.name!r}, and a backbone's keep their names.")
                    if len(names) == MOST_LAYERS:
                        raise StropError(f"The model has more than {MOST_LAYERS:,} layers, which is the limit.")
                    names.add(spec.name)
                    yield spec


def _section_layers(name: str, section: Mapping[str, str], folder: Path, opened: tuple[Path, ...]) -> list[LayerSpec]:
    texts = {**section, "name": name}
    source = texts.pop("backbone", None)
    if source is not None and source.lower().endswith(".ini"):
        return _spliced(folder / source, texts, opened)
    if source is not None:
        texts |= {"type": "backbone", "model_path": source}
    spec = LayerSpec(*_typed(texts))
    if spec.type.name in backbone.TYPES:
        path = folder / spec.properties["model_path"]
        if not os.path.exists(path):  # noqa: PTH110
            raise StropError(f"Key {'model_path' if source is None else 'backbone'!r}: There is no file {path}.")
        spec = spec.changed(model_path=str(path))
    return [spec]


def _spliced(path: Path, texts: Mapping[str, str], opened: tuple[Path, ...]) -> list[LayerSpec]:
    """Of the section's own keys, only `trainable` counts."""
    trainable = {"trainable": texts.get("trainable", "true")}
    Properties(CommonKeys).update(trainable)
    with within(f"Key 'backbone': {path}"):
        if Path(os.path.realpath(path)) in opened:
            raise StropError("It is a backbone of itself.")
        limits.require_nesting(len(opened))
        specs = list(_layers(syntax.parse(syntax.read_text(path)), path.parent, (*opened, path.resolve())))
        if not specs:
            raise StropError("It has no layers.")
    # A file in another format stays frozen unless someone has asked, because NNTrainer cannot train it.
    return [x if x.type.name in backbone.TYPES and "trainable" not in texts else x.changed(**trainable) for x in specs]


def _read_notes(description: Description, text: str) -> None:
    for name, stored in _NOTE.findall(text):
        try:
            value = json.loads(stored)
        except (ValueError, RecursionError):
            value = None
        is_labels = isinstance(value, list) and all(isinstance(each, str) for each in value)
        if not (is_labels if name == "labels" else isinstance(value, str)):
            raise StropError(f"The comment that holds its {name} is damaged.", remedy="Delete that line.")
        setattr(description, name, value)


def description_text(description: Description, folder: Path, notes: Mapping[str, object]) -> str:
    """For a file in `folder`. `notes` are the labels and the preprocessing as they are now."""
    model = {"type": "NeuralNetwork"} | description.model.texts
    if "save_path" in model:
        model["save_path"] = os.path.relpath(model["save_path"], folder)
    sections = {"Model": model}
    if optimizer := description.optimizer:
        sections["Optimizer"] = {"type": optimizer.type} | optimizer.properties.texts
        if scheduler := optimizer.scheduler:
            sections["LearningRateScheduler"] = {"type": scheduler.type} | scheduler.properties.texts
    sections |= {f"{mode}_set": {"type": "file", "path": str(path)} for mode, path in description.data.items()}
    for spec in description.layers:
        texts = dict(spec.properties.texts)
        del texts["name"]
        if spec.type.name in backbone.TYPES:
            sections[spec.name] = {"backbone": os.path.relpath(texts.pop("model_path"), folder)} | texts
        else:
            sections[spec.name] = {"type": spec.type.name} | texts
    comments = [f"# strop 1 {name}: {json.dumps(value)}\n" for name, value in notes.items() if value is not None]
    return "".join(comments) + syntax.unparse(sections)
