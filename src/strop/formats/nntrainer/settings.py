"""The keys of a model, an optimizer, a scheduler and a data set, and what they mean to a trainer."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias

from strop.errors import StropError, UnsupportedError
from strop.layers.properties import (
    Amount,
    Count,
    FileName,
    Fraction,
    Index,
    Names,
    Properties,
    amount,
    choice,
    nearest,
    several,
    whole,
)
from strop.layers.registry import LAYER_TYPES


def _loss(text: str) -> str:
    return choice(text, ["cross", "none", *(name for name, each in LAYER_TYPES.items() if each.is_loss)])


def _tensor_types(text: str) -> tuple[str, ...]:
    types = tuple(text.lower().split("-"))
    if len(types) != 2 or not {*types} <= {"fp32", "fp16"}:
        raise UnsupportedError(
            f"Strop does not read weights and activations of {text}.", remedy="Use FP32-FP32, or FP16 for either."
        )
    return types


@dataclass(frozen=True, kw_only=True)
class RunKeys:
    """The model's keys that may still change once it is compiled. Those after `continue_train` do nothing."""

    epochs: Count = 1
    batch_size: Count = 1
    save_path: FileName | None = None
    save_best_path: FileName | None = None
    continue_train: bool = False
    memory_optimization: bool = True
    fsu: bool = False
    fsu_path: FileName = "."
    fsu_lookahead: Index = 0
    memory_swap: bool = False
    memory_swap_path: FileName = "."
    memory_swap_lookahead: Index = 0


@dataclass(frozen=True, kw_only=True)
class ModelKeys(RunKeys):
    type: str = "NeuralNetwork"
    loss: Annotated[str, _loss] = "none"
    clip_grad_by_norm: Amount | None = None
    input_layers: Names = ()
    label_layers: Names = ()
    model_tensor_type: Annotated[tuple[str, ...], _tensor_types] = ("fp32", "fp32")
    tensor_format: Literal["nchw"] = "nchw"
    loss_scale: Amount = 1


@dataclass(frozen=True, kw_only=True)
class SetKeys:
    """Of [train_set], [valid_set] and [test_set]."""

    type: Literal["file"] = "file"
    path: FileName
    buffer_size: Count = 1


@dataclass(frozen=True, kw_only=True)
class OldDataKeys:
    """Of [DataSet]."""

    traindata: FileName
    validdata: FileName | None = None
    testdata: FileName | None = None
    labeldata: FileName | None = None
    buffersize: Count = 1
    buffer_size: Count = 1


# The name and keywords of one of Strop's optimizers.
Update: TypeAlias = tuple[str, dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class DecayKeys:
    """Together, they give an optimizer the exponential schedule."""

    decay_rate: Amount | None = None
    decay_steps: Count | None = None


def _sgd(*, learning_rate: Amount = 1e-4) -> Update:
    return "SGD", {"lr": learning_rate}


def _adam(
    *,
    learning_rate: Amount = 1e-3,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: Amount = 1e-7,
    torch_ref: bool = False,
) -> Update:
    return "Adam", {"lr": learning_rate, "betas": (beta1, beta2), "eps": epsilon, "early_eps": not torch_ref}


def _adamw(
    *,
    learning_rate: Amount = 1e-3,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: Amount = 1e-8,
    torch_ref: bool = False,
    weight_decay: Amount = 0,
) -> Update:
    _, keywords = _adam(learning_rate=learning_rate, beta1=beta1, beta2=beta2, epsilon=epsilon)
    return "AdamW", keywords | {"weight_decay": weight_decay}


OPTIMIZERS: dict[str, Callable[..., Update]] = {"sgd": _sgd, "adam": _adam, "adamw": _adamw}


@dataclass(frozen=True)
class Rates:
    """A learning rate for each step, counted from 0. Called as a schedule, it gives the factor on `usual`."""

    usual: float
    at: Callable[[int], float]

    def __call__(self, step: int, total: int | None) -> float:
        return self.at(step) / self.usual if self.usual else 0


def _constant(*, learning_rate: Amount) -> Rates:
    return Rates(learning_rate, lambda step: learning_rate)


def _exponential(*, learning_rate: Amount, decay_rate: Amount, decay_steps: Count) -> Rates:
    return Rates(learning_rate, lambda step: learning_rate * math.pow(decay_rate, step / decay_steps))


def _step(
    *,
    learning_rate: Annotated[tuple[float, ...], partial(several, parse=amount)],
    iteration: Annotated[tuple[int, ...], partial(several, parse=partial(whole, least=0))],
) -> Rates:
    if len(learning_rate) != len(iteration) + 1 or any(a >= b for a, b in itertools.pairwise(iteration)):
        raise StropError("Key 'iteration': It must increase, and have one number fewer than learning_rate.")
    return Rates(max(learning_rate), lambda step: learning_rate[bisect.bisect_left(iteration, step)])


def _between(low: float, high: float, share: Callable[[int], float]) -> Rates:
    if low > high:
        raise StropError(f"Key 'min_learning_rate': {low} is above max_learning_rate, {high}.")
    return Rates(high, lambda step: low + (high - low) * share(step))


def _cosine(*, max_learning_rate: Amount, min_learning_rate: Amount, decay_steps: Count) -> Rates:
    def share(step: int) -> float:
        return (1 + math.cos(math.pi * (step % decay_steps) / decay_steps)) / 2

    return _between(min_learning_rate, max_learning_rate, share)


def _linear(*, max_learning_rate: Amount, min_learning_rate: Amount, decay_steps: Count) -> Rates:
    return _between(min_learning_rate, max_learning_rate, lambda step: max(0, 1 - step / decay_steps))


SCHEDULERS: dict[str, Callable[..., Rates]] = {
    "constant": _constant,
    "exponential": _exponential,
    "step": _step,
    "cosine": _cosine,
    "linear": _linear,
}


def _known(name: object, table: Mapping[str, object], what: str) -> str:
    if (lower := str(name).lower()) not in table:
        raise StropError(f"There is no {what} type {name!r}.", remedy=nearest(lower, table))
    return lower


class SchedulerSpec:
    def __init__(self, type_name: str, texts: Mapping[str, str]) -> None:
        self.type = _known(type_name, SCHEDULERS, "scheduler")
        self.properties = Properties(SCHEDULERS[self.type])
        self.properties.update(texts)

    def rates(self) -> Rates:
        return self.properties.call(SCHEDULERS[self.type])


class OptimizerSpec:
    def __init__(self, type_name: str, texts: Mapping[str, str]) -> None:
        self.type = _known(type_name, OPTIMIZERS, "optimizer")
        self.properties = Properties(OPTIMIZERS[self.type], DecayKeys)
        self.properties.update(texts)
        self.scheduler: SchedulerSpec | None = None

    def update(self) -> tuple[Update, Rates | None]:
        name, keywords = self.properties.call(OPTIMIZERS[self.type])
        decay, rates = self.properties.call(DecayKeys), self.scheduler.rates() if self.scheduler else None
        if decay.decay_rate is not None and decay.decay_steps is not None:
            if rates:
                raise StropError("Key 'decay_rate': It sets a schedule, and there is a scheduler too.")
            rates = _exponential(
                learning_rate=keywords["lr"], decay_rate=decay.decay_rate, decay_steps=decay.decay_steps
            )
        elif decay != DecayKeys():
            raise StropError("The keys 'decay_rate' and 'decay_steps' need each other.")
        return (name, keywords | ({"lr": rates.usual} if rates else {})), rates
