"""What training minimises: a weighted sum of losses, each on one of the model's outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from strop.errors import ShapeError, StropError
from strop.graph import ops
from strop.graph.core import Value, Variable
from strop.graph.parameters import Treatment
from strop.graph.types import FLOAT32, Array
from strop.system.settings import require_amount
from strop.training.losses import LOSSES, Loss, Options, Score, Total, default_loss, find_loss

OneLoss: TypeAlias = str | Callable[[Value, Value], Value]
LossSetting: TypeAlias = OneLoss | Mapping[str, OneLoss | tuple[OneLoss, float]] | None
Metrics: TypeAlias = dict[str, float]


@dataclass
class Term:
    output: int
    loss: Loss | None  # None until the first targets show which one suits
    weight: float = 1


class Objective:
    """A loss that names no output is on the first. Class weights are for the first loss.

    A batch's *totals* are its loss, its `sums` and its `divisors`. Totals of several batches add up, and `means`
    turns them into metrics that do not depend on how the data was cut.
    """

    def __init__(self, setting: LossSetting, outputs: Sequence[str], options: Options = Options()) -> None:  # noqa: B008
        self.options = options
        self.treatments: Mapping[Variable, Treatment] = {}  # their penalties count in the loss that is reported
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
        losses, (_, smoothing, weights) = [term.loss for term in self.terms], self.options
        entropies = LOSSES["cross_entropy"], LOSSES["binary_cross_entropy"]
        if (weights and losses[0] not in entropies) or (smoothing and set(losses).isdisjoint(entropies)):
            raise StropError("Class weights and label smoothing need a cross-entropy.", remedy="Name one as the loss.")

    def scores(self, outputs: Sequence[Value], targets: Sequence[Value]) -> list[Score]:
        scores, options = [], self.options
        for term, name, target in zip(self.terms, self.names, targets, strict=True):
            output = outputs[term.output]
            if output.dtype.kind != "f" or output.shape[:1] != target.shape[:1]:
                raise ShapeError(
                    f"Output {name!r} is {output.type}, but a loss needs floats with a row for each sample.",
                    remedy="Name another output, as in loss={name: 'cross_entropy'}.",
                )
            assert term.loss is not None
            try:
                scores.append(term.loss(output, target, options))
            except ShapeError as error:
                raise ShapeError(f"In the loss on output {name!r}: {error}") from error
            options = options._replace(class_weights=None)
        return scores

    def sums(self, outputs: Sequence[Value], targets: Sequence[Value]) -> list[Value]:
        """For some of a batch's samples: each term's sum, then their hits, if the model classifies.

        A label out of range makes its sum NaN, so that a step need not look through its labels beforehand.
        """
        scores, sums = self.scores(outputs, targets), []
        for score, target in zip(scores, targets, strict=True):
            total = ops.sum(score.losses.astype(FLOAT32))
            if score.labels is not None:
                total = total + ops.sum(ops.where(score.labels.admits(target), 0.0, math.nan))
            sums.append(total)
        return sums + [ops.sum(score.hits.astype(FLOAT32)) for score in scores if score.hits is not None][:1]

    def divisors(self, scores: Sequence[Score], targets: Sequence[Value]) -> list[Value]:
        """What the whole batch's `sums` are divided by. `scores` are those of any few samples."""

        def divisor(total: Total | None, x: Value, target: Value) -> Value:
            return total(target) if total else ops.constant(x.size // x.shape[0] * target.shape[0], FLOAT32)

        pairs = list(zip(scores, targets, strict=True))
        counted = [divisor(score.counted, score.hits, target) for score, target in pairs if score.hits is not None]
        return [divisor(score.mass, score.losses, target) for score, target in pairs] + counted[:1]

    def loss(self, sums: Sequence[Value], divisors: Sequence[Value]) -> Value:
        """A batch in which every label is ignored has a loss of 0."""
        parts = zip(self.terms, sums, divisors, strict=False)
        first, *others = (total * ops.where(mass > 0, term.weight / mass, 0) for term, total, mass in parts)
        return sum(others, first)

    def means(self, totals: Sequence[float]) -> Metrics:
        count = len(totals) // 2
        means = [x / mass if mass else 0.0 for x, mass in zip(totals[1:], totals[1 + count :], strict=False)]
        loss = sum(term.weight * mean for term, mean in zip(self.terms, means, strict=False))
        return {"loss": loss, "accuracy": means[-1]} if count > len(self.terms) else {"loss": loss}


def _term(output: int, setting: OneLoss | tuple[OneLoss, float]) -> Term:
    loss, weight = setting if isinstance(setting, tuple) and len(setting) == 2 else (setting, 1)
    return Term(output, find_loss(loss), require_amount("A loss's weight", weight))
