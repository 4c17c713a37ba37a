"""Finding the sample to blame. A step only learns that its loss is not finite; this runs afterwards."""

from collections.abc import Callable, Sequence

import numpy as np

from strop.data.examples import Column, Examples
from strop.errors import StropError
from strop.graph.core import trace
from strop.graph.types import Array, type_of
from strop.training.losses import LabelRange


def require_sound(examples: Examples, ranges: Sequence[LabelRange | None]) -> None:
    """Refuse NaN anywhere and labels out of range. An input may hold infinities, as attention masks do."""
    for column in examples.inputs:
        # The maximum is NaN if any element is, and finding it takes no memory.
        if column.array.dtype.kind == "f" and np.isnan(column.array.max(initial=0)):
            _require_none(column, np.isnan(column.array), lambda _, name=column.name: f"NaN in input {name!r}")
    for column, labels in zip(examples.targets, ranges, strict=True):
        _require_sound_targets(column, labels)


def require_finite_inputs(examples: Examples, rows: Array) -> None:
    """Refuse infinities among `rows`, which have just given a loss that is not finite."""
    for name, array, axis in examples.inputs:
        if axis is not None:
            suspect = np.isin(np.arange(examples.count), rows).reshape(-1, *[1] * (array.ndim - axis - 1))
            wrong = np.isinf(array) & suspect
            _require_none(Column(name, array, axis), wrong, lambda x, name=name: f"{x} in input {name!r}")


def _require_sound_targets(column: Column, labels: LabelRange | None) -> None:
    _require_none(column, ~np.isfinite(column.array), lambda _: f"a target for {column.name!r} that is NaN or infinite")
    if labels is not None:
        (admitted,) = trace(labels.admits, [type_of(column.array)]).evaluate(column.array)
        remedy = " For other classes, replace the model's head." if labels.whole else ""
        _require_none(column, ~admitted, lambda y: f"the label {y}, but {column.name!r} takes {labels}", remedy)


def _require_none(column: Column, wrong: Array, describe: Callable[..., str], remedy: str = "") -> None:
    if wrong.any():
        place = np.unravel_index(wrong.argmax(), wrong.shape)
        who = "Every sample" if column.axis is None else f"Sample {place[column.axis]}"
        raise StropError(f"{who} has {describe(column.array[place])}.", remedy=remedy.strip())
