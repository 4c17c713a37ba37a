"""Where each element of a tensor lies.

A layout reads a tensor's elements in row-major order and writes their number in a mixed radix; each digit has a
stride. Digits need not match axes, so a reshape changes nothing, and transposes, slices, broadcasts and windows only
change digits. That is why none of them is ever a copy, and why channels-last needs no pass of its own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from strop.compiler.lowering.primitives import Affine
from strop.graph.core import Primitive
from strop.graph.movement import Broadcast, Reshape, Slice, Transpose
from strop.graph.types import Array, Shape


class Digit(NamedTuple):
    size: int
    stride: int  # in elements


class Layout(NamedTuple):
    digits: tuple[Digit, ...]  # outermost first; none of size 1, and no two that could be one
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(digit.size for digit in self.digits)

    @property
    def cuts(self) -> set[int]:
        """The element counts at which one digit ends and the next begins."""
        return cuts_of([digit.size for digit in self.digits])

    @property
    def span(self) -> range:
        """From the lowest position to the highest."""
        reaches = [(size - 1) * stride for size, stride in self.digits]
        return range(self.offset + sum(min(r, 0) for r in reaches), self.offset + sum(max(r, 0) for r in reaches) + 1)

    def refine(self, cuts: Iterable[int]) -> list[Digit] | None:
        """The digits, split at `cuts` as well. None if that cannot be done, as with a cut at 4 in digits of 3."""
        bounds = sorted(self.cuts.union(cuts))
        if not nested(bounds):
            return None
        refined = []
        inner = list(self.digits)
        base = 1
        for low, high in itertools.pairwise(bounds):
            refined.append(Digit(high // low, inner[-1].stride * (low // base)))
            if high == base * inner[-1].size:
                base = high
                inner.pop()
        return refined[::-1]

    def by_axis(self, shape: Shape) -> list[list[Digit]] | None:
        """The digits of each axis."""
        digits = self.refine(cuts_of(shape))
        if digits is None:
            return None
        axes = []
        for length in shape:
            count = next(n for n in itertools.count() if math.prod(d.size for d in digits[:n]) == length)
            axes.append(digits[:count])
            digits = digits[count:]
        return axes

    def viewed(self, view: Primitive, shape: Shape) -> Layout | None:
        """The layout of `view` applied to a tensor of `shape`, if digits can express it."""
        if isinstance(view, Reshape):
            return self
        affine, axes = _as_affine(view, shape), self.by_axis(shape)
        if axes is None:
            return None
        digits: list[Digit] = []
        for length, walk in zip(affine.shape, affine.walks, strict=True):
            if walk is None or length == 1:
                digits.append(Digit(length, 0))
            elif len(axes[walk[0]]) == 1:
                digits.append(Digit(length, axes[walk[0]][0].stride * walk[1]))
            elif (length, walk[1]) == (shape[walk[0]], 1):
                digits.extend(axes[walk[0]])
            else:
                return None
        corner = sum(layout_of(axis).position(at) for axis, at in zip(axes, affine.start, strict=True) if at)
        return layout_of(digits, self.offset + corner)

    def position(self, element: int) -> int:
        position = self.offset
        for size, stride in reversed(self.digits):
            element, digit = divmod(element, size)
            position += digit * stride
        return position

    def packed(self) -> Layout:
        """A layout with no gaps or repeats that keeps this one's order of digits in memory."""
        return in_order(self.digits)

    def sorted(self) -> Layout:
        """The positions that this layout covers, whatever their order."""
        return layout_of(sorted(self.digits, key=lambda digit: -digit.stride), self.offset)


def cuts_of(sizes: Sequence[int]) -> set[int]:
    return set(itertools.accumulate(reversed(sizes), lambda a, b: a * b, initial=1))


def nested(cuts: Iterable[int]) -> bool:
    """Whether each cut divides the next, so that one set of loops can have them all."""
    return all(high % low == 0 for low, high in itertools.pairwise(sorted(cuts)))


def layout_of(digits: Iterable[tuple[int, int]], offset: int = 0) -> Layout:
    merged: list[Digit] = []
    for size, stride in digits:
        if merged and merged[-1].stride == size * stride:
            merged[-1] = Digit(merged[-1].size * size, stride)
        elif size != 1:
            merged.append(Digit(size, stride))
    return Layout(tuple(merged), offset)


def row_major(size: int) -> Layout:
    return layout_of([(size, 1)])


def layout_of_array(array: Array) -> Layout:
    return layout_of(zip(array.shape, (stride // array.itemsize for stride in array.strides), strict=True))


def in_order(digits: Sequence[Digit]) -> Layout:
    """Pack digits in the order of their strides. One that repeats (stride 0) keeps its place."""
    moving = [at for at, digit in enumerate(digits) if digit.stride]
    ranked = iter(sorted(moving, key=lambda at: -abs(digits[at].stride)))
    order = [next(ranked) if digit.stride else at for at, digit in enumerate(digits)]
    strides, stride = {}, 1
    for at in reversed(order):
        strides[at] = stride
        stride *= digits[at].size
    return layout_of((digit.size, strides[at]) for at, digit in enumerate(digits))


def pull(places: Layout, memory: Layout, size: int) -> Layout | None:
    """A tensor's elements have `places` among `size` points, and lie at `memory`: where does each point find its own?

    Points between the places, which is where a reduction's loops are, share an element.
    """
    ours, theirs = places.refine(memory.cuts), memory.refine(places.cuts)
    if ours is None or theirs is None:
        return None
    digits, reached = [], 1
    for place, stored in sorted(zip(ours, theirs, strict=True), key=lambda pair: pair[0].stride):
        digits += [Digit(place.stride // reached, 0), stored]
        reached = place.stride * place.size
    return layout_of([(size // reached, 0), *digits[::-1]], memory.offset)


def push(places: Layout, by_point: Layout) -> Layout:
    """The inverse of `pull`: from where each point's element lies, to the tensor's own layout."""
    bounds = bounds_of(places)
    refined = by_point.refine(bounds)
    assert refined is not None
    starts = dict(zip(sorted(by_point.cuts | bounds), refined[::-1], strict=False))
    digits = [
        starts[at]
        for size, stride in places.digits
        for at in sorted(starts, reverse=True)
        if stride <= at < stride * size
    ]
    return layout_of(digits, by_point.offset)


def bounds_of(places: Layout) -> set[int]:
    """The cuts that `places` makes among the points."""
    return {bound for size, stride in places.digits for bound in (stride, stride * size)}


def _as_affine(view: Primitive, shape: Shape) -> Affine:
    origin = (0,) * len(shape)
    match view:
        case Transpose(order):
            return Affine(tuple(shape[axis] for axis in order), tuple((axis, 1) for axis in order), origin)
        case Broadcast(result):
            walks = [None if length == 1 else (axis, 1) for axis, length in enumerate(shape)]
            return Affine(result, (*[None] * (len(result) - len(shape)), *walks), origin)
        case Slice(region):
            steps = tuple((axis, each.step) for axis, each in enumerate(region))
            return Affine(tuple(map(len, region)), steps, tuple(each.start for each in region))
    assert isinstance(view, Affine)
    return view
