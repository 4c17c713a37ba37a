"""What `strop bench` reports: the profile of a call or of a training step, on made-up data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from strop.graph.types import FLOAT32, INT64
from strop.runtime.model import Model
from strop.runtime.profile import example_inputs, profile
from strop.training.optimizers import Adam
from strop.training.trainer import Trainer


def bench(
    model: Model,
    train: str | Sequence[str] | None,
    samples: int,
    shapes: Mapping[str, Sequence[int]],
    seconds: float,
    trace: Path | None = None,
) -> dict[str, Any]:
    """`shapes` fixes those of inputs, by name. Steps have a learning rate of zero, so the model stays as it is."""
    network = model.network
    given = {model.inputs.position(name): shape for name, shape in shapes.items()}
    if len(given) < len(model.inputs):
        given = dict(enumerate(network.example_shapes(samples))) | given
    arrays = example_inputs(network, [given[at] for at in range(len(given))])
    about = {"task": "inference" if train is None else "training step", "shapes": [list(x.shape) for x in arrays]}
    if train is None:
        program = network.program(tuple(x.shape for x in arrays))
        return about | profile(lambda: model(*arrays), program, arrays, network.backend, seconds, trace)

    output = next(iter(model.run(dict(zip(model.inputs.names, arrays, strict=True))).values()))
    classifies = output.ndim == 2 and output.shape[1] > 1
    target = np.zeros(len(output), INT64) if classifies else np.zeros(output.shape, FLOAT32)
    trainer = Trainer(model, "cross_entropy" if classifies else "mse", Adam(0), train)
    operands = trainer.learner.arrays(arrays, [target])
    program = trainer.learner.program(operands, training=True)
    operands.append(np.array(trainer.optimizer.coefficients(0, 1), FLOAT32))
    step = partial(trainer.step, tuple(arrays), target)
    return about | profile(step, program, operands, network.backend, seconds, trace)
