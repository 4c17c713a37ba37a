"""Optimizers, with PyTorch's formulas, keywords and defaults.

An optimizer only describes an update, as graph. Its state belongs to the trainer, so one can serve many trainers.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from strop.errors import StropError
from strop.graph import ops
from strop.graph.core import Value
from strop.system.settings import require_amount


@dataclass(frozen=True)
class Optimizer(ABC):
    lr: float = 1e-3

    @property
    @abstractmethod
    def moments(self) -> int:
        """How many tensors it keeps for each weight. They have the weight's shape and start at zero."""

    @abstractmethod
    def coefficients(self, lr: float, step: int) -> tuple[float, ...]:
        """The numbers that change from step to step, counted from 1. They are inputs, so nothing is recompiled.

        The first is in proportion to the step's length.
        """

    @abstractmethod
    def update(
        self, weight: Value, gradient: Value, moments: Sequence[Value], coefficients: Sequence[Value]
    ) -> list[Value]:
        """The new weight, then the new moments."""

    def _require_amounts(self, *names: str) -> None:
        for name in names:
            require_amount(f"{type(self).__name__}'s {name}", getattr(self, name))


@dataclass(frozen=True)
class SGD(Optimizer):
    momentum: float = 0
    dampening: float = 0
    weight_decay: float = 0
    nesterov: bool = False
    _: KW_ONLY
    maximize: bool = False

    def __post_init__(self) -> None:
        self._require_amounts("lr", "momentum", "dampening", "weight_decay")
        if self.nesterov and (self.dampening or not self.momentum):
            raise StropError("Nesterov's method needs a momentum above 0 and no dampening.")

    @property
    def moments(self) -> int:
        return 1 if self.momentum else 0

    def coefficients(self, lr: float, step: int) -> tuple[float, ...]:
        # The velocity starts as the whole first gradient, undampened.
        return lr, 1 if step == 1 else 1 - self.dampening

    def update(
        self, weight: Value, gradient: Value, moments: Sequence[Value], coefficients: Sequence[Value]
    ) -> list[Value]:
        lr, intake = coefficients
        gradient = _descent(weight, gradient, self.weight_decay, self.maximize)
        if not self.momentum:
            return [weight - lr * gradient]
        velocity = self.momentum * moments[0] + intake * gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return [weight - lr * direction, velocity]


@dataclass(frozen=True)
class Adam(Optimizer):
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    amsgrad: bool = False
    _: KW_ONLY
    maximize: bool = False
    decoupled_weight_decay: bool = False
    early_eps: bool = False  # add `eps` before the second moment's correction, as Keras and NNTrainer do

    def __post_init__(self) -> None:
        self._require_amounts("lr", "eps", "weight_decay")
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise StropError(f"betas must be two numbers, not {self.betas!r}.")
        for beta in self.betas:
            require_amount("Each of betas", beta, below=1)

    @property
    def moments(self) -> int:
        return 3 if self.amsgrad else 2

    def coefficients(self, lr: float, step: int) -> tuple[float, ...]:
        first, second = self.betas
        size, root = lr / (1 - first**step), math.sqrt(1 - second**step)
        return *((size * root, 1) if self.early_eps else (size, 1 / root)), 1 - lr * self.weight_decay

    def update(
        self, weight: Value, gradient: Value, moments: Sequence[Value], coefficients: Sequence[Value]
    ) -> list[Value]:
        step_size, correction, shrink = coefficients
        first, second = self.betas
        gradient = _descent(weight, gradient, 0 if self.decoupled_weight_decay else self.weight_decay, self.maximize)
        if self.decoupled_weight_decay and self.weight_decay:
            weight = weight * shrink
        mean = moments[0] + (1 - first) * (gradient - moments[0])
        squares = [second * moments[1] + (1 - second) * gradient * gradient]
        if self.amsgrad:
            squares.append(ops.maximum(moments[2], squares[0]))
        return [weight - step_size * mean / (ops.sqrt(squares[-1]) * correction + self.eps), mean, *squares]


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam, with the weights shrunk directly instead of through the gradient."""

    weight_decay: float = 1e-2
    _: KW_ONLY
    decoupled_weight_decay: bool = True


def _descent(weight: Value, gradient: Value, weight_decay: float, maximize: bool) -> Value:
    gradient = -gradient if maximize else gradient
    return gradient + weight_decay * weight if weight_decay else gradient
