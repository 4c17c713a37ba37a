"""The grid of each quantised tensor, and which of them training may move.

A scale stays if an application or a kernel relies on it: those of inputs, outputs and state, the fixed ranges of
softmax and the like, and any that must equal a scale that stays.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from strop.errors import StropError, within
from strop.formats.quantized import Grid, Quantization, QuantizedWeight
from strop.formats.tflite.integers import MOVERS
from strop.formats.tflite.integers.products import LAYERS
from strop.formats.tflite.parser import Operator, Subgraph
from strop.formats.tflite.schema import Table
from strop.formats.tflite.tensors import Tensor
from strop.graph.types import Array

_FIXED_OUTPUTS = ("L2_NORMALIZATION", "LOGISTIC", "LOG_SOFTMAX", "SOFTMAX", "TANH")
# Their kernels work with whatever scales they are given.
_RESCALING = """ADD AVERAGE_POOL_2D DEQUANTIZE DIV ELU GELU HARD_SWISH LEAKY_RELU MEAN MUL PRELU QUANTIZE RELU RELU6
    RELU_0_TO_1 RELU_N1_TO_1 RESIZE_BILINEAR SHAPE SQUARED_DIFFERENCE SUB SUM"""


class Grids:
    def __init__(self, subgraphs: Sequence[Subgraph], weights: Mapping[Tensor, Array], into: Quantization) -> None:
        """`weights` holds the contents of the stored tensors that are not settings."""
        self._quantization = into
        self._grids: dict[Tensor, Grid] = {}
        self.weights: dict[Tensor, QuantizedWeight] = {}
        shared: dict[object, Grid] = {}
        operators = [operator for subgraph in subgraphs for operator in subgraph.operators]
        for tensor in (tensor for subgraph in subgraphs for tensor in subgraph.tensors):
            # Converters leave scales on some shapes and indices too.
            if tensor.quantization and (tensor in weights or tensor.dtype.itemsize <= 2):
                with within(f"tensor {tensor.name!r}"):
                    grid = _declared(tensor)
                grid.movable = tensor in weights or (grid.scale.size == 1 and not grid.is_relu6)
                if tensor in weights:
                    self._add_weight(tensor, weights[tensor], grid)
                else:  # tensors with equal scales keep them equal
                    key = (grid.dtype, grid.scale.shape, grid.scale.tobytes(), grid.zero.tobytes())
                    self._grids[tensor] = shared.setdefault(key, grid)
        into.activations.extend(shared.values())
        for operator in operators:
            with within(f"operator {operator.label}"):
                self._complete(operator, weights)
        ends = [tensor for subgraph in subgraphs for tensor in (*subgraph.inputs, *subgraph.outputs)]
        for fixed in (*ends, *(tensor for operator in operators for tensor in self._relied_on(operator))):
            if fixed is not None and fixed in self._grids:
                self._grids[fixed].movable = False

    def __getitem__(self, tensor: Tensor | None) -> Grid | None:
        """The grid as it is now."""
        if tensor is None:
            return None
        return self.weights[tensor].grid if tensor in self.weights else self._grids.get(tensor)

    def _add_weight(self, tensor: Tensor, codes: Array, grid: Grid) -> None:
        weight = self.weights[tensor] = self._quantization.weights[tensor.name] = QuantizedWeight(
            tensor.name, codes, grid
        )
        self._grids[tensor] = weight.stored_grid

    def _complete(self, operator: Operator, weights: Mapping[Tensor, Array]) -> None:
        """Kernels never read the scale of a bias, or of what is only moved, so some files leave those out."""
        moved = next((x for x in operator.inputs if x in self._grids), None) if operator.name in MOVERS else None
        for tensor in operator.outputs:
            if moved and tensor.dtype == moved.dtype and self._grids[moved].scale.size == 1:
                self._grids.setdefault(tensor, self._grids[moved])
        for data, filters, bias in _layers(operator):
            source, grid = self[data], self[filters]
            if source and grid and bias and bias in weights and bias not in self._grids and bias.dtype.kind == "i":
                if grid.scale.size not in (1, weights[bias].size) or source.scale.size > 1:
                    raise StropError("Its bias does not fit the scales of its weights.")
                self._add_weight(bias, weights[bias], Grid.of(bias.dtype, source.scale * grid.scale.squeeze()))

    def _relied_on(self, operator: Operator) -> Iterator[Tensor | None]:
        """The tensors whose scales must stay for this operator. Each bias is tied to its layer on the way."""
        name, inputs = operator.name, operator.inputs
        layers = list(_layers(operator))
        for data, filters, bias in layers:
            source = self[data]
            if bias is None or source is None:
                continue
            tied, weight = self.weights.get(bias), self.weights.get(filters) if filters else None
            if tied and weight and source.scale.size == 1 and weight.grid.scale.size <= tied.grid.scale.size:
                self._quantization.tie_bias(tied, source, weight)
            else:
                yield from (data, filters, bias)
        yield from (x for x in inputs if x and (x.is_variable or (x.is_stored and x not in self.weights)))
        if name in _FIXED_OUTPUTS:
            yield from operator.outputs
        elif name in MOVERS:
            if not self.weights.keys().isdisjoint(inputs) and any(map(self.__getitem__, operator.outputs)):
                yield from (*inputs, *operator.outputs)
        elif operator.states and inputs and self[inputs[0]] is None:
            return  # a dynamic-range recurrent layer takes any scales
        elif name not in LAYERS and name not in _RESCALING.split():
            free = {x for layer in layers for x in layer}.union(inputs[5:9] if layers else ())
            yield from (x for x in (*inputs, *operator.outputs, *operator.intermediates) if x not in free)

    def write(self, tensor: Tensor, table: Table) -> None:
        """Put a grid that has moved into the tensor's entry in the file."""
        grid, old = self[tensor], tensor.quantization
        if (
            grid
            and old
            and not (np.array_equal(grid.scale.ravel(), old.scale) and (grid.zero.ravel() == old.zero_point).all())
        ):
            write_grid(grid, table)


def write_grid(grid: Grid, table: Table) -> None:
    scale, zero, entry = grid.scale.ravel(), grid.zero.ravel(), table.quantization
    entry.scale, entry.zeroPoint = scale.copy(), zero.copy()
    if entry.min is not None:
        entry.min, entry.max = (((end - zero) * scale).astype(np.float32) for end in (grid.low, grid.high))


def _layers(operator: Operator) -> Iterator[tuple[Tensor | None, Tensor | None, Tensor | None]]:
    """The data, weights and bias of each sum of products."""
    inputs = [*operator.inputs, *[None] * 24]
    if operator.name in LAYERS:
        data, filters, bias = LAYERS[operator.name]
        yield inputs[data], inputs[filters], inputs[bias]
    elif operator.name in ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM") and inputs[23] is None:  # no layer normalisation
        yield from ((inputs[0], inputs[1 + gate], inputs[12 + gate]) for gate in range(4))


def _declared(tensor: Tensor) -> Grid:
    assert tensor.quantization is not None
    scale, zero, axis = tensor.quantization
    shape: tuple[int, ...] = ()
    if scale.size > 1:
        axis = axis if len(tensor.shape) > 1 else 0  # old converters give a bias the axis of its weights
        if axis < 0 or tensor.shape[axis : axis + 1] != (scale.size,):
            raise StropError(f"It has {scale.size} scales along axis {axis} of the shape {list(tensor.shape)}.")
        shape = (-1, *[1] * (len(tensor.shape) - axis - 1))
    bits = 4 if tensor.kind == "INT4" else None
    grid = Grid.of(tensor.dtype, scale.reshape(shape), zero.reshape(shape), bits=bits, ties_away=True)
    if zero.min() < grid.low or zero.max() > grid.high:
        raise StropError(f"Its zero point lies outside {tensor.kind}.")
    return grid
