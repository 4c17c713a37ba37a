"""Finding the sample to blame. A step only learns that its loss is not finite; this runs before it or afterwards."""

import re
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from strop.data.examples import Column
from strop.data.loader import Batch
from strop.errors import ShapeError, StropError, within
from strop.graph.core import trace
from strop.graph.types import Array, type_of
from strop.runtime.cache import building
from strop.training.learner import Learner
from strop.training.step import Problem

Namer = Callable[[int], str]


def operands(learner: Learner, batch: Batch, name: Namer) -> list[Array]:
    """The batch as a program takes it. If an input's type cannot hold a value, the error names its sample."""
    try:
        return learner.arrays(batch.inputs, batch.targets)
    except ShapeError:
        inputs = learner.network.inputs
        with building:
            found = learner.network.sample_axes([each.shape for each in batch.inputs])
        for at, row in enumerate(batch.rows if len(batch.rows) else range(found.samples)):
            pairs = zip(batch.inputs, found.axes, strict=True)
            with within(_capitalised(name(int(row)))):
                inputs.conform([x if axis is None else x.take([at], axis) for x, axis in pairs])
        raise


def _capitalised(sample: str) -> str:
    """A file's name stays as it is."""
    return re.sub(r"^(sample|line) ", lambda word: word[0].title(), sample)


def require_sound(batch: Batch, problem: Problem, inputs: Sequence[str], name: Namer, finite: bool = False) -> None:
    """Refuse NaN anywhere and labels out of range. Unless `finite`, inputs may hold infinities, as masks do."""

    def require_none(column: Column, wrong: Array, fault: str, remedy: str = "") -> None:
        if wrong.any():
            place = np.unravel_index(wrong.argmax(), wrong.shape)
            who = "Every sample" if column.axis is None else name(int(batch.rows[place[column.axis]]))
            what = fault.replace("{}", str(column.array[place]), 1)
            raise StropError(f"{_capitalised(who)} has {what}.", remedy=remedy)

    for column in map(Column, inputs, batch.inputs, problem.batch.input_axes):
        if column.array.dtype.kind == "f":
            require_none(column, np.isnan(column.array), f"NaN in input {column.name!r}")
            if finite and column.axis is not None:
                require_none(column, np.isinf(column.array), f"{{}} in input {column.name!r}")
    targets = map(Column, problem.objective.names, batch.targets, problem.target_axes)
    for column, labels in zip(targets, problem.label_ranges, strict=True):
        require_none(column, ~np.isfinite(column.array), f"a target for {column.name!r} that is NaN or infinite")
        if labels is not None:
            wide = column.array.astype(np.float64)
            (admitted,) = trace(labels.admits, [type_of(wide)]).evaluate(wide)
            remedy = "For other classes, replace the model's head (--new-head)." if labels.whole else ""
            require_none(column, ~admitted, f"the label {{}}, but {column.name!r} takes {labels}", remedy)


def refuse(learner: Learner, batch: Batch, name: Namer, training: bool) -> NoReturn:
    """Say why this batch's loss was not finite."""
    with building:
        problem = learner.problem(learner.arrays(batch.inputs, batch.targets), learner.network.scoring)
    rows = batch.rows if len(batch.rows) else np.arange(problem.batch.samples)
    require_sound(batch._replace(rows=rows), problem, learner.network.inputs.names, name, finite=True)
    if not training:
        raise StropError(f"The model's loss is not finite on the batch that starts with {name(int(rows[0]))}.")
    raise StropError(
        f"The loss or its gradient is not finite in step {learner.state.steps + 1}, so that step changed nothing.",
        remedy="Lower the learning rate, or check that the inputs have the scale that the model expects.",
    )
