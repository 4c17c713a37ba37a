"""Turning a float file into an int8 one: which operators run on integers, and on what grids.

A format describes its operators and rewrites its own file. All the choices are made here, so they are the same in each.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np

from strop.errors import StropError
from strop.formats.quantized import Grid, scale_for_bias
from strop.graph.core import Graph, Value
from strop.graph.types import Array, DType, TensorType

# Below this, a weight's scales and the operator that applies them take about as much room as is saved.
FEWEST_ELEMENTS = 256


class Role(Enum):
    LAYER = auto()  # a sum of products with stored weights
    MOVER = auto()  # its result shares one grid with its data
    RESCALER = auto()  # its result has a grid of its own


class Weights(NamedTuple):
    name: str
    array: Array
    axis: int  # the one with a position, and so a scale, for each output channel


@dataclass(eq=False)
class Operation:
    """An operator that has an integer form. Tensors go by name, and `data` are its computed float inputs."""

    role: Role
    data: Sequence[str]
    result: str
    weights: Weights | None = None
    bias: Array | None = None
    fixed: Grid | None = None  # the result's grid, where the kernel has no choice
    may_give_floats: bool = False  # whether its kernel can go from codes straight to real values


@dataclass
class Plan:
    """The operations that run on integers, and the grid of each tensor that they read or give as codes."""

    operations: set[Operation] = field(default_factory=set)
    grids: dict[str, Grid] = field(default_factory=dict)


class Quantizer(ABC):
    """One float file on its way to int8."""

    operations: Sequence[Operation]  # producers before consumers
    activations: DType

    @abstractmethod
    def named_values(self, types: Sequence[TensorType]) -> tuple[Graph, Mapping[str, Value]]:
        """The float model for inputs of these types, and its tensors."""

    @abstractmethod
    def rewrite(self, plan: Plan) -> int:
        """Follow the plan, and store the other large weights as int8. Returns how many weights are now quantised."""

    @abstractmethod
    def save(self, path: Path, preprocessing: str | None) -> None:
        """Write the file, with this description of its preprocessing."""


def weight_grid(weights: Weights) -> Grid:
    """Symmetric, with a scale for each channel, and without -128, as LiteRT's kernels demand."""
    name, array, axis = weights
    if not np.isfinite(array).all():
        raise StropError(f"The weight {name!r} holds NaN or infinity, which int8 cannot.")
    shape = (array.shape[axis], *[1] * (array.ndim - axis - 1))
    return replace(Grid.of(np.int8, np.ones(shape)), low=-127).fitted(array)


def is_worth_quantizing(array: Array) -> bool:
    """For a weight that is read as real values. One with infinities is a mask."""
    return array.dtype == np.float32 and array.size >= FEWEST_ELEMENTS and bool(np.isfinite(array).all())


def layer_grids(layer: Operation, source: Grid) -> tuple[Grid, Grid]:
    """The grids of a layer's weights and bias, given that of its input."""
    assert layer.weights is not None
    grid = weight_grid(layer.weights)
    if layer.bias is not None:
        least = scale_for_bias(layer.bias, source, np.iinfo(np.int32).max)
        grid = grid.moved(np.maximum(grid.scale, least.reshape(grid.scale.shape)), grid.zero)
    return grid, Grid.of(np.int32, source.scale * grid.scale.ravel())


def plan_integers(operations: Sequence[Operation], ranges: Mapping[str, Array], dtype: DType) -> Plan:
    """`ranges` holds each tensor's least and greatest value on the calibration data."""
    groups = _Groups()
    coded: set[str] = set()
    possible = []
    for operation in operations:
        tensors = (*operation.data, operation.result)
        finite = all(name in ranges and np.isfinite(ranges[name]).all() for name in tensors)
        finite &= operation.bias is None or bool(np.isfinite(operation.bias).all())
        # Only a layer gains enough to pay for quantising its input.
        if finite and (operation.role is Role.LAYER or coded.issuperset(operation.data)) and groups.admit(operation):
            possible.append(operation)
            coded.update(() if operation.may_give_floats else [operation.result])

    # What follows the last layer, such as a softmax or the decoding of boxes, is cheap, and more exact in floats.
    kept: list[Operation] = []
    wanted: set[str] = set()
    for operation in reversed(possible):
        if operation.role is Role.LAYER or operation.result in wanted:
            kept.append(operation)
            wanted.update(operation.data)
    wanted.update(operation.result for operation in kept if not operation.may_give_floats)

    groups = _Groups()
    for operation in reversed(kept):
        groups.admit(operation)
    return Plan(set(kept), {name: groups.grid(name, ranges, dtype) for name in sorted(wanted)})


class _Groups:
    """The tensors that must share a grid."""

    def __init__(self) -> None:
        self._members: dict[str, list[str]] = {}
        self._grids: dict[str, Grid] = {}  # by a group's first member

    def _of(self, name: str) -> list[str]:
        return self._members.setdefault(name, [name])

    def admit(self, operation: Operation) -> bool:
        """Note what it demands, unless it would force a kernel's fixed grid on other tensors."""
        if operation.fixed:
            self._grids[operation.result] = operation.fixed
        if operation.role is not Role.MOVER:
            return True
        first, *others = {group[0]: group for group in map(self._of, operation.data)}.values()
        if others and any(group[0] in self._grids for group in (first, *others)):
            return False
        for name in [name for group in (*others, self._of(operation.result)) for name in group]:
            first.append(name)
            self._members[name] = first
        return True

    def grid(self, name: str, ranges: Mapping[str, Array], dtype: DType) -> Grid:
        """It reaches every value seen. Clipping rare ones gains little at 8 bits, and they often decide the answer."""
        group = self._of(name)
        if group[0] not in self._grids:
            lopsided = Grid.of(dtype, 1, np.iinfo(dtype).min)
            self._grids[group[0]] = lopsided.fitted(np.array([ranges[each] for each in group]))
        return self._grids[group[0]]
