"""The .bin file: bare weights; then perhaps Adam's tag and moments; then perhaps the epoch and step counters."""

from __future__ import annotations

import logging
import struct
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from strop.errors import StropError
from strop.formats.base import Learned
from strop.graph.parameters import Parameter
from strop.graph.types import FLOAT32, Array, DType
from strop.system.files import atomic_write

TAG = b"adam"
COUNTERS = struct.Struct("<II")


class Entry(NamedTuple):
    variable: Parameter
    dtype: DType
    has_moments: bool


def read_weights(path: Path, entries: Sequence[Entry]) -> tuple[Learned, bool]:
    """Fill the weights. Returns how far training had come, and whether it was Adam's."""
    try:
        with path.open("rb") as file:
            tagged, with_moments, counted = _parts(file, entries)
            for variable, dtype, _ in entries:
                variable.assign(_array(file, variable, dtype))
            learned = Learned()
            file.seek(len(TAG) * tagged, 1)
            for variable, _, has_moments in entries:
                if with_moments and has_moments:
                    learned.stored[variable] = [_array(file, variable, FLOAT32) for _ in range(2)]
            if counted:
                file.seek(-COUNTERS.size, 2)
                learned.epochs, learned.steps = COUNTERS.unpack(file.read())
            return learned, tagged
    except OSError as error:
        raise StropError(f"Cannot read {path}: {error.strerror}.") from error


def _array(file: BinaryIO, variable: Parameter, dtype: DType) -> Array:
    value = variable.value
    return np.frombuffer(file.read(value.size * dtype.itemsize), dtype).reshape(value.shape)


def _parts(file: BinaryIO, entries: Sequence[Entry]) -> tuple[bool, bool, bool]:
    """Whether the file has the tag, this model's moments and the counters. Only its length can tell."""
    size, weights = file.seek(0, 2), sum(each.variable.value.size * each.dtype.itemsize for each in entries)
    moments = 8 * sum(each.variable.value.size for each in entries if each.has_moments)
    file.seek(weights)
    tagged = file.read(len(TAG)) == TAG
    file.seek(0)
    rest = size - weights - len(TAG) * tagged
    for state in (moments, 0) if tagged else (0,):
        if rest - state in (0, COUNTERS.size):
            return tagged, state > 0, rest > state
    if tagged and _suits_other_layers(rest - COUNTERS.size, entries):
        logging.getLogger("strop").warning("%s has Adam's state for other layers, so Adam starts afresh.", file.name)
        return True, False, True
    raise StropError(
        f"{file.name} has {size} bytes, but this model's weights take {weights}, "
        f"or {weights + len(TAG) + moments + COUNTERS.size} with Adam's state.",
        remedy="Check that it is whole, and was saved from the same layers.",
    )


def _suits_other_layers(size: int, entries: Sequence[Entry]) -> bool:
    """Whether moments of this many bytes come from the same model with another choice of trainable layers."""
    layers: Counter[str] = Counter()
    for variable, _, _ in entries:
        layers[variable.layer] += variable.value.size * (variable.role != "state")
    sums = 1  # a bit for each total that some of the layers add up to
    for count in layers.values():
        sums |= sums << count
    return size > 0 and size % 8 == 0 and bool(sums >> size // 8 & 1)


def write_weights(path: Path, entries: Sequence[Entry], learned: Learned | None, is_adam: bool) -> None:
    """A model with no optimizer has nothing `learned`. A weight that has not been trained has moments of zero."""
    with atomic_write(path) as file:
        for variable, dtype, _ in entries:
            with np.errstate(over="ignore"):
                stored = np.ascontiguousarray(variable.evaluate(), dtype)
            if dtype != FLOAT32 and (np.isinf(stored) & np.isfinite(variable.evaluate())).any():
                raise StropError(f"{variable.name!r} is too large for FP16.", remedy="Use FP32 weights.")
            file.write(stored.data)
        if learned is None:
            return
        file.write(TAG * is_adam)
        for variable, _, has_moments in entries if is_adam and (learned.moments or learned.stored) else ():
            if has_moments:
                moments = [each.evaluate() for each in learned.moments.get(variable, ())]
                for array in moments or learned.stored.get(variable) or np.zeros((2, variable.value.size), FLOAT32):
                    file.write(np.ascontiguousarray(array).data)
        file.write(COUNTERS.pack(learned.epochs, learned.steps))
