"""The shapes that a model wants of each sample, and how given values are matched to them."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from strop.errors import ShapeError
from strop.formats.common.arrays import as_numbers
from strop.graph.types import Array, Shape

# One sample's shape, with no batch axis. None stands for any length, or for any shape at all.
Dim: TypeAlias = Sequence[int | None] | None
# A shape for each input, or each label, in the model's order. With names, dicts and .npz files are matched by name.
# None takes whatever the data has.
Dims: TypeAlias = Mapping[str, Dim] | Sequence[Dim] | None


class Slot(NamedTuple):
    name: str
    dim: Dim


def slots(dims: Dims, role: str, count: int = 1) -> list[Slot]:
    """`dims` with a name for each. `role` is "input" or "label", and `count` applies if `dims` is None."""
    if isinstance(dims, Mapping):
        return [Slot(*each) for each in dims.items()]
    listed = [None] * count if dims is None else dims
    if any(isinstance(dim, Integral) for dim in listed):
        raise ShapeError(f"{role}_dims is a list with a shape for each {role}.", remedy=f"Pass [{tuple(listed)}].")
    return [Slot(role if len(listed) == 1 else f"{role} {at}", dim) for at, dim in enumerate(listed)]


def only_slot(dims: Dims, role: str, source: object) -> Slot:
    found = slots(dims, role)
    if len(found) != 1:
        raise ShapeError(
            f"{source} gives one {role} for each sample, but {[each.name for each in found]} are wanted.",
            remedy="Use a .npz file with an array for each.",
        )
    return found[0]


def fixed_shapes(dims: Dims, role: str, source: object) -> list[Shape]:
    """For data that has no shapes of its own."""
    shapes = []
    for name, dim in slots(dims, role):
        if dim is None or None in dim:
            raise ShapeError(f"{source} needs the exact shape of {name!r}.", remedy=f"Give it in {role}_dims.")
        shapes.append(tuple(length or 0 for length in dim))
    return shapes


def matched(given: Any, dims: Dims, role: str) -> list[tuple[Slot, Array]]:
    """An array for each slot, out of a dict, a tuple, a lone array, or None for no arrays."""
    if isinstance(given, Mapping):
        dims = dict.fromkeys(given) if dims is None else dims
        if isinstance(dims, Mapping) and given.keys() != dims.keys():
            raise ShapeError(f"Expected the {role}s {list(dims)}, but got {list(given)}.")
        values = [given[name] for name in (dims if isinstance(dims, Mapping) else given)]
    elif given is None or (dims is not None and not len(dims)):
        values = []
    else:  # a list is one array's rows, unless several arrays are due
        several = isinstance(given, tuple) or (isinstance(given, list) and dims is not None and len(dims) > 1)
        values = list(given) if several else [given]
    wanted = slots(dims, role, len(values))
    if len(wanted) != len(values):
        raise ShapeError(f"Expected the {role}s {[each.name for each in wanted]}, but got {len(values)}.")
    return [(slot, as_numbers(value, slot.name)) for slot, value in zip(wanted, values, strict=True)]


def fitted(shape: Shape, slot: Slot) -> Shape:
    """The shape to give a sample. A flat row is folded, and axes of length 1 come and go; nothing is transposed."""
    dim = slot.dim
    if dim is None or (len(dim) == len(shape) and all(n in (None, m) for n, m in zip(dim, shape, strict=True))):
        return shape
    have, want = [n for n in shape if n != 1], [n for n in dim if n != 1]
    known, size = math.prod(n for n in want if n is not None), math.prod(shape)
    alike = len(have) == len(want) and all(n in (None, m) for n, m in zip(want, have, strict=True))
    if alike:
        lengths = iter(have)
        return tuple(1 if n == 1 else next(lengths) for n in dim)
    if len(have) <= 1 and known and (size == known or (want.count(None) == 1 and size % known == 0)):
        filled = tuple(size // known if n is None else n for n in dim)
        if math.prod(filled) == size:
            return filled
    raise ShapeError(f"{slot.name!r} takes samples of shape {list(dim)}, but got {list(shape)}.")


def class_targets(numbers: Array, slot: Slot) -> Array:
    """Class numbers as they are, or as one-hot rows if the slot is wider than one number."""
    if slot.dim is None or None in slot.dim or (width := math.prod(n or 0 for n in slot.dim)) == 1:
        return numbers
    if numbers.min() < 0 or numbers.max() >= width:
        raise ShapeError(f"{slot.name!r} has {width} classes, but the data has {numbers.min()} to {numbers.max()}.")
    return np.asarray(numbers[..., None] == np.arange(width), np.float32)
