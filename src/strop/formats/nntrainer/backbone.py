"""A TFLite or ONNX file as one layer. Its weights stay in its own format."""

from __future__ import annotations

import hashlib
import math
from functools import partial
from pathlib import Path

from strop.errors import ShapeError, StropError
from strop.formats import open_file
from strop.graph.batching import vectorize
from strop.graph.core import Value
from strop.graph.types import FLOAT32, Shape, TensorType
from strop.layers import Layer, register_layer
from strop.layers.properties import FileName

TYPES = ("backbone", "backbone_tflite", "backbone_nnstreamer")


class Backbone:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() == ".ini":
            raise StropError(f"{path} is an INI file.", remedy="Name it in a section's `backbone` key instead.")
        self.file = open_file(path)
        self._as_read = self._digest()

    @property
    def is_changed(self) -> bool:
        return self._digest() != self._as_read

    def _digest(self) -> bytes:
        state = hashlib.sha256()
        for each in self.file.weights.values():
            state.update(each.evaluate().tobytes())
        return state.digest()


def backbone(layer: Layer, *inputs: Value, model_path: FileName) -> list[Value]:
    """Tensors go in and come out in the file's own layout, with their axes right-aligned as a shape's fields are."""
    file = layer.once(partial(Backbone, Path(model_path))).file
    if len(inputs) != len(file.inputs):
        raise ShapeError(f"{model_path} takes {len(file.inputs)} input(s), but is given {len(inputs)}.")
    types = [TensorType(info.dtype, _one_sample(x, info.shape)) for x, info in zip(inputs, file.inputs, strict=True)]
    graph = file.real_graph(types)
    samples = inputs[0].shape[0]
    stacks = [x.reshape(samples, *one.shape).astype(one.dtype) for x, one in zip(inputs, graph.inputs, strict=True)]
    outputs = vectorize(graph, samples, [True] * len(stacks), stacks)
    return [y.astype(FLOAT32).reshape(samples, *_three_axes(y.shape[1:])) for y in outputs]


def _one_sample(x: Value, declared: tuple[int | None, ...]) -> Shape:
    given = (*[1] * len(declared), *x.shape[1:])[-len(declared) :] if declared else ()
    if math.prod(given) != math.prod(x.shape[1:]) or any(
        n not in (None, m) for n, m in zip(declared, given, strict=True)
    ):
        raise ShapeError(f"The file takes {list(declared)}, but a sample is {':'.join(map(str, x.shape[1:]))}.")
    return given


def _three_axes(shape: Shape) -> Shape:
    padded = (1, 1, 1, *shape)
    return math.prod(padded[:-2]), *padded[-2:]


for _name in TYPES:
    register_layer(_name, keys=())(backbone)
