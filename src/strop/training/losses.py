"""Losses, as graph. Outputs and targets have their samples on axis 0."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from strop.data.text import IGNORED
from strop.errors import ShapeError, StropError
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.types import FLOAT32, INT64, Array, Shape
from strop.training.endings import ending_of


class LabelRange(NamedTuple):
    """The labels that a loss accepts: from 0 to `highest`, and the one that it ignores."""

    highest: int
    whole: bool
    ignored: int | None = None

    def admits(self, labels: Value) -> Value:
        inside = (labels >= 0) & (labels <= self.highest)
        if self.whole and labels.dtype.kind == "f":
            inside = inside & ops.equal(labels, ops.floor(labels))
        return inside if self.ignored is None else inside | ops.equal(labels, self.ignored)

    def __str__(self) -> str:
        return f"{'class numbers' if self.whole else 'probabilities'} from 0 to {self.highest}"


class Options(NamedTuple):
    """What the cross-entropies take besides outputs and targets. Each means what it does in PyTorch."""

    ignore_index: int = IGNORED
    label_smoothing: float = 0
    class_weights: tuple[float, ...] | None = None


# From the targets of any number of samples to a total over them. A piece of a batch cannot know the whole's.
Total = Callable[[Value], Value]


class Score(NamedTuple):
    """The loss is the sum of `losses` over `mass`, and the accuracy is the sum of `hits` over `counted`.

    Where there is no such total, it is the number of elements.
    """

    losses: Value
    hits: Value | None = None
    labels: LabelRange | None = None
    mass: Total | None = None
    counted: Total | None = None
    log_probabilities: Value | None = None  # in the output's shape, for reports


Loss = Callable[[Value, Value, Options], Score]


def cross_entropy(output: Value, target: Value, options: Options) -> Score:
    """The target holds class numbers, or has the output's shape and holds probabilities."""
    ending = ending_of(output)
    if not _per_sample(output.shape):  # a softmax over one score would always be right
        return binary_cross_entropy(output, target, options)

    axis = _class_axis(output, target)
    classes, numbered = output.shape[axis], target.size != output.size
    weights = _class_weights(options, classes)
    spread = None if weights is None else weights.reshape(classes, *[1] * (output.ndim - axis - 1))

    def kept(labels: Value) -> Value:
        return ops.where(ops.equal(labels, options.ignore_index), 0.0, 1.0).astype(FLOAT32)

    def weighed(labels: Value) -> Value:
        assert weights is not None
        if not numbered:
            return labels.reshape(labels.shape[0], *output.shape[1:]).astype(FLOAT32) * spread
        numbers = ops.minimum(ops.maximum(labels.astype(INT64), 0), classes - 1)
        return kept(labels) * ops.take(ops.constant(weights), numbers, 0)

    if numbered:
        truth = target.reshape(*output.shape[:axis], 1, *output.shape[axis + 1 :])
        # Comparing with every position costs no more than the softmax, and needs no scatter on the way back.
        wanted = ops.equal(truth, ops.positions(output, axis, truth.dtype)).astype(output.dtype)
    else:
        wanted = _shaped_like(output, target)
        truth = ops.argmax(wanted, axis, keepdims=True)
    wanted = _smoothed(wanted, options, classes)

    if ending.is_sigmoid:  # each class is its own yes or no, and must stay so for the file's users
        scores = ending.logits()
        losses = ops.mean(_logistic_loss(scores, wanted), axis, keepdims=True)
        if spread is not None:
            losses = losses * (weighed(truth) if numbered else ops.sum(weighed(target), axis, keepdims=True))
    else:
        scores = ending.log_probabilities() if ending.is_softmax else ops.log_softmax(output, axis)
        wanted = wanted if spread is None else wanted * spread.astype(output.dtype)
        # A masked class has a score of minus infinity, and zero times that is NaN.
        losses = -ops.sum(ops.where(wanted > 0, wanted * scores, 0), axis, keepdims=True)
    ranked = output if ending.rounded else scores  # rounding makes ties, and the file's users will meet them
    hits = ops.equal(ops.argmax(ranked, axis, keepdims=True).astype(truth.dtype), truth)
    mass = None if weights is None else _summed(weighed)
    logs = -_logistic_loss(scores, ops.constant(1, scores.dtype)) if ending.is_sigmoid else scores
    if not numbered:
        return Score(losses, hits, LabelRange(1, whole=False), mass, None, logs)
    labels, counts = LabelRange(classes - 1, True, options.ignore_index), kept(truth) > 0
    return Score(ops.where(counts, losses, 0), hits & counts, labels, mass or _summed(kept), _summed(kept), logs)


def binary_cross_entropy(output: Value, target: Value, options: Options) -> Score:
    """The output is a logit, unless the model's own last step makes it a probability."""
    ending = ending_of(output)
    wanted = _shaped_like(output, target)
    if ending.is_softmax:
        log_yes = ending.log_probabilities()
        logits = log_yes - ops.log(ops.clip(1 - ops.exp(log_yes), low=float(np.finfo(output.dtype).eps)))
    else:
        logits = ending.logits()
    weights = _class_weights(options, 2)
    no, yes = (1.0, 1.0) if weights is None else weights.tolist()

    def weighed(labels: Value, no: float = no, yes: float = yes) -> Value:
        return ops.where(ops.equal(labels, options.ignore_index), 0, no + (yes - no) * labels.astype(FLOAT32))

    def kept(labels: Value) -> Value:
        return weighed(labels, 1, 1)

    losses = _logistic_loss(logits, _smoothed(wanted, options, 2)) * weighed(wanted).astype(output.dtype)
    hits = ops.equal(logits > 0, wanted > 0.5) & (kept(wanted) > 0)
    logs = None if _per_sample(output.shape) else -_logistic_loss(logits, ops.constant(1, logits.dtype))
    return Score(losses, hits, LabelRange(1, False, options.ignore_index), _summed(weighed), _summed(kept), logs)


def mse(output: Value, target: Value, _: Options) -> Score:
    error = output - _shaped_like(output, target)
    return Score(error * error)


def mae(output: Value, target: Value, _: Options) -> Score:
    return Score(abs(output - _shaped_like(output, target)))


def huber(output: Value, target: Value, _: Options) -> Score:
    distance = abs(output - _shaped_like(output, target))
    return Score(ops.where(distance < 1, 0.5 * distance * distance, distance - 0.5))


LOSSES: dict[str, Loss] = {each.__name__: each for each in (cross_entropy, binary_cross_entropy, mse, mae, huber)}


def find_loss(loss: object) -> Loss:
    """The loss that a name or a user's function stands for."""
    if isinstance(loss, str) and loss in LOSSES:
        return LOSSES[loss]
    if not callable(loss):
        raise StropError(f"There is no loss called {loss!r}.", remedy=f"Choose one of {list(LOSSES)}, or a function.")

    def users(output: Value, target: Value, _: Options) -> Score:
        losses = loss(output, target)
        if not isinstance(losses, Value) or losses.dtype.kind != "f":
            raise StropError("The loss function must return a float tensor made with strop.ops.")
        if losses.shape[:1] != output.shape[:1]:
            raise ShapeError(
                f"The loss function gave the shape {list(losses.shape)} for {output.shape[0]} samples.",
                remedy="Return each sample's loss along axis 0; Strop takes the mean.",
            )
        return Score(losses)

    users.__name__ = getattr(loss, "__name__", "function")
    return users


def default_loss(output: Value, target: Array) -> Loss:
    """The loss that the model's ending and the look of the targets call for."""
    ending = ending_of(output)
    if ending.is_softmax or math.prod(target.shape[1:]) < math.prod(output.shape[1:]):
        return cross_entropy
    if ending.is_sigmoid:
        return binary_cross_entropy
    if not ((target == 0) | (target == 1)).all():
        return mse
    if target.ndim > 1 and target.shape[-1] > 1 and (target.sum(axis=-1) == 1).all():
        return cross_entropy
    return mse if target.dtype.kind == "f" else binary_cross_entropy


def _class_weights(options: Options, classes: int) -> Array | None:
    if options.class_weights is not None and len(options.class_weights) != classes:
        raise ShapeError(f"There are {len(options.class_weights)} class weights for {classes} classes.")
    return None if options.class_weights is None else np.array(options.class_weights, FLOAT32)


def _smoothed(wanted: Value, options: Options, classes: int) -> Value:
    part = options.label_smoothing
    return wanted * (1 - part) + part / classes if part else wanted


def _summed(each: Callable[[Value], Value]) -> Total:
    return lambda labels: ops.sum(each(labels))


def _logistic_loss(logits: Value, wanted: Value) -> Value:
    """Neither branch takes the exponential of a positive number, and the slope is right at 0 as well."""
    positive = logits > 0
    return ops.where(positive, logits, 0) - logits * wanted + ops.log1p(ops.exp(ops.where(positive, -logits, logits)))


def _class_axis(output: Value, target: Value) -> int:
    """The axis that a final softmax runs along or that the labels lack; failing that, the customary one."""
    shape = output.shape
    long = [axis for axis in range(1, output.ndim) if shape[axis] > 1]
    # Images put classes first and sequences put them last.
    candidates = long if len(long) > 2 else long[::-1]
    if (axis := ending_of(output).class_axis()) in long:
        candidates = [axis]
    if target.size == output.size:
        return candidates[0]
    for axis in candidates:
        if _per_sample(target.shape) == _per_sample((*shape[:axis], *shape[axis + 1 :])):
            return axis
    raise _misfit(output, target, "Give a class number for each sample, or one-hot rows.")


def _per_sample(shape: Shape) -> Shape:
    """Axes of length 1 carry nothing, and exporters and users leave them in freely."""
    return tuple(n for n in shape[1:] if n != 1)


def _shaped_like(output: Value, target: Value) -> Value:
    """Never broadcast: [n] against [n, 1] would quietly compare every sample with every other."""
    if _per_sample(target.shape) != _per_sample(output.shape):
        raise _misfit(output, target, "This loss needs a target for every element of the output.")
    return target.reshape(*output.shape).astype(output.dtype)


def _misfit(output: Value, target: Value, remedy: str) -> ShapeError:
    given, due = list(target.shape[1:]), list(output.shape[1:])
    return ShapeError(f"Each sample's target has the shape {given}, but its output has {due}.", remedy=remedy)
