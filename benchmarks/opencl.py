"""An Adam step on `opencl` beside tinygrad, on the same OpenCL device, in turns.

tinygrad lives in an environment of its own: python -m venv DIR && DIR/bin/pip install tinygrad numpy
It also needs the system's OpenCL loader, which is Debian's ocl-icd-libopencl1.
"""

import argparse
import sys
from contextlib import ExitStack
from dataclasses import replace
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import machine
from benchmarks.files import ensure_exported
from benchmarks.jobs import Side, Training
from benchmarks.processes import launch, median_milliseconds
from benchmarks.train import ADAM_RATE, loss_errors
from benchmarks.workloads import WORKLOADS
from strop.backends import report

LOSS_TOLERANCE = 1e-3


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.opencl", description=__doc__)
    parser.add_argument("python", help="the interpreter that has tinygrad")
    parser.add_argument("--only", nargs="+", default=["resnet8", "dscnn"], choices=[each.name for each in WORKLOADS])
    parser.add_argument("--beam", default="0", help="the width of tinygrad's search for kernels; 2 takes many minutes")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    workloads = [each for each in WORKLOADS if each.name in options.only]
    ensure_exported(workloads)
    environment = {"DEV": "CL", "JITBEAM": options.beam}
    tinygrad = Side("tinygrad", "tinygrad", environment=environment, python=options.python)
    sides, passed = [tinygrad, Side("opencl", "strop", {"backends": ["opencl"]})], True
    print(f"{machine.describe()['cpu']}; Strop runs on {report('opencl').devices[0]}\n")
    print("| model | batch | tinygrad, ms | Strop, ms | speed-up | difference in losses |\n|---|---|---|---|---|---|")
    for workload in workloads:
        with np.load(workload.path(".npz")) as data:
            sgd = Training(workload.path(".onnx"), data["x"], data["y"], "SGD", workload.sgd_rate, 2)
        error, adam = loss_errors(sides, sgd)["opencl"], replace(sgd, optimizer="Adam", rate=ADAM_RATE)
        with TemporaryDirectory() as cache, ExitStack() as stack:
            processes = [stack.enter_context(launch(side, adam, cache)) for side in sides]
            for process in processes:
                process.ask("results", 3)  # tinygrad's jit captures the second step and replays from the third
            theirs, ours = median_milliseconds(processes, options.rounds)
        print(f"| {workload.name} | {workload.batch} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.1f} | {error:.1e} |")
        passed &= ours <= theirs and error <= LOSS_TOLERANCE
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
