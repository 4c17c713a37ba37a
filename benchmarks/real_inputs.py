"""Fine-tune two files that other people exported, and judge the results by ONNX Runtime.

    python -m benchmarks.real_inputs [mnist] [minilm]

Needs the `dev` extra, Fashion-MNIST, and `models/mnist_cntk.onnx` in the folder that STROP_CORPUS names.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime

import strop
from benchmarks import fashion

CORPUS = Path(os.environ.get("STROP_CORPUS", Path(__file__).parents[2] / "shared" / "data"))
Findings = Iterator[tuple[str, bool]]  # a figure in words, and whether it meets its target


def judge(path: Path) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def command(*arguments: object) -> dict:
    line = [sys.executable, "-m", "strop", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)


def mnist(folder: Path) -> Findings:
    """A digit classifier from CNTK (opset 7, batch 1) learns clothes, from `strop train` with no options."""
    (x, y), (test_x, test_y) = fashion.read("train"), fashion.read("t10k")
    train, test, tuned = folder / "train.npz", folder / "test.npz", folder / "tuned.onnx"
    for white in (255, 1):
        scale = np.float32(white / 255)
        np.savez(train, x=x * scale, y=y)
        np.savez(test, x=test_x * scale, y=test_y)
        seconds = command("train", CORPUS / "models" / "mnist_cntk.onnx", train, "-o", tuned)["seconds"]
        ours = command("eval", tuned, test)["accuracy"]
        session = judge(tuned)
        name = session.get_inputs()[0].name
        theirs = np.mean([session.run(None, {name: each[None]})[0].argmax() for each in test_x * scale] == test_y)
        figures = f"pixels 0 to {white}: {ours:.2%} after {seconds:.1f} s; ONNX Runtime gets {theirs:.2%}"
        yield figures, ours > 0.87 and abs(ours - theirs) < 2.5e-4


def minilm(folder: Path) -> Findings:
    """A sentence encoder agrees on padded batches, has the right gradients, and learns under mean squared error."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    model, session, random = strop.load(path), judge(path), np.random.default_rng(0)
    for lengths in ([7], [37, 20, 3], [16, 9, 12, 4]):
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        ids = random.integers(1000, 30000, mask.shape) * mask
        x = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
        (ours,), (theirs,) = model.run(x).values(), session.run(None, x)
        error = np.abs(ours - theirs).max()
        yield f"lengths {lengths}: largest difference from ONNX Runtime {error:.1e}", error < 1e-4

    target = random.normal(0, 0.3, ours.shape).astype(np.float32)
    yield from sampled_gradients(path, x, target, random)
    trainer = strop.Trainer(model, "mse", strop.Adam(2e-5))
    losses = [trainer.step(x, target) for _ in range(10)]
    yield f"10 Adam steps take the loss from {losses[0]:.4f} to {losses[-1]:.4f}", losses[-1] < losses[0]
    model.save(folder / "tuned.onnx")
    error = np.abs(next(iter(model.run(x).values())) - judge(folder / "tuned.onnx").run(None, x)[0]).max()
    yield f"the saved file in ONNX Runtime: largest difference {error:.1e}", error < 1e-4


def sampled_gradients(path: Path, x: dict, target: np.ndarray, random: np.random.Generator) -> Findings:
    """One SGD step shows the gradient. For a sample of tensors, central differences along it must give its length."""
    rate, distance = 1024, 0.004  # a long step keeps the gradient's digits from being rounded away
    stepped, model = strop.load(path, precision="float32"), strop.load(path, precision="float32")
    strop.Trainer(stepped, "mse", strop.SGD(rate)).step(x, target)

    def loss_with(name: str, weight: np.ndarray) -> float:
        model.weights[name] = weight
        return np.mean((next(iter(model.run(x).values())).astype(np.float64) - target) ** 2)

    # Softmax ignores a key's bias, so its gradient is only rounding.
    names = [name for name in model.weights if "key.bias" not in name]
    errors = []
    for name in [max(names, key=lambda name: model.weights[name].size), *random.choice(names, 15, replace=False)]:
        weight = model.weights[name]
        gradient = (weight.astype(np.float64) - stepped.weights[name]) / rate
        length = np.linalg.norm(gradient)
        nudge = gradient * (distance / length)
        slope = (loss_with(name, weight + nudge) - loss_with(name, weight - nudge)) / (2 * distance)
        model.weights[name] = weight
        errors.append(abs(slope / length - 1))
    yield (
        f"gradients of {len(errors)} tensors against finite differences: worst {np.max(errors):.1e}",
        np.max(errors) < 1e-2,
    )


def main() -> int:
    checks = {"mnist": mnist, "minilm": minilm}
    failures = 0
    for name in sys.argv[1:] or checks:
        with TemporaryDirectory() as folder:
            for figures, met in checks[name](Path(folder)):
                print(f"{'ok  ' if met else 'FAIL'} {name}, {figures}", flush=True)
                failures += not met
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
