"""Writing a float ONNX model in QDQ form: its own operators, between QuantizeLinear and DequantizeLinear nodes."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper, version_converter

from strop.errors import UnsupportedError
from strop.formats.onnx.external import ExternalData, is_external
from strop.formats.onnx.file import OnnxFile, write_preprocessing
from strop.formats.onnx.protos import (
    all_graphs,
    count_readers,
    domain_of,
    is_op,
    leave_training_mode,
    local_tensors,
    read_model,
    stored_tensors,
)
from strop.formats.onnx.tensors import decode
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
from strop.formats.writing.passes import MOST_BYTES_INSIDE, Names
from strop.graph.core import Graph, Value
from strop.graph.types import Array, TensorType
from strop.system.files import atomic_write

OPSET, IR_VERSION = 13, 7  # the first with a scale for each channel
_VIEWS = ("Identity", "Reshape", "Transpose")
_MOVERS = ("Flatten", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_RESCALERS = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid")


class OnnxQuantizer(Quantizer):
    activations = np.dtype(np.uint8)  # on x86, ONNX Runtime leaves many groups with int8 activations in floats

    def __init__(self, path: Path) -> None:
        self._path, self._external = path, ExternalData(path)
        self._model = _upgraded(read_model(path))
        self._graph = graph = self._model.graph
        for tensor in filter(is_external, stored_tensors(graph).values()):
            tensor.CopyFrom(numpy_helper.from_array(decode(tensor, self._external), tensor.name))
        self._tensors = local_tensors(graph)
        for node in graph.node:
            if is_op(node, *_VIEWS) and all(
                name in self._tensors and 0 not in self._tensors[name].dims for name in node.input
            ):
                self._tensors[node.output[0]] = self._rearranged(node)
        self._names = Names(_all_names(self._model))
        self._fold_normalization()
        self._nodes = list(graph.node)
        self._readers, self._counts = {name: node for node in graph.node for name in node.input}, count_readers(graph)
        self._operations = {node.output[0]: each for node in self._nodes if (each := self._describe(node))}
        self.operations = list(self._operations.values())
        self._written: list[NodeProto] = []
        self._dequantized: dict[object, str] = {}

    def _rearranged(self, node: NodeProto) -> TensorProto:
        """Some exporters reach a weight through a node that only renames or rearranges it."""
        if node.op_type == "Identity":
            return self._tensors[node.input[0]]
        array, *shape = (decode(self._tensors[name], self._external) for name in node.input)
        if shape:
            return numpy_helper.from_array(array.reshape([n or array.shape[at] for at, n in enumerate(shape[0])]))
        return numpy_helper.from_array(array.transpose(_attribute(node, "perm", None)))

    def _floats(self, node: NodeProto, position: int) -> Array | None:
        """The node's input, if that is a stored float32 tensor."""
        tensor = self._tensors.get(node.input[position]) if position < len(node.input) else None
        return decode(tensor, self._external) if tensor and tensor.data_type == TensorProto.FLOAT else None

    def _store(self, name: str, array: Array) -> str:
        self._graph.initializer.append(numpy_helper.from_array(array, self._names.fresh(name)))
        tensor = self._graph.initializer[-1]
        self._tensors[tensor.name] = tensor
        return str(tensor.name)

    def _fold_normalization(self) -> None:
        """Before its BatchNorm, a convolution's channels differ too widely in size to share a grid."""
        counts = count_readers(self._graph)
        convolutions = {node.output[0]: node for node in self._graph.node if is_op(node, "Conv")}
        for norm in [node for node in self._graph.node if is_op(node, "BatchNormalization")]:
            conv = convolutions.get(norm.input[0])
            if conv is None or counts[norm.input[0]] > 1:
                continue
            stored = [self._floats(conv, 1), *(self._floats(norm, at) for at in range(1, 5))]
            stored.append(self._floats(conv, 2) if any(conv.input[2:]) else np.zeros(1, np.float32))
            if len(arrays := [each for each in stored if each is not None]) < len(stored):
                continue
            weights, scale, shift, mean, variance, bias = arrays
            factor = scale / np.sqrt(variance + np.float32(_attribute(norm, "epsilon", 1e-5)))
            folded = {conv.input[1]: (weights.T * factor).T, norm.input[2]: (bias - mean) * factor + shift}
            conv.input[1:] = [self._store(f"{name}_folded", array) for name, array in folded.items()]
            conv.output[0] = norm.output[0]
            self._graph.node.remove(norm)

    def _weights(self, node: NodeProto) -> Iterator[tuple[int, Weights]]:
        """The node's stored weights, by their position among its inputs."""
        axes = {
            "Conv": {1: 0},
            "ConvTranspose": {1: 1},
            "Gemm": {1: 0 if _attribute(node, "transB", 0) else 1},
            "MatMul": {1: -1},
            "Gather": {0: 0},
            **{name: {1: 1, 2: 1} for name in ("LSTM", "GRU", "RNN")},
        }
        for position, axis in axes.get(node.op_type, {}).items() if not domain_of(node.domain) else ():
            if (array := self._floats(node, position)) is not None and array.ndim > 1 and array.size:
                yield position, Weights(node.input[position], array, axis % array.ndim)

    def _describe(self, node: NodeProto) -> Operation | None:
        if is_op(node, "Conv", "Gemm", "MatMul"):
            return self._layer(node)
        if not is_op(node, *_MOVERS, *_RESCALERS) or len(node.output) > 1:
            return None
        if node.op_type in _MOVERS:
            return Operation(Role.MOVER, node.input[:1], node.output[0])
        return Operation(Role.RESCALER, list(node.input), self._activated(node))

    def _layer(self, node: NodeProto) -> Operation | None:
        weights, bias = dict(self._weights(node)).get(1), self._floats(node, 2)
        if weights is None or node.input[0] in self._tensors or (node.op_type != "Conv" and weights.array.ndim > 2):
            return None
        if any(node.input[2:]) and (bias is None or bias.shape != (weights.array.shape[weights.axis],)):
            return None
        if (_attribute(node, "alpha", 1), _attribute(node, "beta", 1)) != (1, 1):
            return None
        # ONNX Runtime would merge a MatMul and the Add of its bias into a Gemm, which it would then run in floats.
        reader = self._readers.get(node.output[0])
        floats = node.op_type == "Gemm" or (node.op_type == "MatMul" and not (reader and is_op(reader, "Add")))
        return Operation(Role.LAYER, node.input[:1], self._activated(node), weights, bias, may_give_floats=floats)

    def _activated(self, node: NodeProto) -> str:
        """The result after any ReLU, so that no codes are spent on what that cuts off."""
        name = node.output[0]
        reader = self._readers.get(name)
        fused = reader and self._counts[name] == 1 and is_op(reader, "Relu", "Clip") and reader.input[0] == name
        return str(reader.output[0] if reader and fused else name)

    def named_values(self, types: Sequence[TensorType]) -> tuple[Graph, Mapping[str, Value]]:
        return OnnxFile(self._path, copy.deepcopy(self._model)).named_values(types)

    def rewrite(self, plan: Plan) -> int:
        results = {operation.result for operation in plan.operations} & plan.grids.keys()
        count = 0
        for node in map(copy.deepcopy, self._nodes):
            operation = self._operations.get(node.output[0]) if node.output else None
            if operation and operation in plan.operations:
                count += operation.role is Role.LAYER
                self._on_integers(node, operation, plan, results)
            else:
                for position, weights in self._weights(node):
                    if is_worth_quantizing(weights.array):
                        node.input[position] = self._constant(weights, weight_grid(weights))
                        count += 1
            self._written.append(node)
            for at, name in enumerate(node.output):
                if name in results:  # the rounded tensor takes over the name, for every reader and for the outputs
                    node.output[at] = self._names.fresh(f"{name}_unrounded")
                    self._round(node.output[at], name, plan.grids[name])
        del self._graph.node[:]
        self._graph.node.extend(self._written)
        self._drop_unread()
        return count

    def _on_integers(self, node: NodeProto, operation: Operation, plan: Plan, results: set[str]) -> None:
        for at, name in enumerate(operation.data):
            if name not in results:  # it comes from floats, and its other readers still get those
                if name not in self._dequantized:
                    self._dequantized[name] = self._names.fresh(f"{name}_rounded")
                    self._round(name, self._dequantized[name], plan.grids[name])
                node.input[at] = self._dequantized[name]
        if operation.weights:
            grid, bias_grid = layer_grids(operation, plan.grids[operation.data[0]])
            node.input[1] = self._constant(operation.weights, grid)
            if operation.bias is not None:
                node.input[2] = self._constant(Weights(node.input[2], operation.bias, 0), bias_grid)

    def _add(self, op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> None:
        label = self._names.fresh(f"{output}_{op_type}")
        self._written.append(helper.make_node(op_type, inputs, [output], label, **attributes))

    def _settings(self, name: str, grid: Grid) -> list[str]:
        scale, zero = (each.ravel() if each.ndim else each for each in (grid.scale, grid.zero.astype(grid.dtype)))
        return [self._store(f"{name}_scale", scale), self._store(f"{name}_zero_point", zero)]

    def _round(self, source: str, target: str, grid: Grid) -> None:
        settings, codes = self._settings(target, grid), self._names.fresh(f"{target}_quantized")
        self._add("QuantizeLinear", [source, *settings], codes)
        self._add("DequantizeLinear", [codes, *settings], target)

    def _constant(self, weights: Weights, grid: Grid) -> str:
        """The name of the weights' real values. A weight that several layers share stays one tensor."""
        name, array, axis = weights
        key = name, axis, grid.scale.tobytes()
        if key not in self._dequantized:
            self._dequantized[key] = self._names.fresh(f"{name}_dequantized")
            inputs = [self._store(f"{name}_quantized", grid.encode(array)), *self._settings(name, grid)]
            self._add("DequantizeLinear", inputs, self._dequantized[key], axis=axis)
        return self._dequantized[key]

    def _drop_unread(self) -> None:
        graph, counts = self._graph, count_readers(self._graph)
        for at, node in reversed(list(enumerate(graph.node))):
            if node.output and node.output[0] in self._tensors and not counts[node.output[0]]:
                counts.subtract(node.input)
                del graph.node[at]
        _keep_read(graph.initializer, counts)
        _keep_read(graph.value_info, counts)

    def save(self, path: Path, preprocessing: str | None) -> None:
        write_preprocessing(self._model, preprocessing)
        large = [tensor for tensor in stored_tensors(self._graph).values() if len(tensor.raw_data) > 1024]
        if sum(len(tensor.raw_data) for tensor in large) > MOST_BYTES_INSIDE:
            self._external.save(self._model, map(_moved_out, large), path)
            return
        with atomic_write(path) as file:
            file.write(self._model.SerializeToString())


def _keep_read(listing: Any, counts: Mapping[str, int]) -> None:
    for at in reversed([at for at, each in enumerate(listing) if not counts[each.name]]):
        del listing[at]


def _moved_out(tensor: TensorProto) -> tuple[TensorProto, bytes]:
    data, tensor.data_location = tensor.raw_data, TensorProto.EXTERNAL
    tensor.ClearField("raw_data")
    return tensor, data


def _attribute(node: NodeProto, name: str, default: float | None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def _all_names(model: ModelProto) -> Iterator[str]:
    for _, graph in all_graphs(model.graph):
        yield from (each.name for group in (graph.input, graph.initializer, graph.node) for each in group)
        yield from (name for node in graph.node for name in node.output)


def _upgraded(model: ModelProto) -> ModelProto:
    leave_training_mode(model)
    opset = next((each.version for each in model.opset_import if not domain_of(each.domain)), OPSET)
    if opset < OPSET:
        try:
            model = version_converter.convert_version(model, OPSET)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise UnsupportedError(
                f"Quantising needs opset {OPSET}, and ONNX cannot raise it from {opset}: {error}",
                remedy="Run `strop convert` on it first.",
            ) from error
    model.ir_version = max(model.ir_version, IR_VERSION)
    # Old files list their weights as inputs too, which keeps a runtime from treating them as constants.
    stored = {tensor.name for tensor in model.graph.initializer}
    for info in [info for info in model.graph.input if info.name in stored]:
        model.graph.input.remove(info)
    return model
