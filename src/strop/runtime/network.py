"""A model file's graphs and programs, built for the shapes of each call and kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from strop.compiler.backend import Backend, Executable, Program
from strop.compiler.recognise import recognise
from strop.compiler.simplify import simplify
from strop.errors import ShapeError
from strop.formats.base import ContentsNeeded, ModelFile
from strop.formats.common.halves import is_half, unrounded
from strop.graph.core import Graph, trace
from strop.graph.types import Array, Shape, TensorType, replace_axis
from strop.runtime.axes import (
    SampleAxes,
    batch_axis,
    find_sample_axes,
    leading_input,
    may_be_time_major,
    require_ranks,
    require_shapes,
)
from strop.runtime.batch import Batch, FreeBatch, Importer, VectorizedBatch
from strop.runtime.cache import Cache, building
from strop.runtime.live import LiveBatch
from strop.runtime.objects import compile_imported, holds_objects
from strop.runtime.quantized import Following, settled_revision
from strop.runtime.segments import SampleBySample, Segmented
from strop.runtime.tensors import TensorsInfo, show_shape
from strop.system.lazy import cached_property

PROGRAMS_KEPT = 32
GRAPHS_KEPT = 8
# Tried in turn for free axes when no input is at hand: a short sequence or small image, a usual image, anything.
EXAMPLE_LENGTHS = (32, 224, 256, 512, 1)


class Network:
    """All that is derived from a file's structure. A change to that structure gets a new `Network`."""

    def __init__(self, file: ModelFile, backend: Backend, importer: Importer | None = None) -> None:
        self.file = file
        self._importer = importer or file.graph
        self.has_new_head = False  # whether it comes from `replace_head`
        self.backend = backend
        self.inputs = TensorsInfo(file.inputs)
        self.inputs.grids = file.quantization.inputs if file.quantization else {}
        self.outputs = TensorsInfo(file.outputs)
        # Most calls are like the one before, so the last program is offered their inputs before anything is checked.
        self.attempt: Callable[[tuple[object, ...]], list[Array] | None] = lambda _: None
        self.programs: Cache[Executable] = Cache(PROGRAMS_KEPT)
        self._graphs: Cache[Graph] = Cache(GRAPHS_KEPT)

    @cached_property
    def scoring(self) -> Network:
        """For evaluation: the file as it runs, with its outputs as real values."""
        quantization = self.file.quantization
        if quantization is None:
            return self._widened
        return Network(self.file, self.backend, lambda types: quantization.with_real_outputs(self.file.graph(types)))

    @cached_property
    def training(self) -> Network:
        if self.file.live:
            return Network(self.file, self.backend, self.file.live.graph)
        return Network(self.file, self.backend, self.file.real_graph) if self.file.quantization else self._widened

    @cached_property
    def _widened(self) -> Network:
        """With half-float outputs as they are before rounding: a loss and its gradient need float32."""
        if not any(is_half(info.dtype) for info in self.outputs):
            return self
        return Network(self.file, self.backend, lambda types: unrounded(self.file.graph(types)))

    def following(self, build: Callable[[], Executable]) -> Executable:
        """The program that `build` makes from this file's graphs. For a quantised file it keeps up with training."""
        return Following(self.file.quantization, build) if self.file.quantization else build()

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        program = self.program(tuple([array.shape for array in arrays]))
        self.attempt = program.attempt
        return program(*arrays)

    def program(self, shapes: tuple[Shape, ...]) -> Executable:
        """What `run` calls for inputs of these shapes."""
        return self.programs.get(shapes, self._program, shapes)

    def prepare(self, shapes: Sequence[Shape]) -> TensorsInfo:
        """Build the program for these shapes, and say what it gives."""
        self.program(tuple(shapes))
        with building, suppress(ContentsNeeded):
            batch = self.batch(shapes)
            graph = trace(lambda *inputs: batch.predict(inputs, self.backend.threads), batch.types)
            if not holds_objects(graph):
                return TensorsInfo(x._replace(shape=y.shape) for x, y in zip(self.outputs, graph.outputs, strict=True))
        return self.outputs

    def graph(self, types: Sequence[TensorType]) -> Graph:
        key = (settled_revision(self.file.quantization), *types)
        return self._graphs.get(key, lambda: recognise(simplify(self._importer(types))))

    def sample_axes(self, shapes: Sequence[Shape]) -> SampleAxes:
        require_ranks(self.inputs, shapes)
        return find_sample_axes(self.inputs, shapes, self._time_major)

    def batch(self, shapes: Sequence[Shape]) -> Batch:
        """How inputs of these shapes go through the model, or an error that says why they cannot."""
        found = self.sample_axes(shapes)
        require_shapes(self.inputs, shapes, found)
        call = (self.graph, self._types(shapes), found.samples, found.axes)
        if self.file.live and len(self.graph(call[1]).inputs) > len(shapes):
            return LiveBatch(*call, self.file.live)
        whole = self.backend.config.whole_batches
        if found.declared == 1:
            return VectorizedBatch(*call, whole=whole)
        if found.declared is not None:
            return Batch(*call)
        free = FreeBatch(*call, whole=whole)
        if _takes(free, 2) and _takes(free, 3):
            return free
        # Some exporters declare a free batch over a graph that has its size baked in.
        baked = _takes(free, 1) and not _takes(free, found.samples)
        return VectorizedBatch(*call, whole=whole) if baked else Batch(*call)

    def example_shapes(self, samples: int = 1) -> list[Shape]:
        """Shapes that the model accepts, with `samples` in the batch unless the file fixes another number."""
        shapes = [each.shape for each in self.example_types]
        found = self.sample_axes(shapes)
        if found.declared not in (1, None):
            return shapes
        pairs = zip(shapes, found.axes, strict=True)
        return [tuple(samples if at == axis else n for at, n in enumerate(shape)) for shape, axis in pairs]

    @cached_property
    def example_types(self) -> tuple[TensorType, ...]:
        """Types that the file's own graph accepts."""
        for length in EXAMPLE_LENGTHS:
            types = self._types([tuple(length if n is None else n for n in info.shape) for info in self.inputs])
            try:
                self.graph(types)
            except ShapeError as error:
                failure = error
            else:
                return types
        if all(None not in info.shape for info in self.inputs):
            raise failure
        declared = ", ".join(show_shape(info.shape) for info in self.inputs)
        raise ShapeError(f"Cannot find lengths for the free axes of {self.file.path} ({declared}): {failure}")

    @cached_property
    def _time_major(self) -> bool:
        """Whether the samples lie along the second axis of the leading input, as recurrent layers like them."""
        shape = self.inputs[leading_input(self.inputs)].shape if self.inputs else ()
        if not may_be_time_major(shape) or shape[:2] == (None, None):
            return False
        if any(batch_axis(info.shape[:3], shape[1]) is None for info in self.outputs if info.shape):
            return False
        if shape[0] is not None:
            return True
        # [?, 1, n] may equally be a batch with one channel. Steps in time affect each other; samples do not.
        with suppress(ShapeError):
            found = find_sample_axes(self.inputs, [each.shape for each in self.example_types], time_major=False)
            return not FreeBatch(self.graph, self.example_types, found.samples, found.axes).independent
        return False

    def _types(self, shapes: Sequence[Shape]) -> tuple[TensorType, ...]:
        return tuple(TensorType(info.dtype, shape) for info, shape in zip(self.inputs, shapes, strict=True))

    def _program(self, shapes: Sequence[Shape]) -> Executable:
        return self.following(lambda: self._compile(shapes))

    def _compile(self, shapes: Sequence[Shape]) -> Executable:
        try:
            batch = self.batch(shapes)
            graph = trace(lambda *inputs: batch.predict(inputs, self.backend.threads), batch.types)
        except ContentsNeeded:
            return self._in_segments(shapes)
        return compile_imported(graph, self.backend) if holds_objects(graph) else self.backend.compile(Program(graph))

    def _in_segments(self, shapes: Sequence[Shape]) -> Executable:
        """Nothing can be proved about a graph that depends on data, so only what the file declares counts."""
        found = find_sample_axes(self.inputs, shapes, time_major=False)
        require_shapes(self.inputs, shapes, found)
        if found.declared != 1 or found.samples == 1:
            return Segmented(self.file, self._types(shapes), self.backend)
        pairs = zip(shapes, found.axes, strict=True)
        one = [shape if axis is None else replace_axis(shape, axis, 1) for shape, axis in pairs]
        return SampleBySample(Segmented(self.file, self._types(one), self.backend), found)


def _takes(batch: Batch, samples: int) -> bool:
    try:
        batch.imported(samples)
    except ShapeError:
        return False
    return True
