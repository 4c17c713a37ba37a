"""`strop train` is killed at random moments, and runs out of disk. Its checkpoint and its output must always load.

python -m benchmarks.durability [--kills 50]

The full disk is a small tmpfs in a mount namespace of its own, so it needs `unshare` and user namespaces.
"""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import strop
from strop import demo

EPOCHS = 150  # of one step each, so that most of the time goes into writing checkpoints


def command(folder: Path, output: Path, epochs: int = EPOCHS) -> list[str]:
    arguments = ["train", demo.MODEL, folder / "data.npz", "-o", output, "--epochs", epochs, "--threads", 1, "--json"]
    return [sys.executable, "-m", "strop", *map(str, arguments)]


def timed(arguments: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(arguments, check=True, capture_output=True)
    return time.perf_counter() - start


def require_intact(output: Path, expected: bytes) -> None:
    if (checkpoint := Path(f"{output}.checkpoint/checkpoint.safetensors")).exists():
        load_file(checkpoint)
    strop.load(output)
    if output.read_bytes() != expected:
        sys.exit(f"{output} is not what an undisturbed run writes")


def kills(folder: Path, count: int) -> None:
    output = folder / "tuned.onnx"
    timed(command(folder, output, 1))  # compiles
    starting, whole = timed(command(folder, output, 1)), timed(command(folder, output))
    expected, chance = output.read_bytes(), random.Random(0)
    killed = writing = finished = 0
    while killed < count:
        with subprocess.Popen(command(folder, output), stdout=subprocess.DEVNULL) as process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(chance.uniform(0.7 * starting, starting + (whole - starting) / 2))
            process.kill()
        if process.returncode > 0:
            sys.exit("A run could not resume")
        killed, finished = killed + (process.returncode < 0), finished + (process.returncode == 0)
        writing += any(folder.glob("*.checkpoint/.strop-*"))
        require_intact(output, expected)
    timed(command(folder, output))
    require_intact(output, expected)
    print(f"{killed} kills, {writing} of which left half a checkpoint beside the whole one: everything loaded.")
    print(f"All {finished + 1} runs that ended wrote the bytes of an undisturbed one.", flush=True)


def full_disk(folder: Path) -> None:
    """A run that holds a checkpoint is left less and less room, so that each of its writes fails in turn."""
    (disk := folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk], check=True)
    output, filler = disk / "tuned.onnx", disk / "filler"
    keep = ["--checkpoint", f"{output}.checkpoint"]
    timed(command(folder, output, 2) + keep)
    expected = output.read_bytes()
    with filler.open("wb", buffering=0) as file:
        file.write(bytes(shutil.disk_usage(disk).free - len(expected) // 2))
    for epochs, failing in ((3, "checkpoint.safetensors"), (2, "tuned.onnx")):
        error = subprocess.run(
            command(folder, output, epochs) + keep, capture_output=True, text=True, check=False
        ).stderr
        if f"{failing}: No space left on device" not in error or "Traceback" in error:
            sys.exit(f"Expected one line about a full disk, not: {error}")
        require_intact(output, expected)
    filler.unlink()
    timed(command(folder, output, 3) + keep)
    print("On a full disk the checkpoint and the model both stayed whole, and the run resumed once there was room.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--full-disk-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.full_disk_in:
        return full_disk(options.full_disk_in)
    with tempfile.TemporaryDirectory() as name, np.load(demo.PICTURES) as pictures:
        np.savez(Path(name, "data.npz"), x=demo.new_camera(pictures["x"][:40]), y=pictures["y"][:40])
        kills(Path(name), options.kills)
        inside = [sys.executable, "-m", "benchmarks.durability", "--full-disk-in", name]
        sys.exit(subprocess.run(["unshare", "--map-root-user", "--mount", *inside], check=False).returncode)


if __name__ == "__main__":
    main()
