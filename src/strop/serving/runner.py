"""One model's queue. Its runs take turns, and requests that have piled up meanwhile go through together.

Nothing ever waits for company. A request that finds the model idle runs at once, in the caller's thread if the caller
can spare the time. Compiling happens apart from the queue, so a new shape holds up only the requests that have it.
"""

from __future__ import annotations

import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any, NamedTuple

import numpy as np

from strop.compiler.backend import Executable
from strop.formats.base import ContentsNeeded
from strop.graph.types import Array, Shape, replace_axis
from strop.runtime.cache import building
from strop.runtime.network import Network
from strop.serving.errors import ServingError, Status, log
from strop.serving.limits import Limits, Rationed
from strop.serving.statistics import Statistics
from strop.system.deadline import time_limit

PLANS_KEPT = 64
MERGED_SAMPLES = 32  # the most in a merged run; only powers of two are merged, so that few programs are needed
MERGED_SECONDS = 0.25  # the longest that the first request of a merged run may have to wait for the last
WORTHWHILE = 0.9  # of the time that the requests would take one by one
# Finding out whether merging helps takes seconds of compiling, which slows requests and holds up replacements.
SHORTEST_MERGED = 0.0002  # seconds; a shorter run costs less than the call that brings it
SERVED_BEFORE_MERGING = 1.0  # seconds of runs


class Workers:
    """The threads that all of a registry's models share. They start when they are first needed."""

    def __init__(self, models: int) -> None:
        self.compiler = ThreadPoolExecutor(1, "strop-compile")
        self.runners = ThreadPoolExecutor(models, "strop-run")
        self.busy: set[int] = set()  # the runners whose turn someone has

    def close(self) -> None:
        self.compiler.shutdown()
        self.runners.shutdown()


@dataclass(eq=False)
class Plan:
    """How to answer one kind of request."""

    call: Callable[..., Any]
    samples: int = 1
    steady: bool = False  # whether a call takes about as long as the one before, and never compiles
    input_axes: Sequence[int] = ()  # where the samples lie, if requests may be merged
    seconds: float = math.inf
    least_seconds: float = math.inf  # under load, the others include waits for the interpreter
    total_seconds: float = 0.0
    merged: dict[int, Merged | None] = field(default_factory=dict)  # by how many; None if it is no help, or not ready


class Merged(NamedTuple):
    """Answers several requests of one plan with one run."""

    program: Executable
    input_axes: Sequence[int]
    output_axes: Sequence[int]
    output_shapes: Sequence[Shape]  # for one request

    def answer(self, requests: Sequence[Sequence[Array]]) -> list[list[Array]]:
        columns = zip(zip(*requests, strict=True), self.input_axes, strict=True)
        results = self.program(*(np.concatenate(column, axis) for column, axis in columns))
        answers: list[list[Array]] = [[] for _ in requests]
        for y, axis, shape in zip(results, self.output_axes, self.output_shapes, strict=True):
            parts = y.reshape(math.prod(y.shape[:axis]), len(requests), -1)
            for at, answer in enumerate(answers):
                answer.append(parts[:, at].reshape(shape))
        return answers


class _Job(NamedTuple):
    plan: Plan
    arguments: Sequence[Any]
    future: Future[Any]
    since: float


class Runner:
    def __init__(
        self, network: Network, ration: Rationed, limits: Limits, statistics: Statistics, workers: Workers
    ) -> None:
        self._network, self._ration, self._limits = network, ration, limits
        self._statistics, self._workers = statistics, workers
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._lock = threading.Lock()
        self._queue: deque[_Job] = deque()

    @property
    def recent_shapes(self) -> list[tuple[Shape, ...]]:
        """The inputs' shapes in the plain requests that it has plans for, latest first."""
        with self._lock:
            return [key for key in reversed(self._plans) if type(key) is tuple]

    def infer(self, arrays: Sequence[Array], patience: float) -> list[Array] | Future[list[Array]]:
        shapes = tuple([array.shape for array in arrays])
        results: list[Array] | Future[list[Array]] = self.submit(shapes, self._plan, arrays, patience)
        return results

    def submit(self, key: Hashable, build: Callable[[Any], Plan], arguments: Sequence[Any], patience: float) -> Any:
        """The result of the plan `build(key)`, if that should take no more than `patience` seconds; else a future."""
        busy = self._workers.busy
        with self._lock:
            if plan := self._plans.get(key):
                self._plans.move_to_end(key)
            # Models share the processor's threads, so a short run could have to wait for another model's long one.
            now = plan and (id(self) not in busy if patience == math.inf else plan.seconds < patience and not busy)
            if now:
                busy.add(id(self))
            elif self._statistics.waiting >= self._limits.queue:
                problem = f"{self._limits.queue} requests are waiting for this model, which is the limit."
                raise ServingError(problem, Status.UNAVAILABLE, remedy="Try again shortly.")
            else:
                if plan is None:
                    self._ration.require_ration()
                self._statistics.waiting += 1
        if plan and now:
            try:
                return self._run(plan, arguments, 0)
            finally:
                self._pass_on()
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        if plan:
            self._enqueue(_Job(plan, arguments, future, time.perf_counter()))
        else:
            self._workers.compiler.submit(self._compile, key, build, arguments, future)
        return future

    def _compile(
        self, key: Hashable, build: Callable[[Any], Plan], arguments: Sequence[Any], future: Future[Any]
    ) -> None:
        try:
            with building:
                plan = self._plans.get(key) or build(key)
        except Exception as error:
            with self._lock:
                self._statistics.waiting -= 1
            future.set_exception(error)
            return
        with self._lock:
            self._plans[key] = plan
            if len(self._plans) > PLANS_KEPT:
                self._plans.popitem(last=False)
        self._enqueue(_Job(plan, arguments, future, time.perf_counter()))

    def _plan(self, shapes: tuple[Shape, ...]) -> Plan:
        program = self._network.program(shapes)
        try:
            batch = self._network.batch(shapes)
            batch.forward(batch.example_samples)  # importing is what shows that shapes depend on data
        except ContentsNeeded:
            return Plan(program)
        axes = [axis for axis in batch.input_axes if axis is not None]
        holds_text = any(info.dtype.hasobject for info in (*self._network.inputs, *self._network.outputs))
        mergeable = len(axes) == len(shapes) and not holds_text and batch.independent
        return Plan(program, batch.samples, True, axes if mergeable else ())

    def _enqueue(self, job: _Job) -> None:
        with self._lock:
            self._queue.append(job)
            if id(self) not in self._workers.busy:
                self._workers.busy.add(id(self))
                self._workers.runners.submit(self._drain)

    def _pass_on(self) -> None:
        with self._lock:
            if self._queue:
                self._workers.runners.submit(self._drain)
            else:
                self._workers.busy.discard(id(self))

    def _drain(self) -> None:
        while jobs := self._next():
            merged = jobs[0].plan.merged.get(len(jobs))
            if not (merged and self._run_merged(merged, jobs)):
                for job in jobs:
                    try:
                        job.future.set_result(self._run(job.plan, job.arguments, time.perf_counter() - job.since))
                    except Exception as error:
                        job.future.set_exception(error)

    def _next(self) -> list[_Job]:
        """The jobs of the next run. With none left, the turn is given up."""
        with self._lock:
            if not self._queue:
                self._workers.busy.discard(id(self))
                return []
            plan, count = self._queue[0].plan, 1
            if plan.input_axes:
                most = min(MERGED_SAMPLES // plan.samples, int(MERGED_SECONDS / plan.seconds))
                alike = sum(1 for _ in takewhile(lambda job: job.plan is plan, islice(self._queue, most)))
                wanted = 1 << max(alike.bit_length() - 1, 0)
                may_pay = plan.least_seconds >= SHORTEST_MERGED and plan.total_seconds >= SERVED_BEFORE_MERGING
                if wanted > 1 and may_pay and wanted not in plan.merged and self._ration.share_left > 0.5:
                    plan.merged[wanted] = None
                    self._workers.compiler.submit(self._try_merging, plan, wanted, self._queue[0].arguments)
                count = max((n for n, merged in plan.merged.items() if merged and n <= alike), default=1)
            self._statistics.waiting -= count
            return [self._queue.popleft() for _ in range(count)]

    def _run(self, plan: Plan, arguments: Sequence[Any], waited: float) -> Any:
        start = time.perf_counter()
        with time_limit(self._limits.run_seconds):
            results = plan.call(*arguments)
        seconds = time.perf_counter() - start
        if plan.steady:  # one slow run is usually the machine's doing, so the estimate rises gradually
            plan.seconds = min(seconds, plan.seconds * 1.5)
            plan.least_seconds = min(seconds, plan.least_seconds)
            plan.total_seconds += seconds
        self._statistics.ran(1, plan.samples, seconds, waited)
        return results

    def _run_merged(self, merged: Merged, jobs: Sequence[_Job]) -> bool:
        """False if it failed. One request's bad index must not fail the others, so each is then run by itself."""
        start = time.perf_counter()
        try:
            with time_limit(self._limits.run_seconds):
                answers = merged.answer([job.arguments for job in jobs])
        except Exception:
            return False
        waited = sum(start - job.since for job in jobs)
        self._statistics.ran(len(jobs), len(jobs) * jobs[0].plan.samples, time.perf_counter() - start, waited)
        for job, answer in zip(jobs, answers, strict=True):
            job.future.set_result(answer)
        return True

    def _try_merging(self, plan: Plan, count: int, example: Sequence[Array]) -> None:
        """Compile for `count` requests at once, and keep that if it is measurably quicker."""
        pairs = zip(example, plan.input_axes, strict=True)
        shapes = tuple(replace_axis(x.shape, axis, x.shape[axis] * count) for x, axis in pairs)
        try:
            with building:
                program, output_axes = self._network.program(shapes), self._network.batch(shapes).output_axes
            with time_limit(self._limits.run_seconds):
                merged = Merged(program, plan.input_axes, output_axes, [y.shape for y in plan.call(*example)])
                together = _quickest(merged.answer, [example] * count)
                alone = _quickest(plan.call, *example)
        except Exception:
            log.debug("Requests are not merged %d at a time.", count, exc_info=True)
            return
        with self._lock:
            plan.merged[count] = merged if together < WORTHWHILE * count * alone else None


def _quickest(function: Callable[..., object], *arguments: object) -> float:
    """Not `timeit`, which turns the garbage collector off for every thread."""
    times = [time.perf_counter()]
    for _ in range(4):
        function(*arguments)
        times.append(time.perf_counter())
    return float(np.diff(times).min())
