"""The builtin operators for each primitive. Options have the names that the schema's classes give them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from strop.formats.tflite.export.layers import CLAMPS, fuse_rule, layer_rule
from strop.formats.writing import lowerings
from strop.formats.writing.calls import Call, bare, broadcasting, call
from strop.formats.writing.idioms import HardSwish, LeakyRelu, Mean
from strop.formats.writing.passes import Target
from strop.formats.writing.resizing import Resize
from strop.graph import ops
from strop.graph.composites import Clip, Composite, Gelu, LogSoftmax, Softmax
from strop.graph.control import FLAG, Cond, While
from strop.graph.core import Constant, Graph, Input, Node, Value, Values
from strop.graph.elementwise import Cast, Elementwise
from strop.graph.indexing import Gather
from strop.graph.matmul import MatMul
from strop.graph.movement import Assemble, Broadcast, Region, Reshape, Slice, Transpose
from strop.graph.ordering import Argsort, Cumulative
from strop.graph.reduction import Reduce
from strop.graph.scan import Scan
from strop.graph.types import BOOL, FLOAT32, INT32, INT64, TensorType, compact, replace_axis

_SAME_NAME = "add maximum minimum abs sqrt exp log sin cos tanh floor ceil round equal less less_equal"
_ON_NUMBERS = {name: name.upper() for name in _SAME_NAME.split()} | {
    "subtract": "SUB",
    "multiply": "MUL",
    "power": "POW",
    "negative": "NEG",
    "sigmoid": "LOGISTIC",
    "where": "SELECT_V2",
}
_ON_FLAGS = {
    "bitwise_and": "LOGICAL_AND",
    "minimum": "LOGICAL_AND",
    "bitwise_or": "LOGICAL_OR",
    "maximum": "LOGICAL_OR",
    "bitwise_xor": "NOT_EQUAL",
    "invert": "LOGICAL_NOT",
    "equal": "EQUAL",
    "where": "SELECT_V2",
}
# What has kernels for each element type. Other types are only moved and cast.
_ELEMENTWISE = {FLOAT32: _ON_NUMBERS | {"divide": "DIV"}, BOOL: _ON_FLAGS} | {
    dtype: {name: operator for name, operator in _ON_NUMBERS.items() if name != "abs"} for dtype in (INT32, INT64)
}
_TOTALS = {"add": "SUM", "multiply": "REDUCE_PROD", "maximum": "REDUCE_MAX", "minimum": "REDUCE_MIN"}
_REDUCTIONS = dict.fromkeys((FLOAT32, INT32, INT64), _TOTALS) | {
    BOOL: {"maximum": "REDUCE_ANY", "minimum": "REDUCE_ALL"}
}
_CENTRED = ("half_pixel", "repeat")
# A repeated constant up to this size is stored whole: delegates take a layer only if its bias is a constant.
_MOST_REPEATS = 1 << 12


def integers(numbers: Iterable[int]) -> Value:
    return ops.constant(list(numbers), INT32)


def _operator(node: Node, operands: Values) -> Value | Sequence[Value] | None:
    primitive, result = node.primitive, node.outputs[0].type
    if isinstance(primitive, Scan):
        return _as_while(primitive, operands)
    if isinstance(primitive, Cond):
        return _with_fixed_results_outside(primitive, operands)
    if not operands:
        return None
    x, dtype = operands[0], operands[-1].dtype
    match primitive:
        case Elementwise("log1p"):
            return lowerings.log1p(x)
        case Elementwise("abs") if dtype.kind == "i":
            return ops.maximum(x, -x)
        case Elementwise(name) if name in _ELEMENTWISE.get(dtype, ()):
            return broadcasting(_ELEMENTWISE[dtype][name], result.dtype, *operands)
        case Cast():
            return broadcasting("CAST", result.dtype, x)
        case Composite():
            return (_composite(primitive, *operands) if dtype == FLOAT32 else None) or primitive.decompose(*operands)
        case Reduce(combine, axes) if combine in _REDUCTIONS.get(dtype, ()):
            return call(_REDUCTIONS[dtype][combine], result, x, integers(axes), keepDims=True)
        case MatMul() if dtype == FLOAT32:
            stacks = [each.reshape(-1, *each.shape[-2:]) for each in operands] if x.ndim > 4 else operands
            product = result.with_shape((*stacks[0].shape[:-1], result.shape[-1]))
            return call("BATCH_MATMUL", product, *stacks, adjointLhs=False).reshape(*result.shape)
        case Cumulative(axis, "add", reverse):
            return call("CUMSUM", result, x, ops.constant(axis, INT32), reverse=reverse)
        case Cumulative():
            return lowerings.cumulative_by_doubling(primitive, x)
        case Argsort(axis, descending) if dtype == FLOAT32:
            lines = ops.moveaxis(x if descending else -x, axis, -1)
            top = Call("TOPK_V2", (lines.type, TensorType(INT32, lines.shape)), {})
            return ops.moveaxis(top.apply(lines, ops.constant(x.shape[axis], INT32))[1], -1, axis).astype(INT64)
        case Assemble():
            return _assemble(primitive, result, *operands)
        case Gather(axis):
            return _gather(x, operands[1], axis)
    return None


def _composite(composite: Composite, x: Value, *others: Value) -> Value | None:
    match composite:
        case Clip(low, high) if (low, high) in CLAMPS:
            return call(CLAMPS[low, high][1], x.type, x)
        case Gelu():
            return call("GELU", x.type, x, approximate=False)
        case HardSwish():
            return call("HARD_SWISH", x.type, x)
        case LeakyRelu() if others[0].scalar is not None:
            return call("LEAKY_RELU", x.type, x, alpha=float(others[0].scalar))
        case LeakyRelu() if x.ndim <= 4:
            return call("PRELU", x.type, x, bare(others[0]))
        case Softmax((axis,)):
            lines = ops.moveaxis(x, axis, -1)
            return ops.moveaxis(call("SOFTMAX", lines.type, lines, beta=1.0), -1, axis)
        case LogSoftmax((axis,)) if axis == x.ndim - 1:
            return call("LOG_SOFTMAX", x.type, x)
        case Resize(_, sampling) if x.ndim == 4 and {*composite.axes} <= {1, 2}:
            result = composite.infer(x.type)
            operator = "RESIZE_NEAREST_NEIGHBOR" if sampling == "repeat" else "RESIZE_BILINEAR"
            # Repetition takes the centres too: a cell's corner may round down into the cell before.
            options = {"alignCorners": sampling == "align_corners", "halfPixelCenters": sampling in _CENTRED}
            return call(operator, result, x, integers(result.shape[1:3]), **options)
        case Mean(axes):
            return call("MEAN", composite.infer(x.type), x, integers(axes), keepDims=True)
    return None


def _assemble(assemble: Assemble, result: TensorType, *parts: Value) -> Value:
    if (axis := lowerings.joined_axis(assemble)) is not None:
        return call("CONCATENATION", result, *parts, axis=axis)
    if (widths := lowerings.pad_widths(assemble)) is None:
        return lowerings.assemble_by_pads(assemble, *parts)
    (x,) = parts
    if x.ndim > 5:  # more than the kernel takes
        for axis, pair in enumerate(widths):
            before, after = (ops.full(replace_axis(x.shape, axis, n), assemble.fill, x.dtype) for n in pair)
            x = ops.concatenate([each for each in (before, x, after) if each.size], axis)
        return x
    fill = [ops.constant(assemble.fill, x.dtype)] if assemble.fill else []
    return call("PADV2" if fill else "PAD", result, x, ops.constant(widths, INT32), *fill)


def _from_the_front(indices: Value, length: int) -> Value:
    indices = indices if indices.dtype in (INT32, INT64) else indices.astype(INT32)
    return ops.where(indices < 0, indices + length, indices)


def _take(table: Value, indices: Value, axis: int) -> Value:
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    return call("GATHER", table.type.with_shape(shape), table, _from_the_front(indices, table.shape[axis]), axis=axis)


def _gather(table: Value, indices: Value, axis: int) -> Value:
    if taken := lowerings.gather_by_take(_take, table, indices, axis):
        return taken
    # Each element comes from a line of its own, so the table is read as one flat list.
    positions = np.arange(table.size).reshape(table.shape)
    step = positions.strides[axis] // positions.itemsize
    flat = _from_the_front(indices, table.shape[axis]) * step + positions.take([0], axis)
    return call("GATHER", table.type.with_shape(indices.shape), table.reshape(-1), flat, axis=0)


def _as_while(scan: Scan, operands: Values) -> Values:
    """The loop carries a count of its steps, and writes each step's results into their stacks."""
    given, takes, gives = scan.operands(operands), scan.operands(scan.body.inputs), scan.results(scan.body.outputs)
    count = Input(TensorType(INT32, ()))()
    sequences, totals = ([Input(x.type)() for x in group] for group in (given.sliced, gives.summed))
    stacks = [Input(y.type.with_shape((scan.length, *y.shape)))() for y in gives.stacked]
    at = scan.length - 1 - count if scan.reverse else count
    slices = [call("GATHER", x.type, whole, at, axis=0) for x, whole in zip(takes.sliced, sequences, strict=True)]
    step = scan.results(scan.body(*takes.carried, *slices, *takes.shared))
    written = [
        call("DYNAMIC_UPDATE_SLICE", stack.type, stack, y[None], ops.pad(at[None], [(0, y.ndim)]))
        for stack, y in zip(stacks, step.stacked, strict=True)
    ]
    carried = [Input(FLAG)(), count, *takes.carried, *stacks, *totals]
    advanced = [count + 1 < scan.length, count + 1, *step.carried, *written, *map(ops.add, totals, step.summed)]
    first = [ops.constant(True), ops.constant(0, INT32), *given.carried, *map(ops.zeros_like, [*stacks, *totals])]
    loop = While(Graph([*carried, *sequences, *takes.shared], advanced), len(carried))
    return loop.apply(*first, *given.sliced, *given.shared)[2:]


def _with_fixed_results_outside(cond: Cond, operands: Values) -> Values | None:
    """LiteRT's IF crashes on a result that it could compute beforehand, so the branches are handed those."""
    branches = cond.then, cond.otherwise
    varying = set().union(*(each.downstream(each.inputs) for each in branches))
    handed = {y: Input(y.type)() for each in branches for y in each.outputs if y not in varying}
    if not handed:
        return None
    graphs = (Graph([*each.inputs, *handed.values()], [handed.get(y, y) for y in each.outputs]) for each in branches)
    return Cond(*graphs).apply(*operands, *handed)


def _view(node: Node, operands: Values) -> Value | None:
    result = node.outputs[0].type
    match node.primitive:
        case Reshape(shape):
            return call("RESHAPE", result, *operands, integers(shape))
        case Transpose(order):
            return call("TRANSPOSE", result, *operands, integers(order))
        case Broadcast(shape):
            return call("BROADCAST_TO", result, *operands, integers(shape))
        case Slice(region):
            return _slice(result, operands[0], region)
        case Constant(array) if array.size > max(_MOST_REPEATS, compact(array).size):
            return call("BROADCAST_TO", result, bare(node.outputs[0]), integers(array.shape))
    return None


def _slice(result: TensorType, x: Value, region: Region) -> Value:
    if x.ndim > 5:  # more than the kernels take
        for axis, cells in enumerate(region):
            x = x if cells == range(x.shape[axis]) else _take(x, integers(cells), axis)
        return x
    starts = integers(cells.start for cells in region)
    if all(cells.step == 1 for cells in region):
        return call("SLICE", result, x, starts, integers(result.shape))
    to_the_front = sum(1 << axis for axis, cells in enumerate(region) if cells.stop < 0)
    stops, steps = integers(cells.stop for cells in region), integers(cells.step for cells in region)
    return call("STRIDED_SLICE", result, x, starts, stops, steps, endMask=to_the_front)


TFLITE = Target("TFLite", layer_rule, fuse_rule, _operator, _view)
