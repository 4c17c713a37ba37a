"""From a graph to a model's protobuf."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from strop.errors import StropError
from strop.formats.onnx.export.operators import ABSENT, ONNX
from strop.formats.onnx.export.scalars import type_code
from strop.formats.onnx.external import ExternalData
from strop.formats.writing.calls import Call
from strop.formats.writing.passes import MOST_BYTES_INSIDE, Names, prepare
from strop.formats.writing.weights import Storage, Stored
from strop.graph.control import FLAG, Cond, While
from strop.graph.core import Constant, Graph, Input, Node, Value
from strop.graph.scan import Scan
from strop.graph.types import INT64, Array, DType, TensorType
from strop.system.files import atomic_write

OPSET = 21
_LATER_OPERATORS = {"BitCast": 26}
# Smaller tensors always stay in the model, because shape inference reads them.
_LEAST_BYTES_OUTSIDE = 1024


@dataclass
class Draft:
    """A model without its initializers, and the arrays that will become them."""

    model: ModelProto
    tensors: dict[str, Array]

    @property
    def fits(self) -> bool:
        return sum(array.nbytes for array in self.tensors.values()) <= MOST_BYTES_INSIDE

    def to_model(self) -> ModelProto:
        if not self.fits:
            raise StropError("The model's weights do not fit in one ONNX message.", remedy="Save it to a file.")
        return self._filled()[0]

    def save(self, path: Path) -> None:
        """Past 2 GB the weights go to a data file beside the model."""
        model, outside = self._filled()
        if outside:
            ExternalData(path).save(model, ((tensor, x.tobytes()) for tensor, x in outside), path)
        else:
            with atomic_write(path) as file:
                file.write(model.SerializeToString())

    def _filled(self) -> tuple[ModelProto, list[tuple[TensorProto, Array]]]:
        model, outside, fits = ModelProto(), [], self.fits
        model.CopyFrom(self.model)
        for name, array in self.tensors.items():
            tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=type_code(array.dtype))
            if fits or array.nbytes < _LEAST_BYTES_OUTSIDE:
                tensor.raw_data = array.tobytes()
            else:
                tensor.data_location = TensorProto.EXTERNAL
                outside.append((tensor, array))
        return model, outside


def to_model(
    graph: Graph,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    variables: Literal["initializers", "inputs"] = "initializers",
) -> ModelProto:
    """The graph as a model with these names for its inputs and outputs, which are otherwise numbered.

    As `"inputs"`, the variables follow the graph's own inputs in the order of `graph.variables`, each in its own
    layout. To feed only some, list their values among the graph's inputs.
    """
    if variables == "inputs":
        names = [*(inputs or _numbered("input", graph.inputs))]
        names += map(Names([*names, *outputs]).fresh, (each.name for each in graph.variables))
        graph, inputs = Graph([*graph.inputs, *(each.value for each in graph.variables)], graph.outputs), names
    return draft(graph, inputs, outputs).to_model()


def draft(graph: Graph, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Draft:
    inputs, outputs = inputs or _numbered("input", graph.inputs), outputs or _numbered("output", graph.outputs)
    writer = _Writer(Names([*inputs, *outputs]))
    main = helper.make_graph(
        writer.nodes(graph, inputs, outputs),
        "main",
        [_info(name, x.dtype, x.shape) for name, x in zip(inputs, graph.inputs, strict=True)],
        [_info(name, y.dtype, y.shape) for name, y in zip(outputs, graph.outputs, strict=True)],
    )
    opsets = [helper.make_opsetid("", writer.opset)]
    model = helper.make_model_gen_version(
        main, opset_imports=opsets, producer_name="strop", producer_version=version("strop")
    )
    return Draft(model, {name: array for name, array in writer.tensors.items() if name in writer.read})


def _numbered(stem: str, values: Sequence[Value]) -> list[str]:
    return [f"{stem}_{at}" for at in range(len(values))]


def _info(name: str, dtype: DType, shape: Sequence[int | None]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, type_code(dtype), shape)


class _Writer:
    """Names are unique over the whole model, and all tensors lie in the main graph, where bodies can see them."""

    def __init__(self, names: Names) -> None:
        self.tensors: dict[str, Array] = {}
        self.read: set[str] = set()
        self.opset = OPSET
        self._name = names.fresh
        self._storage = Storage()
        self._tensor_names = {ABSENT: ""}

    def nodes(self, graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> list[NodeProto]:
        graph = prepare(graph, ONNX, self._storage)
        names = dict(zip(graph.inputs, inputs, strict=True))
        wanted = dict(zip(graph.outputs[::-1], outputs[::-1], strict=True))
        protos = []
        for node in graph.nodes:
            if isinstance(node.primitive, Stored | Constant):
                names[node.outputs[0]] = self._tensor(node.outputs[0], node.primitive)
                continue
            operator, operands, attributes = self._operator(node, [names[x] for x in node.inputs])
            self.opset = max(self.opset, _LATER_OPERATORS.get(operator, OPSET))
            names |= {y: wanted.get(y) or self._name(operator.lower()) for y in node.outputs}
            label = self._name(node.origin or operator)
            protos.append(helper.make_node(operator, operands, [names[y] for y in node.outputs], label, **attributes))
        for y, name in zip(graph.outputs, outputs, strict=True):
            if names[y] != name:
                protos.append(helper.make_node("Identity", [names[y]], [name], self._name("Identity")))
        self.read.update(name for proto in protos for name in proto.input)
        return protos

    def _tensor(self, value: Value, source: Stored | Constant) -> str:
        if value not in self._tensor_names:
            name = self._tensor_names[value] = self._name(source.name if isinstance(source, Stored) else "constant")
            self.tensors[name] = source.array
        return self._tensor_names[value]

    def _copy(self, name: str, wanted: str) -> str:
        if name not in self.tensors:
            return name
        own = self._name(wanted)
        self.tensors[own] = self.tensors[name]
        return own

    def _operator(self, node: Node, operands: list[str]) -> tuple[str, list[str], Mapping[str, Any]]:
        match node.primitive:
            case Call("DequantizeLinear" as operator, _, options) if operands[0] in self.tensors:
                # A weight's own scale is free to follow it in training, and ONNX Runtime rewrites its zero point.
                return operator, [operands[0], *map(self._copy, operands[1:], ("scale", "zero_point"))], options
            case Call(operator, _, options):
                return operator, operands, options
            case Cond(then, otherwise):
                branches = {"then_branch": then, "else_branch": otherwise}
                return "If", operands[:1], {key: self._body(each, operands[1:]) for key, each in branches.items()}
            case While(body, carried):
                counted = [Input(TensorType(INT64, ()))(), Input(FLAG)(), *body.inputs]
                step = self._body(Graph(counted, [body.outputs[0], *body.outputs]), operands[carried:])
                return "Loop", ["", operands[0], *operands[:carried]], {"body": step}
        scan = node.primitive
        assert isinstance(scan, Scan)
        own = scan.carried + scan.sliced
        attributes = {"body": self._body(scan.body, operands[own:]), "num_scan_inputs": scan.sliced}
        counts = {"scan_input_directions": scan.sliced, "scan_output_directions": scan.stacked}
        return "Scan", operands[:own], attributes | {key: [1] * n for key, n in counts.items() if n and scan.reverse}

    def _body(self, graph: Graph, outer: Sequence[str]) -> GraphProto:
        """Its last inputs are the `outer` tensors. Lengths are left open, since they may follow a free axis."""
        own = graph.inputs[: len(graph.inputs) - len(outer)]
        inputs, outputs = [self._name("given") for _ in own], [self._name("result") for _ in graph.outputs]
        takes, gives = (
            [_info(name, x.dtype, [None] * x.ndim) for name, x in zip(names, values, strict=True)]
            for names, values in ((inputs, own), (outputs, graph.outputs))
        )
        return helper.make_graph(self.nodes(graph, [*inputs, *outer], outputs), self._name("body"), takes, gives)
