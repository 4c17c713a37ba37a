"""float16 and bfloat16 are computed in float32. They exist only at a model's edges and in its file."""

import math

import numpy as np

from strop.graph import ops
from strop.graph.core import Graph, Value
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
