"""A streaming model's state, which lasts from one call to the next."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from strop.errors import ShapeError
from strop.formats.base import ContentsNeeded, ModelFile, TensorInfo
from strop.graph.core import Graph, Input
from strop.graph.types import Array, Shape, TensorType, replace_axis
from strop.runtime.batch import VectorizedBatch
from strop.runtime.cache import Cache
from strop.runtime.network import PROGRAMS_KEPT, Network
from strop.runtime.tensors import TensorsInfo
from strop.system.forks import ForkSafeLock


class Streams:
    """Runs a network with its state. Each sample of a batch is a stream of its own, and calls take turns."""

    def __init__(self, network: Network, first: dict[str, Array]) -> None:
        self._network, self._first = network, first
        self._steps: Cache[tuple[Network, int]] = Cache(PROGRAMS_KEPT)
        self._rows: list[Array] = []  # each part of the state, with a row for each stream
        self._last = network  # the step that made them
        self._turn = ForkSafeLock()

    def reset(self) -> None:
        with self._turn:
            self._rows = []

    def attempt(self, inputs: tuple[object, ...]) -> list[Array] | None:
        with self._turn:
            results = self._last.attempt((*inputs, *self._rows)) if self._rows else None
            return results and self._keep_state(self._last, results)

    def _keep_state(self, step: Network, results: list[Array]) -> list[Array]:
        cut = -len(self._first)
        self._last, self._rows = step, results[cut:]
        return results[:cut]

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        shapes = tuple([array.shape for array in arrays])
        step, streams = self._steps.get(shapes, self.plan, shapes)
        with self._turn:
            rows = self._rows or [np.tile(each.ravel(), (streams, 1)) for each in self._first.values()]
            if len(rows[0]) != streams:
                raise ShapeError(
                    f"{self._network.file.path} holds the state of {len(rows[0])} stream(s), but got {streams}.",
                    remedy="Call model.reset_state() first, or load the model with stateful=False.",
                )
            return self._keep_state(step, step.run([*arrays, *rows]))

    def prepare(self, shapes: Sequence[Shape]) -> TensorsInfo:
        step, streams = self._steps.get(tuple(shapes), self.plan, tuple(shapes))
        rows = [(streams, each.size) for each in self._first.values()]
        return TensorsInfo(step.prepare([*shapes, *rows])[: -len(rows)])

    def plan(self, shapes: Sequence[Shape]) -> tuple[Network, int]:
        """The network that takes one step on inputs of these shapes, and how many streams they are."""
        network = self._network
        found = network.sample_axes(shapes)
        one_at_a_time = found.declared == 1
        with suppress(ContentsNeeded):
            one_at_a_time = isinstance(network.batch(shapes), VectorizedBatch)
        if one_at_a_time:
            pairs = zip(shapes, found.axes, strict=True)
            shapes = [shape if axis is None else replace_axis(shape, axis, 1) for shape, axis in pairs]
        return Network(_Step(network.file, shapes, self._first), network.backend), found.samples if one_at_a_time else 1


class _Step(ModelFile):
    """A file with its state as further inputs and outputs, each one row. It is then batched like any other."""

    def __init__(self, file: ModelFile, shapes: Sequence[Shape], first: dict[str, Array]) -> None:
        self._file, self._first = file, first
        self.path, self.weights, self.quantization = file.path, file.weights, file.quantization
        rows = [TensorInfo(f"state {name}", each.dtype, (1, each.size)) for name, each in first.items()]
        self.inputs = [*(info._replace(shape=shape) for info, shape in zip(file.inputs, shapes, strict=True)), *rows]
        self.outputs = [*file.outputs, *rows]

    def graph(self, types: Sequence[TensorType]) -> Graph:
        inputs = [Input(each, info.name)() for each, info in zip(types, self.inputs, strict=True)]
        cut = len(self._file.inputs)
        state = {name: row.reshape(*x.shape) for (name, x), row in zip(self._first.items(), inputs[cut:], strict=True)}
        outputs, new = self._file.step(inputs[:cut], state)
        for name, old in state.items():
            if (new[name].dtype, new[name].size) != (old.dtype, old.size):
                raise ShapeError(
                    f"{self.path} changes its state {name!r} from {old.type} to {new[name].type}.",
                    remedy="Give inputs of the declared shape, or load the model with stateful=False.",
                )
        return Graph(inputs, [*outputs, *(new[name].reshape(1, old.size) for name, old in state.items())])

    def replace_head(
        self, classes: int, labels: list[str] | None, types: Sequence[TensorType], keep: bool = False
    ) -> None:
        self._file.replace_head(classes, labels, types[: len(self._file.inputs)], keep)

    def save(self, path: Path) -> None:
        self._file.save(path)
