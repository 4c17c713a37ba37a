"""Building small ONNX files, and running them in Strop and in ONNX Runtime."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from strop.formats import open_file
from strop.graph.types import type_of

onnxruntime.disable_telemetry_events()

CORPUS = Path(os.environ.get("STROP_CORPUS", Path(__file__).parents[2] / "shared" / "data"))


def corpus_model(name):
    path = CORPUS / "models" / name
    if not path.exists():
        pytest.skip(f"{name} is not in the corpus; set STROP_CORPUS to the folder that holds models/")
    return path


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


def floats(*numbers):
    return np.array(numbers, np.float32)


def node(op_type, inputs, outputs, **attributes):
    """Names are separated by spaces, and "_" is an input that is left out. The node is named after its output."""
    inputs, outputs = (["" if name == "_" else name for name in names.split()] for names in (inputs, outputs))
    attributes = {
        key: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for key, value in attributes.items()
    }
    return helper.make_node(op_type, inputs, outputs, f"{next(filter(None, outputs))}_node", **attributes)


def _declare(name, spec):
    """`spec` is an example array, a float32 shape, or None for no type at all."""
    if isinstance(spec, np.ndarray):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(spec.dtype), spec.shape)
    if spec is None:
        return helper.make_empty_tensor_value_info(name)
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, spec)


def make_graph(nodes, inputs, outputs, stored=None):
    declared = ([_declare(*each) for each in specs.items()] for specs in (inputs, outputs))
    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in (stored or {}).items()]
    return helper.make_graph(nodes, "test", *declared, initializers)


def make_model(nodes, inputs, outputs, stored=None, opset=17):
    """`inputs` and `outputs` map names to example arrays or shapes; `stored` maps names to initializers."""
    graph = make_graph(nodes, inputs, outputs, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def write(model, folder, name="model.onnx"):
    onnx.save(model, folder / name)
    return folder / name


def run_strop(file, feeds):
    """The outputs of an opened file. Every test of values goes through here."""
    arrays = [feeds[each.name].copy(order="C") for each in file.inputs]
    return file.graph([type_of(each) for each in arrays]).evaluate(*arrays)


def run_onnxruntime(path, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, feeds)


def assert_close(results, expected, tolerance=1e-5):
    """Floats are compared relative to the largest of them, or to 1 where all are smaller."""
    for result, wanted in zip(results, expected, strict=True):
        assert type_of(result) == type_of(wanted)
        if wanted.dtype.kind == "f":
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(result, wanted)


def assert_agrees(path, feeds, tolerance=1e-5):
    """Strop and ONNX Runtime compute the same from the file at `path`."""
    assert_close(run_strop(open_file(path), feeds), run_onnxruntime(path, feeds), tolerance)
