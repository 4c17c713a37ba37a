"""From what a user passes as data to a loader that is known to suit the model and the loss."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from strop.data import Arrays, Loader, NumpyFile, RandomOneHot, RawFile, as_producer, open_data
from strop.data.producer import Producer, spread
from strop.data.settings import Setting
from strop.data.shapes import Dim
from strop.data.storage import reading
from strop.errors import within
from strop.formats.base import Records
from strop.formats.common.arrays import as_numbers
from strop.graph.types import Array, replace_axis
from strop.runtime.cache import building
from strop.runtime.model import Model
from strop.runtime.preprocessing import declaration
from strop.runtime.tensors import in_order
from strop.training.faults import operands, require_sound
from strop.training.learner import Learner, as_target
from strop.training.step import Problem, target_axis

BYTES_CHECKED_AT_ONCE = 1 << 22
TARGETS_JUDGED = 256


def open_loader(
    model: Model,
    data: Any,
    targets: Sequence[str],
    preprocessing: Setting = None,
    *,
    remember: bool = False,
    **table: Any,
) -> Loader:
    """`targets` names the outputs that have a loss. The other arguments are `open_data`'s.

    With `remember`, the model takes on the description of how a path was read, and will be saved with it.
    """
    if isinstance(data, Loader):
        return data
    producer, inputs = open_producer(model, data, preprocessing, remember=remember, **table)
    labels: Mapping[str, Dim] = dict.fromkeys(targets)
    if isinstance(producer, RawFile | RandomOneHot):  # they have no shapes of their own
        labels = {each.name: each.shape[1:] for name in targets for each in model.outputs if each.name == name}
    elif isinstance(producer, Arrays | NumpyFile) and (producer is not data or isinstance(data, Arrays)):
        inputs = dict.fromkeys(inputs)  # they are in the model's own layout, which it judges
        if producer is not data and isinstance(producer, NumpyFile):
            stored = producer.pair(inputs, labels)
            with within(str(producer.path)):
                producer.input_axes, producer.label_axes = _axes(model, *stored, targets)
        elif producer is not data:
            x, y = in_order(producer.x, list(inputs), "inputs"), in_order(producer.y, targets, "targets for")
            producer.x, producer.y = tuple(map(as_numbers, x, inputs)), tuple(map(as_numbers, y, targets))
            producer.input_axes, producer.label_axes = _axes(model, producer.x, producer.y, targets)
    return Loader(producer, inputs, labels)


def open_producer(
    model: Model, data: Any, preprocessing: Setting = None, *, remember: bool = False, **table: Any
) -> tuple[Producer, Mapping[str, Dim]]:
    """What reads `data`, and the shape that each input's samples should have."""
    inputs: Mapping[str, Dim] = {each.name: each.shape[1:] for each in model.inputs}
    if isinstance(data, str | os.PathLike) and _is_raw(Path(data), model):
        data = Records(Path(data))
    if isinstance(data, str | os.PathLike):
        declared = declaration(model.network)
        with reading(data) if Path(data).suffix.lower() in (".npy", ".npz") else nullcontext():
            opened = open_data(
                data, model.inputs, model.labels, preprocessing=preprocessing, declared=declared, **table
            )
        producer, inputs = opened.producer, opened.input_dims
        if remember and opened.description:
            model.network.file.preprocessing = opened.description
    else:
        producer = RawFile(data.path) if isinstance(data, Records) else as_producer(data)
    return producer, inputs


def _is_raw(path: Path, model: Model) -> bool:
    """NNTrainer's data files do not say what they hold, so only its own models read them."""
    return model.network.file.path.suffix.lower() == ".ini" and path.suffix.lower() in (".dat", ".raw")


def _axes(
    model: Model, x: Sequence[Array], y: Sequence[Array], targets: Sequence[str]
) -> tuple[Sequence[int | None], Sequence[int]]:
    """Where whole arrays of inputs and targets count their samples."""
    network, shapes = model.network.scoring, [each.shape for each in x]
    with building:
        found = network.sample_axes(shapes)
        if found.declared not in (1, None):  # the file takes just that many at a time
            pairs = zip(shapes, found.axes, strict=True)
            shapes = [shape if at is None else replace_axis(shape, at, found.declared) for shape, at in pairs]
        output_axes = dict(zip(model.outputs.names, network.batch(shapes).output_axes, strict=True))
    return found.axes, [
        target_axis(name, each, output_axes[name], found.samples) for name, each in zip(targets, y, strict=True)
    ]


def check(learner: Learner, loader: Loader) -> None:
    """Look through data that is held in arrays, so that a bad sample does not end a run halfway."""
    if not (examples := loader.examples):
        return
    first = loader.take(loader.order()[: loader.batch_size])
    network, names = learner.network.scoring, learner.objective.names
    arrays = operands(learner, first, loader.producer.name)
    with building:
        batch = network.batch([each.shape for each in first.inputs])
        if any(term.loss is None for term in learner.objective.terms):  # one batch may look like another kind of data
            rows = spread(examples.count, TARGETS_JUDGED)
            many = [as_target(each.take(rows), name) for each, name in zip(examples.targets, names, strict=True)]
            Problem(batch, learner.objective, many, learner.network.backend, len(rows))
        problem = learner.problem(arrays, network)
    size = sum(each.nbytes for each in (*first.inputs, *first.targets)) / len(first.rows)
    at_once = max(1, int(BYTES_CHECKED_AT_ONCE / size))
    with closing(replace(loader, batch_size=at_once, shuffle=False, augment=None).batches()) as batches:
        for each in batches:
            require_sound(each, problem, network.inputs.names, loader.producer.name)
