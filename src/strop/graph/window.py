"""Convolution, pooling and their adjoints. Data is [batch, *space, channels]; filters are [*taps, inputs, outputs]."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from strop.errors import ShapeError
from strop.graph.core import Gradients, Primitive, Value
from strop.graph.movement import reshape, stack, with_batch
from strop.graph.reduction import neutral
from strop.graph.types import Array, Shape, TensorType

Padding = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Window:
    """How a window slides over the spatial axes."""

    size: Shape
    strides: Shape
    dilations: Shape
    padding: Padding

    def __post_init__(self) -> None:
        ranks = {len(self.size), len(self.strides), len(self.dilations), len(self.padding)}
        if len(ranks) > 1 or min(self.size + self.strides + self.dilations, default=0) < 1:
            raise ShapeError(f"{self} needs a positive size, stride and dilation, and a padding, for each axis.")
        if min(map(min, self.padding)) < 0:
            raise ShapeError(f"{self} has negative padding.")

    def slide(self, data: Shape, channels: int) -> Shape:
        """The shape of the result over `data`."""
        if len(data) != len(self.size) + 2:
            raise ShapeError(f"A window of {list(self.size)} cannot slide over the shape {list(data)}.")
        axes = zip(data[1:-1], self.size, self.strides, self.dilations, self.padding, strict=True)
        space = [(n + sum(pads) - (k - 1) * dilation - 1) // stride + 1 for n, k, stride, dilation, pads in axes]
        if min(space) < 1:
            raise ShapeError(f"A window of {list(self.size)} does not fit into {list(data[1:-1])}.")
        return (data[0], *space, channels)

    def padded(self, x: Array, fill: Any = 0) -> Array:
        return np.pad(x, ((0, 0), *self.padding, (0, 0)), constant_values=fill)

    def unpadded(self, x: Array) -> Array:
        return x[:, *(slice(low, n - high) for n, (low, high) in zip(x.shape[1:-1], self.padding, strict=True))]

    def taps(self, padded: Array, result: Shape) -> Iterator[tuple[Shape, Array]]:
        """For each cell of the window, a view of what that cell sees from every position."""
        for tap in np.ndindex(self.size):
            axes = zip(tap, result[1:-1], self.strides, self.dilations, strict=True)
            yield tap, padded[:, *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, n, s, d in axes)]


class Sliding(Primitive):
    """The first `data` operands hold samples along axis 0, so a batch of batches is one longer batch."""

    data = 1

    def batch(self, size: int, batched: Sequence[bool], *inputs: Value) -> Value:
        if any(batched[self.data :]):
            return stack([self(*(x[i] for x in with_batch(size, batched, inputs))) for i in range(size)])
        merged = [reshape(x, (-1, *x.shape[2:])) for x in with_batch(size, batched[: self.data], inputs[: self.data])]
        result = self(*merged, *inputs[self.data :])
        return reshape(result, (size, -1, *result.shape[1:]))

    def carry_axis(self, operand: int, axis: int, types: Sequence[TensorType]) -> int | None:
        return 0 if operand < self.data and axis == 0 else None


def _grouped(x: Array, groups: int) -> Array:
    """[..., channels] as [groups, everything else, channels of one group]."""
    return x.reshape(-1, groups, x.shape[-1] // groups).swapaxes(0, 1)


@dataclass(frozen=True)
class Conv(Sliding):
    window: Window
    groups: int = 1

    def infer(self, x: TensorType, filters: TensorType) -> TensorType:
        result = x.with_shape(self.window.slide(x.shape, filters.shape[-1]))
        fits = filters.shape[:-2] == self.window.size and filters.shape[-2] * self.groups == x.shape[-1]
        if not fits or x.dtype != filters.dtype or filters.size == 0 or filters.shape[-1] % self.groups:
            raise ShapeError(
                f"Cannot convolve {x} (channels last) with the filters {filters} in {self.groups} group(s)."
            )
        return result

    def evaluate(self, x: Array, filters: Array) -> Array:
        shape = self.window.slide(x.shape, filters.shape[-1])
        taps = self.window.taps(self.window.padded(x), shape)
        total = sum(_grouped(seen, self.groups) @ _grouped(filters[tap], self.groups) for tap, seen in taps)
        return np.swapaxes(total, 0, 1).reshape(shape)

    def gradient(self, upstream: Value, result: Value, x: Value, filters: Value) -> Gradients:
        return (
            ConvTranspose(self.window, self.groups, x.shape[1:-1])(upstream, filters),
            ConvFilterGradient(self.window, self.groups)(x, upstream),
        )


@dataclass(frozen=True)
class ConvTranspose(Sliding):
    """The adjoint of Conv in its data: from that Conv's result and filters back to data of the size `space`."""

    window: Window
    groups: int
    space: Shape

    def infer(self, y: TensorType, filters: TensorType) -> TensorType:
        x = y.with_shape((y.shape[0], *self.space, filters.shape[-2] * self.groups))
        if Conv(self.window, self.groups).infer(x, filters) != y:
            raise ShapeError(f"No convolution of {x} with the filters {filters} gives {y}.")
        return x

    def evaluate(self, y: Array, filters: Array) -> Array:
        x = self.window.padded(np.zeros((len(y), *self.space, filters.shape[-2] * self.groups), y.dtype))
        for tap, seen in self.window.taps(x, y.shape):
            share = _grouped(y, self.groups) @ _grouped(filters[tap], self.groups).mT
            seen += share.swapaxes(0, 1).reshape(seen.shape)
        return self.window.unpadded(x)

    def gradient(self, upstream: Value, result: Value, y: Value, filters: Value) -> Gradients:
        return Conv(self.window, self.groups)(upstream, filters), ConvFilterGradient(self.window, self.groups)(
            upstream, y
        )


@dataclass(frozen=True)
class ConvFilterGradient(Sliding):
    """The adjoint of Conv in its filters: from that Conv's data and result."""

    window: Window
    groups: int
    data = 0

    def infer(self, x: TensorType, y: TensorType) -> TensorType:
        return x.with_shape((*self.window.size, x.shape[-1] // self.groups, y.shape[-1]))

    def evaluate(self, x: Array, y: Array) -> Array:
        taps = self.window.taps(self.window.padded(x), y.shape)
        filters = [(_grouped(seen, self.groups).mT @ _grouped(y, self.groups)).swapaxes(0, 1) for _, seen in taps]
        return np.reshape(filters, (*self.window.size, -1, y.shape[-1]))

    def gradient(self, upstream: Value, result: Value, x: Value, y: Value) -> Gradients:
        back = ConvTranspose(self.window, self.groups, x.shape[1:-1])
        return back(y, upstream), Conv(self.window, self.groups)(x, upstream)


@dataclass(frozen=True)
class Pool(Sliding):
    """The sum or the maximum of each window. Padding takes no part."""

    combine: Literal["add", "maximum"]
    window: Window

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(self.window.slide(x.shape, x.shape[-1]))

    def evaluate(self, x: Array) -> Array:
        padded = self.window.padded(x, neutral(self.combine, x.dtype))
        seen = np.array([each for _, each in self.window.taps(padded, self.window.slide(x.shape, x.shape[-1]))])
        return np.asarray(seen.sum(0, x.dtype) if self.combine == "add" else seen.max(0))

    def gradient(self, upstream: Value, result: Value, x: Value) -> Gradients:
        return (Unpool(self)(upstream, result, x),)


@dataclass(frozen=True)
class Unpool(Sliding):
    """The adjoint of `pool` at `x`, where it gave `y`. Of equal maxima the first gets all, as in PyTorch."""

    pool: Pool
    data = 3

    def infer(self, upstream: TensorType, y: TensorType, x: TensorType) -> TensorType:
        return x

    def evaluate(self, upstream: Array, y: Array, x: Array) -> Array:
        window = self.pool.window
        result = window.padded(np.zeros_like(x))
        unclaimed = np.ones(y.shape, bool)
        candidates = window.taps(window.padded(x, -np.inf), y.shape)
        for (_, target), (_, seen) in zip(window.taps(result, y.shape), candidates, strict=True):
            if self.pool.combine == "add":
                target += upstream
            else:
                target += np.where(unclaimed & (seen == y), upstream, 0)
                unclaimed &= seen != y
        return window.unpadded(result)


def sliding_window(
    size: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    padding: Sequence[tuple[int, int]] | None = None,
) -> Window:
    """A window; by default it moves one cell at a time, with no dilation and no padding."""
    ones = [1] * len(size)
    pads = tuple((int(low), int(high)) for low, high in padding or [(0, 0)] * len(size))
    return Window(tuple(map(int, size)), tuple(map(int, strides or ones)), tuple(map(int, dilations or ones)), pads)


def conv(x: Value, filters: Value, window: Window | None = None, groups: int = 1) -> Value:
    return Conv(window or sliding_window(filters.shape[:-2]), groups)(x, filters)


def conv_transpose(y: Value, filters: Value, window: Window, space: Sequence[int], groups: int = 1) -> Value:
    """Filters are those of the forward convolution: [*taps, result channels of one group, channels of y]."""
    return ConvTranspose(window, groups, tuple(space))(y, filters)


def max_pool(x: Value, window: Window) -> Value:
    return Pool("maximum", window)(x)


def sum_pool(x: Value, window: Window) -> Value:
    return Pool("add", window)(x)


def average_pool(x: Value, window: Window) -> Value:
    """Padding is left out of the divisor."""
    if not any(map(any, window.padding)):
        return sum_pool(x, window) / math.prod(window.size)
    return sum_pool(x, window) / Pool("add", window).evaluate(np.ones((1, *x.shape[1:-1], 1), x.dtype))
