"""Edits to a model's tables: new tensors and buffers, and all that changes with the width of the last layer."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import numpy as np

from strop.formats.head import Head
from strop.formats.quantized import Grid
from strop.formats.tflite.container import Place
from strop.formats.tflite.grids import write_grid
from strop.formats.tflite.importer import Parsed
from strop.formats.tflite.parser import Subgraph
from strop.formats.tflite.schema import Table, generated, numbers
from strop.formats.tflite.tensors import Tensor
from strop.graph.core import Value
from strop.graph.types import Array, replace_axis


class Draft:
    """A copy of a model's tables that may be edited, with the bytes of each stored tensor."""

    def __init__(self, model: Table, contents: dict[Place, Array]) -> None:
        self.model, self.contents = model, contents

    def table(self, place: Place) -> Table:
        return self.model.subgraphs[place[0]].tensors[place[1]]

    def add_tensor(self, subgraph: int, table: Table, raw: Array | None = None) -> int:
        """Append a tensor, which is a constant if it has `raw` bytes, and return its index."""
        tensors = self.model.subgraphs[subgraph].tensors
        tensors.append(table)
        table.buffer = 0
        if raw is not None:
            self.model.buffers.append(generated("BufferT")())
            table.buffer = len(self.model.buffers) - 1
            self.contents[subgraph, len(tensors) - 1] = raw
        return len(tensors) - 1


def resize_head(
    draft: Draft,
    parsed: Parsed,
    head: Head,
    classes: int,
    values: Mapping[Tensor, Value],
    fresh: Mapping[str, tuple[Array, Grid | None]],
) -> None:
    """`values` is what each tensor holds in the graph of `head`; `fresh` is what its weights will hold."""
    axes = head.results | head.operands
    for tensor, value in values.items():
        if value not in axes:
            continue
        table = draft.table(tensor.place)
        for field in ("shape", "shapeSignature"):
            if len(shape := numbers(getattr(table, field))) == value.ndim:
                setattr(table, field, np.array(replace_axis(shape, axes[value], classes), np.int32))
        if tensor.name in fresh:
            array, grid = fresh[tensor.name]
            draft.contents[tensor.place] = parsed.stored[tensor].encoding.encode(array)
            if grid and tensor.quantization:
                write_grid(grid, table)
    for subgraph in parsed.subgraphs:
        _retarget_reshapes(draft, parsed, subgraph, {x: axes[y] for x, y in values.items() if y in axes}, classes)


def _retarget_reshapes(
    draft: Draft, parsed: Parsed, subgraph: Subgraph, axes: Mapping[Tensor, int], classes: int
) -> None:
    """A target may be an option, a constant or one of the numbers that a PACK joins. Each gets a copy of its own."""
    producers = {y: at for at, each in enumerate(subgraph.operators) for y in each.outputs}
    for at, operator in enumerate(subgraph.operators):
        if operator.name != "RESHAPE" or operator.outputs[0] not in axes:
            continue
        index, axis = operator.outputs[0].place[0], axes[operator.outputs[0]]
        tables = draft.model.subgraphs[index].operators
        if len(shape := operator.options.get("new_shape") or ()) > axis and shape[axis] != -1:
            tables[at].builtinOptions.newShape = np.array(replace_axis(shape, axis, classes), np.int32)
        position, target = 1, (*operator.inputs, None)[1]
        if target in producers and subgraph.operators[producers[target]].name == "PACK":
            at, position, axis = producers[target], axis, 0
            target = subgraph.operators[at].inputs[position]
        if target is not None and target in parsed.stored:
            lengths = draft.contents[target.place].view(target.dtype).copy()
            if lengths.size > axis and lengths[axis] != -1:
                lengths[axis] = classes
                _replace_constant(draft, subgraph, tables[at], position, target, lengths.view(np.uint8))


def _replace_constant(draft: Draft, subgraph: Subgraph, table: Table, position: int, old: Tensor, raw: Array) -> None:
    if sum(each.inputs.count(old) for each in subgraph.operators) == 1:
        draft.contents[old.place] = raw
        return
    own = copy.deepcopy(old.table)
    own.name = f"{old.name}/head"
    table.inputs = np.array(table.inputs)
    table.inputs[position] = draft.add_tensor(old.place[0], own, raw)
