"""A text encoder has no head to replace, so it is given one: the mean over its tokens, then a dense layer."""

import math

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from strop.formats.onnx.protos import stored_tensors

# The names in Hugging Face's exports. A shape alone would not tell an encoder from a classifier of tokens.
_STATES, _MASK = ("last_hidden_state", "token_embeddings"), "attention_mask"
_SCORES = "logits"


def is_bare_encoder(model: ModelProto) -> bool:
    graph = model.graph
    taken = {*stored_tensors(graph), *(name for node in graph.node for name in node.output)}
    return (
        graph.output[0].name in _STATES
        and graph.output[0].type.tensor_type.elem_type == TensorProto.FLOAT
        and any(each.name == _MASK for each in graph.input)
        and _SCORES not in taken
    )


def add_head(model: ModelProto, width: int, classes: int) -> None:
    """Its scores become the only output. These operators mean the same in every opset from 7 on."""
    graph, node = model.graph, helper.make_node
    weight = np.random.default_rng(0).uniform(-1, 1, (width, classes)) / math.sqrt(width)
    graph.initializer.extend(
        [
            numpy_helper.from_array(np.array([0, 1, -1], np.int64), "head/as_row"),
            numpy_helper.from_array(weight.astype(np.float32), "head/weight"),
            numpy_helper.from_array(np.zeros(classes, np.float32), "head/bias"),
        ]
    )
    graph.node.extend(
        [
            node("Cast", [_MASK], ["head/mask"], to=TensorProto.FLOAT),
            node("Reshape", ["head/mask", "head/as_row"], ["head/row"]),
            node("Transpose", ["head/row"], ["head/column"], perm=[0, 2, 1]),
            node("MatMul", ["head/row", "head/column"], ["head/tokens"]),
            node("MatMul", ["head/row", graph.output[0].name], ["head/sum"]),
            node("Div", ["head/sum", "head/tokens"], ["head/mean"]),
            node("Flatten", ["head/mean"], ["head/pooled"]),
            node("Gemm", ["head/pooled", "head/weight", "head/bias"], [_SCORES], name="head"),
        ]
    )
    batch = [each.dim_param or each.dim_value or None for each in graph.output[0].type.tensor_type.shape.dim[:1]]
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(_SCORES, TensorProto.FLOAT, [*(batch or [None]), classes]))
