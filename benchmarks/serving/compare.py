"""Latency and throughput beside KServe and MLServer, in short turns, with every answer checked."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.serving.callers import Grpc, Http, Triton
from benchmarks.serving.servers import launch

CLIENTS = 16
WAYS = {"JSON": partial(Http, binary=False), "binary": partial(Http, binary=True), "gRPC": Grpc, "tritonclient": Triton}
LACKING = {("mlserver", "binary"), ("mlserver", "tritonclient")}  # it has no binary tensors

# Which model, how many clients, and the ways that a server may be called. Each server is credited with its best.
MEASURES = {
    "HTTP latency, µs": (0, 1, ["JSON", "binary"]),
    "gRPC latency, µs": (0, 1, ["gRPC"]),
    "tritonclient HTTP latency, µs": (0, 1, ["tritonclient"]),
    "HTTP requests a second": (1, CLIENTS, ["JSON", "binary"]),
    "gRPC requests a second": (1, CLIENTS, ["gRPC"]),
}


def example(model: Path | bytes) -> tuple[str, np.ndarray, np.ndarray]:
    """The input's name, an input, and ONNX Runtime's answer to it."""
    session = onnxruntime.InferenceSession(model)
    (declared,) = session.get_inputs()
    shape = [n if isinstance(n, int) else 1 for n in declared.shape]
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    return declared.name, x, session.run(None, {declared.name: x})[0]


def agrees(y: np.ndarray, expected: np.ndarray) -> bool:
    return y.shape == expected.shape and bool(np.abs(y - expected).max() <= 1e-4 * np.abs(expected).max())


def compare(
    names: Sequence[str], models: Sequence[Path], threads: Sequence[int], rounds: int, seconds: float
) -> dict[str, dict[str, dict[str, float | int | str]]]:
    """For each measure and server: its best median, with the threads and the way that gave it."""
    examples, figures = [example(each) for each in models], defaultdict(list)
    with ExitStack() as stack:
        servers = [stack.enter_context(launch(name, models, count)) for name in names for count in threads]
        trials = [
            (measure, server, way)
            for measure, (_, _, ways) in MEASURES.items()
            for way in ways
            for server in servers
            if (server.name, way) not in LACKING
        ]
        for turn in range(rounds + 1):  # the first is for warming up
            for measure, server, way in trials:
                model, clients, _ = MEASURES[measure]
                name, x, expected = examples[model]
                caller, start = WAYS[way](server, models[model].stem, name, x), time.perf_counter()
                times, y = caller.run(clients, seconds)
                rate = len(times) / (time.perf_counter() - start)
                if not agrees(y, expected):
                    raise RuntimeError(f"{server.name} gave a wrong answer by {way}")
                if turn:
                    figure = 1e6 * statistics.median(times) if clients == 1 else rate
                    figures[measure, server.name, server.threads, way].append(figure)
    best = defaultdict(dict)
    for (measure, name, count, way), own in figures.items():
        found = [{"figure": round(statistics.median(own)), "threads": count, "way": way}, best[measure].get(name)]
        choose = min if MEASURES[measure][1] == 1 else max
        best[measure][name] = choose(filter(None, found), key=lambda each: each["figure"])
    return dict(best)
