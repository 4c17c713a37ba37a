"""Data-parallel steps, on any engine: replicas each take a share of a batch, and the trainer's process adds them up.

All of a run's state stays with the trainer. A replica keeps nothing between batches, so one that dies loses nothing.
"""

from __future__ import annotations

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from strop.compiler.backend import Executable
from strop.errors import UnsupportedError
from strop.fleet.parcel import Parcel
from strop.graph.types import Array
from strop.runtime.cache import Cache
from strop.runtime.live import LiveBatch
from strop.runtime.network import PROGRAMS_KEPT
from strop.training.learner import Learner
from strop.training.ranges import watching_ranges
from strop.training.step import Problem
from strop.training.trainer import Trainer


class Share(NamedTuple):
    """Some of a batch's samples."""

    arrays: list[Array]  # inputs, then targets
    first: int  # their place in the batch
    divisors: Array | None  # the whole batch's, if gradients are wanted
    revision: int  # of the tensors that come with it


class Replica:
    """A copy of a trainer's model and loss. It is made beside the trainer, and opened where it first works."""

    def __init__(self, trainer: Trainer, threads: int) -> None:
        learner = trainer.learner
        assert learner.plan is not None
        self._parcel, self._threads = Parcel(trainer.model), threads
        self._train, self._memory_budget = trainer.train, trainer.memory_budget
        self._objective = copy.copy(learner.objective)
        self._treatments = {weight.name: each for weight, each in learner.objective.treatments.items()}
        self._objective.treatments = {}
        self._trains_head = bool(learner.plan.head)
        learner.claim_weights()  # the saved weights have LoRA's adapters merged in, and training reads them without
        self._bases = {each.name: each.read() for each in learner.plan.adapters.of} if learner.plan.adapters else {}
        self._revision = 0

    @cached_property
    def _learner(self) -> Learner:
        model = self._parcel.open(self._threads)
        weights = model.network.file.weights
        for name, base in self._bases.items():
            weights[name].assign(base)
        model.network.has_new_head = self._trains_head  # LoRA trains such a head whole
        learner = Trainer(model, train=self._train, memory_budget=self._memory_budget).learner
        learner.objective = self._objective
        learner.objective.treatments = {weights[name]: each for name, each in self._treatments.items()}
        return learner

    @cached_property
    def _programs(self) -> Cache[Executable]:
        return Cache(PROGRAMS_KEPT)

    def work(self, share: Share, tensors: Mapping[str, Array]) -> list[Array]:
        """The share's totals. With divisors, all that `Problem.gradients` gives."""
        learner, arrays = self._learner, share.arrays
        if share.revision != self._revision:
            learner.prepare(arrays)
            learner.restore({each: tensors[name] for name, each in learner.changing().items()})
            self._revision = share.revision
        if share.divisors is None:
            return [np.array(learner.run(arrays, None))]
        learner.claim_weights()
        return self._programs.get((share.first, *_types(arrays)), self._compile, share)(*arrays, share.divisors)

    def _compile(self, share: Share) -> Executable:
        plan = self._learner.plan
        assert plan is not None
        problem = self._learner.problem(share.arrays, plan.network)
        if isinstance(problem.batch, LiveBatch):
            problem.batch = replace(problem.batch, first=share.first)
        return problem.backend.compile(problem.gradients(plan.trained))


class Crew(ABC):
    """Inside `with crew:`, the trainer's batches go to the replicas. A subclass says how they get there."""

    def __init__(self, trainer: Trainer, size: int, threads: int) -> None:
        self._trainer, self.size, self.threads = trainer, size, threads
        self._programs: Cache[Executable] = Cache(PROGRAMS_KEPT)
        self._versions: list[int] = []
        self._revision = 0

    @abstractmethod
    def hire(self, replica: Replica) -> None:
        """Start `size` copies of it."""

    @abstractmethod
    def publish(self, tensors: dict[str, Array]) -> None:
        """Keep a copy of these for the work that follows."""

    @abstractmethod
    def work(self, shares: Sequence[Share]) -> list[list[Array]]:
        """`Replica.work`, each share on a replica of its own."""

    def __enter__(self) -> None:
        self._trainer.delegate = self._program

    def __exit__(self, *_: object) -> None:
        self._trainer.delegate = None

    def _program(self, learner: Learner, arrays: Sequence[Array], training: bool) -> Executable:
        return self._programs.get((training, *_types(arrays)), self._compile, learner, arrays, training)

    def _compile(self, learner: Learner, arrays: Sequence[Array], training: bool) -> Executable:
        plan = learner.plan
        assert plan is not None
        problem, file = learner.problem(arrays, plan.network), learner.network.file
        if not problem.batch.independent or (file.live and file.live.updated):
            raise UnsupportedError(
                f"{file.path} needs each batch whole: its batch size is fixed, or its samples affect each other.",
                remedy="Train it in one process.",
            )
        if not training:
            return _Evaluation(self, learner, problem)
        programs = problem.divisors(), problem.update(plan.trained, learner.state)
        step = _Step(self, learner, problem, *map(problem.backend.compile, programs))
        return watching_ranges(step, learner.network, problem.batch, plan.trained, lambda: learner.state.steps)

    def share_out(
        self, learner: Learner, problem: Problem, arrays: Sequence[Array], divisors: Array | None
    ) -> list[tuple[Array, ...]]:
        """Each result, as every replica gave it."""
        if not self._revision:
            self.hire(Replica(self._trainer, self.threads))
        changing = learner.changing()
        if (versions := [each.version for each in changing.values()]) != self._versions:
            self.publish({name: each.evaluate() for name, each in changing.items()})
            self._versions, self._revision = versions, self._revision + 1
        samples, axes = problem.batch.samples, [*problem.batch.input_axes, *problem.target_axes]
        count, shares = min(self.size, samples), []
        for start, stop in itertools.pairwise(samples * at // count for at in range(count + 1)):
            parts = [x if at is None else x.take(range(start, stop), at) for x, at in zip(arrays, axes, strict=True)]
            shares.append(Share(parts, start, divisors, self._revision))
        return list(zip(*self.work(shares), strict=True))


@dataclass
class _Evaluation(Executable):
    crew: Crew
    learner: Learner
    problem: Problem

    def __call__(self, *arrays: Array) -> list[Array]:
        (totals,) = self.crew.share_out(self.learner, self.problem, arrays, None)
        return [reduce(np.add, totals)]


@dataclass
class _Step(_Evaluation):
    divisors: Executable
    update: Executable

    def __call__(self, *inputs: Array) -> list[Array]:
        *arrays, coefficients = inputs
        (divisors,) = self.divisors(*arrays[len(self.problem.batch.types) :])
        results = self.crew.share_out(self.learner, self.problem, arrays, divisors)
        cut = len(results) - len(self.problem.batch.updated)  # every replica has the same new states
        with np.errstate(all="ignore"):  # the update refuses what is not finite
            sums = [np.asarray(reduce(np.add, each)) for each in results[:cut]]
        return self.update(*sums, *(each[0] for each in results[cut:]), coefficients)


def _types(arrays: Sequence[Array]) -> list[object]:
    return [(each.shape, each.dtype) for each in arrays]
