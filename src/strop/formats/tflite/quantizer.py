"""Writing a float TFLite or circle model with int8 tensors, by LiteRT's quantisation specification."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from strop.formats.quantized import Grid
from strop.formats.quantizing import (
    Operation,
    Plan,
    Quantizer,
    Role,
    Weights,
    is_worth_quantizing,
    layer_grids,
    weight_grid,
)
from strop.formats.tflite.file import TfliteFile
from strop.formats.tflite.metadata import annotated
from strop.formats.tflite.parser import Operator
from strop.formats.tflite.schema import Table, generated, numbers
from strop.formats.tflite.tensors import Tensor
from strop.formats.writing.passes import Names
from strop.graph.core import Graph, Value
from strop.graph.types import Array, TensorType
from strop.system.files import atomic_write

# Where each operator has weights, and their axis of output channels.
_WEIGHTS = {
    "CONV_2D": {1: 0},
    "DEPTHWISE_CONV_2D": {1: 3},
    "FULLY_CONNECTED": {1: 0},
    "TRANSPOSE_CONV": {1: 0},
    "BATCH_MATMUL": {1: -1},
    "GATHER": {0: 0},
    "EMBEDDING_LOOKUP": {1: 0},
    **{name: dict.fromkeys(range(1, 9), 0) for name in ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")},
}
# The operators that get an integer form, each with its first version that takes int8.
_LAYERS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 4}
_MOVERS = dict.fromkeys(["EXPAND_DIMS", "RESHAPE", "SQUEEZE"], 1) | dict.fromkeys(
    """AVERAGE_POOL_2D CONCATENATION DEPTH_TO_SPACE MAX_POOL_2D PAD RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE
    SPACE_TO_DEPTH STRIDED_SLICE TRANSPOSE""".split(),  # noqa: SIM905
    2,
)
_RESCALERS = {"HARD_SWISH": 1} | dict.fromkeys(
    ["ADD", "LEAKY_RELU", "LOGISTIC", "MEAN", "MUL", "RELU", "RELU6", "SUB", "TANH"], 2
)
_FIXED = {"LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0)}
_QUANTIZE, _DEQUANTIZE, _DEQUANTIZE_CHANNELS = ("QUANTIZE", 1), ("DEQUANTIZE", 2), ("DEQUANTIZE", 5)
_UNPACKING = ("DENSIFY", "DEQUANTIZE")
_LAST_CLAMP = 3  # the fused activations after this one have no integer form


class TfliteQuantizer(Quantizer):
    """Rewrites the first subgraph. Each tensor may gain an int8 twin, and what is then unread is dropped."""

    activations = np.dtype(np.int8)

    def __init__(self, path: Path) -> None:
        self._file = TfliteFile(path)
        self._draft = self._file.draft()
        subgraphs, stored, _ = self._file.parsed
        self._main, self._table = subgraphs[0], self._draft.model.subgraphs[0]
        self._stored = {x: each.value(real=True) for x, each in stored.items() if x.place[0] == 0}
        for operator in self._main.operators:  # float16 and sparse weights reach their layers through these
            if operator.name in _UNPACKING and operator.inputs[0] in self._stored:
                self._stored[operator.outputs[0]] = self._stored[operator.inputs[0]]
        self._operations = {each: found for each in self._main.operators if (found := self._describe(each))}
        self.operations = list(self._operations.values())
        self._names = Names(x.name for subgraph in subgraphs for x in subgraph.tensors)
        self._written: list[Table] = []
        self._twins: dict[object, int] = {}
        self._codes: dict[tuple[str, int], int] = {}

    def _floats(self, x: Tensor | None) -> Array | None:
        if x is None or x not in self._stored or x.kind != "FLOAT32":
            return None
        return Graph([], [self._stored[x]]).evaluate()[0]

    def _weights(self, operator: Operator) -> Iterator[tuple[int, Tensor, Weights]]:
        for position, x in enumerate(operator.inputs):
            axis = _WEIGHTS.get(operator.name, {}).get(position)
            if x and axis is not None and (array := self._floats(x)) is not None and array.ndim > 1 and array.size:
                yield position, x, Weights(x.name, array, axis % array.ndim)

    def _describe(self, operator: Operator) -> Operation | None:
        name, options = operator.name, operator.options
        floats = [x for x in operator.inputs if x and x.kind == "FLOAT32"]
        if [y.kind for y in operator.outputs] != ["FLOAT32"] or not floats or floats[0] in self._stored:
            return None
        if options.get("fused_activation_function", 0) > (0 if name == "CONCATENATION" else _LAST_CLAMP):
            return None
        result = operator.outputs[0].name
        if name in _LAYERS:
            weights = next((each for _, _, each in self._weights(operator)), None)
            bias = self._floats(floats[2]) if floats[2:] else None
            if weights is None or (floats[2:] and bias is None) or options.get("weights_format"):
                return None
            return Operation(Role.LAYER, [floats[0].name], result, weights, None if bias is None else bias.ravel())
        if name not in _MOVERS | _RESCALERS:
            return None
        fixed = Grid.of(np.int8, *_FIXED[name]) if name in _FIXED else None
        return Operation(
            Role.MOVER if name in _MOVERS else Role.RESCALER, [x.name for x in floats], result, fixed=fixed
        )

    def named_values(self, types: Sequence[TensorType]) -> tuple[Graph, Mapping[str, Value]]:
        graph, values = self._file.training_run(types)
        return graph, {x.name: value for x, value in values.items()}

    def rewrite(self, plan: Plan) -> int:
        count = 0
        for operator, table in zip(self._main.operators, self._table.operators, strict=True):
            table.inputs, table.outputs = list(numbers(table.inputs)), list(numbers(table.outputs))
            operation = self._operations.get(operator)
            if operation and operation in plan.operations:
                self._on_integers(operator, table, operation, plan)
                count += operation.role is Role.LAYER
                continue
            for position, x, weights in self._weights(operator):
                if is_worth_quantizing(weights.array):
                    table.inputs[position] = self._dequantized(x, weights)
                    count += 1
            self._written.append(table)
        self._drop_unread()
        return count

    def _on_integers(self, operator: Operator, table: Table, operation: Operation, plan: Plan) -> None:
        for at, x in enumerate(operator.inputs):
            if x and x.name in operation.data:
                if x not in self._twins:
                    self._twins[x] = self._twin(x, plan.grids[x.name])
                    self._convert(_QUANTIZE, x.place[1], self._twins[x])
                table.inputs[at] = self._twins[x]
        if operation.weights:
            grids = layer_grids(operation, plan.grids[operation.data[0]])
            arrays = [(operation.weights.array, operation.weights.axis), (operation.bias, 0)]
            for at, (x, grid, (array, axis)) in enumerate(zip(operator.inputs[1:], grids, arrays, strict=False), 1):
                if x and array is not None:
                    table.inputs[at] = self._constant(x, Weights(x.name, array, axis), grid)
        (y,) = operator.outputs
        table.outputs[0] = self._twins[y] = self._twin(y, plan.grids[y.name])
        version = max(self._draft.model.operatorCodes[table.opcodeIndex].version, _first_version(operator.name))
        table.opcodeIndex = self._code(operator.name, version)
        self._written.append(table)
        self._convert(_DEQUANTIZE, self._twins[y], y.place[1])

    def _twin(self, x: Tensor, grid: Grid, axis: int = 0, codes: Array | None = None) -> int:
        table = copy.copy(self._draft.table(x.place))
        table.name, table.sparsity = self._names.fresh(f"{x.name}_quantized"), None
        table.type = getattr(generated("TensorType"), grid.dtype.name.upper())
        table.quantization = entry = generated("QuantizationParametersT")()
        entry.scale, entry.zeroPoint, entry.quantizedDimension = grid.scale.ravel(), grid.zero.ravel(), axis
        if codes is None:
            return self._draft.add_tensor(0, table)
        table.shape = list(codes.shape)
        return self._draft.add_tensor(0, table, codes.ravel().view(np.uint8))

    def _constant(self, x: Tensor, weights: Weights, grid: Grid) -> int:
        """A weight that several layers share stays one tensor."""
        key = x, weights.axis, grid.scale.tobytes()
        if key not in self._twins:
            self._twins[key] = self._twin(x, grid, weights.axis, grid.encode(weights.array))
        return self._twins[key]

    def _dequantized(self, x: Tensor, weights: Weights) -> int:
        key = x, weights.axis
        if key not in self._twins:
            table = copy.copy(self._draft.table(x.place))
            table.name, table.sparsity = self._names.fresh(f"{x.name}_dequantized"), None
            self._twins[key] = self._draft.add_tensor(0, table)
            self._convert(_DEQUANTIZE_CHANNELS, self._constant(x, weights, weight_grid(weights)), self._twins[key])
        return self._twins[key]

    def _code(self, name: str, version: int) -> int:
        codes = self._draft.model.operatorCodes
        if (name, version) not in self._codes:
            code = generated("OperatorCodeT")()
            code.builtinCode, code.version = getattr(generated("BuiltinOperator"), name), version
            code.deprecatedBuiltinCode = min(code.builtinCode, 127)
            self._codes[name, version] = len(codes)
            codes.append(code)
        return self._codes[name, version]

    def _convert(self, code: tuple[str, int], source: int, target: int) -> None:
        table = generated("OperatorT")()
        table.opcodeIndex, table.inputs, table.outputs = self._code(*code), [source], [target]
        self._written.append(table)

    def _drop_unread(self) -> None:
        """Conversions whose results nothing reads go, and then the tensors, data and codes that are left unused."""
        model, subgraph = self._draft.model, self._table
        unpacking = [getattr(generated("BuiltinOperator"), name) for name in _UNPACKING]
        signatures = [each for each in model.signatureDefs or () if each.subgraphIndex == 0]
        named = [entry for each in signatures for entry in (*(each.inputs or ()), *(each.outputs or ()))]
        used = {*numbers(subgraph.inputs), *numbers(subgraph.outputs), *(entry.tensorIndex for entry in named)}
        subgraph.operators = []
        for table in reversed(self._written):
            if (
                model.operatorCodes[table.opcodeIndex].deprecatedBuiltinCode not in unpacking
                or table.outputs[0] in used
            ):
                subgraph.operators.append(table)
                used.update(table.inputs, table.outputs, numbers(table.intermediates))
        subgraph.operators.reverse()

        moved = {old: new for new, old in enumerate(sorted(used - {-1}))}
        for table in (subgraph, *subgraph.operators):
            for field in vars(table).keys() & {"inputs", "outputs", "intermediates"}:
                setattr(table, field, [moved.get(at, -1) for at in numbers(getattr(table, field))])
        for entry in named:
            entry.tensorIndex = moved[entry.tensorIndex]
        subgraph.tensors = [subgraph.tensors[old] for old in moved]
        contents = self._draft.contents.items()
        self._draft.contents = {(n, at if n else moved[at]): raw for (n, at), raw in contents if n or at in moved}
        filled = {self._draft.table(place).buffer for place in self._draft.contents}
        for at, buffer in enumerate(model.buffers):
            if buffer.data is None and at not in filled:
                buffer.offset = buffer.size = 0

        # A small runtime refuses a file that lists a code for which it has no kernel.
        operators = [table for each in model.subgraphs for table in each.operators or ()]
        places = {old: new for new, old in enumerate(sorted({table.opcodeIndex for table in operators}))}
        model.operatorCodes = [model.operatorCodes[old] for old in places]
        for table in operators:
            table.opcodeIndex = places[table.opcodeIndex]

    def save(self, path: Path, preprocessing: str | None) -> None:
        container = self._file.container
        archive = annotated(container.archive, [], None, preprocessing)
        with atomic_write(path) as file:
            container.write(file, self._draft.model, self._draft.contents, archive)


def _first_version(name: str) -> int:
    return (_LAYERS | _MOVERS | _RESCALERS)[name]
