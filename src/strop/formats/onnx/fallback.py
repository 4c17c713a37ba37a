"""Rare operators, which ONNX's own reference implementation runs as host calls."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TypeProto, checker, defs, helper, numpy_helper, shape_inference

from strop.errors import StropError, UnsupportedError
from strop.formats import limits
from strop.formats.common.dynamic import call_with_free_shapes
from strop.formats.onnx.tensors import dtype_of, type_proto
from strop.graph.core import Value, Values
from strop.graph.host import Host
from strop.graph.types import Array, TensorType


class ReferenceCall:
    """One node, ready to be called on arrays."""

    def __init__(self, node: NodeProto, schema: defs.OpSchema, opsets: Mapping[str, int], label: str) -> None:
        if node.op_type == "SVMClassifier" and any(x.name == "prob_a" and len(x.floats) > 1 for x in node.attribute):
            raise UnsupportedError(
                "onnx.reference and ONNX Runtime disagree on an SVM's probabilities for more than two classes.",
                remedy="Export it with probability=False.",
            )
        self._node, self._schema, self._opsets, self._label = node, schema, dict(opsets), label
        self._inputs, self._outputs = list(filter(None, node.input)), list(filter(None, node.output))
        self._evaluator: Any = None

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        from onnx.reference import ReferenceEvaluator  # it is slow to import

        try:
            if self._evaluator is None:
                ends = ([*map(helper.make_empty_tensor_value_info, names)] for names in (self._inputs, self._outputs))
                self._evaluator = ReferenceEvaluator(helper.make_graph([self._node], "node", *ends), self._opsets)  # type: ignore[arg-type]
            results = self._evaluator.run(None, dict(zip(self._inputs, map(np.array, arrays), strict=True)))
        except Exception as error:  # it reports a bad node with whatever NumPy raises
            raise StropError(f"onnx.reference cannot run node {self._label}: {error}") from error
        return list(results)

    def build(self, *inputs: Value) -> Values:
        name, types = f"onnx.reference {self._node.op_type}", self._infer(inputs)
        if types is None:
            return call_with_free_shapes(name, self, len(self._outputs), *inputs)
        for each in types:
            limits.require_tensor_size(each.shape, each.dtype.itemsize)
        return Host(name, self, types).apply(*inputs)

    def _infer(self, inputs: Sequence[Value]) -> tuple[TensorType, ...] | None:
        """The results' types, if those of the inputs decide them."""
        named = dict(zip(self._inputs, inputs, strict=True))
        types = {name: type_proto(x.type) for name, x in named.items()}
        data = {name: numpy_helper.from_array(x.known) for name, x in named.items() if x.known is not None}
        opsets = [helper.make_opsetid(*each) for each in self._opsets.items()]
        try:
            found = shape_inference.infer_node_outputs(self._schema, self._node, types, data, opset_imports=opsets)
        except (checker.ValidationError, shape_inference.InferenceError, RuntimeError) as error:
            raise StropError(f"It is not a valid node: {error}") from error
        tensors = [found.get(name, TypeProto()).tensor_type for name in self._outputs]
        if not all(each.HasField("shape") and all(n.HasField("dim_value") for n in each.shape.dim) for each in tensors):
            return None
        return tuple(TensorType(dtype_of(x.elem_type), tuple(n.dim_value for n in x.shape.dim)) for x in tensors)
