"""What a lone TFLite file and a package of them have in common: every kind of graph comes from one method."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from strop.errors import within
from strop.formats.base import ModelFile
from strop.formats.tflite.state import Memory
from strop.graph.core import Graph, Input, Value
from strop.graph.types import FLOAT32, Array, TensorType


class Executed(ModelFile):
    memories: Mapping[str, Memory]

    @abstractmethod
    def execute(
        self, inputs: Sequence[Value], state: Mapping[str, Value], real: bool
    ) -> tuple[Sequence[Value], Mapping[str, Value]]:
        """The outputs and the new state. With `real`, all that is quantised is real values, inputs included."""

    def first_state(self, everything: bool) -> dict[str, Array]:
        return {name: each.first for name, each in self.memories.items() if everything or each.streams}

    def _settle(self) -> None:
        if self.quantization:
            self.quantization.settle()

    def entering(self, inputs: Sequence[Value], real: bool) -> list[Value]:
        """The inputs as `execute` takes them."""
        grids = self.quantization.inputs if self.quantization and real else {}
        inputs = [grids[at].dequantize(x) if at in grids else x for at, x in enumerate(inputs)]
        return [x.astype(FLOAT32) if x.dtype == np.float16 else x for x in inputs]

    def step(
        self, inputs: Sequence[Value], state: Mapping[str, Value], real: bool = False
    ) -> tuple[Sequence[Value], Mapping[str, Value]]:
        self._settle()
        first = {name: each.start(real) for name, each in self.memories.items()}
        with within(str(self.path)):
            outputs, state = self.execute(self.entering(inputs, real), first | dict(state), real)
        pairs = zip(outputs, self.outputs, strict=True)
        return [y.astype(info.dtype) if info.dtype == np.float16 else y for y, info in pairs], state

    def graph(self, types: Sequence[TensorType], real: bool = False) -> Graph:
        inputs = [Input(each, info.name)() for each, info in zip(types, self.inputs, strict=True)]
        return Graph(inputs, self.step(inputs, {}, real)[0])

    def real_graph(self, types: Sequence[TensorType]) -> Graph:
        return self.graph(types, real=True)
