"""`tensor_filter`: a model, or a Python function, on each frame."""

from __future__ import annotations

import math
import os
import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter_ns
from typing import Any, NamedTuple

from strop.errors import ShapeError, StropError, UnsupportedError
from strop.formats import open_file
from strop.formats.base import ModelFile
from strop.graph.types import Array, Shape
from strop.pipeline.caps import TENSORS, Allowed, Caps, parse_types, show_tensors
from strop.pipeline.custom import Custom, registered
from strop.pipeline.dimensions import dimensions_of, fitted, parse_dimensions, shape_of
from strop.pipeline.element import Mismatch, TensorElement, element, require_tensors
from strop.pipeline.elements.streams import MediaSource
from strop.pipeline.frame import Frame
from strop.pipeline.intake import conformed
from strop.pipeline.mending import mending
from strop.pipeline.properties import boolean, indices, optional, path, prop, required, whole
from strop.runtime.model import Model, load
from strop.runtime.tensors import TensorsInfo

Arrays = tuple[Array, ...]
LIGHT = 10**11  # weights times inputs, a bound on the work; MobileNet 0.25 at 224 pixels is just below it


class Loaded(NamedTuple):
    """All that a frame needs, so that one assignment swaps it."""

    call: Callable[..., Any]  # gives an array, several, or None
    inputs: TensorsInfo | None
    outputs: TensorsInfo | None = None  # None if they are flexible
    shapes: list[Shape] | None = None  # that the stream's tensors must be given; None if they have them
    labels: Sequence[str] | None = None


def _model(value: Any) -> Model | str:
    return value if isinstance(value, Model) else os.fspath(value)


def _is_light(file: ModelFile) -> bool:
    """A team gains such a model next to nothing, and its spinning between frames takes the decoder's processors."""
    weights = sum(each.value.size for each in file.weights.values())
    shapes = [each.shape[1:] for each in file.inputs]
    return (
        all(None not in each for each in shapes) and weights * sum(math.prod(filter(None, x)) for x in shapes) < LIGHT
    )


def _combination(text: str) -> list[tuple[bool, int]]:
    """Whether each tensor is an output, and its position."""
    if not re.fullmatch(r"[io]\d+(,[io]\d+)*", text):
        raise ValueError("expected inputs and outputs, as in i0,o0")
    return [(each[0] == "o", int(each[1:])) for each in text.split(",")]


def fitting(given: TensorsInfo, wanted: TensorsInfo) -> list[Shape]:
    """The shapes under which `given` go into a model that declares `wanted`. Floats may be quantised on the way."""
    pairs = list(zip(given, wanted, strict=False))
    shapes = [shape for x, y in pairs if (shape := fitted(shape_of(x.shape[::-1]), y.shape)) is not None]
    typed = all(x.dtype == y.dtype or (x.dtype.kind == "f" and at in wanted.grids) for at, (x, y) in enumerate(pairs))
    if not typed or not len(given) == len(wanted) == len(shapes):
        raise Mismatch(show_tensors(wanted), remedy=mending(given, wanted))
    return shapes


@element("tensor_filter")
class Filter(TensorElement):
    # Every model can be replaced, an idle one costs no time, and arrays have the file's own layout.
    ignored = ("accelerator", "is-updatable", "suspend", "shared-tensor-filter-key", "inputlayout", "outputlayout")
    framework = prop(str, "auto")
    model = required(_model, live=True)
    input = optional(parse_dimensions)
    inputtype = optional(parse_types)
    inputname = optional(str)
    output = optional(parse_dimensions)
    outputtype = optional(parse_types)
    outputname = optional(str)
    custom = prop(str, "")
    input_combination = optional(indices)
    output_combination = optional(_combination)
    invoke_dynamic = prop(boolean, False)
    latency = prop(whole(0, 1), 0, live=True)
    throughput = prop(whole(0, 1), 0, live=True)

    def __getitem__(self, key: str) -> Any:
        if key not in ("latency", "throughput"):
            return super().__getitem__(key)
        times = list(self._times)
        if not times:
            return -1
        return round(sum(times) / len(times) / 1000 if key == "latency" else len(times) * 1e12 / sum(times))

    def open(self) -> None:
        if self.framework.startswith("python"):
            remedy = "Register a function with register_custom_filter, and use framework=custom-easy."
            raise UnsupportedError("Strop does not run scripts that a description names.", remedy=remedy)
        self._times: deque[int] = deque(maxlen=10)
        self._opened: Model | Custom | None = self._open(self.model)

    def _open(self, model: Model | str) -> Model | Custom:
        if isinstance(model, Model):
            return model
        if self.framework == "custom-easy":
            return registered(model)
        threads = re.search(r"NumThreads:(\d+)", self.custom)
        file = open_file(path(model))
        file.require_trained()
        beside_decoder = any(isinstance(each, MediaSource) for each in self.runner.elements)
        return load(file, threads=int(threads[1]) if threads else 1 if beside_decoder and _is_light(file) else None)

    def _declared(self, opened: Model | Custom) -> TensorsInfo | None:
        """The model's inputs, with the free axes that `input` fixes."""
        inputs = opened.inputs
        if inputs is None or self.input is None:
            return inputs
        if len(self.input) != len(inputs):
            raise ShapeError(f"input has {len(self.input)} tensors, but the model takes {show_tensors(inputs)}.")
        for at, (dimensions, each) in enumerate(zip(self.input, inputs, strict=True)):
            if (shape := fitted(shape_of(dimensions), each.shape)) is None:
                raise ShapeError(f"input does not fit the model, which takes {show_tensors(inputs)}.")
            inputs = inputs.replace(at, shape=shape)
        return inputs

    def wish(self, pad: int) -> Allowed:
        inputs = self._declared(self._opened) if self._opened else None
        if inputs is None or self.input_combination:
            return super().wish(pad)
        # A free batch is one frame.
        shapes = [(1, *x.shape[1:]) if len(x.shape) > 1 and x.shape[0] is None else x.shape for x in inputs]
        return Allowed.of(media=TENSORS, dimensions=tuple(map(dimensions_of, shapes)), types=tuple(inputs.dtypes))

    def configure(self, caps: Caps) -> Caps:
        assert self._opened is not None
        require_tensors(caps, self.input_combination or [])
        require_tensors(caps, [at for is_output, at in self.output_combination or () if not is_output])
        self._given = caps.tensors
        if caps.tensors and self.input_combination:
            self._given = TensorsInfo(caps.tensors[at] for at in self.input_combination)
        self._loaded, self._opened = self._prepare(self._opened), None
        outputs = self._loaded.outputs
        if self.output_combination and outputs:
            if any(is_output and at >= len(outputs) for is_output, at in self.output_combination):
                raise StropError(f"output-combination names an output that the model, with {len(outputs)}, lacks.")
            both = (caps.tensors or (), outputs)
            outputs = caps.tensors and TensorsInfo(both[is_output][at] for is_output, at in self.output_combination)
        return replace(caps.with_tensors(None if self.invoke_dynamic else outputs), labels=self._loaded.labels)

    def _prepare(self, opened: Model | Custom) -> Loaded:
        given, inputs = self._given, self._declared(opened)
        shapes = fitting(given, inputs) if given and inputs else None
        changed = shapes if given and shapes != given.shapes else None
        if isinstance(opened, Custom):
            outputs = opened.outputs or self._stated_outputs() or self.wished.fixed().tensors
            return Loaded(_calling(opened, outputs), inputs, outputs, changed)
        for names, tensors in ((self.inputname, opened.inputs), (self.outputname, opened.outputs)):
            if names and names.split(",") != tensors.names:
                remedy = "Reorder them with input-combination or output-combination."
                raise StropError(f"The model has the tensors {tensors.names}, not {names.split(',')}.", remedy=remedy)
        if shapes is None:
            return Loaded(opened, inputs, labels=opened.labels)
        outputs = opened.prepare(TensorsInfo(x._replace(shape=y) for x, y in zip(opened.inputs, shapes, strict=True)))
        if quantization := opened.network.file.quantization:
            outputs = outputs.clone()
            outputs.grids = quantization.outputs
        return Loaded(
            opened, inputs, None if any(None in x.shape for x in outputs) else outputs, changed, opened.labels
        )

    def _stated_outputs(self) -> TensorsInfo | None:
        return Allowed.of(dimensions=self.output, types=self.outputtype).fixed().tensors

    def change(self, attribute: str, value: Any) -> None:
        """A new model is opened and compiled here, while the old one goes on serving."""
        if attribute == "model":
            old, new = self._loaded, self._prepare(self._open(value))
            if old.outputs and not (new.outputs and new.outputs.equals(old.outputs)):
                gives = show_tensors(new.outputs) if new.outputs else "flexible tensors"
                raise ShapeError(f"The new model gives {gives}, but the old one gives {show_tensors(old.outputs)}.")
            self._loaded = new
        super().change(attribute, value)

    def receive(self, frame: Frame, pad: int) -> None:
        call, inputs, outputs, shapes, _ = self._loaded
        arrays = frame.arrays
        if self.input_combination:
            arrays = tuple([arrays[at] for at in self.input_combination])
        if self._given is None and inputs:
            shapes = self._fit_flexible(arrays, inputs)
        if shapes:
            arrays = tuple([array.reshape(shape) for array, shape in zip(arrays, shapes, strict=True)])
        begin = perf_counter_ns()
        results = call(*arrays) if type(call) is Model else call(frame.derive(arrays, inputs))
        self._times.append(perf_counter_ns() - begin)
        if results is None:
            self.drops += 1
            return
        if type(results) is not tuple:
            results = (results,)
        if self.output_combination:
            both, outputs = (frame.arrays, results), None
            results = tuple([both[is_output][at] for is_output, at in self.output_combination])
        self.emit(Frame(results, frame.time, outputs, None, frame.tag))

    def _fit_flexible(self, arrays: Arrays, inputs: TensorsInfo) -> list[Shape]:
        given = Frame(arrays).info
        try:
            return fitting(given, inputs)
        except Mismatch as error:
            raise ShapeError(f"It got {show_tensors(given)}, but takes {error.wanted}.", remedy=error.remedy) from None

    def close(self) -> None:
        self._opened, self._loaded = None, Loaded(lambda frame: None, None)


def _calling(custom: Custom, outputs: TensorsInfo | None) -> Callable[[Frame], Arrays | None]:
    def call(frame: Frame) -> Arrays | None:
        results = custom.function(frame.sealed())
        if results is None:
            return None
        arrays = conformed(results, outputs)
        # The function may use its buffers again.
        return tuple([x if any(x is own for own in frame.arrays) else x.copy() for x in arrays])

    return call
