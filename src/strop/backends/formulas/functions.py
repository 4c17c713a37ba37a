"""Code for each elementwise function of the graph, on vectors of any element type."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from strop.backends.formulas.polynomials import POLYNOMIALS
from strop.backends.formulas.registers import Reg
from strop.graph.types import BOOL, FLOAT32, DType

ELEMENT_TYPES = frozenset(np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split())  # noqa: SIM905


def bitcast(x: Reg, dtype: DType) -> Reg:
    return x.code.convert("bitcast", x, dtype)


def _extreme(beats: Callable[[Reg, Reg], Reg]) -> Callable[[Reg, Reg], Reg]:
    def choose(a: Reg, b: Reg) -> Reg:
        if a.number is not None:
            a, b = b, a
        # NaN wins. Against a plain literal, that comes free: a failed comparison keeps `a`.
        plain = a.dtype.kind != "f" or (b.number is not None and not math.isnan(b.number))
        best = a.code.select(beats(b, a), b, a)
        return best if plain else a.code.select(b.differs(b), b, best)

    return choose


def _division(symbol: str) -> Callable[[Reg, Reg], Reg]:
    def divide(a: Reg, b: Reg) -> Reg:
        code = a.code
        if a.dtype.kind == "f":
            return a / b if symbol == "/" else _from_c_library("fmod")(a, b)
        # The processor would trap on zero, and on the lowest number over -1.
        flips = b.equals(-1) if a.dtype.kind == "i" else code.constant(False, BOOL, a.lanes)
        result = code.binary(symbol, a, code.select(b.equals(0) | flips, 1, b))
        return code.select(b.equals(0), 0, code.select(flips, 0 - result, result))

    return divide


def _from_c_library(name: str) -> Callable[..., Reg]:
    return lambda x, *others: x.code.library(name, x, *others)


def _shift(symbol: str) -> Callable[[Reg, Reg], Reg]:
    def shift(x: Reg, count: Reg) -> Reg:
        code, width = x.code, 8 * x.dtype.itemsize
        # LLVM leaves a shift by the whole width undefined.
        fits = bitcast(count, np.dtype(f"u{x.dtype.itemsize}")) < width
        if symbol == ">>" and x.dtype.kind == "i":
            return x >> code.select(fits, count, width - 1)
        return code.select(fits, code.binary(symbol, x, count), 0)

    return shift


def _intrinsic(name: str) -> Callable[[Reg], Reg]:
    return lambda x: x.code.intrinsic(name, x)


def _negative(x: Reg) -> Reg:
    return x.code.negate(x) if x.dtype.kind == "f" else 0 - x


_FUNCTIONS: dict[str, Callable[..., Reg]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _division("/"),
    "fmod": _division("%"),
    "power": _from_c_library("pow"),
    "maximum": _extreme(operator.gt),
    "minimum": _extreme(operator.lt),
    "negative": _negative,
    "abs": lambda x: x.code.intrinsic("fabs", x) if x.dtype.kind == "f" else x.code.select(x < 0, 0 - x, x),
    "sqrt": _intrinsic("sqrt"),
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "round": _intrinsic("roundeven"),
    "sigmoid": lambda x: 1 / (1 + apply("exp", _negative(x))),
    **{name: _from_c_library(name) for name in ("exp", "log", "log1p", "sin", "cos", "tanh", "erf")},
    **{name: _from_c_library(name) for name in ("asin", "acos", "atan", "atan2")},
    "shift_left": _shift("<<"),
    "shift_right": _shift(">>"),
    "stop_gradient": lambda x: x,
    "equal": Reg.equals,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": lambda x: x ^ (1 if x.dtype == BOOL else -1),
    "where": lambda condition, a, b: condition.code.select(condition, a, b),
}

# Roughly the vector instructions that each takes, for weighing schedules. Others take one.
COSTS = {"divide": 6, "sqrt": 8, "exp": 14, "sigmoid": 20, "log": 24, "log1p": 32, "tanh": 30, "erf": 36}
COSTS |= {"roundedhigh": 8}
COSTS |= dict.fromkeys(("power", "fmod", "sin", "cos", "asin", "acos", "atan", "atan2"), 400)


def has_code(name: str) -> bool:
    return name in _FUNCTIONS


def apply(name: str, *operands: Reg) -> Reg:
    if name in POLYNOMIALS and operands[0].dtype == FLOAT32:
        return POLYNOMIALS[name](*operands)
    return _FUNCTIONS[name](*operands)
