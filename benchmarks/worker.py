"""The program in each side's process: it holds one loaded model and answers pickled requests on its standard input."""

import importlib
import os
import pickle
import sys
import time
from typing import Any

from benchmarks import machine
from benchmarks.jobs import Inference, Side, Training

IDLE_PROBE_SECONDS = 0.01
IDLE_PROBES = 200


class Worker:
    def start(self, side: Side, job: Training | Inference) -> tuple[Any, float]:
        """The first call's result, and the seconds from loading the model to the end of that call."""
        runner = importlib.import_module(f"benchmarks.runners.{side.runner}")
        load = runner.trainer if isinstance(job, Training) else runner.predictor
        start = time.perf_counter()
        self.call = load(job, **side.options)
        result = self.call()
        seconds = time.perf_counter() - start
        if not side.is_peer and "torch" in sys.modules:
            raise RuntimeError("Strop's process imported PyTorch, which would count towards its memory.")
        return result, seconds

    def results(self, count: int) -> list[Any]:
        return [self.call() for _ in range(count)]

    def durations(self, seconds: float) -> list[float]:
        """The time of each call in a turn of about `seconds`, and of two calls at least."""
        call, clock = self.call, time.perf_counter
        call()  # Wakes the threads and refills the caches after the other sides' turns.
        durations: list[float] = []
        deadline = clock() + seconds
        while (start := clock()) < deadline or len(durations) < 2:
            call()
            durations.append(clock() - start)
        return durations

    def peak_megabytes(self) -> float:
        return machine.peak_megabytes()


def wait_until_idle() -> None:
    """Thread pools spin for a while after their work, and would take cores from the side whose turn is next."""
    for _ in range(IDLE_PROBES):
        before = time.process_time()
        time.sleep(IDLE_PROBE_SECONDS)
        if time.process_time() - before < IDLE_PROBE_SECONDS / 20:
            return
    raise RuntimeError("This process keeps using the CPU with no work to do, so the others cannot be timed fairly.")


def serve() -> None:
    # Replies keep the pipe to themselves: whatever a library prints goes to standard error.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    worker = Worker()
    while sys.stdin.buffer.peek():
        method, arguments = pickle.load(sys.stdin.buffer)
        reply = getattr(worker, method)(*arguments)
        wait_until_idle()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
