"""Operations on each element alone: one table of scalar functions, and casts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from strop.errors import ShapeError
from strop.graph.core import Constant, Gradients, Primitive, Value
from strop.graph.movement import broadcast_shapes, broadcast_to, with_batch
from strop.graph.types import BOOL, FLOAT32, Array, DType, TensorType, compact

Operand = Value | ArrayLike
Builder = Callable[..., Value]


def constant(contents: ArrayLike, dtype: Any = None) -> Value:
    """A constant. Python floats become float32 unless `dtype` says otherwise."""
    array = np.asarray(contents, dtype)
    if dtype is None and array.dtype.kind == "f" and not isinstance(contents, np.ndarray | np.generic):
        array = array.astype(FLOAT32)
    return Constant(array)()


def as_values(*operands: Operand) -> list[Value]:
    """Numbers and arrays take the element type of the values beside them."""
    dtype = next((each.dtype for each in operands if isinstance(each, Value)), None)
    for each in operands:
        if dtype is not None and dtype.kind in "biu" and isinstance(each, float) and not each.is_integer():
            raise ShapeError(f"Cannot combine {each} with a {dtype} tensor.", remedy="Cast the tensor first.")
    return [each if isinstance(each, Value) else constant(each, dtype) for each in operands]


class Pointwise(Primitive):
    """Operands and result all have one shape; `broadcasting` gets them there."""

    def batch(self, size: int, batched: Sequence[bool], *inputs: Value) -> Value:
        return self(*with_batch(size, batched, inputs))

    def carry_axis(self, operand: int, axis: int, types: Sequence[TensorType]) -> int:
        return axis

    def broadcasting(self, *inputs: Value) -> Value:
        shape = broadcast_shapes(*(each.shape for each in inputs))
        return self(*(broadcast_to(each, shape) for each in inputs))


@dataclass(frozen=True)
class Function:
    """A row of the table. `gradient` takes the result's gradient, the result and the operands."""

    meaning: Callable[..., Any]
    kinds: str  # NumPy's letters for the element types that it accepts
    gradient: Callable[..., Gradients] | None = None  # None where the function is flat or discrete
    predicate: bool = False


FUNCTIONS: dict[str, Function] = {}


@dataclass(frozen=True)
class Elementwise(Pointwise):
    name: str

    @property
    def title(self) -> str:
        return self.name

    def infer(self, *types: TensorType) -> TensorType:
        function, last = FUNCTIONS[self.name], types[-1]
        expected = (TensorType(BOOL, last.shape), last, last) if self.name == "where" else (last,) * len(types)
        if types != expected or last.dtype.kind not in function.kinds:
            raise ShapeError(f"Cannot apply {self.name} to {' and '.join(map(str, types))}.")
        return TensorType(BOOL, last.shape) if function.predicate else last

    def evaluate(self, *arrays: Array) -> Array:
        function = FUNCTIONS[self.name]
        result = np.asarray(function.meaning(*map(compact, arrays)), BOOL if function.predicate else arrays[-1].dtype)
        return np.broadcast_to(result, arrays[0].shape)

    def gradient(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        rule = FUNCTIONS[self.name].gradient
        return rule(upstream, result, *inputs) if rule else [None] * len(inputs)


@dataclass(frozen=True)
class Cast(Pointwise):
    """Floats become integers by dropping the fraction; what does not fit is unspecified."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(compact(x).astype(self.dtype), x.shape)

    def gradient(self, upstream: Value, result: Value, x: Value) -> Gradients:
        return (cast(upstream, x.dtype),)


@dataclass(frozen=True)
class Bitcast(Pointwise):
    """The same bits, read as another type of the same width."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype.itemsize != self.dtype.itemsize:
            raise ShapeError(f"Cannot read the bits of {x} as {self.dtype}.")
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        return x.view(self.dtype)


def cast(x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else Cast(np.dtype(dtype))(x)


def _define(
    name: str,
    meaning: Callable[..., Any],
    kinds: str,
    gradient: Callable[..., Gradients] | None = None,
    *,
    predicate: bool = False,
) -> Builder:
    FUNCTIONS[name] = Function(meaning, kinds, gradient, predicate)
    return lambda *operands: Elementwise(name).broadcasting(*as_values(*operands))


def _divide(a: Array, b: Array) -> Any:
    """Integers round towards zero, and give zero when divided by zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _choice_gradient(upstream: Value, first: Value, tie: Value) -> Gradients:
    share = where(tie, upstream * 0.5, where(first, upstream, 0))
    return share, upstream - share


def _power_gradient(upstream: Value, result: Value, a: Value, b: Value) -> Gradients:
    return upstream * where(equal(b, 0), 0, b * power(a, b - 1)), upstream * where(equal(a, 0), 0, result * log(a))


_ANY, _NUMBER, _BITS, _FLOAT = "biuf", "iuf", "biu", "f"

add = _define("add", np.add, _NUMBER, lambda g, y, a, b: (g, g))
subtract = _define("subtract", np.subtract, _NUMBER, lambda g, y, a, b: (g, -g))
multiply = _define("multiply", np.multiply, _NUMBER, lambda g, y, a, b: (g * b, g * a))
divide = _define("divide", _divide, _NUMBER, lambda g, y, a, b: (g / b, -g * y / b))
fmod = _define("fmod", np.fmod, _NUMBER, lambda g, y, a, b: (g, -g * round((a - y) / b)))
power = _define("power", np.power, _FLOAT, _power_gradient)
maximum = _define("maximum", np.maximum, _ANY, lambda g, y, a, b: _choice_gradient(g, a > b, equal(a, b)))
minimum = _define("minimum", np.minimum, _ANY, lambda g, y, a, b: _choice_gradient(g, a < b, equal(a, b)))
negative = _define("negative", np.negative, _NUMBER, lambda g, y, x: (-g,))
abs = _define("abs", np.abs, _NUMBER, lambda g, y, x: (where(x > 0, g, where(x < 0, -g, 0)),))
sqrt = _define("sqrt", np.sqrt, _FLOAT, lambda g, y, x: (g * 0.5 / y,))
exp = _define("exp", np.exp, _FLOAT, lambda g, y, x: (g * y,))
log = _define("log", np.log, _FLOAT, lambda g, y, x: (g / x,))
log1p = _define("log1p", np.log1p, _FLOAT, lambda g, y, x: (g / (1 + x),))
sin = _define("sin", np.sin, _FLOAT, lambda g, y, x: (g * cos(x),))
cos: Builder = _define("cos", np.cos, _FLOAT, lambda g, y, x: (-g * sin(x),))
asin = _define("asin", np.arcsin, _FLOAT, lambda g, y, x: (g / sqrt(1 - x * x),))
acos = _define("acos", np.arccos, _FLOAT, lambda g, y, x: (-g / sqrt(1 - x * x),))
atan = _define("atan", np.arctan, _FLOAT, lambda g, y, x: (g / (1 + x * x),))
atan2 = _define("atan2", np.arctan2, _FLOAT, lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)))
tanh = _define("tanh", np.tanh, _FLOAT, lambda g, y, x: (g * (1 - y * y),))
sigmoid = _define("sigmoid", lambda x: 1 / (1 + np.exp(-x)), _FLOAT, lambda g, y, x: (g * (y * (1 - y)),))
erf = _define(
    "erf",
    np.vectorize(math.erf, otypes=[float]),
    _FLOAT,
    lambda g, y, x: (g * exp(-x * x) * (2 / math.sqrt(math.pi)),),
)
floor = _define("floor", np.floor, _FLOAT)
ceil = _define("ceil", np.ceil, _FLOAT)
round: Builder = _define("round", np.rint, _FLOAT)  # ties go to the even neighbour
stop_gradient = _define("stop_gradient", lambda x: x, _ANY)
equal: Builder = _define("equal", np.equal, _ANY, predicate=True)
less = _define("less", np.less, _NUMBER, predicate=True)
less_equal = _define("less_equal", np.less_equal, _NUMBER, predicate=True)
bitwise_and = _define("bitwise_and", np.bitwise_and, _BITS)
bitwise_or = _define("bitwise_or", np.bitwise_or, _BITS)
bitwise_xor = _define("bitwise_xor", np.bitwise_xor, _BITS)
# A shift by the type's width or more, or by a negative count, shifts every bit out. Signed types keep their sign.
shift_left = _define("shift_left", np.left_shift, "iu")
shift_right = _define("shift_right", np.right_shift, "iu")
invert = _define("invert", np.invert, _BITS)

FUNCTIONS["where"] = Function(np.where, _ANY, lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)))


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return Elementwise("where").broadcasting(condition, *as_values(a, b))
