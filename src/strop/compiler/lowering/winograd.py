"""Convolutions with fewer multiplications, by Winograd's method.

Along one axis, `tile` results of a filter of `taps` need only `tile + taps - 1` products: treat both as polynomials,
evaluate them at that many points, multiply, and interpolate. Over two axes a 3x3 filter needs 36 products for 16
results in place of 144. The products at each point are one matrix product over the channels.

The method mixes neighbours, so it would spread an infinity further than it should go. Its last step is therefore
guarded, and a backend that meets a result that is not finite runs the program again without the method.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from strop.compiler.lowering.primitives import Index, Matrix, Methods, Packed, Space, named
from strop.compiler.lowering.windows import Product, as_conv, padded
from strop.compiler.pieces import PieceFunction, Split, in_pieces
from strop.graph.core import Value
from strop.graph.scan import Results
from strop.graph.types import CACHE_LINE, FLOAT32, Array
from strop.graph.window import Conv, ConvFilterGradient, ConvTranspose

# With infinity, these are the points. They are exact in binary, and give less error than 0, 1, -1, 2, -2.
_POINTS = {3: (1, -1), 4: (0, 1, -1), 5: (0, 0.75, -0.75, 1.5), 6: (0, 0.625, -0.625, 1.5, -1.5)}

# For the choice of tile, in cycles: a vector's way through a transform, and a byte of weights' from memory.
_PER_VECTOR, _PER_BYTE = 4.0, 0.1

_CACHED_BYTES, _FEWEST_TILES = 8 << 20, 48


class _Axis(NamedTuple):
    """One spatial axis. A position of the result is `(number * tile + cell) * dilation + phase`."""

    length: int
    taps: int
    dilation: int
    tile: int

    @property
    def points(self) -> int:
        return self.tile + self.taps - 1

    @property
    def tiles(self) -> int:
        return -(-self.length // (self.tile * self.dilation))

    @property
    def excess(self) -> int:
        return self.tiles * self.tile * self.dilation - self.length


class _Transforms(NamedTuple):
    """Each takes its operand to the points; the transposes of the last two take the points back."""

    data: Array
    taps: Array
    cells: Array


@cache
def _transforms(axis: _Axis) -> _Transforms:
    if axis.tile == 1:  # nothing to save along this axis: each tap is a point
        return _Transforms(np.eye(axis.taps), np.eye(axis.taps), np.ones((axis.taps, 1)))
    finite = _POINTS[axis.points]

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(finite, terms, increasing=True), np.eye(terms)[-1]])

    # Row i is the polynomial that vanishes at all points but the i-th; dividing by its value there is left to the taps.
    others = [finite[:at] + finite[at + 1 :] for at in range(len(finite) + 1)]
    basis = [np.polynomial.polynomial.polyfromroots(roots) for roots in others]
    data = np.array([np.pad(row, (0, axis.points - len(row))) for row in basis])
    values = np.diag(data @ evaluation(axis.points).T)
    return _Transforms(data, evaluation(axis.taps) / values[:, None], evaluation(axis.tile))


def product(primitive: Product, a: Value, b: Value, methods: Methods) -> Value | None:
    """The product by Winograd's method, if that is allowed and quicker."""
    if isinstance(primitive, ConvTranspose) and (forward := as_conv(primitive, a, b)):
        primitive, a, b = forward
    if not (methods.winograd and a.dtype == FLOAT32 and isinstance(primitive, Conv | ConvFilterGradient)):
        return None
    window, channels = primitive.window, (a.shape[-1], b.shape[-1])
    if primitive.groups > 1 or max(window.strides) > 1 or len(window.size) > 2 or max(window.size) > 5:
        return None
    lengths = window.slide(a.shape, 1)[1:-1]
    options = [
        [_Axis(length, taps, dilation, tile) for tile in range(1, 8 - taps if taps > 1 else 2)]
        for length, taps, dilation in zip(lengths, window.size, window.dilations, strict=True)
    ]
    axes = min(itertools.product(*options), key=lambda axes: _cycles(axes, a.shape[0], *channels, methods))
    if all(axis.tile == 1 for axis in axes):
        return None
    tiling = _Tiling(axes, _band(axes, a.shape[0], *channels), methods.lanes)
    x = Packed()(padded(a, [(low, high + axis.excess) for (low, high), axis in zip(window.padding, axes, strict=True)]))
    if isinstance(primitive, Conv):
        weights = tiling.weights(b)
        (y,) = _in_bands(lambda band: Results(stacked=[tiling.conv(band[0], weights)]), [x], tiling.samples).stacked
        return y[:, *(slice(axis.length) for axis in axes)]
    y = Packed()(padded(b, [(0, axis.excess) for axis in axes]))
    (total,) = _in_bands(lambda band: Results(summed=[tiling.correlate(*band)]), [x, y], tiling.samples).summed
    return tiling.filters(total)


def _band(axes: Sequence[_Axis], samples: int, inputs: int, outputs: int) -> int:
    """How many samples to take at a time, so that their values at the points never leave the cache."""
    tiles, points = math.prod(axis.tiles * axis.dilation for axis in axes), math.prod(axis.points for axis in axes)
    if samples * tiles * points * (inputs + outputs) * 4 <= _CACHED_BYTES:
        return samples
    # Each band reads all the weights again, or adds to all of their gradient.
    enough = max(_FEWEST_TILES, inputs * outputs / (inputs + outputs)) / tiles
    return next((n for n in range(1, samples // 2 + 1) if n >= enough and samples % (2 * n) == 0), samples)


def _in_bands(function: PieceFunction, operands: Sequence[Value], samples: int) -> Results[Value]:
    return in_pieces(function, operands, Split(samples, parallel=True))


def _cycles(axes: Sequence[_Axis], samples: int, inputs: int, outputs: int, methods: Methods) -> float:
    points = math.prod(axis.points for axis in axes)
    cells = samples * points * math.prod(axis.tiles * axis.dilation for axis in axes)
    vectors_in, vectors_out = -(-inputs // methods.lanes), -(-outputs // methods.lanes)
    products, weights = cells * inputs * vectors_out / 2, points * inputs * outputs * 4 * _PER_BYTE
    if all(axis.tile == 1 for axis in axes):
        return max(products, weights) / (2 if "dot_bf16" in methods.dots else 1)
    return products + cells * (vectors_in + vectors_out) * _PER_VECTOR + weights * (3 if methods.training else 1)


class _Tiling:
    """At the points, data is [*points, sample, *(tile, phase), channel]."""

    def __init__(self, axes: Sequence[_Axis], samples: int, lanes: int) -> None:
        self.axes, self.samples, self.lanes = axes, samples, lanes
        self.points = named("point", [axis.points for axis in axes])
        self.tiles = {"sample": samples}
        for at, axis in enumerate(axes):
            self.tiles |= {f"tile{at}": axis.tiles, f"phase{at}": axis.dilation}

    def conv(self, x: Value, weights: Value) -> Value:
        """`x` is padded, and so is the result, to whole tiles."""
        data = self._at_points(x, "data")
        *_, panels, inputs, width = weights.shape
        space = Space({"point": data.shape[0], "tile": data.shape[1], "panel": panels, "out": width}, {"in": inputs})
        total = space.contract(
            space.view(data, "point", "tile", "in"), space.view(weights, "point", "panel", "in", "out")
        )

        kept = {"sample": self.samples}
        for at, axis in enumerate(self.axes):
            kept |= {f"tile{at}": axis.tiles, f"cell{at}": axis.tile, f"phase{at}": axis.dilation}
        space = Space(kept | {"out": panels * width}, self.points)
        total = _spaced(total).reshape(*self.points.values(), *self.tiles.values(), -1)
        y = space.mix(space.view(total, *self.points, *self.tiles, "out"), self._back("cell", "cells"), guarded=True)
        return y.reshape(self.samples, *(axis.length + axis.excess for axis in self.axes), -1)

    def correlate(self, x: Value, y: Value) -> Value:
        """The gradient of the weights, at the points."""
        data, errors = self._at_points(x, "data"), self._at_points(y, "cells")
        space = Space({"point": data.shape[0], "in": x.shape[-1], "out": y.shape[-1]}, {"tile": data.shape[1]})
        total = space.contract(space.view(data, "point", "tile", "in"), space.view(errors, "point", "tile", "out"))
        return total.reshape(*total.shape[:-1])

    def filters(self, total: Value) -> Value:
        channels = {"in": total.shape[1], "out": total.shape[2]}
        space = Space(named("tap", [axis.taps for axis in self.axes]) | channels, self.points)
        total = _spaced(total).reshape(*self.points.values(), *channels.values())
        return space.mix(space.view(total, *self.points, *channels), self._back("tap", "taps"), guarded=True)

    def _at_points(self, x: Value, transform: str) -> Value:
        """As [point, tile, channel]."""
        cells = named("cell", [axis.points if transform == "data" else axis.tile for axis in self.axes])
        space = Space(self.points | self.tiles | {"channel": x.shape[-1]}, cells)
        places: list[Index] = [
            {f"tile{at}": axis.tile * axis.dilation, f"cell{at}": axis.dilation, f"phase{at}": 1}
            for at, axis in enumerate(self.axes)
        ]
        mixed = space.mix(space.view(x, "sample", *places, "channel"), self._forth("cell", transform))
        return _spaced(mixed.reshape(math.prod(self.points.values()), -1, x.shape[-1]))

    def weights(self, filters: Value) -> Value:
        """As [point, panel, in, out], in panels as wide as a register tile, so that they need no more packing."""
        *size, inputs, outputs = filters.shape
        width = self.lanes * (4 if self.lanes == 16 else 2)
        width = outputs if outputs % width else width
        taps = named("tap", size)
        space = Space(self.points | {"panel": outputs // width, "in": inputs, "out": width}, taps)
        seen = space.view(Packed()(filters), *taps, "in", {"panel": width, "out": 1})
        return _spaced(space.mix(seen, self._forth("tap", "taps")).reshape(-1, outputs // width, inputs, width))

    def _matrices(self, transform: str) -> list[tuple[int, Array]]:
        return [(at, getattr(_transforms(axis), transform)) for at, axis in enumerate(self.axes) if axis.points > 1]

    def _forth(self, loop: str, transform: str) -> list[tuple[str, str, Matrix]]:
        return [(f"point{at}", f"{loop}{at}", _frozen(matrix)) for at, matrix in self._matrices(transform)]

    def _back(self, loop: str, transform: str) -> list[tuple[str, str, Matrix]]:
        return [(f"{loop}{at}", f"point{at}", _frozen(matrix.T)) for at, matrix in self._matrices(transform)]


def _spaced(x: Value) -> Value:
    """A transform touches all the points at once, so they must not lie at distances that share a set of the cache."""
    return x if x.type.nbytes // x.shape[0] % (4 * CACHE_LINE) else Packed(CACHE_LINE // x.dtype.itemsize)(x)


def _frozen(matrix: Array) -> Matrix:
    return tuple(map(tuple, matrix.tolist()))
