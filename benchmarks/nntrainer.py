"""Training from scratch: NNTrainer's benchmark networks beside PyTorch, and ResNet-18 within a memory budget.

python -m benchmarks.nntrainer [--only lenet_mnist] [--rounds 5] [--threads 2]
"""

import argparse
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import strop
from benchmarks.ini_torch import Network
from benchmarks.jobs import Side, Training
from benchmarks.processes import launch, median_milliseconds
from benchmarks.samples import CORPUS
from benchmarks.train import ADAM_RATE, PYTORCH, loss_errors

FOLDER = CORPUS.parent / "nntrainer" / "bench"
MODELS = ("lenet_mnist", "resnet18_cifar100")
BATCH, SGD_RATE = 32, 1e-4
TOLERANCE, SPEED_UP, BUDGET_MEGABYTES = 1e-4, 2, 340

STROP = Side("strop", "strop")
BUDGETED = Side(f"strop-{BUDGET_MEGABYTES}MB", "strop", {"memory_budget": f"{BUDGET_MEGABYTES}MB"})


def prepared(name: str, folder: Path, threads: int) -> Training:
    """The same weights for both libraries, and one batch of uniform random inputs."""
    model = strop.load(FOLDER / f"{name}.ini")
    path = folder / f"{name}.ini"
    model.save(path)
    torch.save(Network(model.network.file), path.with_suffix(".pt"))
    random = np.random.default_rng(0)
    x = random.random((BATCH, *model.inputs[0].shape[1:]), np.float32)
    return Training(path, x, random.integers(model.outputs[0].shape[-1], size=BATCH), "SGD", SGD_RATE, threads)


def measure(name: str, threads: int, rounds: int) -> bool:
    """Prints the figures, and returns whether they meet their targets."""
    sides = [PYTORCH, STROP, *([BUDGETED] if name.startswith("resnet") else [])]
    with TemporaryDirectory() as folder, ExitStack() as stack:
        sgd = prepared(name, Path(folder), threads)
        error = loss_errors(sides[:2], sgd)[STROP.name]
        adam = replace(sgd, optimizer="Adam", rate=ADAM_RATE)
        processes = [stack.enter_context(launch(side, adam, folder)) for side in sides]
        times = median_milliseconds(processes, rounds)
        peaks = [process.ask("peak_megabytes") for process in processes]
    print(f"{name}: losses differ from PyTorch's by {error:.1e} at most")
    for side, milliseconds, peak in zip(sides, times, peaks, strict=True):
        print(f"  {side.name:12} {milliseconds:9.2f} ms  {times[0] / milliseconds:5.2f}x  {peak:6.0f} MB")
    fits = BUDGETED not in sides or peaks[-1] <= BUDGET_MEGABYTES
    return error <= TOLERANCE and times[0] / times[1] >= SPEED_UP and fits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    names = [options.only] if options.only else MODELS
    if missed := [name for name in names if not measure(name, options.threads, options.rounds)]:
        sys.exit(f"Targets missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
