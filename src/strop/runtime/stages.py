"""A partitioned program, compiled: a task for each stage, copy and layout change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import copy_context
from typing import Any

from strop.compiler.backend import UNDIVIDED, Backend, Cost, Executable, Program
from strop.compiler.partition import HOST, Move, Partition, Stage
from strop.graph import ops
from strop.graph.core import last_change, trace
from strop.graph.types import Array
from strop.runtime.executors import Executor, Run, Task, linear
from strop.system.deadline import check_deadline, deadline
from strop.system.signals import deferred_signals

COPIES = "copies"  # the lane of all moves


class Placed(Executable):
    """A program on one backend of several. One on the host first gets back the variables that a device has changed."""

    def __init__(self, program: Program, name: str, backend: Backend) -> None:
        self._inner, self._name = backend.compile(program), name
        self._variables = [*program.graph.variables, *program.updated] if backend.config.on_host else []
        self._checked: object = None

    def _fetch(self) -> None:
        latest = last_change[0]
        for variable in self._variables:
            if variable.fetch:
                variable.evaluate()
        self._checked = latest

    def __call__(self, *inputs: Array) -> list[Array]:
        self._fetch()
        return self._inner(*inputs)

    def attempt(self, inputs: tuple[object, ...]) -> list[Array] | None:
        if self._checked is not last_change[0]:
            self._fetch()
        return self._inner.attempt(inputs)

    def on_tensors(self, tensors: Sequence[Any]) -> list[Any]:
        self._fetch()
        return self._inner.on_tensors(tensors)

    def profile(self, *inputs: Array, runs: int = 10) -> list[Cost]:
        self._fetch()
        return [cost._replace(backend=cost.backend or self._name) for cost in self._inner.profile(*inputs, runs=runs)]


class Staged(Executable):
    def __init__(
        self,
        partition: Partition,
        backends: Mapping[str, Backend],
        executor: Executor,
        turn: Callable[[], AbstractContextManager[object]],
    ) -> None:
        """`backends` includes one called COPIES, which changes layouts. A run holds `turn` from start to end."""
        self._partition, self._backends, self._executor, self._turn = partition, backends, executor, turn
        stages = [step for step in partition.steps if isinstance(step, Stage)]
        self._compiled = {x: Placed(x.program, x.backend, backends[x.backend]) for x in stages}
        self._tasks = [
            Task(x.backend, self._compiled[x].on_tensors, x.reads, x.writes)
            if isinstance(x, Stage)
            else Task(COPIES, self._mover(x), x.reads, x.writes)
            for x in partition.steps
        ]
        self._uses = Counter[Hashable]([*(x for task in self._tasks for x in task.reads), *partition.outputs])

    def _mover(self, move: Move) -> Callable[[Sequence[Any]], Sequence[Any]]:
        (source, target), type = move, move.source.type
        if move.changes_layout:
            order = [source.order.index(axis) for axis in target.order]
            return self._backends[COPIES].compile(Program(trace(lambda x: ops.transpose(x, order), [type]))).on_tensors
        device = self._backends[source.memory or target.memory]
        if source.memory == HOST:
            return lambda tensors: [device.upload(tensors[0])]
        return lambda tensors: [device.download(tensors[0], type)]

    def __call__(self, *inputs: Array) -> list[Array]:
        run = self._run(inputs, self._uses)
        return [run.tensors[each] for each in self._partition.outputs]

    def _run(self, inputs: Sequence[Array], uses: Counter[Hashable]) -> Run:
        run, commit = Run(dict(zip(self._partition.inputs, inputs, strict=True)), uses), self._partition.commit
        with self._turn():
            self._executor(self._tasks[:commit], run)
            if commit is not None:
                self._commit(self._tasks[commit:], run)
        return run

    def _commit(self, tasks: Sequence[Task], run: Run) -> None:
        """Once one variable has changed, all must, whatever the time limit or Ctrl-C."""
        check_deadline()
        unlimited = copy_context()
        unlimited.run(deadline.set, 0)
        with deferred_signals():
            linear(tasks[:1], run)
            unlimited.run(linear, tasks[1:], run)

    def profile(self, *inputs: Array, runs: int = 10) -> list[Cost]:
        """The stages' times are those of the median run. Each one's span is shared out as its own profile says."""
        timings = (self._run(inputs, self._uses).spans for _ in range(runs))
        spans = sorted(timings, key=lambda each: max(each.values())[1] - min(each.values())[0])[runs // 2]
        tensors, origin = self._run(inputs, self._uses + self._uses).tensors, min(spans.values())[0]
        costs = []
        for step, task in zip(self._partition.steps, self._tasks, strict=True):
            start, stop = (each - origin for each in spans[task])
            if isinstance(step, Move):
                work, value = "layout change" if step.changes_layout else "copy", step.source.value
                costs.append(Cost(str(value.node), work, stop - start, 0, 2 * value.type.nbytes, COPIES, start))
                continue
            arrays = [self._backends[step.backend].download(tensors[x], x.type) for x in step.reads]
            parts = self._compiled[step].profile(*arrays, runs=runs)
            scale = (stop - start) / (sum(part.seconds for part in parts) or 1)
            span = " to ".join(dict.fromkeys(map(str, step.nodes[:1] + step.nodes[-1:])))
            for part in parts:
                name = span if span and part.origin == UNDIVIDED else part.origin
                costs.append(part._replace(origin=name, seconds=part.seconds * scale, start=start))
                start += part.seconds * scale
        return costs
