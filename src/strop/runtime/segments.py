"""Models whose shapes depend on data, run as a chain of programs with static shapes.

Each time that an importer asks for the `contents` of a run-time value, a segment ends: its program computes that value,
and the answer chooses the next segment. A call with familiar answers runs kept programs only. An unfamiliar answer has
the model imported once more, and what the earlier segments computed is used, not computed again.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from strop.compiler.backend import Backend, Cost, Executable
from strop.errors import ShapeError
from strop.formats.base import ModelFile, answering
from strop.graph.core import Graph, Input, Node, Value, trace
from strop.graph.elementwise import constant
from strop.graph.host import Host
from strop.graph.types import Array, TensorType
from strop.runtime.axes import SampleAxes
from strop.runtime.cache import building
from strop.runtime.objects import compile_imported

# Chains whose answers are all kept. One chain may have any number of segments.
CHAINS_KEPT = 64

# Names a value in every import alike: its segment (-1 for the model's inputs) and its place among that one's values.
_Key: TypeAlias = tuple[int, int]
_Answers: TypeAlias = tuple[Hashable, ...]


class _Segment(NamedTuple):
    program: Executable
    reads: tuple[_Key, ...]
    passes_on: tuple[_Key, ...]  # the results after the first, which is the answer
    is_last: bool

    def run(self, held: dict[_Key, Array]) -> list[Array]:
        results = self.program(*(held[key] for key in self.reads))
        held.update(zip(self.passes_on, results[1:], strict=False))
        return results


class Segmented(Executable):
    """A file's graph for inputs of exactly these types, whatever its importer asks on the way."""

    def __init__(self, file: ModelFile, types: Sequence[TensorType], backend: Backend) -> None:
        self.file, self.types, self.backend = file, types, backend
        self.segments: dict[_Answers, _Segment] = {}
        self._chains: OrderedDict[_Answers, None] = OrderedDict()

    def __call__(self, *inputs: Array) -> list[Array]:
        held = {(-1, at): x for at, x in enumerate(inputs)}
        answers: list[Array] = []
        path: _Answers = ()
        # Another thread may have rebuilt an earlier segment to pass on more than it did when this call ran it.
        while (segment := self.segments.get(path)) and all(key in held for key in segment.reads):
            results = segment.run(held)
            if segment.is_last:
                self._chains[path] = self._chains.pop(path, None)
                return results
            answers.append(results[0])
            path = (*path, results[0].tobytes())
        with building:
            try:
                return _Import(self, held, answers).finish()
            finally:
                self._forget()

    def profile(self, *inputs: Array, runs: int = 10) -> list[Cost]:
        self(*inputs)  # so that every segment on this call's way is there
        held, costs = {(-1, at): x for at, x in enumerate(inputs)}, list[Cost]()
        path: _Answers = ()
        while True:
            segment = self.segments[path]
            costs += segment.program.profile(*(held[key] for key in segment.reads), runs=runs)
            if segment.is_last:
                return costs
            path = (*path, segment.run(held)[0].tobytes())

    def remember(self, chain: _Answers) -> None:
        self._chains[chain] = None

    def _forget(self) -> None:
        """Keep the segments of the chains that were used last."""
        while len(self._chains) > CHAINS_KEPT:
            self._chains.popitem(last=False)
        live = {chain[:depth] for chain in list(self._chains) for depth in range(len(chain) + 1)}
        self.segments = {path: segment for path, segment in self.segments.items() if path in live}


class _Import:
    """One import of the model, which runs the segments that are new as the importer comes to them."""

    def __init__(self, owner: Segmented, held: dict[_Key, Array], answers: list[Array]) -> None:
        self.owner, self.held, self.answers = owner, held, answers
        self.asked: dict[Value, int] = {}
        self.keys: dict[Value, _Key] = {}
        self.values: dict[_Key, Value] = {}

    def finish(self) -> list[Array]:
        with answering(self._answer):
            graph = self.owner.file.graph(self.owner.types)
        self._adopt(-1, graph.inputs)
        depth = len(self.asked)
        results = self._run(depth, graph.outputs, is_last=True)
        self.owner.remember(self._path(depth))
        return results

    def _path(self, depth: int) -> _Answers:
        return tuple(each.tobytes() for each in self.answers[:depth])

    def _adopt(self, depth: int, values: Sequence[Value], first: int = 0) -> None:
        for at, value in enumerate(values, first):
            self.keys[value], self.values[depth, at] = (depth, at), value

    def _answer(self, x: Value) -> Array | None:
        if x not in self.asked:
            graph = Graph(self.keys, [x])
            names = [info.name for info in self.owner.file.inputs]
            for node in graph.nodes:
                if isinstance(node.primitive, Input):
                    if not node.primitive.name or node.primitive.name not in names:  # a loop's body takes it
                        return None
                    self._adopt(-1, node.outputs, names.index(node.primitive.name))
            if noise := [node.outputs[0] for node in graph.nodes if _is_random(node)]:
                self._draw(noise)
                graph = Graph(self.keys, [x])
            depth = self.asked[x] = len(self.asked)
            # Views, and what depends only on weights, are cheaper to build again than to pass on.
            varying = graph.downstream(self.keys)
            computed = [y for node in graph.nodes if node.inputs and not node.primitive.is_view for y in node.outputs]
            self._adopt(depth, [y for y in computed if y in varying])
            if depth == len(self.answers):
                self.answers.append(self._run(depth, [x])[0])
        return self.answers[self.asked[x]]

    def _draw(self, noise: Sequence[Value]) -> None:
        """Noise gets a segment of its own, which never runs twice in a call: an answer must fit what is passed on."""
        nothing = constant(False)
        depth = self.asked[nothing] = len(self.asked)
        self._adopt(depth, noise)
        if depth == len(self.answers):
            self.answers.append(self._run(depth, [nothing], [self.keys[y] for y in noise])[0])

    def _run(
        self, depth: int, results: Sequence[Value], more: Sequence[_Key] = (), is_last: bool = False
    ) -> list[Array]:
        """Build and run a segment, which passes on what it did before and `more`."""
        path = self._path(depth)
        before = self.owner.segments.get(path)
        passes_on = tuple(sorted({*more, *(before.passes_on if before else ())}))
        outputs = [*results, *(self.values[key] for key in passes_on)]
        earlier = Graph([value for value, key in self.keys.items() if key[0] < depth], outputs)
        inputs = [x for x in earlier.inputs if earlier.readers[x] or x in outputs]
        reads = tuple(self.keys[x] for x in inputs)
        # Only now is it known what the earlier segments must pass on. Each is built again if it fell short.
        missing = sorted((key for key in reads if key not in self.held), reverse=True)
        for source, keys in itertools.groupby(missing, key=lambda key: key[0]):
            self._run(source, [list(self.asked)[source]], list(keys))
        program = compile_imported(trace(Graph(inputs, outputs), [x.type for x in inputs]), self.owner.backend)
        segment = self.owner.segments[path] = _Segment(program, reads, passes_on, is_last)
        return segment.run(self.held)


def _is_random(node: Node) -> bool:
    return isinstance(node.primitive, Host) and node.primitive.random


class SampleBySample(Executable):
    """Many samples through a program for one. Their shapes may differ on the way, but not in the end."""

    def __init__(self, one: Executable, found: SampleAxes) -> None:
        self.one, self.found = one, found

    def __call__(self, *inputs: Array) -> list[Array]:
        pairs = list(zip(inputs, self.found.axes, strict=True))
        rows = [
            self.one(*(x if axis is None else x.take([at], axis) for x, axis in pairs))
            for at in range(self.found.samples)
        ]
        return [_joined(parts) for parts in zip(*rows, strict=True)]


def _joined(parts: Sequence[Array]) -> Array:
    shapes = sorted({part.shape for part in parts})
    if len(shapes) > 1:
        raise ShapeError(
            f"An output has the shape {list(shapes[0])} for one sample and {list(shapes[1])} for another.",
            remedy="Call the model on one sample at a time.",
        )
    return np.concatenate(parts) if shapes[0][:1] == (1,) else np.stack(parts)
