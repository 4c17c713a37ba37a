"""A model that is written in parts has the bytes that protobuf would give it."""

import numpy as np
import onnx
from text_models import write

import strop

GRAPH = "(float[n, 1100] x) => (float[n, 1000] y) { product = MatMul(x, weight)\n y = Add(product, bias) }"
UNKNOWN = b"\xf8\x07\x01"  # field 127, as a later version of ONNX might add


def test_an_unchanged_model_is_saved_byte_for_byte(tmp_path):
    weight = np.random.default_rng(0).random((1100, 1000), np.float32)
    path = write(tmp_path, GRAPH, weight=weight, bias=weight[0])
    model = onnx.load(path)
    for each in (model, model.graph, model.graph.node[0], model.graph.initializer[0]):
        each.doc_string = "kept"
        each.MergeFromString(UNKNOWN)
    onnx.save(model, path)
    strop.load(path, backends=["reference"]).save(tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == path.read_bytes()
