"""How well the default recipe fine-tunes deployed models, with no setting given.

python -m benchmarks.quality [--seeds 3] [MODEL ...]

Each model gets a new head of ten classes, and trains for 5 epochs on the first 2,000 pictures of Fashion-MNIST, resized
bilinearly and repeated over its channels. The accuracy is on the first 2,000 test pictures.
"""

import argparse
import statistics
import sys
import time
from typing import NamedTuple

import strop
from benchmarks import fashion
from benchmarks.real_inputs import CORPUS
from strop.data import PictureArrays

SAMPLES = 2000


class Task(NamedTuple):
    preprocessing: object
    target: float | None = None  # for the mean accuracy


TASKS = {
    "mlperf_resnet8_float.tflite": Task("0..255", 0.82),
    "mlperf_vww_float.tflite": Task("0..1", 0.75),
    "mlperf_resnet8_int8.tflite": Task({"dtype": "int8"}),
    "mlperf_vww_int8.tflite": Task({"dtype": "int8"}),
    "mnist_cntk.onnx": Task("0..255"),
    "mnist_lstm_float.tflite": Task("0..1"),
    "ppocr_cls.onnx": Task({"preset": "-1..1", "height": 48, "width": 48}),
}


def accuracy(name: str, seed: int, threads: int | None = None) -> float:
    model = strop.load(CORPUS / "models" / name, threads=threads)
    model.replace_head(fashion.LABELS)
    steps = model.preprocessing_for("image", TASKS[name].preprocessing)
    train, test = (PictureArrays(*(x[:SAMPLES] for x in fashion.read(part)), steps) for part in ("train", "t10k"))
    trainer = strop.Trainer(model)
    trainer.fit(train, seed=seed)
    return trainer.evaluate(test)["accuracy"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(TASKS), metavar="MODEL")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    options, missed = parser.parse_args(), False
    for name in options.names:
        start = time.perf_counter()
        scores = [accuracy(name, seed, options.threads) for seed in range(options.seeds)]
        mean, target = statistics.mean(scores), TASKS[name].target
        verdict = "" if target is None else f"  {'meets' if mean >= target else 'MISSES'} {target:.0%}"
        missed |= mean < (target or 0)
        each, seconds = ", ".join(f"{x:.1%}" for x in scores), (time.perf_counter() - start) / options.seeds
        print(f"{name:<30} {mean:.1%} ({each}), {seconds:.0f} s a seed{verdict}", flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main())
