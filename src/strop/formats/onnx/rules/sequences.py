"""Sequences and optionals. Both are taken apart while importing, so that only their tensors reach the graph."""

from typing import Any

from onnx import TypeProto

from strop.errors import ShapeError
from strop.formats import limits
from strop.formats.common.dynamic import OBJECT, boxed
from strop.formats.onnx.registry import Anything, Ints, Static, Strings, TensorList, onnx_rule
from strop.formats.onnx.rules.shapes import concat
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.host import Host
from strop.graph.types import INT64, Array, TensorType, resolve_axis


@onnx_rule("SequenceEmpty", since=11)
def empty(*, dtype: int = 1) -> TensorList:
    return TensorList(())


@onnx_rule("SequenceConstruct", since=11)
def construct(*items: Value) -> TensorList:
    return TensorList(items)


@onnx_rule("SequenceLength", since=11)
def length(sequence: TensorList) -> Value:
    return ops.constant(len(sequence.items), INT64)


@onnx_rule("SequenceAt", since=11)
def item_at(sequence: TensorList, position: Static) -> Value:
    return sequence.items[int(position.item())]


@onnx_rule("SequenceInsert", since=11)
def insert(sequence: TensorList, x: Value, position: Static | None = None) -> TensorList:
    items = sequence.items
    at = len(items) if position is None else position.item()
    if abs(at) > len(items):
        raise ShapeError(f"A sequence of {len(items)} has no position {at}.")
    return TensorList((*items[:at], x, *items[at:]))


@onnx_rule("SequenceErase", since=11)
def erase(sequence: TensorList, position: Static | None = None) -> TensorList:
    items = list(sequence.items)
    del items[-1 if position is None else position.item()]
    return TensorList(tuple(items))


@onnx_rule("SplitToSequence", since=11)
def split(x: Value, lengths: Static | None = None, *, axis: int = 0, keepdims: int = 1) -> TensorList:
    axis = resolve_axis(axis, x.ndim)
    if lengths is not None and lengths.ndim:
        return TensorList(ops.split(x, lengths.tolist(), axis))
    size = 1 if lengths is None else lengths.item()
    starts = range(0, x.shape[axis], size)
    limits.require_node_count(len(starts))
    keys = (at if lengths is None and not keepdims else slice(at, at + size) for at in starts)
    return TensorList(tuple(x[(*[slice(None)] * axis, key)] for key in keys))


@onnx_rule("ConcatFromSequence", since=11)
def join(sequence: TensorList, *, axis: int, new_axis: int = 0) -> Value:
    return ops.stack(sequence.items, axis) if new_axis else concat(*sequence.items, axis=axis)


@onnx_rule("Optional", since=15)
@onnx_rule("Identity")
def itself(x: Anything = None, *, type: TypeProto | None = None) -> list[Anything]:
    """An optional is its element, or None."""
    return [x]


@onnx_rule("OptionalHasElement", since=15)
def has_element(x: Anything = None) -> Value:
    return ops.constant(x is not None)


@onnx_rule("OptionalGetElement", since=15)
def element(x: Anything) -> list[Anything]:
    if x is None:
        raise ShapeError("Its input is empty.")
    return [x]


@onnx_rule("ZipMap", domain="ai.onnx.ml", on_host=True)
def by_label(x: Value, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()) -> Value:
    """A dict for each sample, as scikit-learn's classifiers end."""
    labels: list[Any] = [*classlabels_int64s, *classlabels_strings]
    rows = x.reshape(1, -1) if x.ndim == 1 else x
    if rows.shape[1:] != (len(labels),):
        raise ShapeError(f"It has {len(labels)} labels for {x.type}.")

    def zipped(scores: Array) -> list[Array]:
        return [boxed([dict(zip(labels, row, strict=True)) for row in scores.tolist()])]

    return Host("ZipMap", zipped, (TensorType(OBJECT, rows.shape[:1]),))(rows)
