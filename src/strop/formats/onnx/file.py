"""An opened ONNX file: its weights, and the rest of it kept as it was for writing back."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto

from strop.compiler.integers import use_integers
from strop.compiler.reals import use_reals
from strop.errors import UnsupportedError, within
from strop.formats.base import ModelFile, standing_in
from strop.formats.common.halves import is_half, widen_array
from strop.formats.head import find_head
from strop.formats.onnx.blocks import Block, Build
from strop.formats.onnx.edges import Edge
from strop.formats.onnx.encoders import add_head, is_bare_encoder
from strop.formats.onnx.external import ExternalData, is_external
from strop.formats.onnx.importer import parse
from strop.formats.onnx.normalization import read_normalization
from strop.formats.onnx.protos import label_of, leave_training_mode, read_model, stored_tensors
from strop.formats.onnx.quantized import QuantizedTensors, is_quantized
from strop.formats.onnx.streaming import write_model
from strop.formats.onnx.surgery import resize_head
from strop.formats.onnx.tensors import decode, dtype_of, encode, fill, hollow
from strop.formats.onnx.weights import find_copies, find_numbers, find_settings, may_be_weight, untie, with_copies
from strop.graph.core import Constant, Graph, Input, Value, Variable
from strop.graph.types import Array, TensorType
from strop.system.files import atomic_write

_LABELS = "labels"  # the key in metadata_props; the value is a JSON list
_PREPROCESSING = "strop.preprocessing"


class _Contents(NamedTuple):
    skeleton: bytes  # the serialised model, with hollow tensors
    main: Block
    inputs: list[Edge]
    outputs: list[Edge]
    stored: dict[str, Value]  # a variable or a constant for each of those tensors, and for each copy of one
    quantized: QuantizedTensors | None = None

    def current(self) -> "_Contents":
        """With the quantised tensors as they would be saved now."""
        return self._replace(stored=self.stored | self.quantized.current()) if self.quantized else self

    def for_training(self) -> "_Contents":
        return self._replace(stored=self.stored | self.quantized.for_training()) if self.quantized else self

    def build(self, types: Sequence[TensorType]) -> tuple[Graph, dict[str, Value]]:
        inputs = [Input(each, name)() for each, name in zip(types, self.main.inputs, strict=True)]
        values = self.main.build(Build(self.stored), {}, *map(Edge.enter, self.inputs, inputs))
        graph = Graph(inputs, [edge.leave(values[edge.info.name]) for edge in self.outputs])
        return graph, {name: x for name, x in values.items() if name and isinstance(x, Value)}

    def read(self, name: str) -> Array:
        return Graph([], [self.stored[name]]).evaluate()[0]


class OnnxFile(ModelFile):
    def __init__(self, path: Path, model: ModelProto | None = None) -> None:
        """A `model` that is given stands for the file's contents, and is used up."""
        self.path = path
        self._external = ExternalData(path)
        with within(str(path)):
            model = read_model(path) if model is None else model
            leave_training_mode(model)
            self._adopt(model, self._take_apart(model, {}))

    def _take_apart(self, model: ModelProto, kept: Mapping[str, Value]) -> _Contents:
        """Move the data out of `model`. The tensors in `kept` have been moved out before."""
        copies, tensors = find_copies(model), stored_tensors(model.graph)
        main = parse(model, copies, self._external)
        settings = find_settings(main) | find_numbers(model)
        stored = {}
        for name, tensor in with_copies(tensors, copies).items():
            if name in kept:
                stored[name] = kept[name]
                continue
            with within(f"tensor {name!r}"):
                array = widen_array(decode(tensor, self._external))
            is_weight = may_be_weight(tensor) and name not in settings
            stored[name] = Variable(name, array).value if is_weight else Constant(array)()
        for tensor in tensors.values():
            hollow(tensor)
        inputs = [Edge.declared("input", each) for each in model.graph.input if each.name in main.inputs]
        outputs = [Edge.declared("output", each) for each in model.graph.output]
        contents = _Contents(model.SerializeToString(), main, inputs, outputs, stored)
        if not is_quantized(model):
            return contents
        return contents._replace(quantized=QuantizedTensors(model, stored, contents.read)).current()

    def _adopt(self, model: ModelProto, contents: _Contents) -> None:
        self._contents = contents
        self.inputs, self.outputs = ([edge.info for edge in edges] for edges in (contents.inputs, contents.outputs))
        self.sequences = {edge.info.name for edge in (*contents.inputs, *contents.outputs) if edge.is_sequence}
        primitives = (value.node.primitive for value in contents.stored.values())
        self.weights = {each.name: each for each in primitives if isinstance(each, Variable)}
        tensors = with_copies(stored_tensors(model.graph), find_copies(model))
        types = {each: dtype_of(tensors[name].data_type) for name, each in self.weights.items()}
        self.halves = {each: dtype for each, dtype in types.items() if is_half(dtype)}
        self.quantization = contents.quantized.quantization if contents.quantized else None
        if self.quantization:
            self.weights |= {name: each.master for name, each in self.quantization.weights.items()}
        self.labels, self.preprocessing = _read_labels(model), _read_entry(model, _PREPROCESSING)
        self.normalization = read_normalization(model, self.inputs)

    def graph(self, types: Sequence[TensorType]) -> Graph:
        with within(str(self.path)):
            graph = self._contents.current().build(types)[0]
        return use_integers(graph) if self.quantization else graph

    def real_graph(self, types: Sequence[TensorType]) -> Graph:
        with within(str(self.path)):
            graph = self._contents.for_training().build(types)[0]
        return use_reals(self.quantization.with_real_outputs(graph)) if self.quantization else graph

    def named_values(self, types: Sequence[TensorType]) -> tuple[Graph, dict[str, Value]]:
        """The main graph, and each of its tensors by name."""
        return self._contents.current().build(types)

    def values_by_name(self, given: Mapping[str, Value]) -> dict[str, Value]:
        contents = self._contents.current()
        build = Build({name: standing_in(given, name, x) for name, x in contents.stored.items()})
        inputs = (edge.enter(given[edge.info.name]) for edge in contents.inputs)
        values = replace(contents.main, steps=()).build(build, {}, *inputs)
        for step in contents.main.steps:
            step.build(values, build)
            values |= {y: standing_in(given, y, x) for y in step.outputs if isinstance(x := values.get(y), Value)}
        outputs = {edge.info.name: edge.leave(values[edge.info.name]) for edge in contents.outputs}
        return {name: x for name, x in values.items() if isinstance(x, Value)} | outputs

    @property
    def data_files(self) -> set[Path]:
        return self._external.files_read

    def node_labels(self) -> list[str]:
        model = ModelProto.FromString(self._contents.skeleton)
        bodies = [model.graph.node, *(each.node for each in model.functions)]
        return [label_of(node) for body in bodies for node in body]

    def host_calls(self) -> list[str]:
        return list(dict.fromkeys(self._contents.main.host_calls()))

    @property
    def is_headless(self) -> bool:
        return is_bare_encoder(ModelProto.FromString(self._contents.skeleton))

    def replace_head(
        self, classes: int, labels: list[str] | None, types: Sequence[TensorType], keep: bool = False
    ) -> None:
        with within(f"Cannot replace the head of {self.path}"):
            graph, values = self._contents.for_training().build(types)
            model = ModelProto.FromString(self._contents.skeleton)
            if self.is_headless and not keep:
                add_head(model, graph.outputs[0].shape[-1], classes)
                write_annotations(model, labels, self.preprocessing)
                self._adopt(model, self._take_apart(model, self._contents.current().stored))
                return
            head = find_head(graph)
            rewritten = resize_head(model, head, classes, values, keep)
            current = self._contents.current()
            if current.quantized:
                fresh = {variable.name: array for variable, array in head.fresh(classes, keep).items()}
                rewritten |= current.quantized.store_fresh(model, fresh, current.read)
            write_annotations(model, labels, self.preprocessing)
            kept = {name: value for name, value in current.stored.items() if name not in rewritten}
            contents = self._take_apart(model, kept)
            head.check(graph, contents.build(types)[0], classes)
        self._adopt(model, contents)

    def save(self, path: Path) -> None:
        if path.suffix.lower() != ".onnx":
            remedy = "Give it a name that ends in .onnx or .tflite."
            raise UnsupportedError(f"Cannot save an ONNX model as {path}.", remedy=remedy)
        model, read = ModelProto.FromString(self._contents.skeleton), self._contents.current().read
        write_annotations(model, self.labels, self.preprocessing)
        copies = find_copies(model).items()
        untie(model, {name for name, source in copies if read(name).tobytes() != read(source).tobytes()})
        tensors = stored_tensors(model.graph)
        outside = {name: tensor for name, tensor in tensors.items() if is_external(tensor)}
        streamed = set() if outside else {each.name for each in model.graph.initializer if each.HasField("raw_data")}
        for name, tensor in tensors.items():
            if name not in outside and name not in streamed:
                fill(tensor, read(name))
        if outside:
            self._external.save(model, ((each, encode(each, read(name))) for name, each in outside.items()), path)
        else:
            with atomic_write(path) as file:
                write_model(file, model, streamed, read)


def _read_entry(model: ModelProto, key: str) -> str | None:
    return next((entry.value for entry in model.metadata_props if entry.key == key), None)


def _read_labels(model: ModelProto) -> list[str] | None:
    try:
        labels = json.loads(_read_entry(model, _LABELS) or "")
    except ValueError:  # there are none, or another program uses the key in its own way
        return None
    return labels if isinstance(labels, list) and all(isinstance(each, str) for each in labels) else None


def write_annotations(model: ModelProto, labels: list[str] | None, preprocessing: str | None) -> None:
    """What has not changed is left as it is."""
    if labels != _read_labels(model):
        _write_entry(model, _LABELS, None if labels is None else json.dumps(labels, ensure_ascii=False))
    write_preprocessing(model, preprocessing)


def write_preprocessing(model: ModelProto, preprocessing: str | None) -> None:
    if preprocessing != _read_entry(model, _PREPROCESSING):
        _write_entry(model, _PREPROCESSING, preprocessing)


def _write_entry(model: ModelProto, key: str, text: str | None) -> None:
    for entry in [entry for entry in model.metadata_props if entry.key == key]:
        model.metadata_props.remove(entry)
    if text is not None:
        model.metadata_props.add(key=key, value=text)
