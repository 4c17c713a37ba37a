"""What a user waits for: `python -m benchmarks.commands [commands] [growth]`.

`commands` times each command on the demo's model, from the start of its process to the end, with the kernel cache empty
and then filled. `growth` loads and runs models of a usual size and of ten times that, each in a process of its own.
The exit status is 1 if a target is missed.
"""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np

WARM_RUNS = 3
STREAM = (
    "videotestsrc num-buffers=30 ! video/x-raw,format=GRAY8,width=28,height=28 ! tensor_converter"
    " ! tensor_transform mode=typecast option=float32 ! tensor_filter model=model.onnx ! fakesink"
)
# Each command, and the seconds that it may take with a warm cache.
COMMANDS = {
    "--help": 0.2,
    "run model.onnx photo.jpg --preprocessing 0..255": 1.0,
    "run model.tflite x.npy": 1.0,
    "inspect model.onnx": None,
    "eval model.onnx photos --preprocessing 0..255": None,
    "train model.onnx photos --preprocessing 0..255 -o tuned.onnx --epochs 1": None,
    "convert model.onnx -o converted.tflite": None,
    "convert model.tflite -o converted.onnx": None,
    "quantize model.onnx x.npy -o int8.onnx": None,
    "bench model.onnx --seconds 0.1": None,
    f"pipeline '{STREAM}'": None,
    "serve model.onnx --http-port 0 --grpc-port 0 --json": None,
    "demo": None,
}
# Dense layers and their width: the usual size, and ten times the weights or the nodes.
SIZES = {"weights": ((4, 1000), (4, 3162)), "nodes": ((100, 32), (1000, 32))}
ALLOWED_GROWTH = 15  # ten is in step; the rest is for noise and the processor's caches


def command_seconds(command: str, folder: Path, cache: str) -> float:
    """A server is timed until it prints its addresses."""
    arguments = [sys.executable, "-m", "strop", *shlex.split(command)]
    options = {"cwd": folder, "env": {**os.environ, "STROP_CACHE": cache}, "stdout": subprocess.PIPE, "text": True}
    start = time.perf_counter()
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, **options) as child:
        if command.startswith("serve") and child.stdout.readline():
            seconds = time.perf_counter() - start
            child.terminate()
            child.communicate()
            return seconds
        _, errors = child.communicate()
    if child.returncode:
        raise SystemExit(f"strop {command} failed: {errors}")
    return time.perf_counter() - start


def commands(folder: Path) -> bool:
    import strop
    from strop.demo import PICTURES, materials, new_camera

    with chdir(folder):
        materials.pictures()
        strop.load("model.onnx").save("model.tflite")
        np.save("x.npy", new_camera(np.load(PICTURES)["x"][:32]))
    print("| command | cold, s | warm, s | target, s |\n|---|---|---|---|")
    met = True
    for command, target in COMMANDS.items():
        with tempfile.TemporaryDirectory() as cache:
            cold, *others = (command_seconds(command, folder, cache) for _ in range(1 + WARM_RUNS))
        warm = statistics.median(others)
        name = " ".join(word for word in shlex.split(command)[:2] if " " not in word)
        print(f"| `strop {name}` | {cold:.2f} | {warm:.2f} | {target or ''} |", flush=True)
        met &= target is None or warm <= target
    return met


def write_dense(path: Path, layers: int, width: int) -> None:
    import onnx
    from onnx import helper, numpy_helper

    random, nodes, weights = np.random.default_rng(0), [], []
    for at in range(layers):
        matrix = random.standard_normal((width, width), np.float32) * np.float32((2 / width) ** 0.5)
        weights += [numpy_helper.from_array(matrix, f"w{at}"), numpy_helper.from_array(matrix[0], f"b{at}")]
        nodes.append(helper.make_node("Gemm", [f"x{at}", f"w{at}", f"b{at}"], [f"z{at}"], transB=1))
        nodes.append(helper.make_node("Relu", [f"z{at}"], [f"x{at + 1}"]))
    ends = ([helper.make_tensor_value_info(f"x{at}", onnx.TensorProto.FLOAT, (1, width))] for at in (0, layers))
    graph = helper.make_graph(nodes, "dense", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


def measure(small: str, path: str) -> None:
    """A small model of the same format goes first, so that imports are not counted."""
    import strop
    from strop.system.usage import peak_memory, resident_memory

    def costs(file: str) -> list[float]:
        before, start = resident_memory(), time.perf_counter()
        model = strop.load(file)
        loaded = time.perf_counter()
        model(np.ones(model.inputs[0].shape, np.float32))
        return [loaded - start, time.perf_counter() - loaded, (peak_memory() - before) / 1e6]

    costs(small)
    print(json.dumps(costs(path)))


def model_costs(small: Path, path: Path) -> np.ndarray:
    """Medians over several processes, after one that fills the kernel cache."""
    command = [sys.executable, "-m", "benchmarks.commands", "measure", str(small), str(path)]
    environment = {**os.environ, "STROP_CACHE": str(path.parent / "cache")}
    _, *warm = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(1 + WARM_RUNS))
    return np.median(warm, axis=0)


def growth(folder: Path) -> bool:
    import strop

    def both_formats(layers: int, width: int) -> list[Path]:
        path = folder / f"{layers}x{width}.onnx"
        write_dense(path, layers, width)
        strop.load(path).save(path.with_suffix(".tflite"))
        return [path, path.with_suffix(".tflite")]

    print("| format | ten times the | file, MB | load, s | first call, s | added peak, MB |\n|---|---|---|---|---|---|")
    met, smallest = True, both_formats(2, 8)
    for kind, sizes in SIZES.items():
        for small, *paths in zip(smallest, *(both_formats(*size) for size in sizes), strict=True):
            usual, large = (np.array([path.stat().st_size / 1e6, *model_costs(small, path)]) for path in paths)
            cells = " | ".join(f"{a:.3g} to {b:.3g}" for a, b in zip(usual, large, strict=True))
            print(f"| {small.suffix} | {kind} | {cells} |", flush=True)
            met &= bool((large <= ALLOWED_GROWTH * usual).all())
    return met


def main(names: list[str]) -> bool:
    checks = {"commands": commands, "growth": growth}
    if set(names) - set(checks):
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        results = [checks[name](Path(folder)) for name in names or checks]
    return all(results)


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(*sys.argv[2:])
    elif not main(sys.argv[1:]):
        raise SystemExit("A target was missed.")
