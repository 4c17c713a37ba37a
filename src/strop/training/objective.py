"""What training minimises: a weighted sum of losses, each on one of the model's outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from strop.errors import ShapeError, StropError
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.types import FLOAT32, Array
from strop.runtime.settings import require_amount
from strop.training.losses import Loss, Score, default_loss, find_loss

OneLoss: TypeAlias = str | Callable[[Value, Value], Value]
LossSetting: TypeAlias = OneLoss | Mapping[str, OneLoss | tuple[OneLoss, float]] | None


@dataclass
class Term:
    output: int
    loss: Loss | None  # None until the first targets show which one suits
    weight: float = 1


class Objective:
    """A loss that names no output is on the first."""

    def __init__(self, setting: LossSetting, outputs: Sequence[str]) -> None:
        if isinstance(setting, Mapping):
            if not setting or not setting.keys() <= set(outputs):
                raise StropError(f"The loss names {list(setting)}, but the model's outputs are {list(outputs)}.")
            self.terms = [_term(outputs.index(name), each) for name, each in setting.items()]
        else:
            self.terms = [Term(0, None if setting is None else find_loss(setting))]
        self.names = [outputs[term.output] for term in self.terms]

    def settle(self, outputs: Sequence[Value], targets: Sequence[Array]) -> None:
        """Choose the default loss, once, so that it cannot change from batch to batch."""
        for term, target in zip(self.terms, targets, strict=True):
            term.loss = term.loss or default_loss(outputs[term.output], target)

    def scores(self, outputs: Sequence[Value], targets: Sequence[Value]) -> list[Score]:
        scores = []
        for term, name, target in zip(self.terms, self.names, targets, strict=True):
            output = outputs[term.output]
            if output.dtype.kind != "f" or output.shape[:1] != target.shape[:1]:
                raise ShapeError(
                    f"Output {name!r} is {output.type}, but a loss needs floats with a row for each sample.",
                    remedy="Name another output, as in loss={name: 'cross_entropy'}.",
                )
            assert term.loss is not None
            try:
                scores.append(term.loss(output, target))
            except ShapeError as error:
                raise ShapeError(f"In the loss on output {name!r}: {error}") from error
        return scores

    def shares(self, outputs: Sequence[Value], targets: Sequence[Value], samples: int) -> list[Value]:
        """What these samples add to the loss of a batch of `samples`, then how many it gets right, if it classifies.

        A label out of range makes the loss NaN, so that a step need not look through its labels beforehand.
        """

        def total(x: Value, scale: float = 1) -> Value:
            """The sum of each sample's mean."""
            return ops.sum(x.astype(FLOAT32)) * (scale * x.shape[0] / x.size)

        scores = self.scores(outputs, targets)
        losses = [total(score.losses, term.weight / samples) for term, score in zip(self.terms, scores, strict=True)]
        for score, target in zip(scores, targets, strict=True):
            if score.labels is not None:
                losses.append(ops.sum(ops.where(score.labels.admits(target), 0.0, math.nan)))
        hits = [total(score.hits) for score in scores if score.hits is not None]
        return [sum(losses[1:], losses[0]), *hits[:1]]


def _term(output: int, setting: OneLoss | tuple[OneLoss, float]) -> Term:
    loss, weight = setting if isinstance(setting, tuple) and len(setting) == 2 else (setting, 1)
    return Term(output, find_loss(loss), require_amount("A loss's weight", weight))
