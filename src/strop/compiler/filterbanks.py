"""Find the fixed filters with which an audio model makes its own spectrogram.

They are stored like any convolution or dense layer. What gives them away is that they come first, have no bias, and
that only the magnitude or the logarithm of their results is ever used.
"""

from strop.graph.composites import Clip
from strop.graph.core import Graph, Node, Value
from strop.graph.indexing import Gather
from strop.graph.matmul import MatMul
from strop.graph.movement import Assemble
from strop.graph.window import Conv

_SMALL = 0.02


def filterbanks(graph: Graph) -> set[Node]:
    """The products that are filters. `graph` must be simplified."""
    data = graph.downstream(graph.inputs)
    used_otherwise = set(graph.outputs)
    for node in reversed(graph.nodes):
        if not _measures(node) and not (_is_linear(node, data) and used_otherwise.isdisjoint(node.outputs)):
            used_otherwise.update(node.inputs)
    filters, learnt = set(), set[Value]()
    for node in graph.nodes:
        is_product = isinstance(node.primitive, Conv | MatMul) and node.outputs[0] in data
        is_lookup = isinstance(node.primitive, Gather) and node.inputs[0] not in data
        if not learnt.isdisjoint(node.inputs) or is_lookup or (is_product and node.outputs[0] in used_otherwise):
            learnt.update(node.outputs)
        elif is_product:
            filters.add(node)
    return filters


def _measures(node: Node) -> bool:
    title = node.primitive.title
    return title in ("abs", "log", "log1p", "atan", "atan2") or (title == "multiply" and len(set(node.inputs)) == 1)


def _is_linear(node: Node, data: set[Value]) -> bool:
    """Linear in the data, apart from the small floor that protects a logarithm."""
    primitive, title = node.primitive, node.primitive.title
    fixed = [x for x in node.inputs if x not in data]
    if title in ("add", "subtract", "maximum"):
        return all(_is_floor(x) for x in fixed) and (bool(fixed) or title != "maximum")
    if isinstance(primitive, Conv | MatMul | Gather) or title in ("multiply", "divide"):
        return bool(fixed)
    if isinstance(primitive, Clip):
        return primitive.low > 0
    return primitive.is_view or isinstance(primitive, Assemble) or title in ("negative", "Cast")


def _is_floor(x: Value) -> bool:
    """Exporters give a layer a bias of zeros if it has none, or fold the floor into one, which quantising blurs."""
    while x.node.primitive.is_view and x.known is None:
        (x,) = x.node.inputs
    if x.node.inputs:
        return False
    array = x.node.primitive.evaluate()
    return x.scalar is not None or bool((array >= 0).all() and ((array <= _SMALL).all() or array.min() == array.max()))
