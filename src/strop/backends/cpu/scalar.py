"""Code for each elementwise function of the graph, on vectors of any element type."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from strop.backends.cpu.builder import Reg, llvm_type
from strop.backends.cpu.polynomials import POLYNOMIALS
from strop.backends.cpu.targets import Target
from strop.graph.types import BOOL, FLOAT32, INT64, DType

FLOAT16: DType = np.dtype(np.float16)
ELEMENT_TYPES = frozenset(np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split())  # noqa: SIM905


def has_cast(source: DType, result: DType, target: Target) -> bool:
    if FLOAT16 in (source, result):
        return FLOAT32 in (source, result) and (target.has("f16c") or not target.is_x86)
    if result.name == "bfloat16":
        return source == FLOAT32 and target.has("avx512bf16")
    return result in ELEMENT_TYPES and (source in ELEMENT_TYPES or (source.name, result) == ("bfloat16", FLOAT32))


def _cast_halves(x: Reg, dtype: DType) -> Reg:
    """16-bit floats are held as integers, and have their own LLVM type only for the conversion."""
    code, wide = x.code, llvm_type(FLOAT32, x.lanes)
    narrow = wide.replace("float", "half" if FLOAT16 in (x.dtype, dtype) else "bfloat")
    if dtype == FLOAT32:
        return code.emit(
            f"fpext {narrow} {code.emit(f'bitcast {x} to {narrow}', dtype).name} to {wide}", dtype, x.lanes
        )
    rounded = code.emit(f"fptrunc {x} to {narrow}", dtype)
    return code.emit(f"bitcast {narrow} {rounded.name} to {llvm_type(dtype, x.lanes)}", dtype, x.lanes)


def bitcast(x: Reg, dtype: DType) -> Reg:
    return x.code.convert("bitcast", x, dtype)


def cast(x: Reg, dtype: DType) -> Reg:
    code, source = x.code, x.dtype
    if not ELEMENT_TYPES.issuperset((source, dtype)):
        return _cast_halves(x, dtype)
    if dtype == BOOL:
        return x.differs(0)
    if source.kind == "f" and dtype.kind == "f":
        return code.convert("fpext" if dtype.itemsize > source.itemsize else "fptrunc", x, dtype)
    if source.kind == "f":
        # LLVM calls a float that does not fit poison. Freezing makes it some number, so an index check still holds.
        wide = INT64 if dtype.itemsize == 8 or dtype == np.uint32 else np.dtype(np.int32)
        unsigned = dtype == np.uint64
        whole = code.convert("fptoui" if unsigned else "fptosi", x, dtype if unsigned else wide)
        return cast(code.emit(f"freeze {whole}", whole.dtype, x.lanes), dtype)
    if dtype.kind == "f":
        return code.convert("sitofp" if source.kind == "i" else "uitofp", x, dtype)
    if source != BOOL and dtype.itemsize <= source.itemsize:
        return code.convert("trunc" if dtype.itemsize < source.itemsize else "bitcast", x, dtype)
    return code.convert("sext" if source.kind == "i" else "zext", x, dtype)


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
    def each_lane(x: Reg, *others: Reg) -> Reg:
        code, function = x.code, name + "f" * (x.dtype == FLOAT32)
        lanes = [code.call(function, (x.dtype, 1), *(code.lane(y, at) for y in (x, *others))) for at in range(x.lanes)]
        return code.from_lanes(lanes, x.lanes)

    return each_lane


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
    return x.code.emit(f"fneg {x}", x.dtype, x.lanes) if x.dtype.kind == "f" else 0 - x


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
COSTS |= dict.fromkeys(("power", "fmod", "sin", "cos", "asin", "acos", "atan", "atan2"), 400)


def has_code(name: str) -> bool:
    return name in _FUNCTIONS


def apply(name: str, *operands: Reg) -> Reg:
    if name in POLYNOMIALS and operands[0].dtype == FLOAT32:
        return POLYNOMIALS[name](*operands)
    return _FUNCTIONS[name](*operands)


def across_lanes(combine: str, x: Reg) -> Reg:
    """Combine a vector's lanes, halving it each time."""
    code = x.code
    while x.lanes > 2:
        half = x.lanes // 2
        x = apply(combine, code.shuffle(x, None, range(half)), code.shuffle(x, None, range(half, x.lanes)))
    return x if x.lanes == 1 else apply(combine, code.lane(x, 0), code.lane(x, 1))
