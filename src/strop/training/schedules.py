"""Schedules. Each gives the factor on the learning rate for a step, counted from 0, in a run of `total` steps.

The total is None where it is not known: in `Trainer.step`, and in a stream's first epoch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from strop.errors import StropError
from strop.system.settings import require_amount

Schedule: TypeAlias = Callable[[int, int | None], float]

_SHAPES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


@dataclass(frozen=True)
class Decay:
    """Up in a straight line for `warmup` steps, or for that part of the run if it is below 1; then down to zero."""

    shape: str = "cosine"
    warmup: float = 0

    def __post_init__(self) -> None:
        require_amount("warmup", self.warmup)
        if not isinstance(self.shape, str) or self.shape not in _SHAPES:
            remedy = f"Choose one of {list(_SHAPES)}, or a function of the step and the total."
            raise StropError(f"There is no schedule called {self.shape!r}.", remedy=remedy)

    def __call__(self, step: int, total: int | None) -> float:
        rising = math.floor(self.warmup if self.warmup >= 1 else self.warmup * (total or 0))
        if step < rising:
            return (step + 1) / rising
        return _SHAPES[self.shape](min(1, (step - rising) / max(1, total - rising))) if total else 1


def find_schedule(schedule: str | Schedule) -> Schedule:
    return schedule if callable(schedule) else Decay(schedule)
