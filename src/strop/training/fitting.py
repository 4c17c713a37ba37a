"""Passes over the data: one to evaluate, and the epochs of a run, which can stop and resume after any batch."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

from strop.data import Batch, Loader
from strop.graph.types import Array
from strop.system.settings import require_amount
from strop.system.signals import deferred_signals
from strop.training import recipe
from strop.training.checkpoints import Checkpoint, Position
from strop.training.faults import operands, refuse
from strop.training.features import Feed, Trunk
from strop.training.learner import Learner
from strop.training.objective import Metrics
from strop.training.schedules import Schedule
from strop.training.snapshots import Snapshot


class Progress(NamedTuple):
    """How far a pass over the data has come, and its running metrics."""

    epoch: int | None  # counted from 1; None in evaluation, and 0 while a frozen trunk's results are computed
    done: int
    total: int | None  # None for a stream, until its end
    metrics: Metrics


Listener: TypeAlias = Callable[[Progress], None]
# Called with the epoch and its metrics. A true result ends the run.
Callback: TypeAlias = Callable[[int, Metrics], object]


class History(list[Metrics]):
    """Each epoch's metrics."""

    before: Metrics | None = None  # the validation's metrics at the start, if `keep_best` or `patience` needed them
    best: int = 0  # with those, the epoch with the best validation, or 0 if none beat the start
    resumed: int = 0  # the steps that a checkpoint already held


def _operands(learner: Learner, feed: Feed, batch: Batch) -> list[Array]:
    return [*batch.inputs, *batch.targets] if feed.tail else operands(learner, batch, feed.samples.producer.name)


def sweep(
    learner: Learner, feed: Feed, batches: Iterable[Batch], at: Position, rate: Callable[[], float] | None = None
) -> Iterator[None]:
    """Add each batch to `at`, and yield after it. With a `rate`, each is a training step."""
    name = feed.samples.producer.name
    for batch in batches:
        totals = learner.run(_operands(learner, feed, batch), rate() if rate else None, feed.tail)
        if not math.isfinite(totals[0]):
            refuse(learner, feed.original(batch), name, training=rate is not None)
        at.totals = [a + b for a, b in itertools.zip_longest(at.totals, totals, fillvalue=0)]
        at.batches, at.samples, at.steps = at.batches + 1, at.samples + len(batch.rows), at.steps + 1
        yield


def evaluate(learner: Learner, feed: Feed, progress: Listener | None) -> Metrics:
    at, loader = Position(), feed.features or feed.samples
    with closing(loader.batches()) as batches:
        for _ in sweep(learner, feed, batches, at):
            if progress:
                progress(Progress(None, at.samples, loader.count, learner.objective.means(at.totals)))
    return learner.objective.means(at.totals)


class Pace(Protocol):
    """The settings that a callback may change during a run."""

    learning_rate: float
    schedule: Schedule | None


class _Interrupted(BaseException):
    """A signal has come, and the run is between two batches."""


@dataclass
class Run:
    """One call of `Trainer.fit`, whose arguments these are."""

    trainer: Pace
    learner: Learner
    data: Loader
    held_back: Loader | None
    epochs: int
    folder: Path | None
    checkpoint_seconds: float
    keep_best: bool
    patience: int | None
    callbacks: Sequence[Callback]
    progress: Listener | None
    _signals: list[int] = field(default_factory=list)

    def fit(self) -> History:
        history = History()
        with closing(self.data.batches()) as batches:
            # A stream may be readable only once, so the batches that are looked at must also be trained on.
            probes = list(itertools.islice(batches, math.ceil(recipe.PROBE_SAMPLES / self.data.batch_size)))
            self._begin(probes[0])
            history.resumed = self._at.steps
            begun = itertools.chain(probes, batches) if self.data.count is None and not history.resumed else None
            if begun is None:
                batches.close()
            if not self._is_over():
                self._feed, self._validation = self._feeds(probes[0])
                self._train(probes, begun)
        if self.keep_best and self._best:
            self.learner.restore(self._best)
        history += self._at.history
        history.before, history.best = self._at.before, self._at.best
        return history

    def _begin(self, first: Batch) -> None:
        self.learner.prepare(operands(self.learner, first, self.data.producer.name))
        if live := self.learner.network.file.live:
            live.reseed(self.data.seed)
        self._at, self._checkpoint = Position(), None
        self._best: Snapshot | None = None
        if self.folder:
            rate = self.trainer.learning_rate
            self._checkpoint = Checkpoint(self.folder, self.learner, self.data, self.held_back, rate)
            if resumed := self._checkpoint.resume():
                self._at, self._best = resumed
                self.trainer.learning_rate = self._at.rate
        self._at.epoch_steps = self.data.batch_count or self._at.epoch_steps
        self._saved = time.monotonic()

    def _feeds(self, first: Batch) -> tuple[Feed, Feed | None]:
        trunk = Trunk.of(self.learner, self.learner.arrays(first.inputs, first.targets), self.data)

        def feed(loader: Loader, cached: bool = True) -> Feed:
            if not (trunk and cached):
                return Feed(loader)
            return trunk.feed(loader, lambda done: self._report(Progress(0, done, loader.count, {})))

        is_float = not self.learner.network.file.quantization  # a quantised model is judged on its integers
        return feed(self.data), feed(self.held_back, is_float) if self.held_back else None

    def _train(self, probes: Sequence[Batch], begun: Iterable[Batch] | None) -> None:
        at = self._at
        if self.learner.memory_budget is not None:
            self._require_room(probes[0])
        if self._validation and (self.keep_best or self.patience) and at.before is None:
            at.before = evaluate(self.learner, self._validation, self.progress)
            at.best, self._best = len(at.history), self._snapshot()
        if self.learner.own_recipe and not self.learner.state.steps:
            self._prepare_head(probes)
            plan = self.learner.plan
            if plan and not plan.adapters and at.epoch_steps and self.trainer.schedule is recipe.schedule:
                body = [each for each in plan.trained if each not in plan.head]
                recipe.pace(self.learner.state.strides, body, at.epoch_steps * self.epochs)
        while not self._is_over():
            # If the program handles a signal and returns, the run goes on.
            with deferred_signals() if self._checkpoint else nullcontext(self._signals) as self._signals:
                with suppress(_Interrupted):
                    self._epoch(begun)
                self._save()
            begun = None

    def _require_room(self, first: Batch) -> None:
        """Build every program now, short batches' too, so that no budget is refused halfway through a run.

        A step needs more than an evaluation, so it goes first and says what budget would do.
        """
        for feed, training in ((self._feed, True), (self._validation, False)):
            if feed is None:
                continue
            loader, batches = feed.features or feed.samples, [first] if training else []
            if count := loader.count:
                sizes = {min(count, loader.batch_size), count % loader.batch_size} - {0}
                batches = [loader.take(loader.order()[:size]) for size in sorted(sizes, reverse=True)]
            for batch in batches:
                self.learner.program(_operands(self.learner, feed, batch), training, feed.tail)

    def _is_over(self) -> bool:
        done = len(self._at.history)
        tired = self.patience is not None and self._at.before is not None and done - self._at.best >= self.patience
        return done >= self.epochs or self._at.stopped or tired

    def _prepare_head(self, probes: Sequence[Batch]) -> None:
        learner, feed = self.learner, self._feed
        if feed.features:
            probes = list(itertools.islice(feed.features.batches(), len(probes)))

        def loss() -> float:
            at = Position()
            for _ in sweep(learner, feed, probes, at):
                pass
            return learner.objective.means(at.totals)["loss"]

        if learner.plan and (head := learner.plan.head):
            recipe.prepare_head(head, learner.is_new(head), learner.state.strides, loss)

    def _epoch(self, begun: Iterable[Batch] | None) -> None:
        at, means, loader = self._at, self.learner.objective.means, self._feed.features or self._feed.samples
        epoch = len(at.history) + 1
        with closing(loader.batches(epoch - 1, at.batches)) as batches:
            for _ in sweep(self.learner, self._feed, begun or batches, at, self._rate):
                self._report(Progress(epoch, at.samples, loader.count, means(at.totals)))
                if self._checkpoint and time.monotonic() - self._saved >= self.checkpoint_seconds:
                    self._save()
        metrics = means(at.totals)
        if loader.count is None:
            self._report(Progress(epoch, at.samples, at.samples, metrics))
        if self._validation:
            metrics |= {f"val_{k}": x for k, x in evaluate(self.learner, self._validation, self._report).items()}
        if at.before is not None and self._rank(metrics) > self._rank(self._best_metrics()):
            at.best, self._best = epoch, self._snapshot()
        at.history.append(metrics)
        self.learner.state.learned.epochs += 1
        at.epoch_steps, at.batches, at.samples, at.totals = at.batches, 0, 0, []
        at.stopped = any([callback(epoch, dict(metrics)) for callback in self.callbacks])  # noqa: C419

    def _rate(self) -> float:
        at, rate, schedule = self._at, self.trainer.learning_rate, self.trainer.schedule
        if schedule is None:
            return rate
        total = at.epoch_steps and at.epoch_steps * self.epochs
        # A file's own schedule goes by all the steps that its optimizer has taken.
        step = self.learner.state.steps if schedule is self.learner.network.file.training.schedule else at.steps
        return rate * require_amount("A schedule's factor", schedule(step, total))

    def _report(self, progress: Progress) -> None:
        if self.progress:
            self.progress(progress)
        if self._signals:
            raise _Interrupted

    def _best_metrics(self) -> Metrics:
        at = self._at
        return at.history[at.best - 1] if at.best else {f"val_{name}": x for name, x in (at.before or {}).items()}

    def _rank(self, metrics: Metrics) -> tuple[float, float]:
        """Accuracy, then loss. Class weights say that plain accuracy is not the aim."""
        accuracy = 0 if self.learner.objective.options.class_weights else metrics.get("val_accuracy", 0)
        return accuracy, -metrics["val_loss"]

    def _snapshot(self) -> Snapshot | None:
        return Snapshot(self.learner.changing().values()) if self.keep_best else None

    def _save(self) -> None:
        if self._checkpoint:
            self._at.rate = self.trainer.learning_rate
            self._checkpoint.save(self._at, self._best)
            self._saved = time.monotonic()
