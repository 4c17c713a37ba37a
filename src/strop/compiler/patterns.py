"""Read arithmetic as sums of products, so that one pattern matches however an exporter ordered or bracketed it."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from strop.graph.core import Value, Values
from strop.graph.elementwise import Elementwise
from strop.graph.movement import Broadcast

# No pattern is deeper than this, and a bound keeps each match constant in time.
DEPTH = 4


def unbroadcast(value: Value) -> Value:
    while isinstance(value.node.primitive, Broadcast):
        (value,) = value.node.inputs
    return value


def operands_of(name: str, value: Value) -> Values:
    """The operands, if `value` comes from the elementwise function `name`; else none."""
    return value.node.inputs if value.node.primitive == Elementwise(name) else ()


def rounds_to(number: float, exact: float, like: Value) -> bool:
    """Whether `number` is `exact`, as nearly as the element type of `like` can say it."""
    return math.isclose(number, exact, rel_tol=float(np.finfo(like.dtype).eps))


class Product(NamedTuple):
    """`coefficient` times all that is `above` the line, over all that is `below` it. The factors broadcast."""

    coefficient: float = 1.0
    above: Values = ()
    below: Values = ()

    def times(self, other: Product) -> Product:
        return Product(self.coefficient * other.coefficient, self.above + other.above, self.below + other.below)

    def inverse(self) -> Product:
        return Product(1 / self.coefficient, self.below, self.above)

    def over(self, other: Product) -> Product | None:
        """What is left with the factors of `other` taken out, if all of them are here."""
        above, below = list(self.above), list(self.below)
        for factors, unwanted in ((above, other.above), (below, other.below)):
            for factor in unwanted:
                if factor not in factors:
                    return None
                factors.remove(factor)
        return Product(self.coefficient / other.coefficient, tuple(above), tuple(below))

    @property
    def only(self) -> Value | None:
        """The one factor, if this is a number times a value."""
        return self.above[0] if len(self.above) == 1 and not self.below else None

    def scale(self, value: Value) -> Value:
        """Build `value` times this product."""
        for factor in self.above:
            value = value * factor
        for factor in self.below:
            value = value / factor
        return value if self.coefficient == 1 else value * self.coefficient


def product(value: Value, whole: Collection[Value] = (), depth: int = DEPTH) -> Product:
    """The factors of a float `value`. Those in `whole` are not taken apart."""
    if value not in whole:
        value = unbroadcast(value)
    if value not in whole:
        if (number := value.scalar) is not None and 1e-9 < abs(float(number)) < 1e9:  # so no coefficient overflows
            return Product(float(number))
        if depth and isinstance(function := value.node.primitive, Elementwise):
            if function.name == "negative":
                return Product(-1.0).times(product(value.node.inputs[0], whole, depth - 1))
            if function.name in ("multiply", "divide"):
                a, b = (product(each, whole, depth - 1) for each in value.node.inputs)
                return a.times(b if function.name == "multiply" else b.inverse())
    return Product(above=(value,))


def terms(value: Value, whole: Collection[Value] = (), depth: int = 2) -> list[Product]:
    """The products whose sum is `value`."""
    value = unbroadcast(value)
    if depth and value not in whole:
        for name, sign in (("add", 1.0), ("subtract", -1.0)):
            if operands := operands_of(name, value):
                a, b = (terms(each, whole, depth - 1) for each in operands)
                return [*a, *(Product(sign).times(each) for each in b)]
    return [product(value, whole)]
