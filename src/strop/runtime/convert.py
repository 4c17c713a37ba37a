"""Save a model in another format than its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from strop.compiler.recognise import recognise
from strop.compiler.simplify import simplify
from strop.errors import ShapeError, StropError, UnsupportedError, within
from strop.formats.base import ContentsNeeded, ModelFile
from strop.graph import ops
from strop.graph.core import Graph, Value, trace
from strop.graph.host import Host
from strop.graph.scan import Results
from strop.graph.types import Shape, replace_axis
from strop.runtime.batch import Batch, VectorizedBatch
from strop.runtime.cache import building
from strop.runtime.network import Network
from strop.runtime.tensors import show_shape

if TYPE_CHECKING:
    from strop.formats.onnx.export import Draft

Shapes: TypeAlias = Mapping[str, Sequence[int]]

# The lengths at which a free axis is tried. The batch's are primes that models' own axes seldom have.
BATCHES = (7, 11, 13, 17)
GROWTHS = (0, 1, 66, 515)  # added to an example length: odd and even, and one that no stride swallows

_FIX_THEM = "Fix the shapes, with --shape NAME=1,224,224,3 or save(path, shapes={NAME: (1, 224, 224, 3)})."


def save(network: Network, path: Path, shapes: Shapes, state: Sequence[str] = ()) -> None:
    """Write the format that the suffix of `path` names."""
    own, wanted = network.file.path.suffix.lower(), path.suffix.lower()
    write: Callable[[Network, Path, Shapes], None] | None = None
    if wanted == ".onnx" != own:
        write = partial(save_onnx, state=state)
    elif wanted == ".tflite" and own in (".ini", ".onnx"):
        write = save_tflite
    if write:
        try:
            with building, within(f"Cannot make {path}"):
                write(network, path, shapes)
        except ContentsNeeded as error:
            raise UnsupportedError(str(error), remedy="It can be saved only in its own format.") from error
    elif shapes:
        raise StropError(f"{path} is in the model's own format, so it keeps its shapes.", remedy="Leave them out.")
    else:
        network.file.save(path)


def save_tflite(network: Network, path: Path, shapes: Shapes) -> None:
    from strop.formats.tflite.export import save_graph
    from strop.formats.tflite.metadata import annotated

    if network.file.quantization:
        raise UnsupportedError("Only float models are written as TFLite.", remedy="Convert the float original.")
    archive = annotated(None, [], network.file.labels, network.file.preprocessing)
    save_graph(_graph(network, _fixed(network, shapes)), path, network.inputs.names, network.outputs.names, archive)


def save_onnx(network: Network, path: Path, shapes: Shapes, state: Sequence[str] = ()) -> None:
    """The parts of the model's `state` that are named become further inputs and outputs."""
    from strop.formats.onnx.file import write_annotations
    from strop.formats.onnx.normalization import write_normalization

    file = network.file
    if file.quantization:
        network = Network(file, network.backend, lambda types: _on_codes(file, file.real_graph(types)))
    result = _streaming_draft(network, shapes, state) if state else _onnx_draft(network, shapes)
    write_annotations(result.model, file.labels, file.preprocessing)
    write_normalization(result.model, file.inputs, file.normalization)
    result.save(path)


def _on_codes(file: ModelFile, real_graph: Graph) -> Graph:
    from strop.formats.writing.quantized import between_codes

    return between_codes(real_graph, file.quantization) if file.quantization else real_graph


def _streaming_draft(network: Network, shapes: Shapes, state: Sequence[str]) -> Draft:
    """One stream. Each part is given as its real values less its first ones, so that a stream starts from zeros."""
    from strop.formats.onnx.export import draft
    from strop.formats.tflite.executed import Executed
    from strop.formats.writing.passes import Names

    file = network.file
    assert isinstance(file, Executed), "no other format has state"
    types = network.batch(_fixed(network, shapes)).types
    first = [ops.constant(Graph([], [file.memories[name].start(real=True)]).evaluate()[0]) for name in state]

    def step(*values: Value) -> list[Value]:
        given = zip(state, values[len(types) :], first, strict=True)
        old = {name: x + start if start.dtype.kind != "b" else x ^ start for name, x, start in given}
        outputs, new = file.step(values[: len(types)], old, real=True)
        pairs = zip(state, first, strict=True)
        return [*outputs, *(new[name] - x if x.dtype.kind != "b" else new[name] ^ x for name, x in pairs)]

    graph = recognise(simplify(_on_codes(file, trace(step, [*types, *(x.type for x in first)]))))
    names = Names([*network.inputs.names, *network.outputs.names])
    ins, outs = ([names.fresh(f"{stem}_{at}") for at in range(len(state))] for stem in ("state", "next_state"))
    return draft(graph, [*network.inputs.names, *ins], [*network.outputs.names, *outs])


def _fixed(network: Network, shapes: Shapes) -> list[Shape]:
    """The shapes for a file in which no axis is free: one sample, unless `shapes` or the model says otherwise."""
    if loose := _loose_axes(network, shapes):
        name = network.inputs[loose[0][0]].name
        raise UnsupportedError(f"Input {name!r} has a free axis besides the batch.", remedy=_FIX_THEM)
    return _example(network, shapes)


def _onnx_draft(network: Network, shapes: Shapes) -> Draft:
    """With every axis free that the file declares free, and the batch too where the samples are independent."""
    from strop.formats.onnx.export import draft
    from strop.formats.onnx.export.free_axes import LengthMatters, with_free_axes

    drafted = partial(draft, inputs=network.inputs.names, outputs=network.outputs.names)
    example, loose = _example(network, shapes), _loose_axes(network, shapes)
    found = network.sample_axes(example)
    pinned = any(
        axis is not None and info.name in shapes for info, axis in zip(network.inputs, found.axes, strict=True)
    )
    must_grow = found.declared is None and not pinned
    may_grow = not pinned and _stacks_samples(network, example)

    def attempt(batches: Sequence[int], graph_for: partial[Graph]) -> Draft:
        calls = [
            _lengthened(network, _with_samples(example, found.axes, samples), loose, growth)
            for samples, growth in zip(batches, GROWTHS, strict=True)
        ]
        return with_free_axes([drafted(graph_for(each)) for each in calls], tuple(batches))

    whole = partial(_graph, network)
    if may_grow and not must_grow:
        with suppress(LengthMatters, ShapeError):
            return attempt(BATCHES, whole)
    if not (must_grow or loose):
        return drafted(whole(example))
    try:
        if must_grow and may_grow:
            with suppress(LengthMatters):
                return attempt(BATCHES, whole)
            return attempt(BATCHES, partial(_sample_by_sample, network))
        return attempt(BATCHES if must_grow else [found.samples] * len(GROWTHS), whole)
    except (LengthMatters, ShapeError) as error:
        raise UnsupportedError(f"Its free axes cannot stay free. {error}", remedy=_FIX_THEM) from error


def _example(network: Network, shapes: Shapes) -> list[Shape]:
    """The `shapes` that the user chose, and an example for each other input."""
    if unknown := set(shapes) - set(network.inputs.names):
        raise StropError(f"It has no input {min(unknown)!r}.", remedy=f"Its inputs are {network.inputs.names}.")
    for name, shape in shapes.items():
        if not all(isinstance(n, int) and n > 0 for n in shape):
            raise ShapeError(f"The shape {show_shape(shape)} for {name!r} needs positive whole numbers.")
    examples = [()] * len(shapes) if len(shapes) == len(network.inputs) else network.example_shapes()
    return [tuple(shapes.get(name, shape)) for name, shape in zip(network.inputs.names, examples, strict=True)]


def _loose_axes(network: Network, shapes: Shapes) -> list[tuple[int, int]]:
    """The input and the axis of each length, other than the batch, that neither the file nor the user has fixed."""
    batch_axes = network.sample_axes(_example(network, shapes)).axes
    return [
        (at, axis)
        for at, info in enumerate(network.inputs)
        for axis, length in enumerate(info.shape)
        if length is None and axis != batch_axes[at] and info.name not in shapes
    ]


def _with_samples(shapes: Sequence[Shape], axes: Sequence[int | None], samples: int) -> list[Shape]:
    return [x if axis is None else replace_axis(x, axis, samples) for x, axis in zip(shapes, axes, strict=True)]


def _lengthened(network: Network, shapes: list[Shape], loose: Sequence[tuple[int, int]], growth: int) -> list[Shape]:
    """Each loose axis grows at a rate of its own, unless the model needs those of its inputs to agree."""

    def at_rates(rates: Sequence[int]) -> list[Shape]:
        grown = list(shapes)
        for (at, axis), rate in zip(loose, rates, strict=True):
            grown[at] = replace_axis(grown[at], axis, shapes[at][axis] + growth * (2 * rate + 1))
        return grown

    apart = at_rates(range(len(loose)))
    with suppress(ShapeError):
        _graph(network, apart)
        return apart
    return at_rates([sum(at == other and axis > before for other, before in loose) for at, axis in loose])


def _stacks_samples(network: Network, example: Sequence[Shape]) -> bool:
    """Whether a batch gives each sample's own outputs, with the ranks that the file declares."""
    found = network.sample_axes(example)
    if found.declared not in (1, None) or found.axes == (None,) * len(example):
        return False
    try:
        one, two = (_graph(network, _with_samples(example, found.axes, samples)) for samples in (1, 2))
    except ShapeError:
        return False
    same_ranks = [y.ndim for y in one.outputs] == [y.ndim for y in two.outputs]
    detects = any(isinstance(node.primitive, Host) for node in one.nodes)  # which takes one picture at a time
    return same_ranks and not detects and network.batch([x.shape for x in two.inputs]).independent


def _graph(network: Network, shapes: Sequence[Shape]) -> Graph:
    """The model for inputs of these shapes, with every tensor in the file's layout."""
    batch = network.batch(shapes)
    if not isinstance(batch, VectorizedBatch) or batch.samples == 1:
        return network.graph(batch.types)
    return trace(
        lambda *inputs: _in_layouts(batch, batch.forward(batch.samples)(*_stacked(batch, inputs))), batch.types
    )


def _sample_by_sample(network: Network, shapes: Sequence[Shape]) -> Graph:
    """A loop over the samples, for a model whose constants change with their number."""
    batch = network.batch(shapes)

    def looped(*inputs: Value) -> Sequence[Value]:
        stacks = _stacked(batch, inputs)
        batched = [x for x, axis in zip(stacks, batch.input_axes, strict=True) if axis is not None]

        def step(_: Sequence[Value], sliced: Sequence[Value]) -> Results[Value]:
            own = dict(zip(batched, sliced, strict=True))
            return Results(stacked=[y[0] for y in batch.forward(1)(*(own[x][None] if x in own else x for x in stacks))])

        return _in_layouts(batch, ops.scan(step, [], batched).stacked)

    return trace(looped, batch.types)


def _stacked(batch: Batch, inputs: Sequence[Value]) -> list[Value]:
    return [ops.moveaxis(x, axis, 0) if axis else x for x, axis in zip(inputs, batch.input_axes, strict=True)]


def _in_layouts(batch: Batch, outputs: Sequence[Value]) -> list[Value]:
    return [ops.moveaxis(y, 0, axis) for y, axis in zip(outputs, batch.output_axes, strict=True)]
