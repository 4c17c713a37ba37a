"""Programs that take and give any of a model's named values: weights in place of its own, results from inside it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from strop.compiler.backend import Backend, Cost, Executable
from strop.errors import StropError
from strop.formats.base import ContentsNeeded, ModelFile, TensorInfo
from strop.graph import ops
from strop.graph.core import Graph, Input
from strop.graph.types import INT32, Array, TensorType
from strop.runtime.objects import compile_imported
from strop.runtime.quantized import Following
from strop.runtime.segments import Segmented
from strop.serving.runner import Plan


class Question(NamedTuple):
    given: tuple[tuple[str, TensorType], ...]
    wanted: tuple[str, ...] | None  # None for every value
    timed: bool


class Values(NamedTuple):
    arrays: dict[str, Array]  # producers first, if all were wanted
    costs: Sequence[Cost] = ()


class _Cut(ModelFile):
    """A file with other inputs and outputs.

    Which values exist may depend on the branches that a call takes. So the last output says which the others are,
    as positions in `names`.
    """

    def __init__(self, file: ModelFile, question: Question) -> None:
        self._file, self._wanted = file, question.wanted
        self.path, self.weights = file.path, file.weights
        self.inputs = [TensorInfo(name, *each) for name, each in question.given]
        self.names: list[str] = []

    def graph(self, types: Sequence[TensorType]) -> Graph:
        given = {info.name: Input(each, info.name)() for info, each in zip(self.inputs, types, strict=True)}
        values = self._file.values_by_name(given)
        if unknown := [name for name in given if name not in values]:
            raise StropError(f"The graph has no variable {unknown[0]!r}, or this request does not reach it.")
        found = list(values) if self._wanted is None else [name for name in self._wanted if name in values]
        positions = {name: at for at, name in enumerate(dict.fromkeys([*self.names, *found]))}
        self.names = list(positions)
        which = ops.constant([positions[name] for name in found], INT32)
        return Graph(given.values(), [*(values[name] for name in found), which])

    def replace_head(
        self, classes: int, labels: list[str] | None, types: Sequence[TensorType], keep: bool = False
    ) -> None:
        self._file.replace_head(classes, labels, types, keep)

    def save(self, path: Path) -> None:
        self._file.save(path)


def plan_for(file: ModelFile, backend: Backend, question: Question) -> Plan:
    cut, types = _Cut(file, question), [each for _, each in question.given]

    def build() -> Executable:
        try:
            return compile_imported(cut.graph(types), backend)
        except ContentsNeeded:
            return Segmented(cut, types, backend)

    program = Following(file.quantization, build) if file.quantization else build()

    def call(*arrays: Array) -> Values:
        *results, which = program(*arrays)
        named = {cut.names[at]: y for at, y in zip(which.tolist(), results, strict=True)}
        return Values(named, program.profile(*arrays, runs=1) if question.timed else ())

    return Plan(call)
