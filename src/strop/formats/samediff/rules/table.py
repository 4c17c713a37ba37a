"""The table of rules. A rule takes a node's arguments and then its inputs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from strop.formats.base import contents
from strop.graph.core import Value
from strop.graph.types import Array, DType


class Call(NamedTuple):
    """A node's arguments, which have positions and no names."""

    ints: list[int]
    floats: list[float]
    flags: list[bool]
    dimensions: list[int]
    scalar: Array | None
    dtypes: list[DType]  # of its results, where the file gives them

    def integer(self, at: int, default: int = 0) -> int:
        return self.ints[at] if at < len(self.ints) else default

    def real(self, at: int, default: float) -> float:
        return self.floats[at] if at < len(self.floats) else default

    def flag(self, at: int, default: bool = False) -> bool:
        return self.flags[at] if at < len(self.flags) else default


class Rule(NamedTuple):
    function: Callable[..., Value | Sequence[Value]]
    settings: slice  # the inputs whose contents decide the graph's structure


RULES: dict[str, Rule] = {}  # by the operator's name in lower case

Function = TypeVar("Function", bound=Callable[..., Value | Sequence[Value]])


def rule(names: str, settings: slice = slice(0)) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names.split(), Rule(function, settings)))
        return function

    return register


ALL, AFTER_FIRST = slice(None), slice(1, None)


def numbers(x: Value | None, otherwise: Sequence[int] = ()) -> list[int]:
    """Many settings come either as a last input or among the node's arguments."""
    return list(otherwise) if x is None else [int(n) for n in contents(x).flat]
