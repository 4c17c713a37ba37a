"""The tutorials' files. Each function writes a model and some data into the current folder, with no network."""

from __future__ import annotations

import csv
import json
import math
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from strop.data.npz import read_arrays
from strop.demo import MODEL, PICTURES, new_camera
from strop.runtime.model import load

RATE, WINDOW = 50, 32  # the sensor's readings in a second, and in one sample
# The frequency of each activity's shaking, and its strength along x, y and z.
ACTIVITIES = {"still": (0, (0, 0, 0)), "walking": (2, (0.3, 0.1, 0.4)), "cycling": (5, (0.1, 0.5, 0.1))}
REQUESTS = {
    "lights": ("switch on the lamp", "dim the lights", "make it brighter", "turn off the lamp"),
    "music": ("play some jazz", "skip this song", "make it louder", "turn off the radio"),
    "heating": ("raise the temperature", "make it warmer", "turn off the boiler", "lower the thermostat"),
}


def pictures(count: int = 600) -> None:
    """model.onnx sorts clothes. photos/ has a folder for each kind, from a camera that it does not know."""
    from PIL import Image

    arrays, labels = read_arrays(PICTURES), load(shutil.copy(MODEL, "model.onnx")).labels or []
    for at, (picture, number) in enumerate(zip(new_camera(arrays["x"][:count]), arrays["y"], strict=False)):
        (folder := Path("photos", labels[number])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture[0]).save(folder / f"{at}.jpg", quality=95)
    shutil.copy(folder / f"{at}.jpg", "photo.jpg")


def sensors() -> None:
    """model.onnx is an untrained network for an accelerometer. The two recordings are simulated."""
    graph = f"""(float[1, {WINDOW}, 3] readings) => (float[1, 6] scores) {{
        channels = Transpose<perm = [0, 2, 1]>(readings)
        a = Conv<strides = [2]>(channels, first, first_bias) b = Relu(a)
        c = Conv<strides = [2]>(b, second, second_bias) d = Relu(c)
        pooled = ReduceMean<axes = [2], keepdims = 0>(d)
        logits = Gemm<transB = 1>(pooled, head, head_bias)
        scores = Softmax(logits)
    }}"""
    shapes = {"first": (16, 3, 5), "second": (16, 16, 5), "head": (6, 16)}
    _write_model(graph, shapes | {f"{name}_bias": shape[:1] for name, shape in shapes.items()})
    random = np.random.default_rng(0)

    def readings(activity: str, count: int) -> list[list[float]]:
        frequency, strengths = ACTIVITIES[activity]
        wave = np.sin(2 * math.pi * frequency * np.arange(count) / RATE + random.uniform(0, 6))
        rows: list[list[float]] = (
            (wave[:, None] * strengths + random.normal((0, 0, 1), 0.05, (count, 3))).round(3).tolist()
        )
        return rows

    rows = [[*row, name] for name in [*ACTIVITIES] * 4 for row in readings(name, 20 * WINDOW)]
    _write_table("recording.csv", ["x", "y", "z", "activity"], rows)
    _write_table("today.csv", ["x", "y", "z"], readings("walking", WINDOW) + readings("cycling", WINDOW))


def text() -> None:
    """model.onnx is an untrained transformer of one block, and requests.csv holds made-up commands for a house."""
    rooms = [f"in the {room}" for room in ("kitchen", "hall", "bedroom", "study", "garage")]
    openings = ("", "please", "could you", "now", "quickly")
    rows = [
        [f"{opening} {request} {room}".strip(), label]
        for label, requests in REQUESTS.items()
        for request in requests
        for room in rooms
        for opening in openings
    ]
    _write_table("requests.csv", ["text", "label"], rows)
    words = ["[PAD]", "[UNK]", *sorted({word for request, _ in rows for word in request.split()})]
    vocabulary = {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(words)}, "unk_token": "[UNK]"}
    steps = {"normalizer": {"type": "Lowercase"}, "pre_tokenizer": {"type": "Whitespace"}}
    Path("tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], **steps, "model": vocabulary}))
    graph = """(int64[N, 12] input_ids) => (float[N, 2] logits) {
        found = Gather(words, input_ids) x = LayerNormalization(found, gain)
        q = MatMul(x, query) k = MatMul(x, key) v = MatMul(x, value)
        turned = Transpose<perm = [0, 2, 1]>(k) likeness = MatMul(q, turned)
        root = Constant<value = float {8}>() scaled = Div(likeness, root) attention = Softmax(scaled)
        mixed = MatMul(attention, v) y = Add(x, mixed)
        wide = MatMul(y, expand) active = Relu(wide) back = MatMul(active, contract) z = Add(y, back)
        pooled = ReduceMean<axes = [1], keepdims = 0>(z)
        logits = Gemm<transB = 1>(pooled, head, head_bias)
    }"""
    squares = dict.fromkeys(("query", "key", "value", "expand", "contract"), (64, 64))
    _write_model(graph, {"words": (len(words), 64), "gain": (64,), "head": (2, 64), "head_bias": (2,), **squares})


def _write_model(graph: str, shapes: Mapping[str, Sequence[int]]) -> None:
    import onnx

    model, random = (
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> model {graph}'),
        np.random.default_rng(0),
    )
    for name, shape in shapes.items():
        start = (
            random.normal(0, math.prod(shape[1:]) ** -0.5, shape) if len(shape) > 1 else np.full(shape, name == "gain")
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(start.astype(np.float32), name))
    onnx.save(model, "model.onnx")


def _write_table(name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
