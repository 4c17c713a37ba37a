"""One model for inputs of any length, from drafts for a few lengths.

A graph has static shapes. Where its drafts differ only in lists of lengths, and those follow the inputs' by a simple
law, the model computes the lists from its inputs' shapes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from strop.errors import UnsupportedError
from strop.formats.onnx.export.drafts import Draft
from strop.formats.writing.passes import Names
from strop.graph.types import INT64, Array

# One length, as it is in each draft.
Lengths: TypeAlias = tuple[int, ...]


class LengthMatters(UnsupportedError):
    """The model is another one for other lengths."""

    def __init__(self, node: NodeProto) -> None:
        super().__init__(f"What node {node.name} does depends on the length of a free axis.")


def with_free_axes(drafts: Sequence[Draft], batch: Lengths = ()) -> Draft:
    """Each axis that differs between the drafts' inputs becomes free. The one with the lengths `batch` is named so."""
    model = ModelProto()
    model.CopyFrom(drafts[0].model)
    result = _Generaliser(Draft(model, dict(drafts[0].tensors)), batch)
    graphs = [each.model.graph for each in drafts]
    result.name_axes(model.graph.input, [graph.input for graph in graphs], are_inputs=True)
    result.name_axes(model.graph.output, [graph.output for graph in graphs], are_inputs=False)
    for node, *twins in itertools.zip_longest(*map(_all_nodes, [model.graph, *graphs])):
        if node is None or None in twins:
            raise LengthMatters(node or next(filter(None, twins)))
        _reconcile(node, twins)
        for name in node.input:
            if name in result.draft.tensors and name not in result.settled:
                result.settle(node, name, [each.tensors[name] for each in drafts])
    nodes = [*result.nodes, *model.graph.node]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return result.draft


def _all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g)


def _reconcile(node: NodeProto, twins: Sequence[NodeProto]) -> None:
    """Require that the twins are one node. Only a window's padding may differ, where it keeps the size the same."""

    def outline(each: NodeProto) -> object:
        settings = [x for x in each.attribute if x.name != "pads" and not x.HasField("g")]
        return each.op_type, list(each.input), list(each.output), settings

    if any(outline(each) != outline(node) for each in twins):
        raise LengthMatters(node)
    pads = np.array([x.ints for each in twins for x in each.attribute if x.name == "pads"])
    if (pads != pads[:1]).any():
        before, after = np.split(pads, 2, 1)
        dilated = any(max(x.ints) > 1 for x in node.attribute if x.name == "dilations")
        if node.op_type == "ConvTranspose" or dilated or not np.isin(after - before, (0, 1)).all():
            raise LengthMatters(node)
        next(x for x in node.attribute if x.name == "pads").CopyFrom(helper.make_attribute("auto_pad", "SAME_UPPER"))


class _Generaliser:
    def __init__(self, draft: Draft, batch: Lengths) -> None:
        self.draft = draft
        self.nodes: list[NodeProto] = []  # they go before the model's own
        self.settled: set[str] = set()
        self._names = {batch: "batch"}
        self._sources: dict[Lengths, tuple[str, int]] = {}  # an input and its axis
        self._measured: dict[Lengths, str] = {}
        graph = draft.model.graph
        results = (name for node in _all_nodes(graph) for name in (node.name, *node.output))
        self._taken = Names([*draft.tensors, *(x.name for x in graph.input), *results])

    def name_axes(
        self, infos: Sequence[ValueInfoProto], twins: Sequence[Sequence[ValueInfoProto]], are_inputs: bool
    ) -> None:
        for info, *versions in zip(infos, *twins, strict=True):
            shapes = [[dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in versions]
            for axis, lengths in enumerate(zip(*shapes, strict=False)):
                if len(set(lengths)) > 1:
                    name = self._names.setdefault(lengths, f"{info.name}_axis_{axis}")
                    info.type.tensor_type.shape.dim[axis].dim_param = name
                    if are_inputs:
                        self._sources.setdefault(lengths, (info.name, axis))

    def settle(self, reader: NodeProto, name: str, arrays: Sequence[Array]) -> None:
        """Keep a tensor that is the same in every draft, and compute one that is not."""
        self.settled.add(name)
        first = arrays[0]
        if all(np.array_equal(first, each, equal_nan=first.dtype.kind == "f") for each in arrays[1:]):
            return
        if first.dtype != INT64 or first.ndim != 1 or any(each.shape != first.shape for each in arrays):
            raise LengthMatters(reader)
        table = np.array(arrays)
        varying = np.flatnonzero((table != first).any(0))
        fixed = first.copy()
        if reader.op_type == "Reshape" and len(varying) == 1:
            fixed[varying] = -1
            self.draft.tensors[name] = fixed
            return
        terms = []
        for at in varying:
            factors, slope, fixed[at] = self._law(reader, table[:, at])
            term = self._tensor(np.where(np.arange(len(first)) == at, slope, 0))
            for factor in factors:
                term = self._node("Mul", term, self._length(factor))
            terms.append(term)
        total = self._tensor(fixed)
        for term in terms:
            total = self._node("Add", total, term)
        del self.draft.tensors[name]
        self.nodes[-1].output[0] = name

    def _law(self, reader: NodeProto, found: Array) -> tuple[Sequence[Lengths], int, int]:
        """Free axes, a slope and an offset such that `found` is the slope times their product, plus the offset."""
        for count in (1, 2, 3):
            for factors in itertools.combinations_with_replacement(self._sources, count):
                product = np.prod(factors, 0)
                slope = (found.max() - found.min()) // np.ptp(product)
                for signed in (slope, -slope):
                    if not np.ptp(offsets := found - signed * product):
                        return factors, signed, offsets[0]
        raise LengthMatters(reader)

    def _length(self, lengths: Lengths) -> str:
        if lengths not in self._measured:
            source, axis = self._sources[lengths]
            self._measured[lengths] = self._node("Shape", source, start=axis, end=axis + 1)
        return self._measured[lengths]

    def _tensor(self, array: Array) -> str:
        name = self._taken.fresh("lengths")
        self.draft.tensors[name] = array
        return name

    def _node(self, operator: str, *inputs: str, **attributes: int) -> str:
        name = self._taken.fresh("lengths")
        self.nodes.append(helper.make_node(operator, inputs, [name], name, None, None, None, **attributes))
        return name
