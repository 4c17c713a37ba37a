"""One version of a model, as the protocols see it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from strop.compiler.backend import Backend
from strop.errors import ShapeError, StropError
from strop.formats.base import ContentsNeeded, ModelFile
from strop.graph.types import Array, Shape
from strop.runtime.cache import building
from strop.runtime.model import Model
from strop.runtime.network import Network
from strop.runtime.tensors import TensorsInfo
from strop.serving.limits import Limits, Rationed
from strop.serving.runner import Runner, Workers
from strop.serving.sequences import Place, Sequences, StepKey
from strop.serving.statistics import Statistics

T = TypeVar("T")
Answer: TypeAlias = list[Array] | Future[list[Array]]

SHAPES_WARMED = 4


def awaited(answer: T | Future[T]) -> T:
    return answer.result() if isinstance(answer, Future) else answer


class Endpoint(ABC):
    """Anything that a registry can hold. It sets the name and the version."""

    name = version = ""
    platform = "strop"
    labels: Sequence[str] | None = None
    takes_batches = False  # whether every input and output has any number of samples on its first axis

    def __init__(self, inputs: TensorsInfo, outputs: TensorsInfo) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.statistics = Statistics()

    @abstractmethod
    def infer(self, arrays: Sequence[Array], parameters: Mapping[str, Any], patience: float = math.inf) -> Answer:
        """The outputs. If they may take longer than `patience` seconds, a future of them, at once."""


class Delegate(Endpoint):
    """Hands each request's inputs to a function, which must return a future at once."""

    def __init__(
        self, inputs: TensorsInfo, outputs: TensorsInfo, take: Callable[[Sequence[Array]], Future[list[Array]]]
    ) -> None:
        super().__init__(inputs, outputs)
        self._take = take

    def infer(self, arrays: Sequence[Array], parameters: Mapping[str, Any], patience: float = math.inf) -> Answer:
        return self._take(arrays)


class ServedModel(Endpoint):
    """It has programs of its own and never uses the `Model`'s state, so no client can see another's."""

    def __init__(self, model: Model, limits: Limits, workers: Workers) -> None:
        self.file: ModelFile = model.network.file
        ration = Rationed(model.network.backend, limits.compilations)
        self.backend = cast(Backend, ration)
        self._network = network = Network(self.file, self.backend)
        super().__init__(network.inputs, network.outputs)
        self.platform = f"strop_{self.file.path.suffix.lower().lstrip('.') or 'nnpackage'}"
        self.labels = model.labels
        self.runner = Runner(network, ration, limits, self.statistics, workers)
        first = self.file.first_state(everything=False)
        self._sequences = Sequences(network, first, limits) if first else None

    def infer(self, arrays: Sequence[Array], parameters: Mapping[str, Any], patience: float = math.inf) -> Answer:
        if self._sequences is None or (place := Place.of(parameters)) is None:
            return self.runner.infer(arrays, patience)
        key = StepKey(tuple([array.shape for array in arrays]))
        answer: Answer = self.runner.submit(key, self._sequences.plan, (place, *arrays), patience)
        return answer

    def warm(self, old: Endpoint | None) -> None:
        """Compile and run it for one sample, and for what the `old` version was last asked. A bad model fails here."""
        recent = old.runner.recent_shapes if isinstance(old, ServedModel) and old.inputs == self.inputs else []
        try:
            for shapes in dict.fromkeys([*self._example(), *recent[:SHAPES_WARMED]]):
                self._run_zeros(shapes)
        except ContentsNeeded:
            with suppress(StropError):  # its shapes depend on data, so a failure on made-up data proves nothing
                declared = [tuple(n or 1 for n in shape) for shape in self.inputs.shapes]
                self._run_zeros(recent[0] if recent else declared)
        self.statistics.reset()
        if isinstance(old, ServedModel) and self._sequences and old._sequences:
            self._sequences.continue_from(old._sequences)

    def _example(self) -> list[tuple[Shape, ...]]:
        with building:
            try:
                shapes = self._network.example_shapes()
            except ShapeError:
                if not any(None in info.shape[1:] for info in self.inputs):
                    raise
                return []  # only its clients know which lengths it takes
            batch = self._network.batch(shapes)
            self.takes_batches = batch.independent and {*batch.input_axes, *batch.output_axes} == {0}
            self.takes_batches &= all(info.shape[:1] in ((1,), (None,)) for info in self.outputs)
        return [tuple(shapes)]

    def _run_zeros(self, shapes: Sequence[Shape]) -> None:
        zeros = [np.full(n, "" if x.hasobject else 0, x) for n, x in zip(shapes, self.inputs.dtypes, strict=True)]
        for _ in range(2):  # the first run also packs the weights, so the second is the one to time
            awaited(self.runner.infer(zeros, math.inf))
