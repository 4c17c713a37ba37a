"""Which stored tensors of an ONNX file are quantised weights, and which are the scales that must follow training.

The file only lists tensors, so this is read from the positions in which quantised operators take them. A scale that
anything else reads stays as it is.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from strop.errors import ShapeError, StropError
from strop.formats.onnx.packed import block_zeros, packed, unpacked
from strop.formats.onnx.protos import add_tensor, all_graphs, count_readers, local_tensors
from strop.formats.onnx.rules.quantized import along, integer_type
from strop.formats.quantized import Grid, Quantization, QuantizedWeight
from strop.graph import ops
from strop.graph.core import Graph, Value
from strop.graph.quantization import Quantize
from strop.graph.types import Array

_FIRST, _SECOND = (0, 1, 2), (3, 4, 5)
_UNARY = ("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearAveragePool", "QLinearGlobalAveragePool")
# Where each operator takes (codes, scale, zero point). Codes at -1 are its result.
_POSITIONS: dict[str, list[tuple[int, int, int]]] = {
    "QuantizeLinear": [(-1, 1, 2)],
    "DequantizeLinear": [_FIRST],
    "QGemm": [_FIRST, _SECOND, (-1, 7, 8)],
    "QLinearWhere": [(1, 2, 3), (4, 5, 6), (-1, 7, 8)],
    "DynamicQuantizeMatMul": [(1, 2, 3)],
    "MatMulIntegerToFloat": [(0, 2, 4), (1, 3, 5)],
    "DynamicQuantizeLSTM": [(1, 8, 9), (2, 10, 11)],
    **{name: [_FIRST, _SECOND, (-1, 6, 7)] for name in ("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul")},
    **{name: [_FIRST, (-1, 3, 4)] for name in _UNARY},
}
_OTHERS = ("QLinearConcat", "MatMulInteger", "ConvInteger", "DynamicQuantizeLinear", "MatMulNBits")
_BIASES = {"Conv": 2, "ConvTranspose": 2, "Gemm": 2, "QLinearConv": 8, "QGemm": 6}
# Their result holds some of the codes of their first input.
_MOVERS = ("Gather", "Reshape", "Transpose", "Identity", "Squeeze", "Unsqueeze", "Flatten", "Slice", "MaxPool")


class _Use(NamedTuple):
    """The names of some codes and of their scale and zero point, which may be empty."""

    codes: str
    scale: str
    zero: str
    axis: int | None = None  # None for a recurrent layer's [directions, columns]
    block: int = 0


def is_quantized(model: ModelProto) -> bool:
    nodes = (node for _, graph in all_graphs(model.graph) for node in graph.node)
    return any(node.op_type in _POSITIONS or node.op_type in (*_OTHERS, "GatherBlockQuantized") for node in nodes)


def _input(node: NodeProto, position: int) -> str:
    names = node.output[:1] if position < 0 else node.input[position : position + 1]
    return str(names[0]) if names else ""


def _attribute(node: NodeProto, name: str, default: float) -> float:
    return next((each.f if each.HasField("f") else each.i for each in node.attribute if each.name == name), default)


def _channel_axis(node: NodeProto) -> int | None:
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        return int(_attribute(node, "axis", 1))
    if node.op_type == "DynamicQuantizeLSTM":
        return None
    return 0 if "Conv" in node.op_type or _attribute(node, "transB", 0) else -1


class QuantizedTensors:
    """The quantised tensors of a model's main graph, by their names in the file."""

    def __init__(self, model: ModelProto, stored: Collection[str], read: Callable[[str], Array]) -> None:
        graph = model.graph
        self.quantization = Quantization()
        self._stored, self._read, self._readers = stored, read, count_readers(graph)
        self._producers = {name: node for node in graph.node for name in node.output}
        self._consumers = {name: node for node in graph.node for name in node.input}
        self._uses: dict[str, _Use] = {}  # of each weight
        self._activations: dict[str, Grid] = {}  # by the name of a scale
        self._packed: dict[str, int] = {}  # the width of the codes of each weight that is stored several to a byte
        uses = [use._replace(codes=self._source(use.codes)) for node in graph.node for use in self._uses_in(node)]
        uses = [use for use in uses if use.scale in stored and (not use.zero or use.zero in stored)]
        self._find_weights([use for use in uses if use.codes in stored])
        self._find_activations(model, [use for use in uses if use.codes not in stored])
        for node in graph.node:
            if node.op_type in _BIASES:
                self._find_bias(node)
            elif node.op_type == "MatMulNBits":
                self._find_packed(node)
        # Keeping protobuf messages would keep the whole file in memory.
        self._types = {name: read(name).dtype for use in self._uses.values() for name in use[:3] if name}
        self._shapes = {name: read(name).shape for name in (*self._types, *self._activations)}
        del self._producers, self._consumers, self._read

    def _uses_in(self, node: NodeProto) -> Iterator[_Use]:
        positions = _POSITIONS.get(node.op_type, [])
        if node.op_type == "QLinearConcat":
            positions = [(-1, 0, 1), *((at, at + 1, at + 2) for at in range(2, len(node.input), 3))]
        axis, block = _channel_axis(node), int(_attribute(node, "block_size", 0))
        for codes, scale, zero in positions:
            yield _Use(_input(node, codes), _input(node, scale), _input(node, zero), axis, block)
        if node.op_type in ("MatMulInteger", "ConvInteger"):
            yield _Use(_input(node, 1), self._scale_after(node), _input(node, 3), axis)

    def _scale_after(self, node: NodeProto) -> str:
        """An integer product is cast, then multiplied by the measured scale of its input times that of its weights."""
        cast = self._consumers.get(_input(node, -1))
        scaling = self._consumers.get(_input(cast, -1)) if cast and cast.op_type == "Cast" else None
        factors = [self._producers.get(name) for name in scaling.input] if scaling and scaling.op_type == "Mul" else []
        names = (name for each in factors if each and each.op_type == "Mul" for name in each.input)
        return next((name for name in names if name in self._stored), "")

    def _source(self, name: str) -> str:
        while name not in self._stored and (node := self._producers.get(name)) and node.op_type in _MOVERS:
            name = node.input[0]
        return name

    def _grid(self, use: _Use, codes: Array) -> Grid | None:
        held, scale = integer_type(codes.dtype), self._read(use.scale)
        zero = self._read(use.zero).astype(np.int64) if use.zero else np.zeros(scale.shape, np.int64)
        if held is None or zero.size not in (1, scale.size) or not (scale.astype(np.float32) > 0).all():
            return None
        settings: list[Array] = [
            scale.astype(np.float32),
            np.broadcast_to(zero.ravel(), scale.size).reshape(scale.shape),
        ]
        if use.axis is None:
            settings = [each.reshape(len(codes), 1, -1) for each in settings]
        else:
            views = [along(ops.constant(each), ops.constant(codes), use.axis, use.block) for each in settings]
            settings = Graph([], views).evaluate()
        fits = np.broadcast_shapes(settings[0].shape, codes.shape) == codes.shape
        return Grid.of(held[0], *settings, bits=held[1]) if fits else None

    def _find_weights(self, uses: list[_Use]) -> None:
        by_codes = defaultdict(list)
        for use in uses:
            by_codes[use.codes].append(use)
        for name, (use, *others) in by_codes.items():
            codes = self._read(name)
            # Channels cannot be followed through a transpose or a lookup.
            direct = self._read(use.scale).size == 1 or self._consumers[name].op_type not in _MOVERS
            usable = direct and codes.ndim and codes.size and all(use == other for other in others)
            if usable and (grid := self._grid(use, codes)):
                own = [self._readers[each] == 1 + len(others) for each in (use.scale, use.zero)]
                plain = self._read(use.scale).dtype == np.float32 and not use.block
                own_zero = own[1] and self._read(use.zero).size == grid.scale.size
                grid.movable = plain and own[0] and (own_zero or grid.is_symmetric)
                self._add_weight(use, codes, grid)

    def _add_weight(self, use: _Use, codes: Array, grid: Grid) -> QuantizedWeight:
        weight = self.quantization.weights[use.codes] = QuantizedWeight(use.codes, codes.astype(grid.dtype), grid)
        self._uses[use.codes] = use
        return weight

    def _find_packed(self, node: NodeProto) -> None:
        """Its master is [columns, blocks, block size]. A node that does not add up is left for its rule to refuse."""
        name, scales, zeros, groups = (_input(node, at) for at in range(1, 5))
        columns, block, bits = (int(_attribute(node, *each)) for each in (("N", 0), ("block_size", 0), ("bits", 4)))
        if groups or self._readers[name] > 1 or not all(x in self._stored for x in (name, scales, zeros or name)):
            return
        with suppress(ShapeError, ValueError, ZeroDivisionError):
            scale = ops.constant(self._read(scales).reshape(columns, -1), np.float32)
            zero = block_zeros(ops.constant(self._read(zeros)) if zeros else None, scale, bits)
            codes = unpacked(ops.constant(self._read(name)), bits).reshape(*scale.shape, block)
            # Its quantiser gives some blocks a negative scale, and those that are all zeros none.
            settings = [ops.where(ops.equal(scale, 0), 1, scale)[..., None], zero.reshape(*scale.shape, 1)]
            array, step, centre = Graph([], [codes, *settings]).evaluate()
            if array.dtype == centre.dtype == np.uint8:
                grid = Grid(array.dtype, step, centre.astype(np.int16), 0, (1 << bits) - 1)
                self._add_weight(_Use(name, "", ""), array, grid)
                self._packed[name] = bits

    def _find_activations(self, model: ModelProto, uses: list[_Use]) -> None:
        """Tensors with equal scales keep them equal, whether or not the file stores the number once."""
        counts = Counter(use.scale for use in uses)
        shared: dict[float, Grid] = {}
        ends = [
            (self.quantization.inputs, [each for each in model.graph.input if each.name not in self._stored]),
            (self.quantization.outputs, list(model.graph.output)),
        ]
        for use in uses:
            scale = self._read(use.scale)
            zero = self._read(use.zero) if use.zero else np.uint8(0)
            if scale.size != 1 or zero.size != 1 or not scale.item() > 0:
                continue
            if np.isinf(scale.item()):
                raise StropError(
                    f"The scale {use.scale!r} is infinite, so its tensor holds nothing. An attention mask does that.",
                    remedy="Quantise the float model again without that node, or with `strop quantize`.",
                )
            held = integer_type(zero.dtype)
            own = Grid.of(held[0] if held else np.uint8, scale.item(), zero.item() if held else 0)
            grid = self._activations[use.scale] = shared.setdefault(scale.item(), own)
            grid.movable |= grid is own
            grid.movable &= scale.dtype == np.float32 and counts[use.scale] == self._readers[use.scale]
            grid.movable &= not own.is_relu6
            for grids, infos in ends:
                for at, info in enumerate(infos):
                    if self._source(info.name) == use.codes:
                        declared = np.dtype(helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type or 2))
                        grid.movable = False
                        if declared.kind in "iu":
                            grids[at] = Grid.of(declared, own.scale, own.zero)
        self.quantization.activations = list(shared.values())

    def _find_bias(self, node: NodeProto) -> None:
        """A bias of int32 has the scale of its layer's products, in a tensor of its own or by implication."""
        fused = node.op_type.startswith("Q")
        readers = [self._producers.get(_input(node, at)) for at in (0, 1, _BIASES[node.op_type])]
        if fused:
            scale, name, bias_name = _input(node, 1), _input(node, 3), _input(node, _BIASES[node.op_type])
        else:
            dequantized = [each if each and each.op_type == "DequantizeLinear" else NodeProto() for each in readers]
            scale, name, bias_name = (_input(each, at) for each, at in zip(dequantized, (1, 0, 0), strict=True))
        if not bias_name:
            return
        weights, source = self.quantization.weights, self._activations.get(scale)
        weight, bias = weights.get(name), weights.get(bias_name)
        if fused and source and weight and bias_name in self._stored and _attribute(node, "alpha", 1) == 1:
            codes = self._read(bias_name)
            grid = Grid.of(codes.dtype, source.scale * weight.grid.scale.squeeze())
            grid.movable = True
            bias = bias or self._add_weight(_Use(bias_name, "", ""), codes, grid)
        if bias and bias.grid.dtype.itemsize < 4:
            return
        if source and weight and bias and bias.grid.movable:
            self.quantization.tie_bias(bias, source, weight)
            return
        for grid in filter(None, [source, *(each.stored_grid for each in (weight, bias) if each)]):
            grid.movable = False

    def current(self) -> dict[str, Value]:
        """What each of these tensors holds, with the masters as they are now."""
        self.quantization.settle()
        values = {name: self._as_stored(name, grid.scale) for name, grid in self._activations.items() if grid.movable}
        for name, weight in self.quantization.weights.items():
            values |= self._named(name, weight.codes.value, *weight.grid.operands())
        for name, bits in self._packed.items():
            values[name] = packed(values[name], bits).reshape(*self._shapes[name])
        return values

    def for_training(self) -> dict[str, Value]:
        """The same tensors, computed from the masters."""
        live = {name: grid.operands(live=True)[0] for name, grid in self._activations.items() if grid.movable}
        values = {name: ops.reshape(scale, self._shapes[name]) for name, scale in live.items()}
        for name, weight in self.quantization.weights.items():
            grid, (master, scale, zero) = weight.stored_grid, weight.training_operands()
            codes = Quantize(grid.dtype, grid.low, grid.high)(master, scale, zero)
            values |= self._named(name, codes, scale, zero)
        return values

    def _as_stored(self, name: str, array: Array) -> Value:
        return ops.constant(array.reshape(self._shapes[name]))

    def _named(self, name: str, codes: Value, scale: Value, zero: Value) -> dict[str, Value]:
        use, grid = self._uses[name], self.quantization.weights[name].stored_grid
        values = {name: codes.astype(self._types[name])}
        if use.scale and grid.movable:
            values[use.scale] = ops.reshape(scale, self._shapes[use.scale])
            if not grid.is_symmetric:
                values[use.zero] = ops.reshape(zero.astype(self._types[use.zero]), self._shapes[use.zero])
        return values

    def store_fresh(self, model: ModelProto, fresh: Mapping[str, Array], read: Callable[[str], Array]) -> set[str]:
        """Quantise the float tensors that a new head has put into `model`. Returns the names that got new data."""
        arrays: dict[str, Array] = {}
        for name, (codes, grid) in self.quantization.quantize_fresh(fresh).items():
            use = self._uses[name]
            arrays[name] = codes.astype(self._types[name])
            for setting, array in ((use.scale, grid.scale), (use.zero, grid.zero)):
                if setting and (grid.movable or array.size > 1):
                    shape = (-1,) if array.size > 1 else self._shapes[setting]
                    own = self._own_name(model, name, setting)
                    arrays[own] = array.reshape(shape).astype(self._types[setting])
        tensors = local_tensors(model.graph)
        arrays |= _resized_settings(model, fresh, read)
        for name, array in arrays.items():
            if name in tensors:
                tensors[name].CopyFrom(numpy_helper.from_array(array, tensors[name].name))
            else:
                add_tensor(model, model.graph, numpy_helper.from_array(array, name))
        for info in [info for info in model.graph.value_info if info.name in arrays]:
            model.graph.value_info.remove(info)
        return set(arrays)

    def _own_name(self, model: ModelProto, codes: str, setting: str) -> str:
        """The name of a scale or zero point, after parting it from any other tensor that shared it."""
        if self._readers[setting] == 1:
            return setting
        own = f"{codes}_{setting}"
        for node in model.graph.node:
            if codes in node.input:
                at = list(node.input).index(setting, list(node.input).index(codes))
                node.input[at] = own
        return own


def _resized_settings(model: ModelProto, fresh: Mapping[str, Array], read: Callable[[str], Array]) -> dict[str, Array]:
    """Quantisation-aware exporters keep float weights, and round them with a scale for each class.

    Those scales stay while the weights train, so each new class gets the widest of the old ones.
    """
    arrays: dict[str, Array] = {}
    rounded: dict[str, Array] = {}
    stored, readers = local_tensors(model.graph), count_readers(model.graph)
    for node in model.graph.node:
        weights = {"QuantizeLinear": fresh, "DequantizeLinear": rounded}.get(node.op_type, {})
        if _input(node, 0) in weights:
            weight = weights[node.input[0]]
            if weights is fresh:
                rounded[node.output[0]] = weight
            settings = [name for name in node.input[1:] if name]
            if all(name in stored for name in settings) and (scale := read(settings[0])).ndim == 1 and scale.size > 1:
                for at, name in enumerate(settings, 1):
                    node.input[at] = name if readers[name] <= 2 else f"{name}_head"
                    count = weight.shape[int(_attribute(node, "axis", 1))]
                    arrays[node.input[at]] = np.full(count, read(name)[scale.argmax()])
    return arrays
