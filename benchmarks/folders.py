"""A whole `strop train` on a folder of JPEGs, beside the equivalent PyTorch script; and its memory on more data.

python -m benchmarks.folders [--pictures 2000] [--skip-memory] [MODEL ...]

Times are of whole processes. Strop runs twice: with an empty kernel cache, then with the one that that run left.
"""

import argparse
import compileall
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

import strop
from benchmarks import fashion
from benchmarks.files import ensure_exported
from benchmarks.workloads import WORKLOADS, Workload

# What is trained, for how many epochs, and the most of PyTorch's time that it may take.
RUNS = (("all", 5, 0.5), ("head", 10, 0.1))
MOST_GROWTH = 1.1


def write_folder(folder: Path, count: int, size: tuple[int, int] = (500, 375)) -> Path:
    """Fashion-MNIST, enlarged to the size of a typical picture in ImageNet."""
    pictures, labels = fashion.read("train")
    for name in fashion.LABELS:
        (folder / name).mkdir(parents=True)
    for at, (picture, label) in enumerate(zip(pictures[:count, 0], labels, strict=False)):
        photo = Image.fromarray(picture).resize(size, Image.Resampling.BICUBIC).convert("RGB")
        photo.save(folder / fashion.LABELS[label] / f"{at}.jpg", quality=90)
    return folder


def run(module: str, *arguments: object, **environment: str) -> tuple[float, float, str]:
    """The seconds on the clock and on the CPUs, and what it printed."""
    start, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    line = [sys.executable, "-m", module, *map(str, arguments)]
    printed = subprocess.run(line, check=True, capture_output=True, text=True, env=os.environ | environment).stdout
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, printed


def strop_train(workload: Workload, photos: Path, train: str, epochs: int, cache: Path) -> tuple[float, float, str]:
    files = [workload.path(".onnx"), photos, "-o", photos.with_name("tuned.onnx")]
    options = ["--preprocessing", "0..1", "--new-head", "--train", train, "--epochs", epochs, "--json"]
    return run("strop", "train", *files, *options, XDG_CACHE_HOME=str(cache))


def compare(workload: Workload, photos: Path) -> bool:
    met = True
    for train, epochs, most in RUNS:
        script = [workload.path(".pt"), photos, workload.sample[-1], epochs, train, photos.with_name("tuned.pt")]
        theirs, their_cpu, _ = run("benchmarks.folder_pytorch", *script)
        print(
            f"{workload.name}, {epochs} epochs of {train}: PyTorch {theirs:.1f} s ({their_cpu:.1f} s of CPU)",
            flush=True,
        )
        for state in ("cold", "warm"):
            ours, cpu, _ = strop_train(workload, photos, train, epochs, photos.with_name(f"{workload.name}-{train}"))
            met &= ours <= most * theirs
            verdict = f"{ours / theirs:.3f} of it, {'within' if ours <= most * theirs else 'OVER'} {most}"
            print(f"  Strop, {state} cache: {ours:.1f} s ({cpu:.1f} s of CPU); {verdict}", flush=True)
    return met


def memory(workload: Workload, folder: Path, count: int) -> bool:
    met, sets = True, [write_folder(folder / f"small{n}", n, (64, 48)) for n in (count, 10 * count)]
    for train, *_ in RUNS:
        runs = [strop_train(workload, photos, train, 2, folder / "cache") for photos in (*sets, *sets)]
        few, many = (json.loads(printed)["peak_bytes"] / 1e6 for *_, printed in runs[2:])  # with nothing to compile
        met &= many <= MOST_GROWTH * few
        print(f"{workload.name}, {train}: a peak of {few:.0f} MB on {count} pictures, {many:.0f} MB on {10 * count}")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["resnet8", "mobilenetv2"], metavar="MODEL")
    parser.add_argument("--pictures", type=int, default=2000)
    parser.add_argument("--skip-memory", action="store_true")
    options = parser.parse_args()
    compileall.compile_dir(Path(strop.__file__).parent, quiet=1)  # as pip has done for PyTorch
    by_name = {each.name: each for each in WORKLOADS}
    ensure_exported(workloads := [by_name[name] for name in options.names])
    with tempfile.TemporaryDirectory() as name:
        photos = write_folder(Path(name, "photos"), options.pictures)
        met = [compare(each, photos) for each in workloads]
        return not all([*met, options.skip_memory or memory(workloads[0], Path(name), options.pictures)])


if __name__ == "__main__":
    sys.exit(main())
