"""The file around a model: a flatbuffer, the buffers that hold its tensors' data, and perhaps a zip.

Tensor data is handed over at loading and asked for again at saving, so that no weight is held twice.
"""

from __future__ import annotations

import copy
import mmap
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple, TypeAlias

import flatbuffers
import numpy as np

from strop.errors import StropError
from strop.formats.limits import FILE_BYTES, NODES
from strop.formats.tflite.archive import Archive, read_archive
from strop.formats.tflite.schema import Table, generated, reading
from strop.graph.types import Array

SUFFIXES = {b"TFL3": ".tflite", b"CIR0": ".circle"}
ALIGNMENT = 16

Source: TypeAlias = bytes | mmap.mmap
Place: TypeAlias = tuple[int, int]  # a tensor's subgraph, and its index there


class Span(NamedTuple):
    start: int
    end: int


class Container:
    """`model` is the file as it was read, without its tensors' data. Edit a copy of it."""

    def __init__(self, source: Source) -> None:
        self.identifier = source[4:8]
        if self.identifier not in SUFFIXES:
            raise StropError("It is not a TFLite or circle file.", remedy="Check that it was copied whole.")
        with reading("The file"):
            self.model = _unpack(source)
            self._spans = _take_spans(self.model, source)
            _detach(self.model, _Budget(4 * len(source)))
        self.archive = read_archive(source)
        self._frame = _between(source, sorted(set(self._spans.values())))
        self._checksums: dict[int, int] = {}
        # Each tensor gets a copy of a buffer that it shares.
        self._copies = _Budget(len(source) + min(FILE_BYTES, 256 * len(source)))

    @property
    def suffix(self) -> str:
        return SUFFIXES[self.identifier]

    def holds_data(self, buffer: int) -> bool:
        return buffer in self._spans

    def take(self, source: Source, buffer: int) -> Array:
        """A copy of a buffer's bytes."""
        start, end = self._spans[buffer]
        self._copies.spend(end - start)
        data = np.frombuffer(source, np.uint8, end - start, start).copy()
        if isinstance(source, mmap.mmap):  # pages that were read would count towards the process's memory
            source.madvise(mmap.MADV_DONTNEED)
        self._checksums[buffer] = zlib.crc32(data.data)
        return data

    def write(self, file: IO[bytes], model: Table, contents: Mapping[Place, Array], archive: Archive | None) -> None:
        """Write `model`, whose stored tensors hold the bytes in `contents`. It is used up."""
        data = _assign_buffers(model, contents)
        if archive is self.archive and self._fits_in_place(model, data):
            by_span = {span: data[buffer] for buffer, span in self._spans.items()}
            for chunk, span in zip(self._frame, [*sorted(by_span), None], strict=True):
                file.write(chunk)
                if span is not None:
                    file.write(by_span[span].data)
            return
        write_model(file, model, data, self.identifier)
        if archive is not None:
            archive.append_to(file)

    def _fits_in_place(self, model: Table, data: Mapping[int, Array]) -> bool:
        """Whether only the contents of buffers differ. Then even fields that this schema lacks are kept."""
        sizes = {buffer: end - start for buffer, (start, end) in self._spans.items()}
        if {buffer: each.size for buffer, each in data.items()} != sizes:
            return False
        aligned = all(span.start % ALIGNMENT == 0 for span in self._spans.values())
        apart = len(set(self._spans.values())) == len(self._spans)
        if not (aligned and apart) and any(zlib.crc32(data[at].data) != self._checksums[at] for at in data):
            return False
        return pack(model, self.identifier) == pack(self.model, self.identifier)


class _Metered(np.ndarray[Any, Any]):
    """Bytes that count the strings which are sliced out of them."""

    budget: _Budget

    def __getitem__(self, key: Any) -> Any:
        part = np.asarray(self)[key]
        self.budget.spend(part.size)
        return part


def _table_counts(root: Any) -> Iterator[int]:
    """The length of each vector of tables, before any of its tables is visited."""
    yield root.BuffersLength() + root.OperatorCodesLength() + root.MetadataLength()
    yield root.SubgraphsLength() + root.SignatureDefsLength()
    for signature in map(root.SignatureDefs, range(root.SignatureDefsLength())):
        yield signature.InputsLength() + signature.OutputsLength()
    for subgraph in map(root.Subgraphs, range(root.SubgraphsLength())):
        yield subgraph.TensorsLength() + subgraph.OperatorsLength()
        for tensor in map(subgraph.Tensors, range(subgraph.TensorsLength())):
            sparsity = tensor.Sparsity()
            yield tensor.VariantTensorsLength() + (sparsity.DimMetadataLength() if sparsity else 0)


def _unpack(source: Source) -> Table:
    metered = np.frombuffer(source, np.uint8).view(_Metered)
    metered.budget = _Budget(4 * len(source))
    root, count = generated("Model").GetRootAs(metered), 0
    # Tables may share their vectors and strings, so a small file can describe a model that would take hours to unpack.
    for more in _table_counts(root):
        if (count := count + more) > min(NODES, len(source) // 4):
            raise ValueError(f"it lists {count:,} tables, which is more than its size or the limit of {NODES:,} allows")
    model = generated("ModelT").InitFromObj(root)
    model.buffers = model.buffers or [generated("BufferT")()]
    if not model.subgraphs:
        raise ValueError("it has no graph")
    return model


def _take_spans(model: Table, source: Source) -> dict[int, Span]:
    """Where the data of each buffer that a tensor uses lies. Other buffers, such as metadata, keep theirs."""
    whole = np.frombuffer(source, np.uint8)
    used = {tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors or ()}
    if max(used, default=0) >= len(model.buffers):
        raise ValueError(f"a tensor uses buffer {max(used)} of {len(model.buffers)}")
    spans = {}
    for at, buffer in enumerate(model.buffers):
        if buffer.offset > 1:
            if buffer.offset + buffer.size > whole.size:
                raise ValueError(f"buffer {at} lies outside the file")
            buffer.data = whole[buffer.offset :][: buffer.size]
        if at in used and buffer.data is not None and buffer.data.size:
            start = buffer.data.ctypes.data - whole.ctypes.data
            spans[at], buffer.data = Span(start, start + buffer.data.size), None
    for subgraph in model.subgraphs:
        for operator in subgraph.operators or ():
            if operator.largeCustomOptionsOffset > 1:
                operator.customOptions = whole[operator.largeCustomOptionsOffset :][: operator.largeCustomOptionsSize]
                operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize = 0
    return spans


class _Budget:
    def __init__(self, size: int) -> None:
        self._left = size + (1 << 20)

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise StropError("Its tables describe far more than it holds.", remedy="Copy or export it again.")


def _detach(table: Table, budget: _Budget) -> None:
    """Give a table its own copies of the vectors that are views of the file."""
    fields: dict[str, Any] = table.__dict__
    for name, value in fields.items():
        if isinstance(value, np.ndarray):
            budget.spend(value.nbytes)
            fields[name] = value.copy()
        elif isinstance(value, list):
            for each in value:
                _detach(each, budget)
        elif hasattr(value, "Pack"):
            _detach(value, budget)


def _between(source: Source, spans: list[Span]) -> list[bytes]:
    ends, starts = [0, *(span.end for span in spans)], [*(span.start for span in spans), len(source)]
    if any(end > start for end, start in zip(ends, starts, strict=True)):
        raise StropError("The file is damaged: its buffers overlap.", remedy="Copy or export it again.")
    return [bytes(memoryview(source)[end:start]) for end, start in zip(ends, starts, strict=True)]


def _assign_buffers(model: Table, contents: Mapping[Place, Array]) -> dict[int, Array]:
    """Each buffer's bytes. A tensor that no longer equals those that share its buffer gets its own."""
    data: dict[int, Array] = {}
    for (subgraph, index), raw in contents.items():
        tensor = model.subgraphs[subgraph].tensors[index]
        if not np.array_equal(data.setdefault(tensor.buffer, raw), raw):
            model.buffers.append(copy.copy(model.buffers[tensor.buffer]))
            tensor.buffer = len(model.buffers) - 1
            data[tensor.buffer] = raw
    return data


class _AligningBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """The generated code forgets the alignment that the schema asks of buffers, and copies them twice."""

    def CreateNumpyVector(self, x: Array) -> Any:
        if x.dtype != np.uint8:
            return super().CreateNumpyVector(x)
        self.StartVector(1, x.size, ALIGNMENT)
        self.head -= x.size
        self.Bytes[self.head : self.head + x.size] = x.data
        return self.EndVector()


def pack(model: Table, identifier: bytes, room: int = 0) -> memoryview:
    builder = _AligningBuilder(room + (1 << 16))
    builder.Finish(model.Pack(builder), identifier)
    return memoryview(builder.Bytes)[builder.Head() :]


def write_model(file: IO[bytes], model: Table, data: Mapping[int, Array], identifier: bytes) -> None:
    """Buffers that lay after the flatbuffer, as they must in files past 2 GB, go there again."""
    outside = []
    for at, buffer in enumerate(model.buffers):
        buffer.data = data.get(at, buffer.data)
        if buffer.offset > 1:
            outside.append((buffer, buffer.data))
            buffer.size, buffer.data = buffer.data.size, None
    room = sum(buffer.data.size for buffer in model.buffers if buffer.data is not None)
    room += room // 8  # the builder doubles when it is full
    position = len(pack(model, identifier, room)) if outside else 0
    for buffer, raw in outside:
        buffer.offset = position + -position % ALIGNMENT
        position = buffer.offset + raw.size
    position = file.write(pack(model, identifier, room))
    for buffer, raw in outside:
        position += file.write(bytes(buffer.offset - position)) + file.write(raw.data)
