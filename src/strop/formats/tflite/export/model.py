"""From a graph to the schema's tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from strop.formats.tflite.archive import Archive
from strop.formats.tflite.container import write_model
from strop.formats.tflite.export.operators import TFLITE
from strop.formats.tflite.schema import Table, generated
from strop.formats.writing.calls import Call
from strop.formats.writing.passes import MOST_BYTES_INSIDE, Names, prepare, unwritable
from strop.formats.writing.weights import Storage, Stored
from strop.graph.control import Cond, While
from strop.graph.core import Constant, Graph, Node, Value
from strop.graph.types import INT32, Array, TensorType
from strop.system.files import atomic_write

# The operators whose table of options is not called after them.
_OPTIONS = {
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "BATCH_MATMUL": "BatchMatMul",
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D"], "Pool2D"),
    **dict.fromkeys(["MEAN", "SUM", *(f"REDUCE_{each}" for each in ("PROD", "MAX", "MIN", "ANY", "ALL"))], "Reducer"),
}
# Version 1 of the one cannot dilate, and LiteRT has no version 1 of the other.
_VERSIONS = {"DEPTHWISE_CONV_2D": 2, "BROADCAST_TO": 2}
_LAST_OLD_CODE = 127


def save_graph(
    graph: Graph, path: Path, inputs: Sequence[str], outputs: Sequence[str], archive: Archive | None = None
) -> None:
    """Write the graph, with these names for its inputs and outputs, and the variables as they are now."""
    writer = _Writer(Names([*inputs, *outputs]))
    main = writer.model.subgraphs[writer.subgraph(graph, inputs, outputs)]
    ends = {
        role: [_table("TensorMap", name=name, tensorIndex=at) for name, at in zip(names, indices, strict=True)]
        for role, names, indices in (("inputs", inputs, main.inputs), ("outputs", outputs, main.outputs))
    }
    writer.model.signatureDefs = [_table("SignatureDef", signatureKey="serving_default", **ends)]
    if sum(raw.size for raw in writer.data.values()) > MOST_BYTES_INSIDE:
        for at in writer.data:
            writer.model.buffers[at].offset = 2  # anything past 1 puts it after the flatbuffer
    with atomic_write(path) as file:
        write_model(file, writer.model, writer.data, b"TFL3")
        if archive:
            archive.append_to(file)


def _table(kind: str, /, **fields: Any) -> Table:
    table = generated(f"{kind}T")()
    vars(table).update(fields)
    return table


class _Writer:
    def __init__(self, names: Names) -> None:
        self.model = _table(
            "Model", version=3, description="Strop", operatorCodes=[], subgraphs=[], buffers=[_table("Buffer")]
        )
        self.data: dict[int, Array] = {}
        self._names = names
        self._storage = Storage()
        self._codes: dict[str, int] = {}
        self._buffers: dict[Value, int] = {}

    def subgraph(self, graph: Graph, inputs: Sequence[str] = (), outputs: Sequence[str] = (), passed: int = 0) -> int:
        """Add a subgraph and return its index. It hands its last `passed` inputs on, after its own outputs."""
        graph, index = prepare(graph, TFLITE, self._storage), len(self.model.subgraphs)
        table = _table("SubGraph", name=self._names.fresh("graph" if index else "main"), tensors=[], operators=[])
        self.model.subgraphs.append(table)
        inputs = inputs or [self._names.fresh("given") for _ in graph.inputs]
        outputs = outputs or [self._names.fresh("result") for _ in graph.outputs]
        wanted = dict(zip(graph.outputs[::-1], outputs[::-1], strict=True))
        places = {x: self._tensor(table, name, x.type) for x, name in zip(graph.inputs, inputs, strict=True)}
        table.inputs = list(places.values())
        for node in graph.nodes:
            if isinstance(node.primitive, Stored | Constant):
                places[node.outputs[0]] = self._stored(table, node.outputs[0], node.primitive)
                continue
            if not all(y.dtype.name.upper() in vars(generated("TensorType")) for y in node.outputs):
                raise unwritable(node, TFLITE.name, "it has no such element type")
            for y in node.outputs:
                places[y] = self._tensor(table, wanted.get(y) or self._names.fresh(str(node)), y.type)
            self._node(table, node, [places[x] for x in node.inputs], [places[y] for y in node.outputs])
        table.outputs = [
            places[y] if table.tensors[places[y]].name == name else self._copy(table, places[y], name, y.type)
            for y, name in zip(graph.outputs, outputs, strict=True)
        ]
        table.outputs += table.inputs[len(table.inputs) - passed :]
        return index

    def _node(self, table: Table, node: Node, inputs: list[int], outputs: list[int]) -> None:
        match node.primitive:
            case Call(operator, _, options):
                self._operator(table, operator, inputs, outputs, options)
            case Cond(then, otherwise):
                branches = {"thenSubgraphIndex": self.subgraph(then), "elseSubgraphIndex": self.subgraph(otherwise)}
                self._operator(table, "IF", inputs, outputs, branches)
            case While(body, carried):  # TFLite's loop carries all that its body reads
                unused = [self._tensor(table, self._names.fresh("shared"), x.type) for x in node.inputs[carried:]]
                parts = {
                    "condSubgraphIndex": self.subgraph(Graph(body.inputs, body.inputs[:1])),
                    "bodySubgraphIndex": self.subgraph(body, passed=len(unused)),
                }
                self._operator(table, "WHILE", inputs, outputs + unused, parts)

    def _operator(
        self, table: Table, name: str, inputs: list[int], outputs: list[int], options: Mapping[str, Any]
    ) -> None:
        if name not in self._codes:
            self._codes[name], number = len(self._codes), getattr(generated("BuiltinOperator"), name)
            code = {"builtinCode": number, "deprecatedBuiltinCode": min(number, _LAST_OLD_CODE)}
            self.model.operatorCodes.append(_table("OperatorCode", version=_VERSIONS.get(name, 1), **code))
        operator = _table("Operator", opcodeIndex=self._codes[name], inputs=inputs, outputs=outputs)
        if options:
            kind = f"{_OPTIONS.get(name, name.title().replace('_', ''))}Options"
            operator.builtinOptionsType = getattr(generated("BuiltinOptions"), kind)
            operator.builtinOptions = _table(kind, **options)
        table.operators.append(operator)

    def _tensor(self, table: Table, name: str, type: TensorType, buffer: int = 0) -> int:
        kind = getattr(generated("TensorType"), type.dtype.name.upper())
        table.tensors.append(
            _table("Tensor", name=name, type=kind, shape=list(type.shape), hasRank=True, buffer=buffer)
        )
        return len(table.tensors) - 1

    def _buffer(self, array: Array) -> int:
        self.data[len(self.model.buffers)] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self.model.buffers.append(_table("Buffer"))
        return len(self.model.buffers) - 1

    def _stored(self, table: Table, value: Value, source: Stored | Constant) -> int:
        if value not in self._buffers:
            self._buffers[value] = self._buffer(source.array)
        name = self._names.fresh(source.name if isinstance(source, Stored) else "constant")
        return self._tensor(table, name, value.type, self._buffers[value])

    def _copy(self, table: Table, source: int, name: str, type: TensorType) -> int:
        """An output must be a tensor of its own, which an operator writes."""
        lengths = TensorType(INT32, (len(type.shape),))
        shape = self._tensor(table, self._names.fresh("constant"), lengths, self._buffer(np.array(type.shape, INT32)))
        result = self._tensor(table, name, type)
        self._operator(table, "RESHAPE", [source, shape], [result], {})
        return result
