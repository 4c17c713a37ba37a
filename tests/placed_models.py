"""What the tests of backends and placement share."""

import pytest
from onnx_models import make_model, node, normal

from strop.backends import report


def usable(name):
    if problem := report(name).problem:
        pytest.skip(problem)
    return name


def branching_model():
    """A stem that feeds three branches, which are joined. Each node is named as its result is, with "_node"."""
    nodes = [
        node("Conv", "x w0", "stem", pads=[1] * 4),
        node("Conv", "stem w1", "left", pads=[1] * 4),
        node("Relu", "left", "bend"),
        node("Conv", "bend w2", "far"),
        node("Conv", "stem w3", "right"),
        node("MaxPool", "stem", "pool", kernel_shape=[3, 3], pads=[1] * 4),
        node("Sum", "far right pool", "join"),
        node("Conv", "join w4", "head"),
        node("GlobalAveragePool", "head", "mean"),
        node("Flatten", "mean", "y"),
    ]
    shapes = [(4, 3, 3, 3), (4, 4, 3, 3), (4, 4, 1, 1), (4, 4, 1, 1), (5, 4, 1, 1)]
    weights = {f"w{at}": normal(*shape, seed=at) / 3 for at, shape in enumerate(shapes)}
    return make_model(nodes, {"x": (1, 3, 6, 6)}, {"y": (1, 5)}, weights)
