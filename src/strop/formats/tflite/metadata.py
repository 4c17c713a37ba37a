"""The two flatbuffers that ride in a model's metadata: TFLite's description of its tensors, and circle+'s training.

No package has their schemas without a whole runtime, so the few fields that matter are read by number.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table as Reader

from strop.errors import StropError, UnsupportedError
from strop.formats.base import Normalization, TrainingDefaults
from strop.formats.tflite.archive import Archive
from strop.formats.tflite.parser import Subgraph
from strop.formats.tflite.schema import Table, reading, text
from strop.formats.tflite.tensors import Tensor
from strop.graph.types import Array

_LABEL_ROLES = (2, 3)  # a file with a label for each position along an axis, or for each value
_NORMALIZATION = 1
_PREPROCESSING = "strop_preprocessing.json"
_MOST_ENTRIES = 1024


class _Fields(NamedTuple):
    """A table, whose fields are numbered in the order of its schema."""

    data: bytes
    position: int

    @staticmethod
    def root(model: Table, name: str) -> _Fields | None:
        entry = next((each for each in model.metadata or () if text(each.name) == name), None)
        data = None if entry is None else model.buffers[entry.buffer].data
        return None if data is None or not data.size else _Fields(bytes(data), Reader(bytes(data[:4]), 0).Indirect(0))

    def _offset(self, field: int) -> tuple[Any, int]:
        reader = Reader(self.data, self.position)
        return reader, reader.Offset(4 + 2 * field)

    def number(self, field: int, kind: str) -> Any:
        reader, offset = self._offset(field)
        return reader.Get(getattr(number_types, f"{kind}Flags"), self.position + offset) if offset else 0

    def vector(self, field: int, kind: str) -> Array:
        reader, offset = self._offset(field)
        flags = getattr(number_types, f"{kind}Flags")
        return np.array(reader.GetVectorAsNumpy(flags, offset) if offset else [], kind.lower())

    def table(self, field: int) -> _Fields | None:
        reader, offset = self._offset(field)
        return _Fields(self.data, reader.Indirect(self.position + offset)) if offset else None

    def tables(self, field: int) -> Iterator[_Fields]:
        reader, offset = self._offset(field)
        for at in range(min(reader.VectorLen(offset), _MOST_ENTRIES) if offset else 0):
            yield _Fields(self.data, reader.Indirect(reader.Vector(offset) + 4 * at))


def _described(model: Table, outputs: bool) -> Iterator[_Fields]:
    """The description of each input or output of the first subgraph."""
    root = _Fields.root(model, "TFLITE_METADATA")
    subgraph = root and next(root.tables(3), None)
    return subgraph.tables(3 if outputs else 2) if subgraph else iter(())


def read_normalization(model: Table) -> dict[int, Normalization]:
    """By the input's position."""
    found = {}
    with reading("Its metadata"):
        for at, tensor in enumerate(_described(model, outputs=False)):
            for unit in tensor.tables(4):
                if unit.number(0, "Uint8") == _NORMALIZATION and (options := unit.table(1)):
                    found[at] = Normalization(options.vector(0, "Float32"), options.vector(1, "Float32"))
    return found


def label_files(model: Table, archive: Archive | None, outputs: Sequence[int] | None = None) -> list[str]:
    """The names in the zip that hold the labels of these outputs, or of any. There may be one for each language."""
    with reading("Its metadata"):
        named = [
            (at, text(file.vector(0, "Uint8").tobytes()))
            for at, tensor in enumerate(_described(model, outputs=True))
            for file in tensor.tables(6)
            if file.number(2, "Int8") in _LABEL_ROLES
        ]
    files = archive.files if archive else {}
    if not named:
        return [name for name in files if "label" in name.lower() and name.lower().endswith(".txt")]
    return [name for at, name in named if name in files and (outputs is None or at in outputs)]


def read_labels(model: Table, archive: Archive | None) -> list[str] | None:
    names = label_files(model, archive)
    if archive is None or not names:
        return None
    raw = archive.files[names[0]]
    encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return raw.decode(encoding, errors="replace").rstrip("\r\n").splitlines() or None


def with_labels(archive: Archive | None, names: Sequence[str], labels: Sequence[str]) -> Archive:
    for label in labels:
        if label.splitlines() != [label]:
            raise StropError(
                f"The label {label!r} is empty or has a line break.", remedy="A label file has one a line."
            )
    lines = "".join(f"{label}\n" for label in labels).encode()
    return (archive or Archive((), {})).replacing(dict.fromkeys(names or ["labels.txt"], lines))


def read_preprocessing(archive: Archive | None) -> str | None:
    return (archive.files.get(_PREPROCESSING, b"").decode(errors="replace") or None) if archive else None


def annotated(
    archive: Archive | None, names: Sequence[str], labels: Sequence[str] | None, preprocessing: str | None
) -> Archive | None:
    """With any `labels` in the files called `names`, and with this preprocessing. If nothing is new, `archive`."""
    archive = with_labels(archive, names, labels) if labels else archive
    if preprocessing == read_preprocessing(archive):
        return archive
    return (archive or Archive((), {})).replacing({_PREPROCESSING: (preprocessing or "").encode()})


def read_training(model: Table, main: Subgraph, weights: dict[Tensor, str]) -> TrainingDefaults:
    with reading("Its table of training settings"):
        root = _Fields.root(model, "CIRCLE_TRAINING")
        if root is None:
            return TrainingDefaults()
        optimizer, loss = root.number(1, "Int8"), root.number(4, "Int8")
        if optimizer not in (0, 1) or loss not in (0, 1, 2):
            raise UnsupportedError(f"Its training settings name the unknown optimizer {optimizer} or loss {loss}.")
        table = root.table(3)
        rate, *adam = (table.number(field, "Float32") if table else 0 for field in range(4))
        options: dict[str, Any] = {"lr": rate} if rate else {}
        if optimizer and any(adam):
            options |= {"betas": (adam[0], adam[1]), "eps": adam[2]}
        # An operator's weights may reach it through DEQUANTIZE or DENSIFY.
        source: dict[Tensor | None, Tensor | None] = {}
        for each in main.operators:
            if each.name in ("DEQUANTIZE", "DENSIFY") and each.outputs:
                source[each.outputs[0]] = source.get(each.inputs[0], each.inputs[0])
        read = [source.get(x, x) for at in np.unique(root.vector(10, "Int32")) for x in main.operators[at].inputs]
        return TrainingDefaults(
            optimizer=("Adam" if optimizer else "SGD", options),
            loss="mse" if loss == 2 else "cross_entropy",
            sums_losses=root.number(9, "Int8") == 1,
            epochs=max(root.number(7, "Int32"), 0) or TrainingDefaults().epochs,
            batch_size=max(root.number(8, "Int32"), 0) or TrainingDefaults().batch_size,
            train=[weights[x] for x in read if x in weights] or "all",
        )
