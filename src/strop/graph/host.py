"""The way out for what no other primitive can say: a call to a NumPy function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.errors import ShapeError
from strop.graph.core import Primitive, Value
from strop.graph.scan import one_by_one
from strop.graph.types import Array, TensorType


@dataclass(frozen=True)
class Host(Primitive):
    """Call `function` on the operands' arrays. It gives a sequence of arrays of the stated types.

    It must not change or keep its arguments. Equal arguments must give equal results unless it is `random`, and then it
    runs whenever its operands are computed anew. There is no gradient.
    """

    name: str
    function: Callable[..., Sequence[Any]]
    types: tuple[TensorType, ...]
    random: bool = False
    multiple = True

    @property
    def title(self) -> str:
        return f"the host call {self.name}"

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        return self.types

    def evaluate(self, *arrays: Array) -> list[Array]:
        results = [np.asarray(x, each.dtype) for x, each in zip(self.function(*arrays), self.types, strict=True)]
        for result, expected in zip(results, self.types, strict=True):
            if result.shape != expected.shape:
                raise ShapeError(f"{self.name} gave the shape {list(result.shape)} in place of {expected}.")
        return results

    def batch(self, size: int, batched: Sequence[bool], *inputs: Value) -> Sequence[Value]:
        return one_by_one(self, batched, inputs)
