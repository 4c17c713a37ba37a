"""An opened TFLite or circle file: its weights, and the rest of it kept as it was for writing back."""

from __future__ import annotations

import copy
import dataclasses
import io
import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from strop.errors import StropError, UnsupportedError, within
from strop.formats.base import TensorInfo
from strop.formats.head import find_head
from strop.formats.quantized import Grid, Quantization
from strop.formats.tflite.container import Container, Source
from strop.formats.tflite.executed import Executed
from strop.formats.tflite.grids import Grids
from strop.formats.tflite.importer import Parsed, Run
from strop.formats.tflite.metadata import (
    annotated,
    label_files,
    read_labels,
    read_normalization,
    read_preprocessing,
    read_training,
    with_labels,
)
from strop.formats.tflite.parser import find_settings, parse, read_signatures
from strop.formats.tflite.rules.detection import HOST_CALLS
from strop.formats.tflite.state import find_state
from strop.formats.tflite.stored import Encoding, store
from strop.formats.tflite.surgery import Draft, resize_head
from strop.formats.tflite.tensors import Tensor
from strop.graph.core import Graph, Input, Value
from strop.graph.types import Array, TensorType
from strop.system.files import atomic_write


class TfliteFile(Executed):
    """With a `signature` the model is that one's subgraph, with its names and order. Without, it is the first subgraph.

    A package gives the bytes of each of its models as `source`, and a `prefix` that keeps their tensors' names apart.
    """

    def __init__(
        self, path: Path, signature: str | None = None, source: Source | None = None, prefix: str = ""
    ) -> None:
        self.path, self.signature, self._prefix = path, signature, prefix
        with within(str(path)):
            self._open(_map(path) if source is None else source)

    def _open(self, source: Source) -> None:
        self.container = Container(source)
        model, quantization = self.container.model, Quantization()
        self.parsed = _load(self.container, source, self._prefix, quantization)
        subgraphs, stored, grids = self.parsed
        signatures = read_signatures(model, subgraphs)
        self.signatures = list(signatures)
        self._main = subgraphs[0]
        if self.signature is not None:
            if self.signature not in signatures:
                raise StropError(f"It has no signature {self.signature!r}.", remedy=f"It has {self.signatures}.")
            chosen = signatures[self.signature]
            inputs, outputs = tuple(chosen.inputs.values()), tuple(chosen.outputs.values())
            self._main = dataclasses.replace(subgraphs[chosen.subgraph], inputs=inputs, outputs=outputs)
            self.inputs, self.outputs = _infos(chosen.inputs), _infos(chosen.outputs)
        else:
            self.inputs, self.outputs = ([x.info for x in side] for side in (self._main.inputs, self._main.outputs))
            self.aliases = {
                name: x.name for each in signatures.values() if not each.subgraph for name, x in each.inputs.items()
            }
        quantization.inputs, quantization.outputs = (
            {at: grid for at, x in enumerate(side) if (grid := grids[x])}
            for side in (self._main.inputs, self._main.outputs)
        )
        self.quantization = quantization if quantization.weights or quantization.activations else None
        self.weights = {x.name: each.variable for x, each in stored.items() if each.variable}
        self.halves = {
            each.variable: x.info.dtype for x, each in stored.items() if each.variable and x.kind == "FLOAT16"
        }
        self.memories = find_state(self.parsed)
        self.labels = self._stored_labels = read_labels(model, self.container.archive)
        self.preprocessing = read_preprocessing(self.container.archive)
        described = {x: found for at, found in read_normalization(model).items() for x in subgraphs[0].inputs[at:][:1]}
        self.normalization = {at: described[x] for at, x in enumerate(self._main.inputs) if x in described}
        names = {x: x.name for x, each in stored.items() if each.variable}
        self.training = read_training(model, subgraphs[0], names)

    def execute(
        self, inputs: Sequence[Value], state: Mapping[str, Value], real: bool
    ) -> tuple[Sequence[Value], Mapping[str, Value]]:
        run = Run(self.parsed, state, real)
        return run.through(self._main, inputs), run.state

    def values_by_name(self, given: Mapping[str, Value]) -> dict[str, Value]:
        self._settle()
        run = Run(self.parsed, {name: each.start(real=False) for name, each in self.memories.items()})
        run.given, inputs = given, {info.name: given[info.name] for info in self.inputs}
        outputs = zip(self.outputs, run.through(self._main, self.entering([*inputs.values()], real=False)), strict=True)
        own = set(self._main.tensors)
        values = {tensor.name: x for tensor, x in run.values.items() if tensor in own}
        return values | inputs | {info.name: y.astype(info.dtype) for info, y in outputs}

    def training_run(self, types: Sequence[TensorType]) -> tuple[Graph, Mapping[Tensor, Value]]:
        inputs = [Input(each, info.name)() for each, info in zip(types, self.inputs, strict=True)]
        run = Run(self.parsed, {name: each.start(real=True) for name, each in self.memories.items()}, real=True)
        return Graph(inputs, run.through(self._main, self.entering(inputs, real=True))), run.values

    def node_labels(self) -> list[str]:
        return [operator.label for operator in self._main.operators]

    def host_calls(self) -> list[str]:
        operators = (operator for subgraph in self.parsed.subgraphs for operator in subgraph.operators)
        return [operator.label for operator in operators if operator.name in HOST_CALLS]

    def replace_head(
        self, classes: int, labels: list[str] | None, types: Sequence[TensorType], keep: bool = False
    ) -> None:
        """The edited file is written to memory and opened again, so that a failure leaves this one as it was."""
        with within(f"Cannot replace the head of {self.path}"):
            draft, (graph, values) = self.draft(), self.training_run(types)
            head = find_head(graph)
            real = {variable.name: array for variable, array in head.fresh(classes, keep).items()}
            fresh: dict[str, tuple[Array, Grid | None]] = {name: (array, None) for name, array in real.items()}
            fresh |= self.quantization.quantize_fresh(real) if self.quantization else {}
            resize_head(draft, self.parsed, head, classes, values, fresh)
            archive = self.container.archive
            outputs = [at for at, y in enumerate(self.parsed.subgraphs[0].outputs) if values.get(y) in head.results]
            names = label_files(draft.model, archive, outputs)
            if labels or names:  # the metadata names the file, and its readers want a line for each class
                archive = with_labels(archive, names, labels or [str(at) for at in range(classes)])
            written = io.BytesIO()
            self.container.write(written, draft.model, draft.contents, archive)
            edited = TfliteFile(self.path, self.signature, written.getvalue(), self._prefix)
            head.check(graph, edited.real_graph(types), classes)
        vars(self).update(vars(edited), labels=labels, preprocessing=self.preprocessing)

    def draft(self) -> Draft:
        """The file as it would be saved now, open to edits."""
        self._settle()
        subgraphs, stored, grids = self.parsed
        draft = Draft(copy.deepcopy(self.container.model), {x.place: each.to_bytes() for x, each in stored.items()})
        for tensor in (tensor for subgraph in subgraphs for tensor in subgraph.tensors):
            grids.write(tensor, draft.table(tensor.place))
        return draft

    def write(self, file: IO[bytes]) -> None:
        draft, archive = self.draft(), self.container.archive
        labels = None if self.labels == self._stored_labels else self.labels
        archive = annotated(archive, label_files(draft.model, archive)[:1], labels, self.preprocessing)
        self.container.write(file, draft.model, draft.contents, archive)

    def save(self, path: Path) -> None:
        suffix = self.container.suffix
        if path.suffix.lower() not in (suffix, self.path.suffix.lower()):
            remedy = f"Use a name that ends in {suffix} or .onnx."
            raise UnsupportedError(f"Cannot save {self.path} as {path}.", remedy=remedy)
        with atomic_write(path) as file:
            self.write(file)


def _infos(tensors: Mapping[str, Tensor]) -> list[TensorInfo]:
    return [x.info._replace(name=name) for name, x in tensors.items()]


def _load(container: Container, source: Source, prefix: str, quantization: Quantization) -> Parsed:
    subgraphs = parse(container, prefix)
    decoded: dict[Tensor, tuple[Encoding, Array]] = {}
    for tensor in (tensor for subgraph in subgraphs for tensor in subgraph.tensors if tensor.is_stored):
        with within(f"tensor {tensor.name!r}"):
            decoded[tensor] = Encoding.decode(tensor, container.take(source, tensor.table.buffer))
    settings = find_settings(subgraphs)
    weights = {x: array for x, (_, array) in decoded.items() if array.ndim and array.size and x not in settings}
    grids = Grids(subgraphs, weights, quantization)
    return Parsed(subgraphs, {x: store(*pair, x in weights, grids) for x, pair in decoded.items()}, grids)


def _map(path: Path) -> Source:
    try:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
    except OSError as error:
        raise StropError(f"Cannot read it: {error.strerror or error}.") from error
