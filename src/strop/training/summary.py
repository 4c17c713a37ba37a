"""What `strop inspect` reports: a model's tensors and layers, and what a training step will cost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.compiler.roles import weight_layers
from strop.errors import ShapeError, StropError
from strop.formats.base import ContentsNeeded
from strop.graph.core import Variable
from strop.graph.types import Array
from strop.runtime.batch import Batch
from strop.runtime.model import Model
from strop.runtime.tensors import TensorsInfo
from strop.training.learner import Learner
from strop.training.objective import Objective
from strop.training.optimizers import Adam
from strop.training.selection import Selection
from strop.training.step import OptimizerState


def summarise(model: Model, train: str | Sequence[str] | None = None, batch_size: int = 32) -> dict[str, Any]:
    """Plain data, ready for JSON. If no step can be planned, `step` is None and `obstacle` says why."""
    network = model.network.training
    selection = Selection(train or network.file.training.train, model.weights)
    stored = network.file.weights.values()
    summary: dict[str, Any] = {
        "inputs": _tensors(model.inputs),
        "outputs": _tensors(model.outputs),
        "labels": model.labels,
        "host_calls": network.file.host_calls(),
        "layers": [],
        "parameters": sum(each.value.size for each in stored),
        "trainable_parameters": 0,
        "step": None,
        "obstacle": None,
    }
    try:
        batch = network.batch(network.example_shapes(batch_size))
    except (ShapeError, ContentsNeeded) as error:
        return summary | {"obstacle": str(error)}

    trained: Sequence[Variable] = ()
    # The choice of loss hardly changes a step's memory, and every float output can take this one.
    learner = Learner(
        model.network, Objective("mse", model.outputs.names), selection, OptimizerState(Adam()), False, None
    )
    try:
        arrays = _typical_arrays(batch)
        trained = learner.prepare(arrays).trained
        shapes = [list(each.shape) for each in batch.types]
        summary["step"] = {"samples": batch.samples, "shapes": shapes, "bytes": learner.memory(arrays)}
    except StropError as error:
        summary["obstacle"] = str(error)

    adapted = learner.plan.adapters.of if learner.plan and learner.plan.adapters else ()
    summary["trainable_parameters"] = sum(each.value.size for each in trained)
    for layer in weight_layers(batch.example):
        weights = [
            {"name": each.name, "shape": list(each.value.shape), "trained": each in trained or each in adapted}
            for each in (*layer.weights, *layer.biases)
        ]
        summary["layers"].append({"name": layer.name, "kind": layer.kind, "weights": weights})
    return summary


def _typical_arrays(batch: Batch) -> list[Array]:
    output = batch.example.outputs[0]
    target = np.broadcast_to(np.float32(0), (batch.samples, *output.shape[1:]))
    if output.ndim:
        target = np.moveaxis(target, 0, batch.output_axes[0])
    return [*(np.broadcast_to(np.zeros((), each.dtype), each.shape) for each in batch.types), target]


def _tensors(tensors: TensorsInfo) -> list[dict[str, Any]]:
    return [{"name": name, "dtype": dtype.name, "shape": list(shape)} for name, dtype, shape in tensors]
