"""A batch through a model that behaves otherwise in training: it draws random numbers, or keeps statistics."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from strop.compiler.pieces import Split
from strop.errors import ShapeError
from strop.formats.base import Live
from strop.graph import noise, ops
from strop.graph.core import Graph, Value, Values, Variable
from strop.graph.scan import Results
from strop.runtime.batch import Batch, FreeBatch
from strop.system.lazy import cached_property


@dataclass(frozen=True)
class LiveBatch(Batch):
    """Its importer gives `live.graph`. Each sample's random key travels with it, so masks do not depend on a split."""

    live: Live
    first: int = 0  # where it starts, if it is a share of a larger batch

    @cached_property
    def _whole(self) -> FreeBatch:
        """With the graph's further inputs as inputs like the others."""
        types = tuple(x.type for x in self.importer(self.types).inputs)
        return FreeBatch(lambda given: self.importer(given[: len(self.types)]), types, self.samples, (0,) * len(types))

    @property
    def independent(self) -> bool:
        return self._whole.independent

    @property
    def updated(self) -> tuple[Variable, ...]:
        return *self.live.updated, self.live.step

    def forward(self, samples: int) -> Graph:
        return self._whole.forward(samples)

    def map(
        self,
        function: Callable[[Values, Sequence[Value]], Results[Value]],
        inputs: Sequence[Value],
        extras: Sequence[Value],
        split: Split,
    ) -> Results[Value]:
        """`extras` are the targets. What is carried is the new contents of `updated`."""

        def piece(outputs: Values, targets: Sequence[Value]) -> Results[Value]:
            cut = len(outputs) - len(self.live.updated)
            return function(outputs[:cut], targets)._replace(carried=outputs[cut:])

        step, shapes = self.live.step.value, [each.shape for each in self._whole.types[len(inputs) + 1 :]]
        labels = [_one_hot(extras[at], shape) for at, shape in zip(self.live.labelled, shapes, strict=True)]
        keys = noise.sample_keys(step[:1] + noise.scramble(step[1:]), self.first + self.samples)[self.first :]
        results = self._whole.map(piece, [*inputs, keys, *labels], extras, split)
        return results._replace(carried=[*results.carried, step + ops.constant(np.array([1, 0], noise.KEY))])


def _one_hot(target: Value, shape: Sequence[int]) -> Value:
    rows = ops.full(shape, 0)
    if target.size == rows.size:
        return target.reshape(*shape).astype(rows.dtype)
    if target.size != math.prod(shape[:-1]):
        raise ShapeError(f"Each sample's target has the shape {list(target.shape[1:])}, not {list(shape[1:])}.")
    return ops.equal(target.reshape(*shape[:-1], 1), ops.positions(rows, -1, target.dtype)).astype(rows.dtype)
