"""Element-wise operators, activations and reductions."""

import functools
import math
from collections.abc import Callable

from strop.formats.samediff.arrays import dtype_of
from strop.formats.samediff.rules.table import AFTER_FIRST, Call, numbers, rule
from strop.formats.tflite.rules import activations, arithmetic
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.reduction import resolve_axes
from strop.graph.types import BOOL, FLOAT32, INT64

_EVERY_AXIS = 2**31 - 1


def _real(x: Value) -> Value:
    return x if x.dtype.kind == "f" else x.astype(FLOAT32)


def _softplus(x: Value) -> Value:
    return ops.maximum(x, 0) + ops.log1p(ops.exp(-abs(x)))


def _elu(x: Value, alpha: float) -> Value:
    return activations.elu(x) if alpha == 1 else ops.where(x > 0, x, alpha * activations.elu(x))


_UNARY: dict[str, Callable[[Value], Value]] = {
    "identity": lambda x: x,
    "stop_gradient": ops.stop_gradient,
    "abs": ops.abs,
    "neg": ops.negative,
    "sign": arithmetic.sign,
    "square": lambda x: x * x,
    "cube": lambda x: x * x * x,
    "oneminus": lambda x: 1 - x,
    "boolean_not not": lambda x: ~x.astype(BOOL),
    "zeros_like zeroslike zeros_as": ops.zeros_like,
    "ones_like oneslike ones_as": lambda x: ops.full(x.shape, 1, x.dtype),
    "isnan": lambda x: ~ops.equal(x, x),
    "isinf": lambda x: ops.equal(abs(_real(x)), math.inf),
    "isfinite": lambda x: abs(_real(x)) < math.inf,
}

_OF_REALS: dict[str, Callable[[Value], Value]] = {
    **{name: getattr(ops, name) for name in ("exp", "log", "log1p", "sqrt", "floor", "ceil", "erf", "sigmoid")},
    **{name: getattr(ops, name) for name in ("sin", "cos", "asin", "acos", "atan", "tanh")},
    "rint": ops.round,
    "tan": lambda x: ops.sin(x) / ops.cos(x),
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "softplus": _softplus,
    "softsign": lambda x: x / (1 + abs(x)),
    "logsigmoid": lambda x: -_softplus(-x),
    "swish": ops.silu,
    "mish": lambda x: x * ops.tanh(_softplus(x)),
    "selu": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "gelu": lambda x: x * ops.sigmoid(1.702 * x),
    "hardtanh": lambda x: ops.clip(x, -1, 1),
    "hard_sigmoid hardsigmoid": lambda x: ops.clip(0.2 * x + 0.5, 0, 1),
}

# A name that ends in _scalar has its second operand in the node.
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "add add_scalar": ops.add,
    "subtract sub_scalar": ops.subtract,
    "multiply mul_scalar": ops.multiply,
    "divide realdiv div_scalar": ops.divide,
    "reversesubtract rsub_scalar": lambda a, b: b - a,
    "reversedivide rdiv_scalar": lambda a, b: b / a,
    "floordiv": arithmetic.floor_div,
    "floormod": arithmetic.floor_mod,
    "squaredsubtract": arithmetic.squared_difference,
    "pow": lambda a, b: (_real(a) ** _real(b)).astype(a.dtype),
    "maximum max_scalar": ops.maximum,
    "minimum min_scalar": ops.minimum,
    "tf_atan2": ops.atan2,
    "equals equals_scalar": ops.equal,
    "not_equals notequals_scalar": lambda a, b: ~ops.equal(a, b),
    "less lessthan_scalar": ops.less,
    "less_equal lessthanorequal_scalar": ops.less_equal,
    "greater greaterthan_scalar": lambda a, b: a > b,
    "greater_equal greaterthanorequal_scalar": lambda a, b: a >= b,
    "boolean_and and": lambda a, b: a.astype(BOOL) & b.astype(BOOL),
    "boolean_or or": lambda a, b: a.astype(BOOL) | b.astype(BOOL),
    "boolean_xor xor": lambda a, b: a.astype(BOOL) ^ b.astype(BOOL),
}


def _unary(function: Callable[[Value], Value], real: bool, _: Call, x: Value) -> Value:
    return function(_real(x) if real else x)


def _binary(function: Callable[[Value, Value], Value], call: Call, a: Value, b: Value | None = None) -> Value:
    """Operands of two types meet in the higher kind, and then in the wider type."""
    if b is None:
        if call.scalar is None:
            raise ValueError("there is no second operand")
        b = ops.constant(call.scalar.reshape(()), a.dtype)
    dtype = max(a.dtype, b.dtype, key=lambda each: ("buif".find(each.kind), each.itemsize))
    return function(a.astype(dtype), b.astype(dtype))


for names, function in (_UNARY | _OF_REALS).items():
    rule(names)(functools.partial(_unary, function, names in _OF_REALS))
for names, operation in _BINARY.items():
    rule(names)(functools.partial(_binary, operation))


def _parameter(call: Call, default: float) -> float:
    return call.real(0, default) if call.scalar is None else float(call.scalar.item())


@rule("relu")
def relu(call: Call, x: Value) -> Value:
    cutoff = _parameter(call, 0)
    return ops.relu(x) if cutoff == 0 else ops.maximum(x, cutoff)


@rule("relu6")
def relu6(call: Call, x: Value) -> Value:
    return ops.clip(x, _parameter(call, 0), 6)


@rule("leakyrelu lrelu")
def leaky_relu(call: Call, x: Value) -> Value:
    return activations.leaky_relu(x, alpha=_parameter(call, 0.01))


@rule("elu")
def elu(call: Call, x: Value) -> Value:
    return _elu(x, _parameter(call, 1))


@rule("clipbyvalue")
def clip_by_value(call: Call, x: Value, *bounds: Value) -> Value:
    if bounds:
        return ops.minimum(ops.maximum(x, bounds[0].astype(x.dtype)), bounds[1].astype(x.dtype))
    return ops.clip(x, call.floats[0], call.floats[1])


@rule("softmax")
def softmax(call: Call, x: Value) -> Value:
    return ops.softmax(x, call.integer(0, -1))


@rule("log_softmax")
def log_softmax(call: Call, x: Value) -> Value:
    return ops.log_softmax(x, call.integer(0, -1))


@rule("mergeadd mergesum add_n")
def add_all(_: Call, *terms: Value) -> Value:
    return functools.reduce(ops.add, terms)


@rule("select")
def select(_: Call, condition: Value, a: Value, b: Value) -> Value:
    return arithmetic.select(condition.astype(BOOL), a, b)


@rule("cast")
def cast(call: Call, x: Value) -> Value:
    return x.astype(dtype_of(call.ints[0]) if call.ints else call.dtypes[0])


@rule("cumsum", AFTER_FIRST)
def cumsum(call: Call, x: Value, axis: Value | None = None) -> Value:
    """Over several axes it runs through them in C order, and with none through the whole tensor."""
    axes = sorted(resolve_axes(numbers(axis, call.ints[2:]) or None, x.ndim))
    run = functools.partial(ops.cumsum, exclusive=bool(call.ints[0]), reverse=bool(call.ints[1]))
    if len(axes) == 1:
        return run(x, axes[0])
    order = [*(each for each in range(x.ndim) if each not in axes), *axes]
    moved = x.transpose(*order)
    sums = run(moved.reshape(*moved.shape[: x.ndim - len(axes)], -1), -1).reshape(*moved.shape)
    return sums.transpose(*map(order.index, range(x.ndim)))


Reducer = Callable[[Value, tuple[int, ...]], Value]


def _position(find: Callable[[Value, int], Value]) -> Reducer:
    """Over several axes, a position counts through them all in C order."""

    def reduce(x: Value, axes: tuple[int, ...]) -> Value:
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        return find(x.transpose(*kept, *axes).reshape(*(x.shape[axis] for axis in kept), -1), -1).astype(INT64)

    return reduce


_REDUCERS: dict[str, Reducer] = {
    "reduce_sum": ops.sum,
    "reduce_mean": lambda x, axes: ops.mean(_real(x), axes),
    "reduce_max": ops.max,
    "reduce_min": ops.min,
    "reduce_prod": ops.prod,
    "reduce_norm1": lambda x, axes: ops.sum(abs(_real(x)), axes),
    "reduce_norm2": lambda x, axes: ops.sqrt(ops.sum(_real(x) * _real(x), axes)),
    "reduce_sqnorm": lambda x, axes: ops.sum(_real(x) * _real(x), axes),
    "reduce_norm_max reduce_normmax": lambda x, axes: ops.max(abs(_real(x)), axes),
    "all": lambda x, axes: ops.min(x.astype(BOOL), axes),
    "any": lambda x, axes: ops.max(x.astype(BOOL), axes),
    "argmax imax": _position(ops.argmax),
    "argmin imin": _position(ops.argmin),
}


def _reduction(reduce: Reducer, call: Call, x: Value, given: Value | None = None) -> Value:
    """Axes that come as an input override the node's own. An empty input means none, as in TensorFlow."""
    listed = numbers(given, call.dimensions or call.ints or [_EVERY_AXIS])
    axes = tuple(resolve_axes(None if _EVERY_AXIS in listed else listed, x.ndim))
    y = reduce(x, axes)
    keeps_axes = call.flag(0, bool(call.real(0, 0)))
    return y.reshape(*(1 if axis in axes else n for axis, n in enumerate(x.shape))) if keeps_axes else y


for names, reducer in _REDUCERS.items():
    rule(names, AFTER_FIRST)(functools.partial(_reduction, reducer))
