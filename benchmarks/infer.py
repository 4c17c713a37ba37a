"""Inference beside other runtimes, each at its best thread count."""

import sys
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.jobs import STROP_SIDES, Inference, Side
from benchmarks.processes import WorkerError, launch, median_milliseconds
from benchmarks.results import Figures
from benchmarks.samples import Sample

ONNX_RUNTIME, OPENVINO = Side("onnxruntime", "onnxruntime"), Side("openvino", "openvino")
# For each kind of file: the side whose outputs count as right, and the format's own runtime.
JUDGES = {".onnx": ONNX_RUNTIME, ".tflite": Side("reference", "litert", {"reference": True})}
OWN_RUNTIMES = {".onnx": ONNX_RUNTIME, ".tflite": Side("litert", "litert")}
CUSTOM = ("selfie_segmentation_fp16",)  # The reference kernels lack one of its operators.

Outputs = np.ndarray | Sequence[np.ndarray]


def measure(sample: Sample, skipped: Collection[str], threads: int, rounds: int) -> dict[str, Figures]:
    """Each side's time and worst error. A peer gets the better of one thread and `threads`; Strop chooses by itself."""
    sides = [OWN_RUNTIMES[sample.model.suffix], OPENVINO, *STROP_SIDES]
    if sample.options:  # ONNX Runtime has no such setting, and keeps its own.
        sides[1:] = [replace(side, options=sample.options) for side in sides[1:3]]
    job = Inference(sample.model, sample.inputs(), 1)
    with TemporaryDirectory() as cache, ExitStack() as stack:
        judges = OWN_RUNTIMES if sample.name in CUSTOM else JUDGES
        with launch(judges[sample.model.suffix], job, cache) as judge:
            expected = judge.first_result
        entries = {}
        for side in (side for side in sides if side.name not in skipped):
            try:
                for count in sorted({1, threads}) if side.is_peer else [threads]:
                    entries[side.name, count] = stack.enter_context(launch(side, replace(job, threads=count), cache))
            except WorkerError:
                if side.runner != "openvino":
                    raise
                print(f"OpenVINO cannot run {sample.name}", file=sys.stderr)
        times = dict(zip(entries, median_milliseconds(list(entries.values()), rounds), strict=True))

    figures = {}
    for name in dict.fromkeys(name for name, _ in entries):
        own = [entry for entry in entries if entry[0] == name]
        best = min(own, key=times.__getitem__)
        error = float(np.max([output_error(entries[entry].first_result, expected) for entry in own]))
        figures[name] = {"error": error, "milliseconds": times[best], "threads": best[1]}
    return figures


def output_error(actual: Outputs, expected: Outputs) -> float:
    """The relative error in norm of all the outputs together; infinite if their shapes differ."""
    actual, expected = ([outputs] if isinstance(outputs, np.ndarray) else outputs for outputs in (actual, expected))
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return np.inf
    got, wanted = (np.concatenate([x.astype(np.float64).ravel() for x in outputs]) for outputs in (actual, expected))
    return float(np.linalg.norm(got - wanted) / (np.linalg.norm(wanted) or 1))
