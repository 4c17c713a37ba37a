"""From what a user passes as data to examples that are known to suit the model and the loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.data.examples import Column, Examples
from strop.graph.types import FLOAT32, INT64, Array, replace_axis
from strop.runtime.network import Network
from strop.runtime.tensors import as_array, as_numbers
from strop.training.faults import require_sound
from strop.training.objective import Objective
from strop.training.step import Problem


def as_target(value: Any, name: str) -> Array:
    """Targets reach a program as float32 or as int64."""
    array = value if type(value) is np.ndarray else as_numbers(value, name)
    return as_array(array, FLOAT32 if array.dtype.kind == "f" else INT64, name)


def checked_examples(network: Network, objective: Objective, inputs: Sequence[Any], targets: Sequence[Any]) -> Examples:
    """Inputs stay in their stored type until a batch is cut, so that 8-bit pictures stay small."""
    xs = list(map(as_numbers, inputs, network.inputs.names))
    ys = list(map(as_target, targets, objective.names))
    found = network.sample_axes([x.shape for x in xs])
    shapes = [x.shape for x in xs]
    if found.declared not in (1, None):  # the file takes just that many at a time
        shapes = [
            x if at is None else replace_axis(x, at, found.declared) for x, at in zip(shapes, found.axes, strict=True)
        ]
    problem = Problem(network.batch(shapes), objective, ys, network.backend.threads, found.samples)
    examples = Examples(
        list(map(Column, network.inputs.names, xs, found.axes)),
        list(map(Column, objective.names, ys, problem.target_axes)),
        found.samples,
    )
    require_sound(examples, problem.label_ranges)
    return examples
