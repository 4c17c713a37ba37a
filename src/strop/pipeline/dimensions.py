"""Descriptions count axes innermost first, and ignore outer axes of length 1. Arrays have NumPy's order."""

import math
import re
from collections.abc import Sequence
from typing import TypeAlias

from strop.graph.types import Array, Shape
from strop.runtime.tensors import fits

Dimensions: TypeAlias = tuple[int | None, ...]  # None only in a wish
MOST_AXES = 16
MOST_VALUES = 1 << 31


def parse_dimensions(text: str) -> tuple[Dimensions, ...]:
    """Of several tensors, as in 3:224:224:1.10:1. Zeros at the end mark unused axes."""
    tensors = tuple(tuple(map(int, re.sub(r"(:0)+$", "", x.strip()).split(":"))) for x in re.split("[.,]", text))
    if any(min(each) < 1 or len(each) > MOST_AXES or math.prod(each) > MOST_VALUES for each in tensors):
        raise ValueError(f"a tensor has up to {MOST_AXES} positive lengths, and up to {MOST_VALUES} values")
    return tensors


def show_dimensions(dimensions: Dimensions) -> str:
    return ":".join("?" if length is None else str(length) for length in dimensions) or "1"


def dimensions_of(shape: Sequence[int | None]) -> Dimensions:
    return tuple(shape[::-1])


def shape_of(dimensions: Dimensions) -> Shape:
    return tuple(length or 0 for length in dimensions[::-1])


def trimmed(dimensions: Dimensions) -> Dimensions:
    while dimensions[-1:] == (1,):
        dimensions = dimensions[:-1]
    return dimensions


def squeezed(shape: Sequence[int | None]) -> tuple[int | None, ...]:
    return tuple(length for length in shape if length != 1)


def with_rank(shape: Shape, rank: int) -> Shape:
    """With outer axes of length 1 added or removed, as far as that goes."""
    while len(shape) > rank and shape[0] == 1:
        shape = shape[1:]
    return (1,) * (rank - len(shape)) + shape


def reaching(array: Array, axis: int) -> Array:
    """With enough outer axes for the description's `axis` to exist. In NumPy that is then -1 - axis."""
    return array if axis < array.ndim else array.reshape(with_rank(array.shape, axis + 1))


def fitted(shape: Shape, declared: Sequence[int | None]) -> Shape | None:
    """The same values in the same order, shaped as a model declares. A batch of 1 may grow."""
    one = [1, *declared[1:]] if declared and declared[0] is None else declared
    if squeezed(shape) == squeezed(one):
        return tuple(length or 0 for length in one)
    free = [None, *declared[1:]] if len(declared) > 1 and declared[0] == 1 else declared
    for each in (with_rank(shape, len(declared)), with_rank(tuple(n for n in shape if n != 1), len(declared))):
        if fits(each, free):
            return each
    if fits([n for n in shape if n != 1], squeezed(declared)):
        lengths = iter(n for n in shape if n != 1)
        return tuple(1 if length == 1 else next(lengths) for length in declared)
    return None
