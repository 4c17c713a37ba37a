"""Inference on one sample beside other runtimes, each at its best thread count."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.jobs import STROP_SIDES, Inference, Side
from benchmarks.processes import launch, median_milliseconds
from benchmarks.results import Figures
from benchmarks.workloads import Workload

# The sides for each kind of model file. The first is the reference. Another format needs a row and its peer's runner.
SIDES = {".onnx": (Side("onnxruntime", "onnxruntime"), Side("openvino", "openvino"), *STROP_SIDES)}

Outputs = np.ndarray | Sequence[np.ndarray]


def first_sample(workload: Workload) -> tuple[np.ndarray, ...]:
    with np.load(workload.path(".npz")) as data:
        return (data["x"][:1],)


def measure(
    model: Path, inputs: tuple[np.ndarray, ...], sides: Sequence[Side], threads: int, rounds: int
) -> dict[str, Figures]:
    """Each side's time at the better of one thread and `threads`, and its worse error of the two."""
    entries = [(side, count) for side in sides for count in sorted({1, threads})]
    with TemporaryDirectory() as cache, ExitStack() as stack:
        processes = [stack.enter_context(launch(side, Inference(model, inputs, n), cache)) for side, n in entries]
        errors = [output_error(process.first_result, processes[0].first_result) for process in processes]
        times = median_milliseconds(processes, rounds)

    figures = {}
    for side in sides:
        own = [index for index, (entrant, _) in enumerate(entries) if entrant == side]
        best = min(own, key=times.__getitem__)
        error = float(np.max([errors[index] for index in own]))
        figures[side.name] = {"error": error, "milliseconds": times[best], "threads": entries[best][1]}
    return figures


def output_error(actual: Outputs, expected: Outputs) -> float:
    """The worst relative error in norm over the outputs; infinite if their shapes differ."""
    actual, expected = ([outputs] if isinstance(outputs, np.ndarray) else outputs for outputs in (actual, expected))
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return np.inf
    errors = [
        np.linalg.norm(got.astype(np.float64) - wanted) / np.linalg.norm(wanted)
        for got, wanted in zip(actual, expected, strict=True)
    ]
    return float(np.max(errors))
