"""Store each weight in the order that its kernel reads it, so that neither a copy nor a strided read is needed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from strop.graph.core import Graph, Primitive, Value, Variable
from strop.graph.elementwise import Cast
from strop.graph.indexing import Gather
from strop.graph.matmul import MatMul
from strop.graph.quantization import is_rounding
from strop.graph.scan import Scan
from strop.graph.types import Array
from strop.graph.window import Conv, ConvTranspose


class _View(NamedTuple):
    """A variable as some operand sees it, acted out on an array of bytes whose strides are all that matters."""

    variable: Variable
    stored: Array
    seen: Array
    lost: bool = False  # strides could not express a reshape, so `seen` stays as it was before that

    def through(self, view: Primitive) -> _View:
        if self.lost:
            return self
        seen = view.evaluate(self.seen)
        return self._replace(seen=seen) if np.may_share_memory(seen, self.stored) else self._replace(lost=True)

    def order(self) -> list[int]:
        """The stored axes, outermost first, in the order that a row-major walk of `seen` moves along them."""
        order = list(range(self.stored.ndim))
        for length, stride in zip(self.seen.shape, map(abs, self.seen.strides), strict=True):
            for axis, (count, step) in enumerate(zip(self.stored.shape, self.stored.strides, strict=True)):
                if count > 1 and stride < step * count and step <= stride * (length - 1):
                    order.remove(axis)
                    order.append(axis)
        return order


def arrange_weights(graph: Graph) -> None:
    """Make filters and right-hand matrices row-major where a permutation can. A weight's first use decides."""
    reads = list(_reads(graph, {}))
    # Looking up a row of a transposed table would touch a cache line for each element.
    tables = {view.variable for reader, at, view in reads if isinstance(reader, Gather) and at == 0}
    for reader, at, view in reads:
        if isinstance(reader, Conv | ConvTranspose | MatMul) and at == 1 and view.variable not in tables:
            view.variable.arrange(view.order())


def _reads(graph: Graph, given: Mapping[Value, _View]) -> Iterator[tuple[Primitive, int, _View]]:
    """Each primitive that reads a variable through views alone, with the operand's position."""
    views = dict(given)
    for node in graph.nodes:
        primitive = node.primitive
        read = {at: views[value] for at, value in enumerate(node.inputs) if value in views}
        if isinstance(primitive, Variable):
            stored = np.empty(node.outputs[0].shape, np.uint8)
            views[node.outputs[0]] = _View(primitive, stored, stored)
        elif primitive.is_view and read:
            views[node.outputs[0]] = read[0].through(primitive)
        elif 0 in read and (isinstance(primitive, Cast) or is_rounding(node)):
            views[node.outputs[0]] = read[0]  # what is computed element by element keeps its operand's order
        elif isinstance(primitive, Scan):
            takes = primitive.operands(range(len(node.inputs)))
            inside = {at: read[at] for at in takes.shared if at in read}
            for at in takes.sliced if primitive.length else ():
                if at in read and not read[at].lost:
                    inside[at] = read[at]._replace(seen=read[at].seen[0, ...])
            yield from _reads(primitive.body, {primitive.body.inputs[at]: view for at, view in inside.items()})
        else:
            yield from ((primitive, at, view) for at, view in read.items())
