"""Operators that combine elements along axes."""

import math
from collections.abc import Callable

import numpy as np

from strop.formats.onnx.registry import Ints, Static, onnx_rule
from strop.formats.onnx.rules.shapes import listed
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.ordering import cumulative
from strop.graph.reduction import Axes, Combine, arg_extreme
from strop.graph.types import FLOAT32

Reduction = Callable[[Value, Axes, bool], Value]


def _in_floats(reduction: Reduction) -> Reduction:
    def widened(x: Value, axes: Axes, keepdims: bool) -> Value:
        return reduction(x.astype(np.promote_types(x.dtype, FLOAT32)), axes, keepdims).astype(x.dtype)

    return widened


def _log_sum_exp(x: Value, axes: Axes, keepdims: bool) -> Value:
    peak = ops.stop_gradient(ops.max(x, axes, keepdims=True))
    peak = ops.where(abs(peak) < math.inf, peak, 0)
    total = ops.sum(ops.exp(x - peak), axes, keepdims)
    return ops.log(total) + peak.reshape(*total.shape)


def euclidean_norm(x: Value, axes: Axes, keepdims: bool) -> Value:
    """Its gradient at zero is zero, as in PyTorch, where that of a plain square root would be NaN."""
    squares = ops.sum(x * x, axes, keepdims)
    zero = ops.equal(squares, 0)
    return ops.where(zero, 0, ops.sqrt(ops.where(zero, 1, squares)))


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes, keepdims: ops.sum(abs(x), axes, keepdims),
    "ReduceL2": _in_floats(euclidean_norm),
    "ReduceLogSum": _in_floats(lambda x, axes, keepdims: ops.log(ops.sum(x, axes, keepdims))),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
    "ReduceMax": ops.max,
    "ReduceMean": ops.mean,
    "ReduceMin": ops.min,
    "ReduceProd": ops.prod,
    "ReduceSum": ops.sum,
    "ReduceSumSquare": lambda x, axes, keepdims: ops.sum(x * x, axes, keepdims),
}


def _define_reduction(op_type: str, reduction: Reduction) -> None:
    @onnx_rule(op_type)
    def by_attribute(x: Value, *, axes: Ints | None = None, keepdims: int = 1) -> Value:
        return reduction(x, axes or None, bool(keepdims))

    @onnx_rule(op_type, since=13 if op_type == "ReduceSum" else 18)
    def by_input(x: Value, axes: Static | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        return reduction(x, listed(axes) or (() if noop_with_empty_axes else None), bool(keepdims))


def _define_search(op_type: str, combine: Combine) -> None:
    @onnx_rule(op_type)
    def search(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        return arg_extreme(combine, x, axis, bool(keepdims), bool(select_last_index))


for _op_type, _reduction in _REDUCTIONS.items():
    _define_reduction(_op_type, _reduction)
_define_search("ArgMax", "maximum")
_define_search("ArgMin", "minimum")


@onnx_rule("CumSum", since=11)
def running_sum(x: Value, axis: Static, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return cumulative("add", x, axis.item(), bool(exclusive), bool(reverse))


@onnx_rule("CumProd", since=26)
def running_product(x: Value, axis: Static, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return cumulative("multiply", x, axis.item(), bool(exclusive), bool(reverse))


@onnx_rule("TopK", since=10)
def top_k(x: Value, k: Static, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Values:
    return ops.top_k(x, k.item(), axis, bool(largest))


@onnx_rule("TopK")
def top_k_by_attribute(x: Value, *, k: int, axis: int = -1) -> Values:
    return ops.top_k(x, k, axis)
