"""What sharing a step between two Ray workers costs, on one machine.

scripts/offline.sh .venv-fleet/bin/python -m benchmarks.fleet

Every process has one thread. The overhead is the shared step's time, less one process's time for half the batch.
"""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import strop
from strop import demo
from strop.fleet import ray as fleet

STEPS = 16


def dense(folder: Path, width: int) -> Path:
    """Many weights and little arithmetic, so that nearly all of a step is communication."""
    graph = f"(float[n, {width}] x) => (float[n, {width}] y) {{ y = MatMul(x, w) }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> dense {graph}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(width, dtype=np.float32), "w"))
    onnx.save(model, path := folder / f"dense{width}.onnx")
    return path


def step_ms(fit, path: Path, batch: int) -> float:
    """The median, so that starting and compiling do not count."""
    model, ends = strop.load(path, threads=1), []
    x = np.random.default_rng(0).random((batch, *model.inputs[0].shape[1:]), np.float32)
    trainer, data = strop.Trainer(model, optimizer=strop.Adam()), (x, np.arange(batch) % 10)
    fit(trainer, data, epochs=STEPS, batch_size=batch, progress=lambda _: ends.append(time.perf_counter()))
    return 1000 * statistics.median(np.diff(ends))


def main() -> None:
    fleet.start(cpus=2)
    print("| model | trained MB | batch | one process, ms | two workers, ms | overhead, ms |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as name:
        cases = [(demo.MODEL, 32), (demo.MODEL, 1024), (dense(Path(name), 1000), 32), (dense(Path(name), 3000), 32)]
        for path, batch in cases:
            size = sum(each.nbytes for each in strop.load(path).weights.values()) / 1e6
            whole, half = (step_ms(strop.Trainer.fit, path, samples) for samples in (batch, batch // 2))
            shared = step_ms(partial(fleet.fit, workers=2), path, batch)
            print(
                f"| {path.stem} | {size:.1f} | {batch} | {whole:.1f} | {shared:.1f} | {shared - half:.1f} |", flush=True
            )


if __name__ == "__main__":
    main()
