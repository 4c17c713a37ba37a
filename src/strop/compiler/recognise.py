"""Put back together the composites that exporters ship in pieces.

Each rewrite is an identity of real arithmetic. A near miss, such as an unbiased variance, is left as it is.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from strop.compiler.patterns import Product, operands_of, product, rounds_to, terms, unbroadcast
from strop.graph import ops
from strop.graph.composites import Clip, Gelu, LogSoftmax, Normalize, Silu, Softmax
from strop.graph.control import Cond, While, with_bodies
from strop.graph.core import Graph, Node, Value, Values
from strop.graph.elementwise import Elementwise
from strop.graph.movement import Reshape
from strop.graph.reduction import Combine, Reduce
from strop.graph.scan import Scan


def recognise(graph: Graph) -> Graph:
    """`graph` must be simplified: a pattern that reads a value twice expects to find the same value."""

    def rule(node: Node, operands: Values) -> Value | Values | None:
        primitive = node.primitive
        if isinstance(primitive, Scan):
            return dataclasses.replace(primitive, body=recognise(primitive.body)).apply(*operands)
        if isinstance(primitive, Cond | While):
            return with_bodies(primitive, recognise).apply(*operands)
        if not isinstance(primitive, Elementwise | Clip) or node.outputs[0].dtype.kind != "f":
            return None
        value = node.outputs[0] if operands == node.inputs else primitive(*operands)
        for pattern in _PATTERNS.get(value.node.primitive.title, ()):
            if (found := pattern(value)) is not None:
                return ops.broadcast_to(found, value.shape)
        return value

    return graph.rewrite(rule)


class _Reduction(NamedTuple):
    x: Value
    axes: tuple[int, ...]
    coefficient: float


def _reduction(value: Value, combine: Combine) -> _Reduction | None:
    """A number times a reduction, shaped so that it broadcasts back along the axes that were reduced."""
    value = unbroadcast(value)
    shape, coefficient = value.shape, 1.0
    for _ in range(3):  # without `keepdims`, a mean is a sum, a reshape and a division, and another reshape follows
        scaled = product(value)
        if scaled.only is None or scaled.only.size != value.size:
            break
        value, coefficient = scaled.only, coefficient * scaled.coefficient
        match value.node.primitive:
            case Reshape():
                (value,) = value.node.inputs
            case Reduce(found, axes) if found == combine and (1,) * (value.ndim - len(shape)) + shape == value.shape:
                return _Reduction(value.node.inputs[0], axes, coefficient)
    return None


def _plain_reduction(value: Value, combine: Combine) -> _Reduction | None:
    found = _reduction(value, combine)
    return found if found and found.coefficient == 1 else None


def _mean(value: Value) -> _Reduction | None:
    found = _reduction(value, "add")
    count = math.prod(found.x.shape[axis] for axis in found.axes) if found else 0
    return found if found and rounds_to(found.coefficient * count, 1, value) else None


def _with_number(name: str, value: Value) -> Iterator[tuple[Value, float]]:
    """The operands of the commutative function `name`, if one of them is a number."""
    for x, other in itertools.permutations(operands_of(name, value), 2):
        if other.scalar is not None and not math.isnan(other.scalar):
            yield x, float(other.scalar)


class _Deviation(NamedTuple):
    """The factor 1 / sqrt(mean((x - mean)²) + epsilon), and what it is made of."""

    reciprocal: Product
    x: Value
    mean: Value
    centred: Value
    composite: Normalize


def _deviations(factors: Product) -> Iterator[_Deviation]:
    roots = [(Product(below=(each,)), operands_of("sqrt", each)) for each in factors.below]
    for each in factors.above:
        if (power := operands_of("power", each)) and power[1].scalar == -0.5:
            roots.append((Product(above=(each,)), power))
    for reciprocal, operands in roots:
        for variance, epsilon in _with_number("add", operands[0]) if operands else ():
            if not (squares := _mean(variance)) or len(set(square := operands_of("multiply", squares.x))) != 1:
                continue
            if difference := operands_of("subtract", square[0]):
                x, mean = difference
                if (average := _mean(mean)) and average.x is x and average.axes == squares.axes:
                    yield _Deviation(reciprocal, x, unbroadcast(mean), square[0], Normalize(average.axes, epsilon))


def _normalize(value: Value) -> Value | None:
    """(x - mean) / deviation, as PyTorch and Paddle write it."""
    for found in _deviations(factors := product(value)):
        if rest := factors.over(found.reciprocal.times(Product(above=(found.centred,)))):
            return rest.scale(found.composite(found.x))
    return None


def _distributed_normalize(value: Value) -> Value | None:
    """x * k + (shift - mean * k) with k = scale / deviation, as Keras writes it."""
    for found in itertools.chain.from_iterable(map(_deviations, terms(value))):
        parts = terms(value, (found.x, found.mean))
        for (i, first), (j, second) in itertools.permutations(enumerate(parts), 2):
            k = first.over(Product(above=(found.x,)))
            if k and k == second.over(Product(-1.0, (found.mean,))) and (scale := k.over(found.reciprocal)):
                result = scale.scale(found.composite(found.x))
                for shift in (each for at, each in enumerate(parts) if at not in (i, j)):
                    result = result + _built(shift, value)
                return result
    return None


def _built(term: Product, like: Value) -> Value:
    if term.above:
        return term._replace(above=term.above[1:]).scale(term.above[0])
    return term.scale(ops.constant(1, like.dtype))


def _silu(value: Value) -> Value | None:
    for gate in product(value).above:
        for x in operands_of("sigmoid", gate):
            if rest := product(value, (x,)).over(Product(above=(x, gate))):
                return rest.scale(Silu()(x))
    return None


def _gelu(value: Value) -> Value | None:
    """x * (c + c erf(x / √2)), which is 2c Gelu(x)."""
    factors = product(value)
    if factors.coefficient == 1 and factors.only and isinstance(factors.only.node.primitive, Gelu):
        return factors.only  # the half came last, and cancels the 2 that an earlier match left
    for gate in factors.above:
        parts = terms(gate)
        for offset, wave in itertools.permutations(parts, 2) if len(parts) == 2 else ():
            if offset != Product(wave.coefficient) or wave.only is None:
                continue
            for argument in operands_of("erf", wave.only):
                scaled = product(argument, depth=1)
                if (x := scaled.only) and rounds_to(scaled.coefficient, math.sqrt(0.5), x):
                    pieces = Product(0.5 / wave.coefficient, (x, gate))
                    if rest := product(value, (x,)).over(pieces):
                        return rest.scale(Gelu()(x))
    return None


def _unshifted(x: Value, axes: tuple[int, ...]) -> Value:
    """A softmax subtracts the maximum itself."""
    difference = operands_of("subtract", x)
    return difference[0] if difference and _reduction(difference[1], "maximum") == (difference[0], axes, 1) else x


def _softmax(value: Value) -> Value | None:
    factors = product(value)
    for divisor in factors.below:
        total = _plain_reduction(divisor, "add")
        if total and (rest := factors.over(Product(1.0, (total.x,), (divisor,)))):
            for x in operands_of("exp", total.x):
                return rest.scale(Softmax(total.axes)(_unshifted(x, total.axes)))
    return None


def _log_of_softmax(value: Value) -> Value | None:
    inner = value.node.inputs[0].node
    return LogSoftmax(inner.primitive.axes)(*inner.inputs) if isinstance(inner.primitive, Softmax) else None


def _minus_log_sum_exp(value: Value) -> Value | None:
    x, other = value.node.inputs
    for logged in operands_of("log", unbroadcast(other)):
        if (total := _plain_reduction(logged, "add")) and operands_of("exp", total.x) == (x,):
            return LogSoftmax(total.axes)(_unshifted(x, total.axes))
    return None


def _bound(value: Value) -> Value | None:
    for x, low in _with_number("maximum", value):
        return _clipped(x, Clip(low, math.inf))
    for x, high in _with_number("minimum", value):
        return _clipped(x, Clip(-math.inf, high))
    return None


def _clip_of_clip(value: Value) -> Value | None:
    outer, (x,) = value.node.primitive, value.node.inputs
    return _clipped(x, outer) if isinstance(outer, Clip) and isinstance(x.node.primitive, Clip) else None


def _clipped(x: Value, outer: Clip) -> Value:
    inner = x.node.primitive
    if not isinstance(inner, Clip):
        return outer(x)
    return Clip(*(min(max(end, outer.low), outer.high) for end in (inner.low, inner.high)))(*x.node.inputs)


_PRODUCTS = (_normalize, _gelu, _silu, _softmax)

# By the title of the primitive that comes last in the pattern.
_PATTERNS: dict[str, tuple[Callable[[Value], Value | None], ...]] = {
    "multiply": _PRODUCTS,
    "divide": _PRODUCTS,
    "add": (_distributed_normalize,),
    "subtract": (_distributed_normalize, _minus_log_sum_exp),
    "log": (_log_of_softmax,),
    "maximum": (_bound,),
    "minimum": (_bound,),
    "Clip": (_clip_of_clip,),
}
