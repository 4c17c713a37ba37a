"""Small models, and servers for them on free loopback ports."""

import time

import numpy as np
from onnx_models import make_model, node, normal

from strop.serving import Server

W, X = normal(4, 3), normal(2, 4)


def dense(scale=1.0, batch="n"):
    """y = relu(x @ w) and z = x @ w."""
    nodes = [node("MatMul", "x w", "h"), node("Relu", "h", "y"), node("Identity", "h", "z")]
    outputs = {"y": [batch, 3], "z": [batch, 3]}
    model = make_model(nodes, {"x": [batch, 4]}, outputs, {"w": np.float32(scale) * W})
    model.metadata_props.add(key="labels", value='["ant", "bee", "cat"]')
    return model.SerializeToString()


def identity(example):
    return make_model([node("Identity", "x", "y")], {"x": example}, {"y": example}).SerializeToString()


def server_for(folder, files=None, **settings):
    for name, contents in ({"dense.onnx": dense()} if files is None else files).items():
        (folder / name).write_bytes(contents)
    return Server(folder, **{"http_port": 0, "grpc_port": 0, "threads": 1, **settings})


def eventually(condition):
    """The limit is only there so that a fault ends the test."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
