"""The generated flatbuffer classes, and the ways in which reading a damaged flatbuffer fails."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

from circle_schema.v0_10 import circle

from strop.errors import StropError

# An object of the schema's generated API, such as a ModelT or a TensorT. An absent vector is None.
Table: TypeAlias = Any


def generated(name: str) -> Any:
    """The class with this name: a table's reader, an enum or, with a T at the end, a table as an object."""
    return getattr(getattr(circle, name if hasattr(circle, name) else name.removesuffix("T")), name)


@cache
def enum_names(enum: str) -> dict[int, str]:
    return {number: name for name, number in vars(generated(enum)).items() if not name.startswith("_")}


def numbers(vector: Any) -> tuple[int, ...]:
    return () if vector is None else tuple(map(int, vector))


def text(string: bytes | str | None) -> str:
    return string.decode(errors="replace") if isinstance(string, bytes) else string or ""


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Python's flatbuffers has no verifier, but checks each access. A bad offset ends in one of these errors."""
    try:
        yield
    except (struct.error, ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise StropError(f"{what} is damaged or cut short ({error}).", remedy="Copy or export it again.") from error
