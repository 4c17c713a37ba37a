"""Starts workers, and times them in turns."""

import os
import pickle
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from benchmarks.jobs import Inference, Side, Training
from benchmarks.workloads import ROOT

TURN_SECONDS = 0.15


class WorkerError(Exception):
    """A side's process ended early. Its own traceback is already on standard error."""


@dataclass
class Process:
    """The parent's end of a `benchmarks.worker`."""

    side: Side
    child: subprocess.Popen[bytes]
    first_result: Any = None
    startup_seconds: float = 0.0

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `Worker`. The answer comes once all of its threads are at rest."""
        try:
            pickle.dump((method, arguments), self.child.stdin)
            self.child.stdin.flush()
            return pickle.load(self.child.stdout)
        except (EOFError, BrokenPipeError):
            raise WorkerError(f"{self.side.name} ended with status {self.child.wait()}") from None


@contextmanager
def launch(side: Side, job: Training | Inference, cache: str) -> Iterator[Process]:
    """A fresh process that has loaded the job and run it once. It keeps any code that it compiles under `cache`."""
    caches = {"STROP_CACHE": f"{cache}/{side.name}", "TORCHINDUCTOR_CACHE_DIR": f"{cache}/{side.name}"}
    environment = {**os.environ, **caches, **side.environment}
    command = [side.python, "-m", "benchmarks.worker"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT, env=environment) as child:
        process = Process(side, child)
        process.first_result, process.startup_seconds = process.ask("start", side, job)
        yield process


def median_milliseconds(processes: Sequence[Process], rounds: int) -> list[float]:
    """Each process's median time for a call. Short turns expose all of them to the same drift in the machine."""
    durations: list[list[float]] = [[] for _ in processes]
    for _ in range(rounds):
        for process, own in zip(processes, durations, strict=True):
            own += process.ask("durations", TURN_SECONDS)
    return [1000 * statistics.median(own) for own in durations]
