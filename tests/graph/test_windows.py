"""The NumPy meanings of convolution and pooling, judged by ONNX Runtime."""

import numpy as np
import onnx
import pytest
from cases import CONVOLUTIONS, POOLS, assert_close, generator, normal

from strop.graph import ops
from strop.graph.core import trace
from strop.graph.types import type_of

onnxruntime = pytest.importorskip("onnxruntime")
onnxruntime.disable_telemetry_events()


def ours(function, *arrays):
    return trace(function, map(type_of, arrays)).evaluate(*arrays)


def theirs(operator, window, x, *filters, **attributes):
    arrays = [np.moveaxis(x, -1, 1), *(np.moveaxis(each, (-1, -2), (0, 1)) for each in filters)]
    feed = {f"x{at}": np.ascontiguousarray(array) for at, array in enumerate(arrays)}
    attributes |= {"kernel_shape": window.size, "strides": window.strides, "dilations": window.dilations}
    pads = np.transpose(window.padding).ravel().tolist()
    node = onnx.helper.make_node(operator, list(feed), ["y"], pads=pads, **attributes)
    *inputs, output = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in [*feed, "y"]]
    graph = onnx.helper.make_graph([node], "judge", inputs, [output])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 19)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return [np.moveaxis(session.run(None, feed)[0], 1, -1)]


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_conv_and_its_transpose(name):
    (data, window, groups, outputs), random = CONVOLUTIONS[name], generator(name)
    x, filters = normal(*data)(random), normal(*window.size, data[-1] // groups, outputs)(random)
    (y,) = ours(lambda x, w: ops.conv(x, w, window, groups), x, filters)
    assert_close([y], theirs("Conv", window, x, filters, group=groups))

    axes = zip(data[1:-1], window.size, window.strides, window.dilations, window.padding, strict=True)
    unseen = [(n + sum(pads) - (k - 1) * dilation - 1) % stride for n, k, stride, dilation, pads in axes]
    found = ours(lambda y, w: ops.conv_transpose(y, w, window, data[1:-1], groups), y, filters)
    assert_close(found, theirs("ConvTranspose", window, y, filters, group=groups, output_padding=unseen))


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize(("function", "operator"), [(ops.max_pool, "MaxPool"), (ops.average_pool, "AveragePool")])
def test_pool(name, function, operator):
    data, window = POOLS[name]
    x = normal(*data)(generator(name)) - 2  # mostly negative, so that padding with zeros would show
    assert_close(ours(lambda x: function(x, window), x), theirs(operator, window, x))
