"""Fine-tune TFLite files on Fashion-MNIST, and check that LiteRT gets the accuracy that Strop reported.

python -m benchmarks.finetune_tflite [--samples 60000] [--epochs 3] [MODEL ...]
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import strop
from benchmarks import fashion

MODELS = Path(os.environ.get("STROP_CORPUS", "../shared/data")) / "models"
NAMES = ["mlperf_resnet8_float", "mlperf_resnet8_int8", "mnist_lstm_float"]
MOST_DISAGREEMENT, MOST_LOST_TO_INT8 = 0.005, 0.02


def examples(name: str, part: str, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The ResNets take 32 by 32 colour pictures from 0 to 255, and the LSTM rows from 0 to 1."""
    pictures, labels = (each[:count] for each in fashion.read(part))
    if "lstm" in name:
        return pictures[:, 0] / np.float32(255), labels
    colour = np.pad(pictures[:, 0], [(0, 0), (2, 2), (2, 2)])[..., None].repeat(3, -1)
    return ((colour ^ 128).view(np.int8) if "int8" in name else colour.astype(np.float32)), labels


def litert_accuracy(path: Path, x: np.ndarray, y: np.ndarray) -> float:
    """With LiteRT's default kernels, as an application would run it, and no state carried between samples."""
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    (given,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    hits = 0
    for sample, label in zip(x, y, strict=True):
        interpreter.reset_all_variables()
        interpreter.set_tensor(given["index"], sample[None])
        interpreter.invoke()
        hits += interpreter.get_tensor(result["index"]).argmax() == label
    return hits / len(y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--samples", type=int, default=60000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    judged, failures = {}, []
    for name in options.names:
        model, test = strop.load(MODELS / f"{name}.tflite", threads=options.threads), examples(name, "t10k")
        trainer, start = strop.Trainer(model), time.perf_counter()
        trainer.fit(examples(name, "train", options.samples), epochs=options.epochs)
        seconds, reported = time.perf_counter() - start, trainer.evaluate(test)["accuracy"]
        with tempfile.TemporaryDirectory() as folder:
            model.save(saved := Path(folder) / "tuned.tflite")
            judged[name] = litert_accuracy(saved, *test)
        print(f"{name}: Strop {reported:.2%}, LiteRT {judged[name]:.2%}, trained in {seconds:.0f} s", flush=True)
        if abs(reported - judged[name]) > MOST_DISAGREEMENT:
            failures.append(f"LiteRT does not confirm the accuracy of {name}.")
    if judged.get(NAMES[0], 0) - judged.get(NAMES[1], 1) > MOST_LOST_TO_INT8:
        failures.append("The int8 model is more than 2 points behind the float one.")
    raise SystemExit(" ".join(failures) or None)


if __name__ == "__main__":
    main()
