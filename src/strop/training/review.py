"""Looking at a model's answers sample by sample: its confusions, its worst examples, and what it has forgotten."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from strop.compiler.backend import Executable
from strop.data import Loader
from strop.data.producer import spread
from strop.graph.types import Array
from strop.runtime.cache import Cache
from strop.training.faults import operands
from strop.training.learner import Learner

MOST_SAMPLES = 2000
DRIFTS_LISTED = 10


class Answers(NamedTuple):
    """Each has a row for each sample. The last three are None unless the model gives a sample one class."""

    rows: Array
    losses: Array
    truth: Array | None = None
    chosen: Array | None = None
    log_probabilities: Array | None = None


def answers(learner: Learner, loader: Loader) -> Answers:
    """From the file as it would run now, for an even spread of the samples."""
    network, programs = learner.network.scoring, Cache[Executable](2)
    network.file.catch_up()

    def compiled(arrays: Sequence[Array]) -> Executable:
        return network.backend.compile(learner.problem(arrays, network).by_sample())

    parts = []
    rows = loader.order()
    for batch in replace(loader, rows=rows[spread(len(rows), MOST_SAMPLES)]).batches():
        arrays = operands(learner, batch, loader.producer.name)
        losses, *classified = programs.get(tuple(each.shape for each in arrays), compiled, arrays)(*arrays)
        parts.append([batch.rows, losses, *(_classes(batch.targets[0], *classified) if classified else ())])
    return Answers(*map(np.concatenate, zip(*parts, strict=True)))


def _classes(targets: Array, scores: Array, logs: Array) -> list[Array]:
    targets, scores, logs = (each.reshape(len(logs), -1) for each in (targets, scores, logs))
    if logs.shape[1] == 1:  # one score stands for two classes
        with np.errstate(divide="ignore"):
            scores = logs = np.concatenate([np.log(-np.expm1(logs)), logs], 1)
    truth = targets.argmax(1) if targets.shape[1] > 1 else targets[:, 0].round().astype(np.int64)
    return [truth, scores.argmax(1), logs]


def drift(before: Answers, after: Answers, absent: Sequence[int], labels: Sequence[str]) -> dict[str, Any] | None:
    """How the classes that the data lacks have moved, on samples that are not theirs: there are no others at hand."""
    if not absent or before.log_probabilities is None or after.log_probabilities is None:
        return None
    old, new = (np.maximum(each[:, absent], -1e4) for each in (before.log_probabilities, after.log_probabilities))
    changes = (new - old).mean(0)
    furthest = np.argsort(-abs(changes), kind="stable")[:DRIFTS_LISTED]
    return {
        "classes": len(absent),
        "probability_before": float(np.exp(old).sum(1).mean()),
        "probability_after": float(np.exp(new).sum(1).mean()),
        "mean_change": float(abs(new - old).mean()),
        "same_favourite": float((old.argmax(1) == new.argmax(1)).mean()),
        "furthest": [{"label": labels[absent[at]], "change": float(changes[at])} for at in furthest],
    }
