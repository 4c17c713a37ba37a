"""One Adam step beside PyTorch: agreement first, then start-up, time and memory."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.jobs import STROP_SIDES, Side, Training
from benchmarks.processes import launch, median_milliseconds
from benchmarks.results import Figures
from benchmarks.workloads import Workload

# With glibc's defaults PyTorch gives its activations back to the system and faults them in again on every step.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}
PYTORCH = Side("pytorch", "pytorch", environment=KEEP_FREED_MEMORY)
COMPILED_PYTORCH = Side("torch.compile", "pytorch", {"compiled": True}, KEEP_FREED_MEMORY)
SIDES = (PYTORCH, *STROP_SIDES)  # The first is the reference.

CHECKED_STEPS = 10
# The rate does not change the work. A small one keeps thousands of steps on one batch from driving the loss to zero.
ADAM_RATE = 1e-6


def measure(workload: Workload, sides: Sequence[Side], batch: int, threads: int, rounds: int) -> dict[str, Figures]:
    with np.load(workload.path(".npz")) as data:
        rows = np.arange(batch) % workload.batch
        sgd = Training(workload.path(".onnx"), data["x"][rows], data["y"][rows], "SGD", workload.sgd_rate, threads)
    adam = replace(sgd, optimizer="Adam", rate=ADAM_RATE)
    figures = {name: {"error": error} for name, error in loss_errors(sides, sgd).items()}

    with TemporaryDirectory() as cache, ExitStack() as stack:
        for side in sides:
            if side != PYTORCH:  # Eager PyTorch has no cache to fill.
                figures[side.name] |= cold_start(side, adam, cache)
        processes = [stack.enter_context(launch(side, adam, cache)) for side in sides]
        for process, milliseconds in zip(processes, median_milliseconds(processes, rounds), strict=True):
            figures[process.side.name] |= {
                "milliseconds": milliseconds,
                "peak_megabytes": process.ask("peak_megabytes"),
                "startup_seconds": process.startup_seconds,
            }
    return figures


def loss_errors(sides: Sequence[Side], job: Training) -> dict[str, float]:
    """Each side's worst relative difference from the first side's losses."""
    losses = {}
    for side in sides:
        with TemporaryDirectory() as cache, launch(side, job, cache) as process:
            losses[side.name] = np.array([process.first_result, *process.ask("results", CHECKED_STEPS - 1)])
    expected = losses[sides[0].name]
    return {name: float(np.abs(actual / expected - 1).max()) for name, actual in losses.items()}


def cold_start(side: Side, job: Training, cache: str) -> Figures:
    """The cost of a first run, which fills the side's empty cache."""
    with launch(side, job, cache) as process:
        process.ask("results", 2)  # The first step may not have touched all the memory that later ones use.
        return {"cold_peak_megabytes": process.ask("peak_megabytes"), "cold_startup_seconds": process.startup_seconds}
