"""Strop, through its public names only."""

from collections.abc import Callable
from typing import Any

import numpy as np

import strop
from benchmarks.jobs import Inference, Training


def trainer(job: Training, memory_budget: str | None = None, **settings: Any) -> Callable[[], float]:
    model = strop.load(job.model, threads=job.threads, **settings)
    optimizer = getattr(strop, job.optimizer)(job.rate)
    step = strop.Trainer(
        model, loss="cross_entropy", optimizer=optimizer, train="all", memory_budget=memory_budget
    ).step
    return lambda: step(job.x, job.y)


def predictor(job: Inference, **settings: Any) -> Callable[[], np.ndarray | tuple[np.ndarray, ...]]:
    model = strop.load(job.model, threads=job.threads, **settings)
    return lambda: model(*job.inputs)
