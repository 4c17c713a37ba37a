"""Python's operators on graph values, each a name for a function of `ops`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from strop.graph.core import Value


@cache
def _ops() -> ModuleType:
    # `ops` is built on values, so it cannot be imported before they exist.
    return importlib.import_module("strop.graph.ops")


def _binary(name: str, *, reflected: bool = False) -> Callable[[Any, Any], Value]:
    def method(self: Any, other: Any) -> Value:
        result: Value = getattr(_ops(), name)(*((other, self) if reflected else (self, other)))
        return result

    return method


def _unary(name: str) -> Callable[[Any], Value]:
    def method(self: Any) -> Value:
        result: Value = getattr(_ops(), name)(self)
        return result

    return method


class Operators:
    """`==` is left alone, because values are dictionary keys; `ops.equal` compares elements."""

    __slots__ = ()
    __array_ufunc__ = None  # makes NumPy hand `array * value` over to us

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", reflected=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", reflected=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", reflected=True)
    __pow__, __rpow__ = _binary("power"), _binary("power", reflected=True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", reflected=True)
    __lt__, __gt__ = _binary("less"), _binary("less", reflected=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", reflected=True)
    __and__, __or__, __xor__ = _binary("bitwise_and"), _binary("bitwise_or"), _binary("bitwise_xor")
    __neg__, __abs__, __invert__ = _unary("negative"), _unary("abs"), _unary("invert")
    __getitem__ = _binary("index")

    def reshape(self, *shape: int) -> Value:
        return _binary("reshape")(self, shape)

    def transpose(self, *order: int) -> Value:
        return _binary("transpose")(self, order)

    def astype(self, dtype: Any) -> Value:
        return _binary("cast")(self, dtype)
