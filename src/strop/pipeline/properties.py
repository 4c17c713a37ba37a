"""An element's properties, and readers for their values. Each takes text, or the value that Python gives."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from strop.errors import StropError
from strop.graph.types import DType

T = TypeVar("T")
DTYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64")


class Property(NamedTuple):
    read: Callable[[Any], Any]
    default: Any
    live: bool  # whether it can be set once the pipeline is built


def prop(read: Callable[[Any], T], default: T, *, live: bool = False) -> T:
    """Declare a property in an element's class. On an instance, the attribute is its value."""
    return cast(T, Property(read, default, live))


def optional(read: Callable[[Any], T], *, live: bool = False) -> T | None:
    return cast(T, Property(read, None, live))


def required(read: Callable[[Any], T], *, live: bool = False) -> T:
    return cast(T, Property(read, ..., live))


def parsed(name: str, read: Callable[[Any], T], value: Any) -> T:
    try:
        return read(value)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise StropError(f"{name} cannot be {value!r}: {error}.") from None


def boolean(value: object) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "t", "1", "false", "no", "f", "0"):
        raise ValueError("expected true or false")
    return word in ("true", "yes", "t", "1")


def whole(least: int = 0, most: int = 2**63) -> Callable[[Any], int]:
    def read(value: object) -> int:
        match = re.fullmatch(r"\s*([+-]?\d+)(?:\.0*)?\s*", str(value))
        if not match or not least <= int(match[1]) <= most:
            raise ValueError(f"expected a whole number from {least}" + (f" to {most}" if most < 2**63 else ""))
        return int(match[1])

    return read


def number(value: Any) -> float:
    if not math.isfinite(result := float(value)):
        raise ValueError("expected a finite number")
    return result


def fraction(value: object) -> Fraction:
    if not re.fullmatch(r"\d{1,10}(/0*[1-9]\d{0,9}|\.\d{1,9})?", str(value)):
        raise ValueError("expected a rate such as 30/1")
    return Fraction(str(value))


def choice(*names: str) -> Callable[[Any], str]:
    """One of `names`, or its position."""
    known = {**{str(at): name for at, name in enumerate(names)}, **{name.lower(): name for name in names}}

    def read(value: object) -> str:
        if str(value).lower() not in known:
            raise ValueError(f"expected one of {', '.join(names)}")
        return known[str(value).lower()]

    return read


def dtype(value: object) -> DType:
    if (name := str(value).strip().lower()) not in DTYPES:
        raise ValueError(f"expected one of {', '.join(DTYPES)}")
    return np.dtype(name)


def indices(value: object) -> list[int]:
    return [whole()(each) for each in re.split("[,:+]", str(value))]


def path(value: Any) -> Path:
    return Path(value).expanduser()
