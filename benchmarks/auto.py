"""placement="auto" beside each backend alone, by interleaved medians. It fails where "auto" is over 10% slower."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.files import ensure_exported
from benchmarks.jobs import Inference, Side, Training
from benchmarks.processes import launch, median_milliseconds
from benchmarks.samples import SAMPLES
from benchmarks.train import ADAM_RATE
from benchmarks.workloads import WORKLOADS

ALLOWED = 1.1


def measure(job: Inference | Training, backends: Sequence[str], rounds: int) -> list[float]:
    sides = [Side(name, "strop", {"backends": [name]}) for name in backends]
    sides.append(Side("auto", "strop", {"backends": backends, "placement": "auto"}))
    with TemporaryDirectory() as cache, ExitStack() as stack:
        return median_milliseconds([stack.enter_context(launch(side, job, cache)) for side in sides], rounds)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.auto", description=__doc__)
    parser.add_argument("task", nargs="?", choices=["infer", "train"], default="infer")
    parser.add_argument("--only", nargs="+", default=["core", "breadth", "tflite"], help="suites or models")
    parser.add_argument("--backends", nargs="+", default=["cpu", "onnxruntime", "opencl"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    listed = WORKLOADS if options.task == "train" else [each for each in SAMPLES if not each.options]
    chosen = [each for each in listed if {each.name, each.suite} & set(options.only)]
    ensure_exported(each for each in WORKLOADS if each.name in {x.name for x in chosen})
    columns, worst = ["model", "batch", *options.backends, "auto", "auto / best"], 0.0
    print(f"Milliseconds.\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for each in chosen:
        if options.task == "train":
            with np.load(each.path(".npz")) as data:
                job = Training(each.path(".onnx"), data["x"], data["y"], "Adam", ADAM_RATE, options.threads)
        else:
            job = Inference(each.model, each.inputs(), options.threads)
        *singles, auto = measure(job, options.backends, options.rounds)
        worst = max(worst, auto / min(singles))
        times = " | ".join(f"{x:.4g}" for x in (*singles, auto))
        print(f"| {each.name} | {each.batch} | {times} | {auto / min(singles):.2f} |", flush=True)
    return 0 if worst <= ALLOWED else 1


if __name__ == "__main__":
    sys.exit(main())
