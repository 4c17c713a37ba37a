"""Checks on the numbers that a user sets."""

import math
from numbers import Integral, Real

from strop.errors import StropError


def require_count(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= (most or math.inf):
        return int(value)
    limits = f"{least} or more" if most is None else f"from {least} to {most}"
    raise StropError(f"{name} must be a whole number, {limits}, not {value!r}.")


def require_amount(name: str, value: object, below: float = math.inf) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        limit = f" and below {below}" if below < math.inf else ""
        raise StropError(f"{name} must be a finite number, 0 or more{limit}, not {value!r}.")
    return float(value)
