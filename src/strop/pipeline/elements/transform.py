"""`tensor_transform`. Each mode turns its option into a function of one array."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from strop.errors import StropError
from strop.graph.types import Array, DType
from strop.pipeline import properties
from strop.pipeline.caps import TENSORS, Allowed, Caps
from strop.pipeline.dimensions import MOST_AXES, reaching
from strop.pipeline.element import Mismatch, TensorElement, element, require_tensors
from strop.pipeline.frame import Frame
from strop.pipeline.properties import choice, indices, number, optional, parsed, required, whole

Function: TypeAlias = Callable[[Array], Array]
AXIS = whole(0, MOST_AXES - 1)
_OPERATIONS: dict[str, Callable[..., Any]] = {"add": np.add, "mul": np.multiply, "div": np.divide}
_SIDES = {"NCHW": ("left right", "top bottom", "front back"), "NHWC": ("front back", "left right", "top bottom")}


def _cast(x: Array, dtype: DType) -> Array:
    """A new array. As in C, integers wrap and floats are cut toward zero."""
    if x.dtype.kind != "f":
        return x.astype(dtype, order="C")
    with np.errstate(all="ignore"):
        return x.astype(dtype, order="C")


def typecast(option: str) -> Function:
    dtype = properties.dtype(option)
    return lambda x: x if x.dtype == dtype else _cast(x, dtype)


def _divide(x: Array, by: Any, out: Array) -> None:
    np.floor_divide(x - np.fmod(x, by), by, out)  # toward zero


def _step(operation: str, value: float, dtype: DType) -> tuple[Callable[..., Any], Any]:
    if dtype.kind == "f":
        return _OPERATIONS[operation], np.array(value, dtype)
    limits = np.iinfo(dtype)
    if value != int(value) or not (limits.min if operation == "div" else -limits.max - 1) <= value <= limits.max:
        raise ValueError(f"{dtype} cannot hold {value:g}, so the option must start with typecast:float32")
    return _OPERATIONS[operation] if operation != "div" else _divide, np.array(int(value)).astype(dtype)


def arithmetic(option: str) -> Function:
    dtype: DType | None = None
    axis: int | None = None
    terms: list[tuple[str, float, int | None]] = []
    for term in option.split(","):
        operation, _, rest = term.strip().partition(":")
        value, _, at = rest.partition("@")
        if operation == "typecast" and not terms:
            dtype = properties.dtype(value)
        elif operation == "per-channel":
            axis = AXIS(at) if properties.boolean(value) else None
        elif operation not in _OPERATIONS or (at and axis is None):
            raise ValueError(
                "expected [typecast:TYPE,][per-channel:true@AXIS,] and then add, mul or div:NUMBER[@CHANNEL]"
            )
        elif operation == "div" and not number(value):
            raise ValueError("it divides by zero")
        else:
            terms.append((operation, number(value), whole()(at) if at else None))
    steps: dict[DType, list[tuple[Callable[..., Any], Any, Any]]] = {}

    def apply(x: Array) -> Array:
        y = x.copy() if dtype is None else _cast(x, dtype)
        if y.dtype not in steps:
            inner = (slice(None),) * (axis or 0)
            places = [None if at is None else (..., at, *inner, None) for _, _, at in terms]
            steps[y.dtype] = [(*_step(*term[:2], y.dtype), place) for term, place in zip(terms, places, strict=True)]
        for function, operand, place in steps[y.dtype]:
            part = y if place is None else reaching(y, axis or 0)[place]
            function(part, operand, part)
        return y

    return apply


def _reordering(order: list[int]) -> Function:
    """Output axis i is input axis order[i], counting from the innermost."""

    def apply(x: Array) -> Array:
        moved = max([at for at, axis in enumerate(order) if at != axis], default=0)
        x = reaching(x, moved)
        full = [*order[: moved + 1], *range(moved + 1, x.ndim)]
        return np.ascontiguousarray(x.transpose([x.ndim - 1 - axis for axis in reversed(full)]))

    return apply


def _order(mode: str, option: str) -> list[int]:
    axes = [AXIS(each) for each in option.split(":")]
    if mode == "dimchg":
        origin, target = axes
        order = [axis for axis in range(max(axes) + 1) if axis != origin]
        return [*order[:target], origin, *order[target:]]
    if sorted(axes) != list(range(len(axes))):
        raise ValueError("expected each axis once, as in 1:2:0:3")
    return axes


def stand(option: str) -> Function:
    match = re.fullmatch(r"(default|dc-average)(?::(\w+))?(?:,\s*per-channel:(\w+))?", option)
    if not match:
        raise ValueError("expected default or dc-average, then [:TYPE][,per-channel:true]")
    dtype = properties.dtype(match[2]) if match[2] else None
    per_channel = properties.boolean(match[3] or False)

    def apply(x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1] if per_channel and x.ndim else 1)
        y = rows - rows.mean(0, np.float64)
        if match[1] == "default":  # NNStreamer takes the absolute value, and models have been fed that
            deviation = np.sqrt(np.mean(y * y, 0))
            y = np.abs(y / np.where(deviation == 0, 1e-10, deviation))
        return _cast(y, x.dtype if dtype is None else dtype).reshape(x.shape)

    return apply


def clamp(option: str) -> Function:
    low, high = map(number, option.split(":"))
    if low > high:
        raise ValueError("expected MIN:MAX")

    def apply(x: Array) -> Array:
        if x.dtype.kind == "f":
            return np.asarray(x.clip(low, high))
        limits = np.iinfo(x.dtype)
        least, most = (min(max(int(each), limits.min), limits.max) for each in (low, high))
        return np.asarray(x.clip(least, most))

    return apply


def _margins(option: str) -> list[tuple[int, int]]:
    """Innermost first."""
    given = dict(each.strip().split(":") for each in option.split(","))
    sides = [pair.split() for pair in _SIDES[choice(*_SIDES)(given.pop("layout", "NCHW"))]]
    margins = [(whole(0, 16384)(given.pop(a, 0)), whole(0, 16384)(given.pop(b, 0))) for a, b in sides]
    if given:
        raise ValueError("expected left, right, top, bottom, front, back or layout")
    return margins


def padding(option: str) -> Function:
    margins = _margins(option)[::-1]
    return lambda x: np.pad(reaching(x, 2), [(0, 0)] * (x.ndim - 3) + margins)


MODES: dict[str, Callable[[str], Function]] = {
    "dimchg": lambda option: _reordering(_order("dimchg", option)),
    "typecast": typecast,
    "arithmetic": arithmetic,
    "transpose": lambda option: _reordering(_order("transpose", option)),
    "stand": stand,
    "clamp": clamp,
    "padding": padding,
}


@element("tensor_transform")
class Transform(TensorElement):
    ignored = ("acceleration",)
    mode = required(choice(*MODES))
    option = required(str)
    apply = optional(indices)

    def open(self) -> None:
        self._function = parsed("option", MODES[self.mode], self.option)

    def wish(self, pad: int) -> Allowed:
        """The dimensions that would come out as those wanted downstream."""
        wanted = self.wished.pick("dimensions")
        if not wanted or self.apply:
            return super().wish(pad)
        lengths = [*wanted[0], *[1] * MOST_AXES]
        rank = len(wanted[0])
        if self.mode in ("transpose", "dimchg"):
            order = _order(self.mode, self.option)
            lengths[: len(order)] = [lengths[order.index(axis)] for axis in range(len(order))]
            rank = max(rank, len(order))
        elif self.mode == "padding":
            for axis, margins in enumerate(_margins(self.option)):
                lengths[axis] = lengths[axis] and max(lengths[axis] - sum(margins), 1)
        keeps_type = self.mode not in ("typecast", "stand") and "typecast" not in self.option
        types = self.wished.pick("types") if keeps_type else None
        return Allowed.of(media=TENSORS, dimensions=(tuple(lengths[:rank]), *wanted[1:]), types=types)

    def configure(self, caps: Caps) -> Caps:
        require_tensors(caps, self.apply or [])
        if caps.tensors is None:
            return caps.with_tensors(None)
        try:
            return caps.with_tensors(Frame(self._transformed(caps.tensors.zeros().arrays)).info)
        except IndexError as error:
            raise Mismatch(f"the channels that option={self.option} names") from error
        except ValueError as error:
            raise StropError(f"option cannot be {self.option!r}: {error}.") from error

    def _transformed(self, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        if self.apply is None:
            return tuple(map(self._function, arrays))
        return tuple([self._function(x) if at in self.apply else x for at, x in enumerate(arrays)])

    def receive(self, frame: Frame, pad: int) -> None:
        self.emit(Frame(self._transformed(frame.arrays), frame.time, None, None, frame.tag))
