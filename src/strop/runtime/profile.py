"""Where a program's time goes, and how far each kernel is from what this machine can do."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from strop.compiler.backend import Backend, Executable, Program
from strop.graph import ops
from strop.graph.core import Value, trace
from strop.graph.types import FLOAT32, Array, type_of
from strop.runtime.network import Network
from strop.runtime.tracing import write_trace


class Limits(NamedTuple):
    products: float  # float32 multiply-adds a second
    moved: float  # bytes a second, from main memory


def measure_limits(backend: Backend) -> Limits:
    """The best that the backend does on a product that fits in cache, and on a sum that does not."""

    def rate(work: int, function: Callable[..., Value], *arrays: Array) -> float:
        program = backend.compile(Program(trace(function, map(type_of, arrays))))
        return work / min(_durations(lambda: program(*arrays), 0.1))

    a, b = np.ones((1536 * backend.threads, 128), FLOAT32), np.ones((128, 64), FLOAT32)
    far = np.ones(24 << 20, FLOAT32)
    return Limits(
        rate(a.size * b.shape[1], ops.matmul, a, b), rate(far.nbytes, lambda x: ops.sum(x.reshape(64, -1), 1), far)
    )


def example_inputs(network: Network, shapes: Sequence[Sequence[int]]) -> list[Array]:
    """Floats from 0 to 1, and integers that are 0 or 1, which suits any table."""
    random = np.random.default_rng(0)
    pairs = zip(network.inputs, shapes, strict=True)
    return [np.asarray(random.random(shape) * (1 if x.dtype.kind == "f" else 2)).astype(x.dtype) for x, shape in pairs]


def profile(
    call: Callable[[], object],
    program: Executable,
    arrays: Sequence[Array],
    backend: Backend,
    seconds: float,
    trace: Path | None = None,
) -> dict[str, Any]:
    """Plain data. `call` is the user's own call, and runs `program` on `arrays`."""
    each = statistics.median(_durations(call, seconds / 2))
    costs = program.profile(*arrays, runs=max(2, int(seconds / 2 / each)))
    if trace:
        write_trace(trace, costs, backend.config.id)
    limits, total = measure_limits(backend), sum(cost.seconds for cost in costs)
    kernels = [
        {
            "node": cost.origin,
            "work": cost.work,
            "seconds": cost.seconds,
            "share": cost.seconds / total,
            "of_arithmetic_limit": cost.products / cost.seconds / limits.products,
            "of_memory_limit": cost.moved / cost.seconds / limits.moved,
        }
        for cost in costs
        if cost.seconds
    ]
    return {
        "seconds": each,
        "threads": backend.threads,
        "limits": {"multiply_adds_per_second": limits.products, "bytes_per_second": limits.moved},
        "arithmetic_floor_seconds": sum(cost.products for cost in costs) / limits.products,
        "kernels": kernels,
    }


def _durations(call: Callable[[], object], seconds: float) -> list[float]:
    call()
    durations: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(durations) < 3:
        call()
        durations.append(time.perf_counter() - start)
    return durations
