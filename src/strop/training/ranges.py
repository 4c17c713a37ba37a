"""Widening the grids of a quantised model's activations as training makes them outgrow their ranges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from strop.compiler.backend import Backend, Cost, Executable, Program
from strop.formats.quantized import Grid, Quantization
from strop.graph import ops
from strop.graph.core import Graph, Input, Value, Values, Variable
from strop.graph.quantization import FakeQuantize
from strop.graph.scan import Results
from strop.graph.types import Array
from strop.runtime.batch import Batch
from strop.runtime.cache import building
from strop.runtime.network import Network

# A look costs one forward pass, so about 2% of the steps between two looks. While grids are growing, each step has one.
STEPS_BETWEEN_LOOKS = 16
# A file's own range leaves a few values outside. And a network may lean on its clipping, so it gets time to adapt.
TOLERATED, MOST_GROWTH = 1.1, 1.5


def watching_ranges(
    step: Executable, network: Network, batch: Batch, trained: Sequence[Variable], steps_done: Callable[[], int]
) -> Executable:
    """`step`, which takes the batch's inputs first, now and then followed by a look at a quantised model's ranges."""
    quantization = network.file.quantization
    if quantization is None:
        return step
    return _Watched(step, cache(lambda: RangeWatch(quantization, batch, trained, network.backend)), steps_done)


@dataclass
class _Watched(Executable):
    step: Executable
    watch: Callable[[], RangeWatch]
    steps_done: Callable[[], int]
    growing: bool = False

    def __call__(self, *arrays: Array) -> list[Array]:
        results = self.step(*arrays)
        if (self.growing or self.steps_done() % STEPS_BETWEEN_LOOKS == 0) and np.isfinite(results[0]).all():
            with building:
                self.growing = self.watch().look(arrays)
        return results

    def profile(self, *inputs: Array, runs: int = 10) -> list[Cost]:
        return self.step.profile(*inputs, runs=runs)


class RangeWatch:
    """Measures one batch's activations. Those that no trained weight affects keep their grids, and so their bytes."""

    def __init__(self, quantization: Quantization, batch: Batch, trained: Sequence[Variable], backend: Backend) -> None:
        self._quantization, self._trained, self._inputs = quantization, trained, len(batch.types)
        self._grids = list(self._demands(batch.example.outputs))
        if self._grids:
            inputs = [Input(each)() for each in batch.types]
            demands = batch.map(self._piece, inputs, (), next(iter(batch.splits(backend.threads)))).stacked[0]
            self._program = backend.compile(Program(Graph(inputs, [ops.max(demands, 0)])))

    def look(self, arrays: Sequence[Array]) -> bool:
        """Widen the grids that these inputs outgrow, and say whether there were any."""
        demands = self._program(*arrays[: self._inputs])[0] if self._grids else ()
        ratios = {grid: demand / grid.scale for grid, demand in zip(self._grids, demands, strict=True)}
        outgrown = [grid for grid, ratio in ratios.items() if TOLERATED < ratio < np.inf]
        for grid in outgrown:
            self._quantization.widen(grid, min(ratios[grid], MOST_GROWTH))
        return bool(outgrown)

    def _piece(self, outputs: Values, _: Sequence[Value]) -> Results[Value]:
        demands = self._demands(outputs)
        row = ops.stack([ops.max(ops.stack(demands[grid])) for grid in self._grids])
        return Results(stacked=[ops.broadcast_to(row, (outputs[0].shape[0], row.size))])

    def _demands(self, outputs: Values) -> dict[Grid, list[Value]]:
        """For each grid that may move, the scales that its tensors call for."""
        graph = Graph([], outputs)
        movable = {grid.live_scale: grid for grid in self._quantization.activations if grid.movable}
        affected = graph.downstream(each.value for each in self._trained)
        demands: dict[Grid, list[Value]] = {}
        for node in graph.nodes:
            fake = node.primitive
            if not isinstance(fake, FakeQuantize) or not fake.saturates or node.inputs[0] not in affected:
                continue
            x, scale, zero = node.inputs
            for grid in filter(None, map(movable.get, [] if zero.scalar is None else Graph([], [scale]).variables)):
                # With no room below zero, the grid is a ReLU.
                sides = [(ops.max, fake.high - zero.scalar), (ops.min, fake.low - zero.scalar)]
                demands.setdefault(grid, []).extend(end(x) / room for end, room in sides if room)
        return demands
