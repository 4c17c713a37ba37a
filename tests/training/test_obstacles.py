"""Nodes without a gradient matter only in the trained part, and are all named before anything changes."""

import re

import numpy as np
import pytest
from onnx_models import make_model, node, normal, write

import strop
from strop.graph import ops
from strop.graph.core import trace
from strop.graph.gradient import MissingGradient, value_and_gradients
from strop.graph.host import Host
from strop.graph.types import type_of

DATA = normal(8, 4), np.arange(8) % 4


def chain(folder, *steps):
    """Dense layers, with a node that only onnx.reference runs for each "host"."""
    nodes, stored, names = [], {}, ["x", *(f"t{at}" for at in range(len(steps) - 1)), "y"]
    for step, source, result in zip(steps, names, names[1:], strict=False):
        if step == "host":
            nodes.append(node("Binarizer", source, result, domain="ai.onnx.ml"))
        else:
            nodes.append(node("MatMul", f"{source} {step}", result))
            stored[step] = normal(4, 4, seed=len(stored)) * 9
    model = make_model(nodes, {"x": [1, 4]}, {"y": [1, 4]}, stored)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return strop.load(write(model, folder), backends=["reference"])


@pytest.mark.parametrize(("tail", "advice"), [(["w3"], "head"), (["w3", "w4"], "last:2")])
def test_one_error_names_them_all_and_its_advice_works(tmp_path, tail, advice):
    model = chain(tmp_path, "host", "w1", "host", "w2", "host", *tail)
    before = dict(model.weights)
    with pytest.raises(strop.StropError, match=f"train='{advice}'") as error:
        strop.Trainer(model).fit(DATA)
    assert re.findall(r"t\d_node", str(error.value)) == ["t2_node", "t4_node"]
    assert all(np.array_equal(model.weights[name], before[name]) for name in before)
    strop.Trainer(model, train=advice).step(*DATA)
    assert [name for name in before if not np.array_equal(model.weights[name], before[name])] == tail


def test_with_no_way_round_it_says_so(tmp_path):
    with pytest.raises(strop.StropError, match=r"y_node.*can be run but not trained"):
        strop.Trainer(chain(tmp_path, "w1", "host")).step(*DATA)


def test_a_loop_that_the_loss_does_not_read_is_no_obstacle():
    def both(x):
        def step(carried, _):
            return ops.Results([Host("twice", lambda y: [2 * y], (x.type,))(carried[0])])

        return ops.sum(x * x), ops.scan(step, [x], [], 3).carried[0]

    def gradient(x, reads_loop):
        loss, looped = both(x)
        return value_and_gradients(loss + ops.sum(looped) if reads_loop else loss, [x], looped)[1]

    x = normal(3)
    np.testing.assert_allclose(trace(lambda x: gradient(x, False), [type_of(x)]).evaluate(x)[0], 2 * x)
    with pytest.raises(MissingGradient, match="the host call twice has no gradient"):
        trace(lambda x: gradient(x, True), [type_of(x)])
