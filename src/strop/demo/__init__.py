"""The demo: a deployed model fails when its camera changes, and is repaired from a few new pictures."""

from __future__ import annotations

import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

from strop.data.npz import read_arrays
from strop.graph.types import Array
from strop.runtime.model import load
from strop.system.usage import peak_memory
from strop.training.fitting import Listener, Progress
from strop.training.trainer import Trainer

MODEL = Path(__file__).with_name("clothes.onnx")
PICTURES = Path(__file__).with_name("clothes.npz")
HELD_BACK = 1000
EPOCHS = 8
BATCH_SIZE = 40  # divides both sets, so that no short batch needs a program of its own


def new_camera(pictures: Array) -> Array:
    """Mounted upside down, with less contrast, glare from one side and some noise. Pixels are from 0 to 255."""
    glare = np.linspace(0, 70, pictures.shape[-1])
    noise = np.random.default_rng(0).integers(0, 12, pictures.shape, np.uint8)
    dull = (pictures[..., ::-1, ::-1] * np.float32(0.65)).astype(np.uint8)
    return np.asarray(dull + glare.astype(np.uint8) + noise)


def run_demo(output: Path | None, threads: int | None, progress: Listener) -> dict[str, float]:
    """The model has seen none of these pictures. The last `HELD_BACK` are used only for measuring."""
    arrays = read_arrays(PICTURES)
    x, y = new_camera(arrays["x"]), arrays["y"]
    tuning, held_back = (x[:-HELD_BACK], y[:-HELD_BACK]), (x[-HELD_BACK:], y[-HELD_BACK:])
    model = load(MODEL, threads=threads)
    trainer = Trainer(model)
    old = trainer.evaluate((arrays["x"][-HELD_BACK:], held_back[1]), BATCH_SIZE)
    before = trainer.evaluate(held_back, BATCH_SIZE)

    ends = [time.perf_counter()]

    def listen(at: Progress) -> None:
        progress(at)
        if at.done == at.total:
            ends.append(time.perf_counter())

    trainer.fit(tuning, EPOCHS, BATCH_SIZE, progress=listen)
    with tempfile.TemporaryDirectory() as folder:
        path = output or Path(folder, "tuned.onnx")
        model.save(path)
        tuned = load(path, threads=threads)
        after = Trainer(tuned).evaluate(held_back, BATCH_SIZE)

    picture = x[:1].astype(np.float32)
    return {
        "held_back": HELD_BACK,
        "accuracy_old_camera": old["accuracy"],
        "accuracy_before": before["accuracy"],
        "accuracy_after": after["accuracy"],
        "samples": len(tuning[1]),
        "epochs": EPOCHS,
        "seconds": ends[-1] - ends[0],
        "samples_per_second": len(tuning[1]) * (EPOCHS - 1) / (ends[-1] - ends[1]),  # the first epoch compiles
        "inference_seconds": float(np.median(timeit.repeat(lambda: tuned(picture), number=1, repeat=201))),
        "peak_bytes": peak_memory(),
    }
