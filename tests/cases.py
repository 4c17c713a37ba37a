"""One list of small, awkward computations. Gradients, batching, passes and backends are all checked against it."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from strop.graph import ops
from strop.graph.composites import GeluSlope, SiluSlope
from strop.graph.control import Cond, While
from strop.graph.core import Graph, Input, Node, Variable, trace
from strop.graph.elementwise import Bitcast
from strop.graph.gradient import linearize, or_zeros
from strop.graph.host import Host
from strop.graph.indexing import Scatter, ScatterAdd
from strop.graph.movement import Assemble
from strop.graph.ordering import cumulative
from strop.graph.quantization import Dequantize, FakeQuantize, Measured, Quantize, Requantize
from strop.graph.recompute import Reread
from strop.graph.scan import Results, Scan, flat
from strop.graph.types import type_of
from strop.graph.window import ConvFilterGradient, Pool, Unpool

INF, NAN = np.inf, np.nan


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable
    inputs: tuple[np.ndarray, ...]
    smooth: bool = True  # finite differences can judge its gradient: no ties, kinks or infinities at these inputs
    differentiable: bool = True

    def graph(self) -> Graph:
        return trace(self.function, map(type_of, self.inputs))

    @property
    def has_gradients(self) -> bool:
        ends = (self.inputs, self.graph().outputs)
        return self.differentiable and all(any(x.dtype.kind == "f" for x in end) for end in ends)

    def widened(self) -> "Case":
        inputs = tuple(x.astype(np.float64) if x.dtype.kind == "f" else x for x in self.inputs)
        return Case(self.name, self.function, inputs)

    def with_gradients(self) -> "Case":
        """This case, also taking a gradient for each float output and giving one for each float input."""
        graph, count = self.graph(), len(self.inputs)
        random = generator(f"gradient of {self.name}")
        upstream = [normal(*y.shape, dtype=y.dtype)(random) for y in graph.outputs if y.dtype.kind == "f"]

        def function(*values):
            wanted, seeds = [x.dtype.kind == "f" for x in values[:count]], iter(values[count:])
            outputs, pull = linearize(graph, values[:count], wanted)
            gradients = or_zeros(pull([next(seeds) if y.dtype.kind == "f" else None for y in outputs]), values[:count])
            return [*outputs, *(each for each in gradients if each.dtype.kind == "f")]

        return Case(self.name, function, (*self.inputs, *upstream))


def generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def each_case(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def all_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes that do something, those in loop bodies included."""
    for node in graph.nodes:
        if not isinstance(node.primitive, Input):
            yield node
        if isinstance(node.primitive, Scan | While):
            yield from all_nodes(node.primitive.body)
        if isinstance(node.primitive, Cond):
            yield from (*all_nodes(node.primitive.then), *all_nodes(node.primitive.otherwise))


def assert_close(found, expected, tolerance=1e-5):
    """Equal types, equal integers, infinities and NaN, and floats that agree relative to the largest of them."""
    for at, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert type_of(a) == type_of(b), f"result {at}"
        if b.dtype.kind == "f":
            bound = max(tolerance, 2 * float(np.finfo(b.dtype).eps))
            scale = float(np.abs(b[np.isfinite(b)]).max(initial=1))
            np.testing.assert_allclose(a, b, rtol=0, atol=bound * scale, err_msg=f"result {at}")
        else:
            np.testing.assert_array_equal(a, b, err_msg=f"result {at}")


def normal(*shape, dtype=np.float32):
    return lambda random: random.standard_normal(shape).astype(dtype)


def uniform(low, high, *shape):
    return lambda random: random.uniform(low, high, shape).astype(np.float32)


def integers(low, high, *shape, dtype=np.int64):
    return lambda random: random.integers(low, high, shape).astype(dtype)


def flags(*shape):
    return integers(0, 2, *shape, dtype=bool)


def tied(*shape):
    return integers(-2, 3, *shape, dtype=np.float32)


def given(*numbers, dtype=np.float32):
    return lambda random: np.array(numbers, dtype)


CASES: list[Case] = []


def case(name, function, *inputs, **options):
    """Each input is a shape, for normal float32 numbers, or a function of a generator seeded by the case's name."""
    random = generator(name)
    arrays = tuple((normal(*each) if isinstance(each, tuple) else each)(random) for each in inputs)
    CASES.append(Case(name, function, arrays, **options))


# Each element alone.

for name in ("negative", "abs", "exp", "sin", "cos", "tanh", "sigmoid", "erf", "silu", "gelu", "relu"):
    case(name, getattr(ops, name), uniform(-4, 4, 3, 33))
for name in ("floor", "ceil", "round"):
    case(name, getattr(ops, name), uniform(-9, 9, 17))
    case(f"{name} of halves", getattr(ops, name), given(-2.5, -1.5, -0.5, 0, 0.5, 1.5, 2.5, 3), smooth=False)
for name in ("sqrt", "log", "log1p"):
    case(name, getattr(ops, name), uniform(0.1, 9, 17, 3))
for name in ("exp", "log", "log1p", "sqrt", "tanh", "sigmoid", "erf", "abs", "relu"):
    case(f"{name} at the edges", getattr(ops, name), given(-INF, -200, -1, 0, 200, INF, NAN), differentiable=False)
for name in ("add", "subtract", "multiply", "maximum", "minimum"):
    case(name, getattr(ops, name), (3, 1, 17), (5, 1))
    case(f"{name} of int32", getattr(ops, name), *[integers(-99, 99, 33, dtype=np.int32)] * 2)
for name in ("maximum", "minimum"):
    case(f"{name} with ties", getattr(ops, name), tied(33), tied(33), smooth=False)
    case(f"{name} with NaN", getattr(ops, name), given(NAN, 1, NAN, -INF), given(1, NAN, NAN, 0), differentiable=False)
    case(f"{name} of bool", getattr(ops, name), flags(17), flags(17))
for name in ("divide", "fmod"):
    case(name, getattr(ops, name), uniform(-9, 9, 3, 17), uniform(1, 2, 17))
    case(f"{name} by zero", getattr(ops, name), given(1, -1, 0, 5), given(0, 0, 0, INF), differentiable=False)
    for dtype in (np.int8, np.int32, np.int64):
        lowest = np.iinfo(dtype).min
        pairs = given(7, -7, 7, -7, 5, 0, lowest, dtype=dtype), given(2, 2, -2, -2, 0, 0, -1, dtype=dtype)
        case(f"{name} of {dtype.__name__}", getattr(ops, name), *pairs)
    case(f"{name} of uint8", getattr(ops, name), *[integers(0, high, 33, dtype=np.uint8) for high in (256, 4)])
for name in ("equal", "less", "less_equal"):
    case(name, getattr(ops, name), tied(3, 17), tied(17))
    case(f"{name} with NaN", getattr(ops, name), given(NAN, 1, NAN, INF), given(1, NAN, NAN, INF))
    case(f"{name} of uint8", getattr(ops, name), *[integers(125, 131, 33, dtype=np.uint8)] * 2)
for name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    case(f"{name} of bool", getattr(ops, name), flags(3, 17), flags(3, 1))
    case(f"{name} of int64", getattr(ops, name), integers(-(2**40), 2**40, 17), integers(-(2**40), 2**40, 17))
for name in ("asin", "acos", "atan"):
    case(name, getattr(ops, name), uniform(-0.9, 0.9, 33))
case("atan2", ops.atan2, (3, 17), (17,))
for dtype in (np.uint8, np.int32, np.int64):
    counts = integers(-2, 70, 33, dtype=dtype)
    shifted = integers(-99, 99, 33, dtype=dtype)
    case(f"shifts of {dtype.__name__}", lambda x, n: (ops.shift_left(x, n), ops.shift_right(x, n)), shifted, counts)
case("bitcast", lambda x: Bitcast(np.dtype(f"i{x.dtype.itemsize}"))(x.transpose(1, 0)), (3, 17))
case("invert", lambda a, b: (~a, ~b), flags(17), integers(-9, 9, 3, dtype=np.int32))
case("signs of integers", lambda x: (-x, abs(x), ops.clip(x, -2, 5)), integers(-9, 9, 17))
case("integers wrap", lambda a, b: (a + b, a * b, a - b), *[integers(0, 256, 33, dtype=np.uint8)] * 2)
case("power", ops.power, uniform(0.5, 2, 3, 17), (17,))
case("power by constants", lambda x: [x**n for n in (0, 1, 2, 3, 0.5, -0.5, -1)], uniform(0.5, 2, 17))
case("power of negatives", ops.power, given(-2, -2, -2, 0, 0), given(2, 3, 0.5, 0, 2), differentiable=False)
case("where", ops.where, flags(3, 1), (3, 17), (17,))
case("where of integers", lambda c, a: ops.where(c, a, -1), flags(33), integers(0, 9, 33))
case("stop_gradient", lambda x: x * ops.stop_gradient(x), (17,), smooth=False)
case("neutral operands", lambda x: ((0 + x * 1 - 0) / 1, 1 * x + 0, 0 - x, 1 / x), uniform(1, 2, 3))
case("scalars", lambda a, b: ops.tanh(a * b + 2), (), ())
case("empty", lambda x: (ops.exp(x) + 1, ops.sum(x, 0)), (0, 3))
case("float64", lambda a, b: ops.sum(ops.exp(a) @ b, 1), normal(3, 17, dtype=float), normal(17, 5, dtype=float))
case("clip", lambda x: (ops.clip(x, -0.5, 1), ops.clip(x, high=0.25)), (3, 33))
case("clip at its bounds", lambda x: (ops.clip(x, -1, 1), ops.relu(x)), tied(33), smooth=False)
case("gelu by tanh", lambda x: ops.gelu(x, approximate=True), (33,))
case("slopes", lambda x: (GeluSlope()(x), SiluSlope()(x)), (33,))
case("cast from float", lambda x: [x.astype(t) for t in (np.int8, np.int32, np.int64, bool)], uniform(-99, 99, 33))
case("cast from int", lambda x: [x.astype(t) for t in (np.uint8, np.int32, np.float32, bool)], integers(-300, 300, 33))
case("cast from uint8", lambda x: [x.astype(t) for t in (np.int64, np.float32)], integers(0, 256, 17, dtype=np.uint8))
case("cast from bool", lambda x: [x.astype(t) for t in (np.int32, np.float32)], flags(17))
case("cast between floats", lambda x: x.astype(np.float32) * 2, normal(17, dtype=float), smooth=False)
case("cast through float16", lambda x: x.astype(np.float16).astype(np.float32), (17,), smooth=False)

# Movement.

WEIGHT = Variable("weight", normal(5, 3)(generator("weight")))
WEIGHT.arrange((1, 0))

case("identity", lambda x: (x, x), (3,))
case("constant result", lambda x: (ops.full((3, 17), 2.5), ops.positions(x, 0)), (3,))
case("variable", lambda x: x @ WEIGHT.value.astype(x.dtype), (2, 5))
case("reshape", lambda x: x.reshape(17, 6).reshape(2, -1), (3, 2, 17))
case("transpose", lambda x: x.transpose(2, 0, 3, 1).transpose(0, 2, 1, 3), (2, 3, 17, 5))
case("transpose of a matrix", lambda x: x.transpose(1, 0), (33, 17))
case("reshape across a transpose", lambda x: x.transpose(1, 0).reshape(6, 10).transpose(1, 0) * 2, (4, 15))
case("broadcast", lambda x: ops.broadcast_to(ops.broadcast_to(x, (3, 17)), (2, 1, 3, 17)), (3, 1))
case("reshape across a broadcast", lambda x: ops.broadcast_to(x, (3, 4, 5)).reshape(6, 10), (3, 1, 5))
case("slice", lambda x: x[1:, ::3][1:, 2:-1:2], (5, 33))
case("slice backwards", lambda x: (x[::-1, 15:2:-3], x[:, ::-2][:, 1::2], x[1:][::-1]), (3, 17))
case("slice by integers", lambda x: (x[-1, None, ..., 2], x[0, 0, 0], x[:, 2:2]), (3, 5, 4))
case("slices that overlap", lambda x: x[:-1] * x[1:] + x[::-1][1:], (17,))
case("slices that interleave", lambda x: x[:, ::2] * x[:, 1::2], (3, 34))
case("split", lambda x: ops.split(x, [1, 0, 16], 1), (3, 17))
case("concatenate", lambda a, b: ops.concatenate([a, b, a], 1), (3, 1, 5), (3, 17, 5))
case("concatenate channels", lambda a, b: ops.tanh(ops.concatenate([a * 2, b], -1)), (3, 17), (3, 3))
case("concatenate bool", lambda a, b: ops.concatenate([a, b]), flags(3), flags(17))
case("stack", lambda a, b: ops.stack([a, b], -1), (3, 5), (3, 5))
case("pad", lambda x: ops.pad(x, [(1, 0), (2, 3)]), (3, 17))
case("pad and crop", lambda x: ops.pad(x, [(-1, 2), (3, -5)], fill=-1.5), (3, 17))
case("assemble with steps", Assemble((3, 7), ((range(3), range(6, -1, -3)),), fill=1), (3, 3))

# Positions that are data.

case("take rows", ops.take, (17, 33), integers(-17, 17, 3, 9))
case("take columns", lambda x, at: ops.take(x, at, 1), (3, 5, 2), integers(0, 5, 17, dtype=np.int32))
case("take one", ops.take, integers(0, 99, 5, 3), integers(0, 5))
case("take constants", lambda x: [ops.take(x, ops.constant(at), 1) for at in ([1, 2], [2, 0, 2], -1)], (3, 5))
case("take along an axis", lambda x, at: ops.take_along_axis(x, at, 1), (3, 17), integers(-17, 17, 3, 33))
case("scatter", ScatterAdd(1, (3, 5)), (3, 17), integers(-5, 5, 3, 17))
case("scatter into a shared table", ScatterAdd(1, (1, 5, 2)), (3, 17, 2), integers(0, 5, 3, 17, 2))
for merge in ("replace", "add", "multiply", "maximum", "minimum"):
    case(f"scatter by {merge}", Scatter(1, merge), (3, 9, 2), integers(-9, 9, 3, 7, 2), (3, 7, 2))
case("scatter zeros by multiply", Scatter(0, "multiply"), given(0, 2, 3), given(0, 1, 1, dtype=int), given(5, 0, 7))
case("gather by coordinates", ops.gather_nd, (5, 4, 3), integers(-4, 4, 6, 2))
case("scatter by coordinates", ops.scatter_nd, (5, 4, 3), integers(-4, 4, 6, 2), (6, 3))
case("dynamic slice", lambda x, at: ops.dynamic_slice(x, ops.split(at, 3), (2, 4, 5)), (5, 4, 17), integers(-2, 20, 3))
case("dynamic update", lambda x, y, at: ops.dynamic_update(x, y, ops.split(at, 2)), (5, 17), (2, 3), integers(0, 6, 2))

# Running totals and sorting.

case("cumsum", lambda x: (ops.cumsum(x, 0), ops.cumsum(x, 1, reverse=True), ops.cumsum(x, 2, True)), (3, 5, 17))
case("cumsum of integers", ops.cumsum, integers(-9, 9, 3, 33, dtype=np.int32))
case("cumprod", lambda x: [cumulative("multiply", x, 1, way, way) for way in (False, True)], uniform(0.5, 1.5, 3, 9))
case("cumprod with zeros", lambda x: cumulative("multiply", x, 0), given(2, 3, 0, 4, 0, 5))
case("sort", lambda x: (ops.sort(x, 0), *ops.top_k(x, 3)), (5, 17))
case("sort with ties", lambda x: (ops.argsort(x), ops.argsort(x, descending=True)), tied(3, 33))

# Reductions, and composites along axes.

for axes in (0, 1, 2, (0, 2), None):
    for name in ("sum", "max"):
        case(f"{name} over {axes}", partial(getattr(ops, name), axes=axes), (3, 17, 33))
for axes in (0, -1, (0, 2), (1, 2)):
    for name in ("softmax", "log_softmax", "normalize"):
        case(f"{name} over {axes}", partial(getattr(ops, name), axes=axes), (3, 5, 17))
case("min", lambda x: ops.min(x, 1, keepdims=True), (3, 33))
case("mean", lambda x: ops.mean(x, (1, 2)), (2, 7, 7, 33))
case("prod", lambda x: ops.prod(x, 1), uniform(0.5, 1.5, 3, 17))
case("prod with zeros", lambda x: ops.prod(x, 1), given([2, 3, 4], [2, 0, 4], [0, 0, 4]))
case("extremes with ties", lambda x: (ops.max(x, 1), ops.min(x, 0)), tied(5, 17), smooth=False)
case("extremes with NaN", lambda x: (ops.max(x), ops.min(x), ops.argmax(x)), given(1, NAN, 2), differentiable=False)
case("reduce integers", lambda x: [f(x, 1) for f in (ops.sum, ops.prod, ops.max, ops.min)], integers(-3, 4, 9, 5))
case("reduce bool", lambda x: (ops.max(x, 1), ops.min(x, 1)), flags(17, 3))
case("reduce an axis of one", lambda x: (ops.sum(x, 1), ops.max(x, 1), ops.softmax(x, 1)), (3, 1, 5))
case("sum of a broadcast", lambda x: ops.sum(ops.broadcast_to(x, (17, 3)), 0), (3,))
case("argmax and argmin", lambda x: (ops.argmax(x), ops.argmin(x, 0)), tied(5, 17))
case("softmax with a mask", lambda x, keep: ops.softmax(ops.where(keep, x, -INF)), (3, 3), given(1, 0, 1, dtype=bool))
case("softmax of large numbers", lambda x: (ops.softmax(x), ops.log_softmax(x)), given(-1e3, 0, 999, 1e3))
case("normalize in groups", lambda x: ops.normalize(x.transpose(0, 3, 1, 2).reshape(2, 2, -1)), normal(2, 3, 5, 6))
case("normalize far from zero", ops.normalize, uniform(19, 21, 3, 33))

# Products.

for m, k, n in [(1, 1, 1), (1, 33, 17), (17, 33, 1), (3, 1, 33), (7, 17, 33), (33, 70, 65)]:
    case(f"matmul {m}x{k}x{n}", ops.matmul, (m, k), (k, n))
case("matmul of stacks", ops.matmul, (2, 3, 5, 17), (2, 3, 17, 7))
case("matmul that broadcasts", ops.matmul, (2, 1, 5, 3), (3, 3, 7))
case("matmul by one matrix", lambda a, b, c: a @ (b @ c), (1, 4, 5), (3, 5, 17), (17, 3))
case("matmul of vectors", lambda a, b: (a @ b, b.transpose(1, 0) @ a, a @ a), (17,), (17, 3))
case("matmul of views", lambda a, b: a.transpose(1, 0)[::2] @ b[::-1].transpose(1, 0), (17, 9), (33, 17))
case("matmul of integers", ops.matmul, *[integers(-9, 9, 5, 5, dtype=np.int32)] * 2)
case("matmul of no depth", ops.matmul, (3, 0), (0, 5))
case("dense with an epilogue", lambda x, w, b, skip: ops.relu(x @ w + b + skip), (5, 17), (17, 33), (33,), (5, 33))
case("attention", lambda q, k, v: ops.softmax(q @ k.transpose(0, 2, 1) * 0.5) @ v, (2, 5, 3), (2, 17, 3), (2, 17, 4))

# Windows: name -> (data, window, groups, output channels).

window = ops.sliding_window
CONVOLUTIONS = {
    "pointwise": ((2, 3, 5, 17), window((1, 1)), 1, 33),
    "pointwise with strides": ((1, 5, 6, 3), window((1, 1), (2, 2)), 1, 17),
    "padded": ((2, 5, 7, 17), window((3, 3), padding=[(1, 1), (1, 1)]), 1, 17),
    "stem": ((1, 17, 9, 3), window((5, 3), (2, 2), padding=[(2, 2), (0, 1)]), 1, 16),
    "of one channel": ((3, 6, 5, 1), window((2, 3)), 1, 1),
    "dilated": ((1, 9, 11, 3), window((3, 2), (1, 2), (2, 3), [(3, 0), (1, 2)]), 1, 5),
    "that skips cells": ((1, 9, 8, 2), window((2, 2), (3, 4)), 1, 3),
    "padded past the window": ((1, 2, 1, 3), window((2, 3), padding=[(3, 1), (1, 4)]), 1, 2),
    "in groups": ((2, 5, 4, 6), window((3, 2), (2, 1), padding=[(1, 1), (0, 0)]), 3, 15),
    "depthwise": ((2, 6, 7, 33), window((3, 3), padding=[(1, 1), (1, 1)]), 33, 33),
    "depthwise with strides": ((1, 8, 9, 17), window((5, 3), (2, 2), (1, 2), [(1, 2), (2, 2)]), 17, 17),
    "depthwise with a multiplier": ((1, 5, 5, 3), window((3, 3), (1, 2), padding=[(0, 1), (1, 0)]), 3, 6),
    "1-D": ((3, 33, 5), window((4,), (2,), (3,), [(9, 0)]), 1, 17),
    "3-D": ((1, 4, 5, 3, 4), window((2, 3, 2), (2, 1, 1), (1, 1, 2), [(0, 1), (1, 1), (1, 0)]), 2, 6),
}
POOLS = {
    "tiled": ((2, 6, 7, 17), window((2, 2), (2, 2))),
    "overlapping": ((1, 7, 8, 33), window((3, 3), (2, 2), padding=[(1, 1), (0, 1)])),
    "dilated": ((1, 9, 7, 3), window((2, 3), (3, 1), (2, 2), [(1, 0), (2, 1)])),
    "1-D": ((3, 17, 1), window((4,), (3,), padding=[(1, 2)])),
    "3-D": ((1, 4, 5, 3, 3), window((2, 3, 2), (2, 1, 1), padding=[(0, 1), (1, 1), (0, 0)])),
}


def convolution_cases(name, data, window, groups, outputs):
    filters, result = (*window.size, data[-1] // groups, outputs), window.slide(data, outputs)
    case(f"conv {name}", lambda x, w: ops.conv(x, w, window, groups), data, filters)
    if name in ("dilated", "in groups", "1-D"):  # the gradient of every Conv runs these two anyway
        space = data[1:-1]
        case(f"conv_transpose {name}", lambda y, w: ops.conv_transpose(y, w, window, space, groups), result, filters)
        case(f"filter gradient {name}", ConvFilterGradient(window, groups), data, result)


def pool_cases(name, data, window):
    case(f"max_pool {name}", lambda x: ops.max_pool(x, window), data)
    case(f"max_pool {name} with ties", lambda x: ops.max_pool(x, window), tied(*data), smooth=False)
    case(f"average_pool {name}", lambda x: ops.average_pool(x, window), data)


for name, options in CONVOLUTIONS.items():
    convolution_cases(name, *options)
for name, options in POOLS.items():
    pool_cases(name, *options)

PAIRS = Pool("maximum", window((2,)))
case("unpool", lambda g, x: Unpool(PAIRS)(g, PAIRS(x), x), (2, 4, 3), tied(2, 5, 3), differentiable=False)
case("max_pool of int8", lambda x: ops.max_pool(x, POOLS["1-D"][1]), integers(-128, 0, 1, 9, 3, dtype=np.int8))
case(
    "conv with channels first",
    lambda x, w, b: ops.relu(ops.conv(x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0)) + b).transpose(0, 3, 1, 2),
    *[(2, 3, 6, 5), (17, 3, 3, 2), (17,)],
)

# Loops.


def recurrence(start, sequence, weights, reverse=False):
    def step(carried, sliced):
        state = ops.tanh(carried[0] @ weights.transpose(1, 0) * 0.3 + sliced[0])
        return Results([state], [state * 2], [ops.sum(state * state, 0)])

    return flat(ops.scan(step, [start], [sequence], reverse=reverse))


def lstm(sequence, weights):
    def step(carried, sliced):
        i, f, g, o = ops.split(sliced[0] + carried[0] @ weights, 4, axis=1)
        cell = ops.sigmoid(f) * carried[1] + ops.sigmoid(i) * ops.tanh(g)
        hidden = ops.sigmoid(o) * ops.tanh(cell)
        return Results([hidden, cell], [hidden])

    zeros = ops.full((sequence.shape[1], weights.shape[0]), 0, weights.dtype)
    return ops.scan(step, [zeros, zeros], [sequence]).stacked[0][-1]


def nested(start, sequences, weights):
    def step(carried, sliced):
        state, stacked, summed = recurrence(carried[0], sliced[0], weights, reverse=True)
        return Results([state], [stacked], [summed])

    return flat(ops.scan(step, [start], [sequences]))


def swapping(a, b):
    """Results that are the operands themselves, which an update in place would overwrite too early."""
    return flat(ops.scan(lambda carried, _: Results(carried[::-1], [carried[0], a], [b]), [a, b], [], 3))


def counting(table, keep):
    def step(carried, sliced):
        count, total = carried
        return Results([count + sliced[0].astype(np.int64), ops.sin(total) + ops.take(table, count)], [count > 1])

    return flat(ops.scan(step, [ops.constant(0), table[0]], [keep]))


def pieces(samples, weights):
    def step(_, sliced):
        y = ops.tanh(sliced[0] @ weights)
        return Results(stacked=[y], summed=[sliced[0].transpose(1, 0) @ y, ops.sum(y)])

    return flat(ops.scan(step, [], [samples], parallel=True))


case("scan", recurrence, (3, 17), (5, 3, 17), (17, 17))
case("scan in reverse", lambda *values: recurrence(*values, reverse=True), (1, 3), (4, 1, 3), (3, 3))
case("scan of one step", recurrence, (2, 3), (1, 2, 3), (3, 3))
case("scan of no steps", recurrence, (2, 3), (0, 2, 3), (3, 3))
case("scan with unused results", lambda *values: recurrence(*values)[2], (2, 3), (4, 2, 3), (3, 3))
case("scan over a view", lambda h, x, w: recurrence(h, x.transpose(1, 0, 2)[::-1], w), (2, 3), (2, 4, 3), (3, 3))
case("scan of an LSTM", lstm, (4, 3, 20), (5, 20))
case("scan in a scan", nested, (2, 3), (3, 2, 2, 3), (3, 3))
case("scan that swaps", swapping, (17,), (17,))
case("scan with integers", counting, (6, 3), flags(5))
case("scan in parallel", pieces, (5, 3, 17), (17, 7))

# Branches, loops of unknown length, and host calls.


def branching(flag, x, weights):
    hidden = ops.tanh(x)
    return ops.cond(flag, lambda: [hidden @ weights, x], lambda: [hidden * 2, ops.zeros_like(x)])


def guarded(at, table):
    """The branch that is not taken would index out of range."""
    return ops.cond(at < 5, lambda: [ops.take(table, at)], lambda: [table[0] * 3])


def halving(x, limit):
    def step(carried):
        _, count, y = carried
        return [ops.max(abs(y)) > limit * 2, count + 1, y * 0.5]

    return ops.while_loop(step, [ops.max(abs(x)) > limit, ops.constant(0), x])


def branching_in_a_scan(keep, x):
    def step(carried, sliced):
        return Results(ops.cond(sliced[0], lambda: [ops.sin(carried[0]) * x], lambda: carried))

    return ops.scan(step, [x], [keep]).carried


def median(x):
    return Host("median", lambda array: [np.median(array, 0)], (x[0].type,))(x * 2) + 1


for flag in (False, True):
    case(f"cond on {flag}", branching, given(flag, dtype=bool), (3, 17), (17, 17))
case("cond that guards an index", lambda at, table: guarded(at[0], table), given(9, 2, dtype=np.int64), (5, 3))
case("cond in a scan", branching_in_a_scan, flags(5), (17,))
case("while", halving, (3, 17), uniform(0.01, 0.02), differentiable=False)
case("while of no steps", halving, (17,), uniform(50, 60), differentiable=False)
case("host call", median, (5, 17), differentiable=False)

# Quantisation. The scales are powers of two, so that no rounding hangs on the last bit of a quotient.

STEPS, ZEROS = given(0.25, 0.5, 0.125), given(-3, 0, 100)
HALVES = given(-300, -2.5, -1.5, -0.5, -0.49999997, 0, 0.49999997, 0.5, 1.5, 2.5, 300)
for away in (False, True):
    rounding = Quantize(np.dtype(np.int8), -128, 127, away)
    case(f"quantize, ties away {away}", rounding, uniform(-40, 40, 17, 3), STEPS, ZEROS)
    case(f"quantize of halves, ties away {away}", rounding, HALVES, given(1), given(0))
case("dequantize", Dequantize(), integers(-128, 128, 17, 3, dtype=np.int8), STEPS, ZEROS)
for saturates in (False, True):
    snap = FakeQuantize(-128, 127, saturates)
    case(f"fake quantize, saturates {saturates}", snap, uniform(-40, 40, 17, 3), STEPS, ZEROS, smooth=False)
case("reread", lambda x: x * Reread()(x), (17,))
case("measured", lambda x: x * Measured()(ops.max(x)), (17,), smooth=False)
for twice in (False, True):
    sums = integers(-(1 << 24), 1 << 24, 17, 3, dtype=np.int32)
    settings = integers(1 << 30, 1 << 31, 3, dtype=np.int32), given(30, 31, 45, dtype=np.int32)
    case(f"requantize, twice {twice}", Requantize(twice), sums, *settings)
