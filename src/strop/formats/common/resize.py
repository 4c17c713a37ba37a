"""Resizing one axis, given where each new cell lies among the old ones."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from strop.formats import limits
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.types import INT64, Array, replace_axis

_MOST_TAPS = 32  # a wider filter is one matrix product instead of a lookup for each tap

Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def pick_nearest(x: Value, axis: int, sources: Array, rounding: Rounding) -> Value:
    nudge = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    to_whole = np.ceil if rounding in ("ceil", "round_prefer_floor") else np.floor
    old, new = x.shape[axis], len(sources)
    picks = to_whole(sources + nudge).clip(0, old - 1).astype(INT64)
    if np.array_equal(picks, np.arange(old).repeat(new // old)):  # plain repetition needs no lookup
        spaced = ops.expand_dims(x, axis + 1)
        repeated = ops.broadcast_to(spaced, replace_axis(spaced.shape, axis + 1, new // old))
        return ops.reshape(repeated, replace_axis(x.shape, axis, new))
    return ops.take(x, ops.constant(picks), axis)


@dataclass(frozen=True)
class Filter:
    """How much each old cell near a position counts."""

    cubic: float | None  # the coefficient of Keys' cubic; None for linear interpolation
    antialias: bool
    exclude_outside: bool

    def weigh(self, distance: Array) -> Array:
        if self.cubic is None:
            return np.where(distance < 1, 1 - distance, 0)
        near = ((self.cubic + 2) * distance - (self.cubic + 3)) * distance**2 + 1
        far = self.cubic * (((distance - 5) * distance + 8) * distance - 4)
        return np.where(distance <= 1, near, np.where(distance < 2, far, 0))

    def apply(self, x: Value, axis: int, sources: Array, scale: float) -> Value:
        stretch = min(scale, 1) if self.antialias else 1
        reach = math.ceil((1 if self.cubic is None else 2) / stretch)
        limits.require_table_size(2 * reach, len(sources))
        taps = np.floor(sources).astype(INT64) + np.arange(1 - reach, reach + 1)[:, None]
        weights = self.weigh(np.abs(taps - sources) * stretch)
        inside = taps.clip(0, x.shape[axis] - 1)
        if self.exclude_outside:
            weights *= inside == taps
        weights = weights / weights.sum(0)
        if len(taps) > _MOST_TAPS:
            limits.require_table_size(x.shape[axis], len(sources))
            matrix = np.zeros((x.shape[axis], len(sources)), x.dtype)
            np.add.at(matrix, (inside, np.arange(len(sources))), weights)
            return ops.moveaxis(ops.moveaxis(x, axis, -1) @ matrix, -1, axis)
        weights = weights.reshape(*taps.shape, *[1] * (x.ndim - axis - 1))
        used = [(picks, share) for picks, share in zip(inside, weights, strict=True) if share.any()]
        terms = [ops.multiply(ops.take(x, ops.constant(picks), axis), share) for picks, share in used]
        return functools.reduce(ops.add, terms)
