"""float16 and bfloat16 are computed in float32. They exist only at a model's edges and in its file."""

import math
from collections.abc import Mapping

import numpy as np

from strop.graph import ops
from strop.graph.core import Graph, Value, Variable
from strop.graph.elementwise import Bitcast, Cast
from strop.graph.types import FLOAT32, Array, DType

_BITS = np.dtype(np.uint32)


def is_half(dtype: DType) -> bool:
    return dtype.name in ("float16", "bfloat16")


def widen(x: Value) -> Value:
    return x.astype(FLOAT32) if is_half(x.dtype) else x


def widen_array(array: Array) -> Array:
    return array.astype(FLOAT32) if is_half(array.dtype) else array


def unrounded(graph: Graph) -> Graph:
    """`graph` without the casts that narrow its outputs."""
    sources = (
        y.node.inputs[0] if is_half(y.dtype) and isinstance(y.node.primitive, Cast) else y for y in graph.outputs
    )
    return Graph(graph.inputs, sources)


def rounded(x: Value, half: DType) -> Value:
    """The nearest numbers that `half` holds, in float32. The gradient is not rounded: it would underflow."""
    x = x.astype(FLOAT32)
    if half == np.float16:
        nearest = x.astype(half).astype(FLOAT32)
    else:  # bfloat16 is the upper half of float32, and ties go to the even neighbour
        bits = Bitcast(_BITS)(x)
        upper = (bits + 0x7FFF + (ops.shift_right(bits, 16) & 1)) & 0xFFFF0000
        nearest = ops.where(ops.equal(x, x), Bitcast(FLOAT32)(upper), x)
    return ops.where(abs(nearest) < math.inf, x + ops.stop_gradient(nearest - x), ops.stop_gradient(nearest))


def as_saved(graph: Graph, halves: Mapping[Variable, DType]) -> Graph:
    """`graph` with these weights rounded as their file will hold them."""
    read = {each.value.node: rounded(each.value, half) for each, half in halves.items()}
    return graph.rewrite(lambda node, _: read.get(node)) if read else graph
