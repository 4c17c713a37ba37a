"""Typed vectors, and the few instructions that a generator of code must offer for them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from strop.graph.types import INT64, DType


def _operator(symbol: str, *, reflected: bool = False) -> Callable[[Any, Any], Reg]:
    def method(self: Reg, other: Reg | float) -> Reg:
        a, b = self, self.like(other)
        return self.code.binary(symbol, *((b, a) if reflected else (a, b)))

    return method


class Reg:
    """A value in a register, or a literal. Python's operators emit instructions."""

    __slots__ = ("code", "dtype", "lanes", "name", "number", "type")

    def __init__(self, code: Code, name: str, dtype: DType, lanes: int, number: Any = None) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes
        self.number = number  # of a literal
        self.type = code.type_name(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Reg | float) -> Reg:
        return other if isinstance(other, Reg) else self.code.constant(other, self.dtype, self.lanes)

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__, __mod__ = _operator("/"), _operator("/", reflected=True), _operator("%")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __gt__ = _operator("<"), _operator("<", reflected=True)
    __le__, __ge__ = _operator("<="), _operator("<=", reflected=True)
    equals, differs = _operator("=="), _operator("!=")


class Code(ABC):
    """Code being written, in any language. Instructions go by LLVM's names."""

    @abstractmethod
    def type_name(self, dtype: DType, lanes: int) -> str: ...

    @abstractmethod
    def constant(self, number: Any, dtype: DType = INT64, lanes: int = 1) -> Reg: ...

    @abstractmethod
    def binary(self, symbol: str, a: Reg, b: Reg) -> Reg:
        """One of C's operators. Integers wrap round."""

    @abstractmethod
    def select(self, condition: Reg, a: Reg | float, b: Reg | float) -> Reg: ...

    @abstractmethod
    def convert(self, opcode: str, x: Reg, dtype: DType) -> Reg:
        """A bitcast keeps the bits; any other keeps the number."""

    @abstractmethod
    def negate(self, x: Reg) -> Reg:
        """Flip the sign of floats."""

    @abstractmethod
    def intrinsic(self, name: str, x: Reg, *others: Reg) -> Reg:
        """fabs, copysign, sqrt, floor, ceil or roundeven."""

    @abstractmethod
    def library(self, name: str, x: Reg, *others: Reg) -> Reg:
        """A function of C's maths library, on each lane."""
