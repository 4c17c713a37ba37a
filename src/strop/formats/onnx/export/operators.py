"""The ONNX operators for each primitive."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from strop.formats.common.boxes import Detector, Suppression
from strop.formats.onnx.export import scalars
from strop.formats.onnx.export.detection import detect, suppress
from strop.formats.onnx.export.windows import window_rule
from strop.formats.writing import lowerings
from strop.formats.writing.calls import Call, along, bare, call, called
from strop.formats.writing.idioms import HardSwish, LeakyRelu, Mean
from strop.formats.writing.layout import are_last
from strop.formats.writing.passes import Target
from strop.formats.writing.resizing import Resize
from strop.graph import ops
from strop.graph.composites import Clip, Composite, Gelu, LogSoftmax, Normalize, Softmax
from strop.graph.core import Constant, Graph, Input, Node, Value, Values
from strop.graph.elementwise import Bitcast, Cast, Elementwise
from strop.graph.host import Host
from strop.graph.indexing import Gather, Scatter, ScatterAdd
from strop.graph.matmul import MatMul
from strop.graph.movement import Assemble, Broadcast, Region, Reshape, Slice, Transpose
from strop.graph.ordering import Argsort, Cumulative
from strop.graph.quantization import Dequantize, Quantize
from strop.graph.reduction import Reduce
from strop.graph.scan import Scan
from strop.graph.types import BOOL, FLOAT32, INT32, INT64, TensorType, compact, replace_axis

_REDUCTIONS = {"add": "ReduceSum", "multiply": "ReduceProd", "maximum": "ReduceMax", "minimum": "ReduceMin"}
_MERGES = {"replace": "none", "add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}
# Stands for an optional input that is left out.
ABSENT = ops.constant(np.zeros(0, FLOAT32))


def integers(numbers: Iterable[int]) -> Value:
    return ops.constant(list(numbers), INT64)


def _fuse(node: Node, x: Value, others: Values) -> Value | None:
    """Biases and scales join their layers, and a sort that is cut short becomes TopK."""
    primitive, layer, inputs = node.primitive, x.node.primitive, x.node.inputs
    if isinstance(primitive, Slice) and isinstance(layer, Argsort):
        kept = node.outputs[0].shape[layer.axis]
        if primitive.region == tuple(map(range, replace_axis(x.shape, layer.axis, kept))):
            return _best(layer, inputs[0], kept)
    if primitive == Elementwise("multiply") and isinstance(layer, Normalize) and are_last(layer.axes, x.ndim):
        scale = along(others[0], layer.axes)
        return scale and _layer_norm(layer, inputs[0], scale)
    if primitive != Elementwise("add") or len(inputs) != 2:
        return None
    if isinstance(layer, MatMul) and x.ndim == 2 and x.dtype.kind == "f":
        bias = along(others[0], [1])
        return bias and call("Gemm", x.type, *inputs, bias)
    if found := called(x, "Conv", "ConvTranspose", "LayerNormalization"):
        bias = along(others[0], range(found.options["axis"], x.ndim) if "axis" in found.options else [1])
        return bias and found(*inputs, bias)
    return None


def _operator(node: Node, operands: Values) -> Value | Sequence[Value] | None:
    if not operands:
        return None
    primitive, x, result = node.primitive, operands[0], node.outputs[0].type
    wide = scalars.arithmetic_type(x.dtype)
    match primitive:
        case Elementwise(name):
            return scalars.elementwise(name, *operands)
        case Host(_, Detector() as detector):
            return detect(detector, *operands)
        case Host(_, Suppression(most)):
            return suppress(most, *operands)
        case Cast(dtype):
            return scalars.cast(x, dtype)
        case Bitcast(dtype):
            return scalars.bitcast(x, dtype)
        case Composite():
            return _composite(primitive, result, *operands) or primitive.decompose(*operands)
        case Reduce() | MatMul() | Cumulative() | Argsort() if wide != x.dtype:
            return primitive(*(each.astype(wide) for each in operands)).astype(result.dtype)
        case Reduce(combine, axes):
            return _reduce(combine, result, x, axes)
        case MatMul():
            return _matmul(result, *operands)
        case Cumulative(axis, "add", reverse):
            return call("CumSum", result, x, ops.constant(axis, INT64), reverse=int(reverse))
        case Cumulative():
            return lowerings.cumulative_by_doubling(primitive, x)
        case Argsort(axis):
            return _best(primitive, x, x.shape[axis])
        case Assemble():
            return _assemble(primitive, result, *operands)
        case Gather(axis):
            return _gather(x, _as_indices(operands[1]), axis)
        case ScatterAdd():
            return _scatter_add(primitive, *operands)
        case Scatter(axis, merge):
            indices = _as_indices(operands[1])
            return call("ScatterElements", result, x, indices, operands[2], axis=axis, reduction=_MERGES[merge])
    return None


def _composite(composite: Composite, result: TensorType, x: Value, *others: Value) -> Value | None:
    match composite:
        case Clip(low, high):
            return scalars.clip(x, low, high)
        case Gelu() | HardSwish():
            return call(composite.title, result, x)
        case LeakyRelu():
            return scalars.leaky_relu(x, *others)
        case Softmax(axes) | LogSoftmax(axes) if len(axes) == 1:
            return call(composite.title, result, x, axis=axes[0])
        case Normalize(axes) if axes and are_last(axes, x.ndim):
            return _layer_norm(composite, x, ops.full(x.shape[axes[0] :], 1, x.dtype))
        case Mean(axes) if x.ndim in (3, 4, 5) and axes == tuple(range(2, x.ndim)) and x.dtype.itemsize <= 4:
            return call("GlobalAveragePool", result, x)
        case Mean(axes):
            return call("ReduceMean", result, x, integers(axes))
        case Resize(lengths, sampling) if x.ndim == 4 and ({*composite.axes} <= {2, 3} or {*composite.axes} <= {1, 2}):
            return _resize(result, x, dict(lengths), sampling)
        case Quantize():
            return scalars.quantize(composite, x, *others)
        case Dequantize():
            return scalars.dequantize(x, *others)
    return None


def _resize(result: TensorType, x: Value, lengths: Mapping[int, int], sampling: str) -> Value:
    how = {"mode": "linear", "coordinate_transformation_mode": sampling}
    if sampling == "repeat":
        how = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if any(length % x.shape[axis] for axis, length in lengths.items()):
        return call("Resize", result, x, ABSENT, ABSENT, integers(lengths.values()), axes=list(lengths), **how)
    return call("Resize", result, x, ABSENT, ops.constant(np.divide(result.shape, x.shape), FLOAT32), **how)


def _layer_norm(norm: Normalize, x: Value, scale: Value) -> Value:
    return call("LayerNormalization", x.type, x, scale, axis=norm.axes[0], epsilon=norm.epsilon)


def _reduce(combine: str, result: TensorType, x: Value, axes: Sequence[int]) -> Value:
    reduced = call(_REDUCTIONS[combine], result, x, integers(axes))
    if combine in ("add", "multiply") or x.dtype.kind != "f":
        return reduced
    # ONNX leaves open what an extreme makes of NaN, and ONNX Runtime drops it.
    spoilt = call(
        "ReduceMax", result._replace(dtype=BOOL), call("IsNaN", x.type._replace(dtype=BOOL), x), integers(axes)
    )
    return ops.where(spoilt, math.nan, reduced)


def _matmul(result: TensorType, a: Value, b: Value) -> Value:
    """The stacks broadcast, but the matrices do not."""
    left, right = (least if (least := bare(x)).shape[-2:] == x.shape[-2:] else x for x in (a, b))
    shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), *result.shape[-2:])
    return ops.broadcast_to(call("MatMul", result.with_shape(shape), left, right), result.shape)


def _best(sort: Argsort, x: Value, count: int) -> Value:
    x, shape = x.astype(scalars.arithmetic_type(x.dtype)), replace_axis(x.shape, sort.axis, count)
    types = x.type.with_shape(shape), TensorType(INT64, shape)
    return Call("TopK", types, {"axis": sort.axis, "largest": int(sort.descending)}).apply(x, integers([count]))[1]


def _assemble(assemble: Assemble, result: TensorType, *parts: Value) -> Value:
    if (axis := lowerings.joined_axis(assemble)) is not None:
        return call("Concat", result, *parts, axis=axis)
    if (widths := lowerings.pad_widths(assemble)) is None:
        return lowerings.assemble_by_pads(assemble, *parts)
    if result.dtype.kind in "iu" and result.dtype.itemsize == 2:
        return assemble(parts[0].astype(INT32)).astype(result.dtype)
    pads = integers(width for side in zip(*widths, strict=True) for width in side)
    return call("Pad", result, *parts, pads, ops.constant(assemble.fill, result.dtype))


def _as_indices(indices: Value) -> Value:
    return indices if indices.dtype in (INT32, INT64) else ops.broadcast_to(bare(indices).astype(INT64), indices.shape)


def _take(table: Value, indices: Value, axis: int) -> Value:
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    return call("Gather", table.type.with_shape(shape), table, indices, axis=axis)


def _gather(table: Value, indices: Value, axis: int) -> Value:
    if taken := lowerings.gather_by_take(_take, table, indices, axis):
        return taken
    table = ops.broadcast_to(table, replace_axis(indices.shape, axis, table.shape[axis]))
    return call("GatherElements", table.type.with_shape(indices.shape), table, indices, axis=axis)


def _scatter_add(scatter: ScatterAdd, updates: Value, indices: Value) -> Value:
    """Updates along the axes that share the table line up behind each other."""
    axis, shape = scatter.axis, scatter.shape
    shared = [at for at in range(len(shape)) if at == axis or shape[at] != updates.shape[at]]
    order = [*(at for at in range(axis) if at not in shared), *shared]
    order += [at for at in range(axis, len(shape)) if at not in shared]
    lined_up = replace_axis(shape, axis, math.prod(updates.shape[at] for at in shared))
    operands = (ops.transpose(x, order).reshape(*lined_up) for x in (indices, updates))
    return Scatter(axis, "add")(ops.full(shape, 0, updates.dtype), *operands)


def _plain_scan(scan: Scan, operands: Values) -> list[Value]:
    """ONNX's Scan has no sums, so they are carried, and it takes its length from a sequence."""
    given, takes, gives = scan.operands(operands), scan.operands(scan.body.inputs), scan.results(scan.body.outputs)
    totals = [Input(y.type)() for y in gives.summed]
    sequences = given.sliced or [ops.full((scan.length,), 0, INT32)]
    slices = takes.sliced or [Input(TensorType(INT32, ()))()]
    body = Graph(
        [*takes.carried, *totals, *slices, *takes.shared],
        [*gives.carried, *map(ops.add, totals, gives.summed), *gives.stacked],
    )
    plain = Scan(body, scan.length, scan.carried + len(totals), len(slices), scan.stacked, scan.reverse)
    out = plain.results(plain.apply(*given.carried, *map(ops.zeros_like, totals), *sequences, *given.shared))
    return [*out.carried[: scan.carried], *out.stacked, *out.carried[scan.carried :]]


def _view(node: Node, operands: Values) -> Value | Sequence[Value] | None:
    result = node.outputs[0].type
    match node.primitive:
        case Reshape(shape):
            return call("Reshape", result, *operands, integers(shape))
        case Transpose(order):
            return call("Transpose", result, *operands, perm=order)
        case Broadcast(shape):
            return call("Expand", result, *operands, integers(shape))
        case Slice(region):
            return _slice(result, operands[0], region)
        case Constant(array) if array.size and compact(array).size < array.size:
            return call("Expand", result, bare(node.outputs[0]), integers(array.shape))
        case Scan() as scan if scan.sliced == 0 or scan.results(node.outputs).summed:
            return _plain_scan(scan, operands)
    return None


def _slice(result: TensorType, x: Value, region: Region) -> Value:
    cuts = [
        (cells.start, cells.stop if cells.stop >= 0 else np.iinfo(INT64).min, axis, cells.step)
        for axis, cells in enumerate(region)
        if cells != range(x.shape[axis])
    ]
    return call("Slice", result, x, *map(integers, zip(*cuts, strict=True))) if cuts else x


ONNX = Target("ONNX", window_rule, _fuse, _operator, _view)
