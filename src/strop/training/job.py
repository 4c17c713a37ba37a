"""`strop train` and `strop eval` from end to end: a model file and a user's data in, a better file out."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from strop.data import Loader
from strop.errors import StropError
from strop.runtime.model import Model
from strop.system.usage import peak_memory
from strop.training import checkpoints, classes, review
from strop.training.budget import BudgetError
from strop.training.classes import Match
from strop.training.fitting import Listener, Progress
from strop.training.intake import open_loader
from strop.training.objective import Metrics
from strop.training.trainer import Trainer

Tell = Callable[[str], None]
# A tenth of a small data set is too few samples to choose an epoch by.
SMALL_DATA, SMALL_PART, USUAL_PART = 500, 0.2, 0.1


@dataclass
class Reading:
    """How to read the user's data."""

    preprocessing: str | None = None
    labels: Sequence[str] | None = None  # the model's classes, or with `head="new"` those of the new head
    head: str | None = None  # "add" or "new"
    table: Mapping[str, Any] = field(default_factory=dict)  # options for a CSV file

    def open(self, model: Model, data: Any, tell: Tell, remember: bool = False) -> Loader:
        declared = model.network.file.training.loss
        targets = list(declared) if isinstance(declared, Mapping) else model.outputs.names[:1]
        loader = open_loader(model, data, targets, self.preprocessing, remember=remember, **self.table)
        if skipped := getattr(loader.producer, "skipped", None):
            tell(f"Left out {len(skipped)} of the files in {data}, which are not samples: {classes.shown(skipped)}.")
        return loader

    def name_classes(self, model: Model) -> None:
        if self.labels and self.head == "new":
            model.replace_head(self.labels)
        elif self.labels:
            try:
                model.labels = list(self.labels)
            except StropError as error:
                raise StropError(str(error), remedy="To train a new head for them, add --new-head.") from error


def evaluate(
    trainer: Trainer, data: Path, reading: Reading, batch_size: int, tell: Tell, progress: Listener
) -> Metrics:
    reading.name_classes(trainer.model)
    return trainer.evaluate(reading.open(trainer.model, data, tell), batch_size, progress)


@dataclass
class Job:
    """`training` and `fitting` hold keywords for `Trainer` and for `fit`."""

    model: Model
    data: Path | None
    output: Path
    reading: Reading
    validation: Path | float | None
    learning_rate: float | None
    balance: bool
    training: Mapping[str, Any]
    fitting: Mapping[str, Any]
    checkpoint: Path | None
    restart: bool
    report: Path | None
    tell: Tell
    best_output: Path | None = None  # an INI file's `save_best_path`

    @property
    def folder(self) -> Path:
        return self.checkpoint or self.output.with_name(f"{self.output.name}.checkpoint")

    def run(self, progress: Listener) -> dict[str, Any]:
        """Returns plain data, ready for JSON."""
        start, model = time.perf_counter(), self.model
        match, data, held_back = self._data()
        trainer = Trainer(model, class_weights=self._balanced(data) if self.balance else None, **self.training)
        if self.learning_rate is not None:
            trainer.learning_rate = self.learning_rate
        judged = held_back or replace(data, shuffle=False, augment=None)
        reviewed = bool(self.report or match.absent) and judged.count is not None
        try:
            before = review.answers(trainer.learner, trainer.checked(judged)) if reviewed else None
        except BudgetError as refusal:
            raise self._greater(refusal, trainer, data, held_back) from None

        if self.restart:
            self._discard_checkpoint()
        try:
            keywords: dict[str, Any] = {
                "checkpoint": self.folder,
                "keep_best": held_back is not None,
                "progress": progress,
            }
            history = trainer.fit(data, validation=held_back, **keywords, **self.fitting)
            model.save(self.output)
            if self.best_output and held_back:
                model.save(self.best_output)
            if self.checkpoint is None:
                self._discard_checkpoint()
        finally:
            if self.checkpoint is None:
                with suppress(OSError):
                    self.folder.rmdir()  # only if it is empty

        after = review.answers(trainer.learner, trainer.checked(judged)) if reviewed else None
        labels = model.labels or list(map(str, range(max(match.absent, default=0) + 1)))
        best = {name[4:]: x for name, x in history[history.best - 1].items() if name.startswith("val_")}
        result = {
            "output": str(self.output),
            "samples": data.count,
            "held_back": held_back.count if held_back else 0,
            "head": match.action,
            "labels": model.labels,
            "history": list(history),
            "resumed_steps": history.resumed,
            "best_epoch": history.best if held_back else len(history),
            "before": history.before,
            "after": (best if history.best else history.before) or None,
            "drift": review.drift(before, after, match.absent, labels) if before and after else None,
            "seconds": time.perf_counter() - start,
            "peak_bytes": peak_memory(),
        }
        if self.report:
            from strop.training.report import write_report

            write_report(self.report, result, trainer, data, judged, after)
        return result

    def _greater(self, refusal: BudgetError, trainer: Trainer, data: Loader, held_back: Loader | None) -> BudgetError:
        """The run itself may need more than its review did. It is begun, to find out, and stopped at its first pass."""

        def stop(progress: Progress) -> None:
            if progress.epoch != 0:
                raise refusal

        try:
            trainer.fit(data, validation=held_back, progress=stop, **self.fitting)
        except BudgetError as other:
            return max(refusal, other, key=lambda each: each.megabytes)
        return refusal

    def _data(self) -> tuple[Match, Loader, Loader | None]:
        """Open the data, make the head suit it, and hold some back."""
        model, reading, declared = self.model, self.reading, self.model.network.file.training
        given, validation = self.data, self.validation
        if given is None:
            if declared.data is None:
                raise StropError(f"{model.network.file.path} names no data of its own.", remedy="Give DATA.")
            given, own = declared.data()
            validation = own if validation is None else validation
        headless = model.network.file.is_headless
        reading.name_classes(model)
        data = reading.open(model, given, self.tell, remember=True)
        if reading.labels and reading.head == "new":
            classes.fit_head(model, data, model.outputs[0].name, "keep")
            match = Match("replaced", reading.labels)
        else:
            match = classes.fit_head(model, data, model.outputs[0].name, reading.head)
        self._announce(match, headless)
        size, seed = self.fitting.get("batch_size") or declared.batch_size, self.fitting.get("seed") or 0
        data = replace(data, batch_size=size, shuffle=True, seed=seed)
        if validation is None and data.count is not None:
            validation = SMALL_PART if data.count < SMALL_DATA else USUAL_PART
        if not validation:
            return match, data, None
        if isinstance(validation, float):
            return match, *data.split(validation)
        return match, data, replace(reading.open(model, validation, self.tell), batch_size=size)

    def _announce(self, match: Match, headless: bool) -> None:
        if match.action == "replaced" and headless:
            self.tell(f"The encoder gets a head, for {classes.shown(match.changed)}.")
        elif match.action == "replaced":
            self.tell(f"The model gets a new head, for {classes.shown(match.changed)}; its old classes are gone.")
        elif match.action == "added":
            self.tell(f"The model keeps its classes, and gains {classes.shown(match.changed)}.")
        if match.absent:
            self.tell(f"The data has no samples of {len(match.absent)} of the model's classes, which it may forget.")

    def _balanced(self, data: Loader) -> list[float]:
        """Weights under which each class that occurs counts as much as any other."""
        data = classes.renumbered(data, self.model)
        counts, count = classes.class_counts(data), classes.class_count(self.model, self.model.outputs[0].name)
        if not counts:
            raise StropError("Only data with a class for each sample can be balanced.")
        counts = counts if data.renumber is None else {int(data.renumber[at]): n for at, n in counts.items()}
        mean = sum(counts.values()) / len(counts)
        return [mean / counts.get(at, mean) for at in range(count)]

    def _discard_checkpoint(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            (self.folder / checkpoints.NAME).unlink()
