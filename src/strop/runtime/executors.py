"""Two ways to run a list of tasks that pass tensors to each other. Both drop a tensor once its last reader is done."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any, Literal

from strop.system.forks import PerProcess

ExecutorName = Literal["linear", "dataflow"]


@dataclass(frozen=True, eq=False)
class Task:
    lane: str  # the tasks of one lane never overlap, so they can share working memory
    function: Callable[[Sequence[Any]], Sequence[Any]]
    reads: Sequence[Hashable]
    writes: Sequence[Hashable]


class Run:
    """The tensors of one call. They are never written twice, so no order of tasks can spoil one."""

    def __init__(self, tensors: dict[Hashable, Any], uses: Counter[Hashable]) -> None:
        self.tensors, self._uses = tensors, uses.copy()
        self.spans: dict[Task, tuple[float, float]] = {}

    def perform(self, task: Task) -> Sequence[Any]:
        start = time.perf_counter()
        results = task.function([self.tensors[each] for each in task.reads])
        self.spans[task] = start, time.perf_counter()
        return results

    def finish(self, task: Task, results: Sequence[Any]) -> None:
        self.tensors.update(zip(task.writes, results, strict=True))
        for each in task.reads:
            self._uses[each] -= 1
            if not self._uses[each]:
                del self.tensors[each]


Executor = Callable[[Sequence[Task], Run], None]


def linear(tasks: Iterable[Task], run: Run) -> None:
    for task in tasks:
        run.finish(task, run.perform(task))


class Dataflow:
    """Each task starts as soon as what it reads exists, on its lane's own thread."""

    def __init__(self) -> None:
        self._lanes: PerProcess[dict[str, ThreadPoolExecutor]] = PerProcess(
            lambda: defaultdict(lambda: ThreadPoolExecutor(1, "strop-lane"))
        )

    def __call__(self, tasks: Sequence[Task], run: Run) -> None:
        makers = {each: task for task in tasks for each in task.writes}
        order = TopologicalSorter({task: [makers[x] for x in task.reads if x in makers] for task in tasks})
        order.prepare()
        lanes, running = self._lanes.get(), dict[Future[Sequence[Any]], Task]()
        try:
            while order.is_active():
                ready = order.get_ready()
                if len(ready) == 1 and not running:  # nothing could overlap it, so no thread is woken
                    linear(ready, run)
                    order.done(*ready)
                    continue
                running |= {lanes[task.lane].submit(copy_context().run, run.perform, task): task for task in ready}
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    task = running.pop(future)
                    run.finish(task, future.result())
                    order.done(task)
        finally:
            wait([future for future in running if not future.cancel()])
