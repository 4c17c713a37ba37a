"""With a frozen trunk and no augmentation, each sample goes through the trunk once, and epochs read its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from strop.compiler.backend import Backend, Executable, Program
from strop.compiler.pieces import measure
from strop.data import Arrays, Loader
from strop.data import Batch as Samples
from strop.data.folders import Decoded
from strop.data.storage import CACHE_BYTES, Spool
from strop.graph.core import Graph, Value, Variable, trace
from strop.graph.types import Array
from strop.runtime.batch import Batch, VectorizedBatch
from strop.runtime.cache import building
from strop.training.faults import operands
from strop.training.learner import Learner

# A trunk with less of the model's arithmetic than this is not worth the disk.
LEAST_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Part:
    """Some of a model, as a graph for one sample. Its inputs and outputs start with an axis of length 1."""

    graph: Graph

    def batch(self, samples: int) -> Batch:
        types = tuple(x.type.with_shape((samples, *x.shape[1:])) for x in self.graph.inputs)
        return VectorizedBatch(lambda _: self.graph, types, samples, (0,) * len(types))


class Feed(NamedTuple):
    """Where a pass over the data gets its batches."""

    samples: Loader
    features: Loader | None = None  # the same samples in the same order, after the trunk
    tail: Part | None = None

    def original(self, batch: Samples) -> Samples:
        """A batch as it was before the trunk."""
        rows = self.samples.rows
        return self.samples.take(batch.rows if rows is None else rows[batch.rows]) if self.tail else batch


class Trunk:
    def __init__(self, learner: Learner, trunk: Part, tail: Part, shapes: Sequence[tuple[int, ...]], size: int) -> None:
        self._learner, self._trunk, self._tail, self._shapes, self._size = learner, trunk, tail, shapes, size
        with building:
            self._program = _compile(trunk.batch(size), learner.network.backend)

    @staticmethod
    def of(learner: Learner, arrays: Sequence[Array], loader: Loader) -> Trunk | None:
        """The frozen start of the model, if keeping its results pays. `arrays` is a batch of `loader`."""
        plan = learner.prepare(arrays)
        if learner.network.file.live or learner.delegate:
            return None
        with building:
            problem = learner.problem(arrays, plan.network)
            batch = problem.batch
            if not (is_repeatable(loader) and batch.independent) or {*batch.input_axes, *problem.target_axes} != {0}:
                return None
            whole = batch.forward(1)
            trunk, tail = _cut(whole, plan.trained)
        if measure(trunk.graph, 1).products <= LEAST_SHARE * measure(whole, 1).products:
            return None
        if sum(y.type.nbytes for y in trunk.graph.outputs) * (loader.count or 0) > CACHE_BYTES:
            return None
        return Trunk(learner, trunk, tail, [each.shape[1:] for each in arrays], batch.samples)

    def feed(self, loader: Loader, progress: Callable[[int], None]) -> Feed:
        """Run all of `loader` through the trunk. Data that turns out to vary in shape is left as it is."""
        if not is_repeatable(loader):
            return Feed(loader)
        cut, done = len(self._trunk.graph.inputs), 0
        spools = [Spool() for _ in (*self._trunk.graph.outputs, *self._learner.objective.terms)]
        with closing(replace(loader, batch_size=self._size, shuffle=False).batches()) as batches:
            for batch in batches:
                arrays, count = operands(self._learner, batch, loader.producer.name), len(batch.rows)
                if [each.shape[1:] for each in arrays] != self._shapes:
                    return Feed(loader)
                # A short batch is filled up, which costs less than compiling for it.
                full = [x if count == self._size else np.resize(x, (self._size, *x.shape[1:])) for x in arrays[:cut]]
                results = [*self._program(*full), *arrays[cut:]]
                for spool, result in zip(spools, results, strict=True):
                    spool.write(result[:count].tobytes())
                progress(done := done + count)
        kept = tuple(spool.array(x.dtype, (done, *x.shape[1:])) for spool, x in zip(spools, results, strict=True))
        cut = len(self._trunk.graph.outputs)
        order = {"batch_size": loader.batch_size, "shuffle": loader.shuffle, "seed": loader.seed}
        return Feed(loader, Loader(Arrays(kept[:cut], kept[cut:]), **order), self._tail)  # type: ignore[arg-type]


def is_repeatable(loader: Loader) -> bool:
    """Arrays and files give the same sample each time. A user's own code may crop at random."""
    return loader.augment is None and (loader.examples is not None or isinstance(loader.producer, Decoded))


def _cut(whole: Graph, trained: Sequence[Variable]) -> tuple[Part, Part]:
    """Before and after the values that depend on the sample but on no trained weight."""
    learning = whole.downstream(each.value for each in trained)
    fixed = whole.downstream(whole.inputs) - learning
    read = [x for node in whole.nodes if not learning.isdisjoint(node.outputs) for x in node.inputs]
    border = [x for x in dict.fromkeys([*read, *whole.outputs]) if x in fixed]

    def tail(*features: Value) -> Sequence[Value]:
        return Graph(border, whole.outputs)(*(x.reshape(*y.shape) for x, y in zip(features, border, strict=True)))

    flat = [x.reshape(1, x.size) for x in border]
    return Part(Graph(whole.inputs, flat)), Part(trace(tail, [x.type for x in flat]))


def _compile(batch: Batch, backend: Backend) -> Executable:
    return backend.compile(Program(trace(lambda *inputs: batch.predict(inputs, backend.threads), batch.types)))
