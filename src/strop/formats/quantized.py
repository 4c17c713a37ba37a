"""The quantised tensors of a file, whatever its format, and how they follow their float master weights.

Running reads the stored integers. Training reads and updates the masters, and may widen the grids of activations.
`Quantization.settle` then brings the integers up to date, before anything runs or saves them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from strop.errors import StropError
from strop.graph import ops
from strop.graph.core import Graph, Value, Variable, changed, trace
from strop.graph.quantization import Dequantize, FakeQuantize, Quantize
from strop.graph.types import FLOAT32, FLOAT64, Array, DType, TensorType, type_of

# A bias may take this share of its type's range; the rest is for the products that are added to it.
BIAS_ROOM = 0.75


@dataclass(eq=False)
class Grid:
    """The real values that a tensor can hold. `scale` and `zero` broadcast against it.

    Tensors that must keep equal scales share one grid.
    """

    dtype: DType
    scale: Array
    zero: Array
    low: int
    high: int
    movable: bool = False
    ties_away: bool = False

    @classmethod
    def of(cls, dtype: Any, scale: Any, zero: Any = 0, *, bits: int | None = None, ties_away: bool = False) -> Grid:
        """The grid with every code of `dtype`, or of a narrower type that is held in it."""
        limits, scale = np.iinfo(dtype), np.array(scale, FLOAT32)
        if not (np.isfinite(scale).all() and (scale >= 0).all()):
            raise StropError("Its quantisation has a scale that is negative or not finite.")
        spare = limits.bits - (bits or limits.bits)
        zero = np.broadcast_to(np.asarray(zero, np.int64), scale.shape)
        return cls(np.dtype(dtype), scale, zero, limits.min >> spare, limits.max >> spare, ties_away=ties_away)

    @property
    def is_relu6(self) -> bool:
        """Quantisers drop a ReLU6 and leave its work to a range that ends at 6, which therefore has to stay."""
        return bool((self.zero == self.low).all() and np.allclose(self.scale * (self.high - self.low), 6, rtol=0.01))

    @property
    def is_symmetric(self) -> bool:
        return bool((abs(self.zero - (self.low + self.high) / 2) <= 0.5).all())

    @cached_property
    def live_scale(self) -> Variable:
        """The scale as training programs read it, so that widening compiles nothing."""
        return Variable("scale", self.scale.copy())

    def widen(self, factor: float) -> None:
        self.scale = np.array(self.scale * factor, FLOAT32)
        self.live_scale.assign(self.scale)

    def operands(self, live: bool = False) -> tuple[Value, Value]:
        scale = ops.stop_gradient(self.live_scale.value) if live and self.movable else ops.constant(self.scale)
        return scale, ops.constant(self.zero, FLOAT32)

    def quantize(self, x: Value) -> Value:
        return Quantize(self.dtype, self.low, self.high, self.ties_away)(x, *self.operands())

    def dequantize(self, codes: Value) -> Value:
        return Dequantize()(codes, *self.operands())

    def snap(self, x: Value) -> Value:
        return FakeQuantize(self.low, self.high)(x, *self.operands(live=True))

    def encode(self, real: Array) -> Array:
        """`quantize`, for an array. Codes past 2**24 need the wider arithmetic."""
        with np.errstate(all="ignore"):
            steps = real.astype(FLOAT32 if self.dtype.itemsize < 4 else FLOAT64) / self.scale
            steps = np.trunc(steps.astype(FLOAT64) + np.copysign(0.5, steps)) if self.ties_away else np.rint(steps)
            return np.asarray(np.clip(np.nan_to_num(steps) + self.zero, self.low, self.high), self.dtype, order="C")

    def decode(self, codes: Array) -> Array:
        return np.asarray((codes - self.zero).astype(FLOAT32) * self.scale)

    def covering(self, least: Value, most: Value) -> tuple[Value, Value]:
        """The finest scale and zero point that reach from `least` to `most`. A symmetric grid stays symmetric."""
        least, most = ops.minimum(least, 0), ops.maximum(most, 0)
        if self.is_symmetric:
            zero = ops.constant(self.zero, FLOAT32)
            return ops.maximum(most / (self.high - zero), least / (self.low - zero)), zero
        scale = (most - least) / (self.high - self.low)
        return scale, ops.round(self.low - least / ops.where(scale > 0, scale, 1))

    def extremes(self, x: Value) -> tuple[Value, Value]:
        """The least and the greatest of the elements that share each scale."""
        lengths = (1,) * (x.ndim - self.scale.ndim) + self.scale.shape
        axes = [axis for axis, n in enumerate(lengths) if n == 1]
        return ops.min(x, axes).reshape(*self.scale.shape), ops.max(x, axes).reshape(*self.scale.shape)

    def fitted(self, real: Array) -> Grid:
        """A grid of this kind that `real` just fills."""
        scale, zero = _evaluate(lambda x: self.covering(*self.extremes(x)), real.astype(FLOAT32))
        return self.moved(np.where(scale > 0, scale, scale.max() or 1), zero)

    def moved(self, scale: Array, zero: Array) -> Grid:
        return dataclasses.replace(self, scale=np.array(scale, FLOAT32), zero=np.array(zero, np.int64))


def scale_for_bias(bias: Array, source: Grid, high: int) -> Array:
    """The least scale of a layer's weights at which its bias, with codes up to `high`, still fits."""
    return np.asarray(abs(bias) / (source.scale * high * BIAS_ROOM))


def _evaluate(function: Callable[[Value], Sequence[Value]], array: Array) -> list[Array]:
    return trace(function, [type_of(array)]).evaluate(array)


class _Master(Variable):
    """Real values that take no memory until someone trains or reads them."""

    def __init__(self, name: str, codes: Variable, grid: Grid) -> None:
        self.name, self._codes, self._grid = name, codes, grid
        self._placed = False
        self.version, self.fetch = 0, None
        self.value = self()

    @cached_property
    def _array(self) -> Array:  # type: ignore[override]
        return self._grid.decode(self._codes.evaluate())

    def infer(self) -> TensorType:
        return TensorType(FLOAT32, self._codes.value.shape)


class QuantizedWeight:
    """A stored tensor of integers, and its float master."""

    def __init__(self, name: str, codes: Array, grid: Grid) -> None:
        if grid.dtype == np.int8 and grid.low == -128 and not grid.zero.any() and codes.size:
            # Kernels rely on weights that avoid -128, and some on weights of 7 bits. What the file avoids stays unused.
            reach = max(-int(codes.min()), int(codes.max()))
            limit = reach if reach in (63, 64) else 127
            grid = grid if reach == 128 else dataclasses.replace(grid, low=-limit, high=limit)
        self.codes = Variable(name, codes)
        self.master: Variable = _Master(name, self.codes, grid)
        self.grid = self.stored_grid = grid
        self.layer: tuple[Grid, QuantizedWeight] | None = None  # for a bias: its layer's input and weights
        self.changed = False
        self._settled = 0  # the master's version when the codes were made

    @cached_property
    def _stored_need(self) -> Array:
        return self.stored_grid.fitted(self.stored_grid.decode(self.codes.evaluate())).scale

    def _following(self, master: Value) -> tuple[Value, Value]:
        """The file's scale and zero point, but in channels that have outgrown them or shrunk by half."""
        grid = self.stored_grid
        scale, zero = grid.operands()
        if not grid.movable or self.layer:
            return scale, zero
        least, most = grid.extremes(ops.stop_gradient(master))
        new_scale, new_zero = grid.covering(least, most)
        outgrown = (least < (grid.low - 0.5 - zero) * scale) | (most > (grid.high + 0.5 - zero) * scale)
        moves = (outgrown | (new_scale * 2 < self._stored_need)) & (new_scale > np.finfo(FLOAT32).tiny)
        return ops.where(moves, new_scale, scale), ops.where(moves, new_zero, zero)

    def training_operands(self) -> tuple[Value, Value, Value]:
        """The master, and the scale and zero point that it would be saved with."""
        return self.master.value, *self._following(self.master.value)

    def real(self) -> Value:
        """What training reads. A bias's steps are far too fine to matter."""
        if self.grid.dtype.itemsize >= 4:
            return self.master.value
        return FakeQuantize(self.grid.low, self.grid.high, saturates=False)(*self.training_operands())

    @property
    def stale(self) -> bool:
        return self.master.version != self._settled

    def wanted_grid(self) -> Grid:
        if not self.stale or self.layer:
            return self.grid
        return self.stored_grid.moved(*_evaluate(self._following, self.master.evaluate()))

    def store(self, grid: Grid) -> bool:
        """Make the codes follow the master onto `grid`. Returns whether that is another grid than before."""
        moved = not (np.array_equal(grid.scale, self.grid.scale) and np.array_equal(grid.zero, self.grid.zero))
        if moved or self.stale:
            _ = self._stored_need  # it is measured from the file's own codes
            real, old = self.master.evaluate(), self.codes.evaluate()
            if not np.isfinite(real).all():
                raise StropError(f"The quantised weight {self.master.name!r} cannot hold NaN or infinity.")
            # A float32 cannot tell large int32 codes apart, so those that still match are left alone.
            codes = np.where(grid.decode(old) == real, old, grid.encode(real))
            self.changed |= moved or not np.array_equal(codes, old)
            self.codes.assign(codes)
            self.grid, self._settled = grid, self.master.version
        return moved


@dataclass
class Quantization:
    """All that is quantised in one file."""

    weights: dict[str, QuantizedWeight] = field(default_factory=dict)
    activations: list[Grid] = field(default_factory=list)
    inputs: dict[int, Grid] = field(default_factory=dict)  # by position, for those that are integers
    outputs: dict[int, Grid] = field(default_factory=dict)
    revision: int = 0  # grows whenever a scale moves, which outdates the graphs that run on integers
    _seen: int = 0
    _input_scales: dict[QuantizedWeight, Array] = field(default_factory=dict)
    _widened: bool = False

    @staticmethod
    def joined(parts: Sequence[Quantization]) -> Quantization:
        """The tensors of several files as one model's. Settle only the whole from then on."""
        whole = Quantization()
        for part in parts:
            whole.weights |= part.weights
            whole.activations += part.activations
            whole._input_scales |= part._input_scales
        return whole

    def tie_bias(self, bias: QuantizedWeight, source: Grid, weight: QuantizedWeight) -> None:
        """Kernels add a bias straight to the sum of products, so its scale has to stay the product of theirs."""
        if bias.layer is None and weight.grid.scale.size in (1, bias.grid.scale.size):
            bias.layer = source, weight
            self._input_scales[bias] = source.scale
        elif bias.layer != (source, weight):  # no one scale could follow both layers
            for grid, other in filter(None, [bias.layer, (source, weight)]):
                grid.movable = other.stored_grid.movable = False

    def with_real_outputs(self, graph: Graph) -> Graph:
        """`graph` with those of its outputs that are codes dequantised."""
        pairs = ((y, self.outputs.get(at)) for at, y in enumerate(graph.outputs))
        return Graph(graph.inputs, [grid.dequantize(y) if grid else y for y, grid in pairs])

    def quantize_fresh(self, fresh: Mapping[str, Array]) -> dict[str, tuple[Array, Grid]]:
        """Codes and grids for the new real values of a head, which may have another number of channels."""
        grids: dict[QuantizedWeight, Grid] = {}
        results = {}
        weights = [self.weights[name] for name in fresh if name in self.weights]
        for weight in sorted(weights, key=lambda each: each.layer is not None):
            real, old = fresh[weight.master.name], weight.grid
            shape = [m if n > 1 else 1 for n, m in zip(old.scale.shape[::-1], real.shape[::-1], strict=False)][::-1]
            grid = old.moved(np.resize(old.scale, shape), np.resize(old.zero, shape))
            if weight.layer:
                source, layer = weight.layer
                grid = grid.moved(
                    source.scale * grids.get(layer, layer.grid).scale.squeeze() * np.ones(shape), grid.zero
                )
            elif weight.stored_grid.movable:
                grid = grid.fitted(real)
            grids[weight] = grid
            results[weight.master.name] = grid.encode(real), grid
        return results

    def scatter(self, trained: Collection[Variable]) -> None:
        """Spread untouched masters over the values that round to their codes, as the weights lay before quantising.

        From the middle of their steps they all cross at the same moment: the model stands still, then overshoots.
        """
        for weight in self.weights.values():
            master, grid = weight.master, weight.grid
            if master in trained and not master.version and grid.dtype.itemsize < 4:
                offsets = np.random.default_rng(0).random(master.value.shape, np.float32) - 0.5
                # No code changes, so nothing that was derived from the master is outdated and its version stays.
                master.evaluate()[...] = grid.decode(weight.codes.evaluate()) + 0.98 * offsets * grid.scale

    def widen(self, grid: Grid, factor: float) -> None:
        grid.widen(factor)
        self._widened = True
        changed([])  # running programs must look again

    @property
    def _versions(self) -> int:
        return sum([each.master.version for each in self.weights.values()])

    @property
    def stale(self) -> bool:
        return self._widened or self._versions != self._seen

    def settle(self) -> None:
        """Bring every stored integer and scale up to date with the masters."""
        if not self.stale:
            return
        versions = self._versions
        grids = {each: each.wanted_grid() for each in self.weights.values()}
        for bias in self._input_scales:
            self._follow_layer(bias, grids)
        self.revision += self._widened
        for weight, grid in grids.items():
            self.revision += weight.store(grid)
        self._seen, self._widened = versions, False

    def _follow_layer(self, bias: QuantizedWeight, grids: dict[QuantizedWeight, Grid]) -> None:
        assert bias.layer is not None
        source, weight = bias.layer
        stored, grid = bias.stored_grid, grids[weight]
        if not (bias.stale or weight.stale or bias.changed or source.scale != self._input_scales[bias]):
            return
        if weight.stored_grid.movable:  # a channel whose weights are nearly zero must still hold its bias
            least = scale_for_bias(bias.master.evaluate(), source, stored.high)
            least = least.reshape(grid.scale.shape) if least.size == grid.scale.size else least.max()
            grids[weight] = grid = grid.moved(np.maximum(grid.scale, least), grid.zero)
        product = (source.scale * grid.scale).ravel()
        same = product == (self._input_scales[bias] * weight.stored_grid.scale).ravel()
        scale = np.where(same, stored.scale.ravel(), product)
        grids[bias] = stored.moved(scale.reshape(stored.scale.shape), stored.zero)
