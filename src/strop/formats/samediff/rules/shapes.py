"""Operators that make tensors or move their elements."""

import numpy as np

from strop.errors import StropError
from strop.formats.base import contents
from strop.formats.limits import require_table_size
from strop.formats.samediff.rules.table import AFTER_FIRST, ALL, Call, numbers, rule
from strop.formats.tflite.rules import indexing, shapes
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.reduction import resolve_axes
from strop.graph.types import FLOAT32, INT64

_C_ORDER, _F_ORDER = -ord("c"), -ord("f")


def _reversed(x: Value) -> Value:
    return x.transpose(*reversed(range(x.ndim)))


@rule("identity_n")
def identities(_: Call, *inputs: Value) -> Values:
    return inputs


@rule("noop")
def nothing(_: Call, *inputs: Value) -> Values:
    return ()


@rule("assert", slice(1))
def require(_: Call, condition: Value, *details: Value) -> Values:
    if not contents(condition).all():
        texts = (str(text) for x in details if x.known is not None and x.dtype.hasobject for text in x.known.flat)
        raise StropError(f"The graph's assertion failed. {' '.join(filter(None, texts))}")
    return ()


@rule("assign")
def assign(_: Call, target: Value, source: Value) -> Value:
    """The stored variable is left as it is, so that a call changes nothing."""
    return ops.broadcast_to(source.astype(target.dtype), target.shape)


@rule("reshape", AFTER_FIRST)
def reshape(call: Call, x: Value, shape: Value | None = None) -> Value:
    ordered = call.integer(0) in (_C_ORDER, _F_ORDER)
    lengths = numbers(shape, call.ints[ordered:])
    if call.integer(0) == _F_ORDER:
        return _reversed(ops.reshape(_reversed(x), lengths[::-1]))
    return ops.reshape(x, lengths)


@rule("transpose permute", AFTER_FIRST)
def transpose(call: Call, x: Value, order: Value | None = None) -> Value:
    axes = numbers(order, call.ints)
    return ops.transpose(x, axes) if axes else _reversed(x)


@rule("expand_dims", AFTER_FIRST)
def expand_dims(call: Call, x: Value, axis: Value | None = None) -> Value:
    return ops.expand_dims(x, numbers(axis, call.ints)[0])


@rule("squeeze", AFTER_FIRST)
def squeeze(call: Call, x: Value, axes: Value | None = None) -> Value:
    chosen = resolve_axes(call.ints or numbers(axes) or None, x.ndim)
    return x.reshape(*(n for axis, n in enumerate(x.shape) if n != 1 or axis not in chosen))


@rule("concat")
def concat(call: Call, *inputs: Value) -> Value:
    """With its flag set, the last input is the axis."""
    axis, parts = (numbers(inputs[-1])[0], inputs[:-1]) if call.flag(0) else (call.ints[0], inputs)
    return ops.concatenate([x if x.ndim else x.reshape(1) for x in parts if x.size] or parts[:1], axis)


@rule("stack")
def stack(call: Call, *parts: Value) -> Value:
    return ops.stack(parts, call.integer(0))


@rule("unstack")
def unstack(call: Call, x: Value) -> Values:
    rows = ops.moveaxis(x, call.integer(0), 0)
    require_table_size(rows.shape[0], 1 << 10)
    return tuple(rows[at] for at in range(rows.shape[0]))


@rule("split")
def split(call: Call, *inputs: Value) -> Values:
    """The axis is an argument, or else an input on either side of the data."""
    x = max(inputs, key=lambda each: each.ndim)
    axis = (call.ints[1:] or numbers(next((each for each in inputs if each is not x), None), [0]))[0]
    require_table_size(call.ints[0], 1 << 10)
    return tuple(ops.split(x, call.ints[0], axis))


@rule("tile", AFTER_FIRST)
def tile(call: Call, x: Value, repeats: Value | None = None) -> Value:
    return shapes.tile(x, np.array(numbers(repeats, call.ints)))


@rule("broadcast_to", AFTER_FIRST)
def broadcast_to(_: Call, x: Value, shape: Value) -> Value:
    return ops.broadcast_to(x, numbers(shape))


@rule("pad", AFTER_FIRST)
def pad(call: Call, x: Value, widths: Value, fill: Value | None = None) -> Value:
    """The modes are constant, reflect and symmetric."""
    pairs = contents(widths).reshape(-1, 2)
    if call.integer(0):
        return shapes.mirror_pad(x, pairs, mode=call.ints[0] - 1)
    return ops.pad(x, [(low, high) for low, high in pairs], call.real(0, 0) if fill is None else contents(fill).item())


@rule("slice", AFTER_FIRST)
def box(call: Call, x: Value, begin: Value | None = None, size: Value | None = None) -> Value:
    corner = ops.constant(numbers(begin, call.ints[: x.ndim]))
    return indexing.box(x, corner, np.array(numbers(size, call.ints[x.ndim :])))


@rule("stridedslice strided_slice", AFTER_FIRST)
def strided_slice(call: Call, x: Value, *bounds: Value) -> Value:
    begin, end, strides = map(contents, bounds) if bounds else np.reshape(call.ints[5:], (3, -1))
    first, ellipsis, last, new, shrunk = call.ints[:5]
    return indexing.strided_slice(
        x,
        begin,
        end,
        strides,
        begin_mask=first,
        end_mask=last,
        ellipsis_mask=ellipsis,
        new_axis_mask=new,
        shrink_axis_mask=shrunk,
    )


@rule("reverse", AFTER_FIRST)
def reverse(call: Call, x: Value, axes: Value | None = None) -> Value:
    listed = numbers(axes, call.ints)
    return indexing.reverse(x, np.array(listed)) if listed else x


@rule("gather", slice(2, None))
def gather(call: Call, table: Value, indices: Value | None = None, axis: Value | None = None) -> Value:
    if indices is None:  # a lone index among the arguments is a scalar
        indices = ops.constant(call.ints[1] if len(call.ints) == 2 else call.ints[1:], INT64)
    return ops.take(table, indices, numbers(axis, [call.integer(0)])[0])


@rule("gather_nd")
def gather_nd(_: Call, table: Value, indices: Value) -> Value:
    return ops.gather_nd(table, indices)


@rule("scatter_nd_update")
def scatter_nd_update(_: Call, table: Value, indices: Value, updates: Value) -> Value:
    return ops.scatter_nd(table, indices, updates)


@rule("scatter_nd_add")
def scatter_nd_add(_: Call, table: Value, indices: Value, updates: Value) -> Value:
    return ops.scatter_nd(table, indices, updates, "add")


@rule("shape_of shape")
def shape_of(call: Call, x: Value) -> Value:
    return ops.constant(x.shape, (*call.dtypes, INT64)[0])


@rule("size")
def size(call: Call, x: Value) -> Value:
    return ops.constant(x.size, (*call.dtypes, INT64)[0])


@rule("rank")
def rank(call: Call, x: Value) -> Value:
    return ops.constant(x.ndim, (*call.dtypes, INT64)[0])


@rule("fill", slice(1))
def fill(call: Call, shape: Value, filler: Value | None = None) -> Value:
    number = ops.constant(call.floats[0], (*call.dtypes, FLOAT32)[0]) if filler is None else filler.reshape()
    return ops.broadcast_to(number, numbers(shape))


@rule("range", ALL)
def steps(call: Call, *inputs: Value) -> Value:
    given = [contents(x).item() for x in inputs] or call.ints or call.floats
    start, stop, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
    require_table_size(int((stop - start) / step))
    return ops.constant(np.arange(start, stop, step), (*call.dtypes, *(x.dtype for x in inputs), FLOAT32)[0])


@rule("linspace lin_space", ALL)
def linspace(call: Call, *inputs: Value) -> Value:
    """Its flag says whether the second number is the end or the step. Among inputs it is the end by default."""
    start, second, count = [contents(x).item() for x in inputs] or [*call.floats[:2], call.ints[0]]
    require_table_size(int(count))
    stop = second if call.flag(0, bool(inputs)) else start + second * (count - 1)
    return ops.constant(np.linspace(start, stop, int(count)), (*call.dtypes, *(x.dtype for x in inputs), FLOAT32)[0])
