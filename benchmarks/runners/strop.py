"""Strop, through its public names only."""

from collections.abc import Callable

import numpy as np

import strop
from benchmarks.jobs import Inference, Training


def trainer(job: Training, precision: str = "auto", memory_budget: str | None = None) -> Callable[[], float]:
    model = strop.load(job.model, threads=job.threads, precision=precision)
    optimizer = getattr(strop, job.optimizer)(job.rate)
    step = strop.Trainer(model, loss="cross_entropy", optimizer=optimizer, train="all", memory_budget=memory_budget).step
    return lambda: step(job.x, job.y)


def predictor(job: Inference, precision: str = "auto") -> Callable[[], np.ndarray | tuple[np.ndarray, ...]]:
    model = strop.load(job.model, threads=job.threads, precision=precision)
    return lambda: model(*job.inputs)
