"""GraphServer's calls."""

import json

import grpc
import numpy as np
import pytest
from onnx_models import normal
from samediff_graphs import SAMPLES, flat_graph, needs_samples, op
from served_models import W, X, dense, server_for
from tflite_cases import make

import strop
from strop import ops
from strop.formats.base import ModelFile
from strop.formats.samediff import tables
from strop.formats.samediff.messages import FlatArray, FlatInferenceRequest, FlatVariable
from strop.serving import Client, GraphClient, InferenceRequest, OutputMode, ProfilingMode, ServingError, Status
from strop.serving import FlatConfiguration as Configuration
from strop.serving.graph_client import GraphResult

LOOP_FREE = [path for path in sorted(SAMPLES.glob("*.fb")) if "while" not in path.name and "array" not in path.name]


def layers(graph_id, scale=1):
    ops = [op("h", "mmul", "x w"), op("y", "relu", "h"), op("log", "log", "h"), op("total", "reduce_sum", "y")]
    return flat_graph(ops, {"x": [-1, 4]}, {"w": scale * W}, ["y"], graph_id)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with server_for(
        tmp_path_factory.mktemp("models"), {"dense.onnx": dense(), "7.fb": layers(0)}, allow_changes=True
    ) as running:
        yield running


@pytest.fixture
def client(server):
    with GraphClient(server.grpc_url) as connected:
        yield connected


def ask(client, graph_id=7, given=None, **settings):
    request = InferenceRequest(graph_id, Configuration(**settings) if settings else None)
    for name, x in ({"x": X} if given is None else given).items():
        request.append_variable(name, x)
    return client.infer(request)


def refusal(call, *arguments, **keywords):
    with pytest.raises(ServingError) as caught:
        call(*arguments, **keywords)
    return caught.value.status, str(caught.value)


@pytest.fixture
def samples(tmp_path):
    with server_for(tmp_path, {}, allow_changes=True) as running, GraphClient(running.grpc_url) as connected:
        yield connected


@needs_samples
def test_every_sample_gives_upstreams_value(samples):
    expected, checked = json.loads((SAMPLES / "expected.json").read_text()), 0
    for path in LOOP_FREE:
        assert samples.register_graph(path) == 0
        result = ask(samples, 0, {"input_0": X[:, :2], "input_1": 1.0} if "simpleif" in path.name else {})
        assert set(strop.load(path).outputs.names) < set(result.variables)  # they ask for every variable
        for each in (each for each in expected if each["file"] == path.name):
            y, checked = result.variables[each["output"]], checked + 1
            assert (y.dtype, [*y.shape], [*result.ids[each["output"]]]) == (each["dtype"], each["shape"], each["id"])
            np.testing.assert_allclose(y.ravel(), each["values"], atol=1e-5)
        samples.forget_graph(0)
    assert (len(LOOP_FREE), checked) == (13, 6)


@needs_samples
def test_a_constant_that_decides_a_branch_can_be_overridden(samples):
    samples.register_graph(SAMPLES / "cond_true.fb")
    for flag, side, answer in [(False, "f", [1] * 5), (True, "t", [1, 2, 3, 4, 5]), (False, "f", [1] * 5)]:
        result = ask(samples, 0, {"in_0": flag}, output_mode=OutputMode.VARIABLE_SPACE, timestats=True).variables
        assert result["cond/Merge"].tolist() == answer
        assert [name for name in result if "switch_" in name] == [f"cond/switch_{side}"]
    samples.replace_graph(SAMPLES / "scalar_float32.fb")
    assert "Condition x == y did not hold" in refusal(ask, samples, 0, {"in_0": 2.0})[1]


@pytest.mark.parametrize("package", ["nd4j", "org.nd4j", "sd"])
def test_the_four_calls_under_each_name(server, package):
    with GraphClient(server.grpc_url, service=f"{package}.graph.GraphInferenceServer") as client:
        graph_id = client.replace_graph(layers(-(2**40)))
        assert refusal(client.register_graph, layers(graph_id))[0] is Status.ALREADY_EXISTS
        client.replace_graph(layers(graph_id, 2))
        assert refusal(client.replace_graph, layers(graph_id)[:200])[0] is Status.INVALID_ARGUMENT
        np.testing.assert_allclose(ask(client, graph_id).variables["total"], np.maximum(2 * X @ W, 0).sum(), rtol=1e-5)
        with Client(server.http_url) as other:
            np.testing.assert_allclose(other.infer(str(graph_id), X)["y"], np.maximum(2 * X @ W, 0), atol=1e-5)
        client.forget_graph(graph_id)
        client.forget_graph(graph_id)
        assert refusal(ask, client, graph_id)[0] is Status.NOT_FOUND


def test_a_graph_that_cannot_run_leaves_the_old_one(client):
    broken = flat_graph([op("y", "mmul", "x w")], {"x": [-1, 4]}, {"w": normal(5, 3)}, graph_id=7)
    assert "node y (mmul)" in refusal(client.replace_graph, broken)[1]
    assert list(ask(client).variables) == ["log", "total"]


@pytest.mark.parametrize("key", [("x",), (1,), (1, 0), ("x", 99, 5)])
def test_variables_are_found_by_name_or_by_id(client, key):
    x = X.copy()
    request = InferenceRequest(7).append_variable(*key, x)
    x[...] = 0
    np.testing.assert_allclose(client.infer(request).variables["total"], np.maximum(X @ W, 0).sum(), rtol=1e-5)


def test_big_endian_and_fortran_order(server):
    flat = FlatArray(np.array([2, 2, 4, 1, 2, 8192, 1, 102]), np.frombuffer(X.astype(">f4").tobytes("F"), "u1"), 5, 1)
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        call = channel.unary_unary("/org.nd4j.graph.GraphInferenceServer/InferenceRequest")
        reply = call(tables.write(FlatInferenceRequest(7, [FlatVariable(name="x", ndarray=flat)])))
        np.testing.assert_allclose(
            GraphResult.from_bytes(reply).variables["total"], np.maximum(X @ W, 0).sum(), rtol=1e-5
        )
        for junk in (b"", b"\xff" * 64, reply[:20]):
            with pytest.raises(grpc.RpcError) as caught:
                call(junk)
            assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_output_modes(client):
    found = [sorted(ask(client, output_mode=mode).variables) for mode in OutputMode]
    implicit = ["log", "total"]
    assert found == [implicit, ["y"], [*implicit, "y"], ["h", "log", "total", "w", "x", "y"], implicit]


@pytest.mark.parametrize("model", ["7", "dense"])
def test_an_override_lasts_for_one_request(server, client, model):
    graph_id, mode = server.registry.graph_id(model), OutputMode.EXPLICIT
    for given, answer in [({"w": -W}, X @ -W), ({}, X @ W), ({"h": X[:, :3].astype(float)}, X[:, :3])]:
        y = ask(client, graph_id, {"x": X, **given}, output_mode=mode).variables["y"]
        np.testing.assert_allclose(y, np.maximum(answer, 0), atol=1e-5)
    assert "no variable 'other'" in refusal(ask, client, graph_id, {"x": X, "other": X})[1]
    assert "'w' holds float32" in refusal(ask, client, graph_id, {"x": X, "w": W > 0})[1]
    assert "'x' is missing" in refusal(ask, client, graph_id, {})[1]


def test_a_tflite_model_has_its_weights_and_tensors_by_name(server, client, tmp_path):
    path = make("FULLY_CONNECTED-0", tmp_path / "m.tflite")
    server.registry.register("lite", path)
    model, graph_id = strop.load(path, backends=["reference"]), server.registry.graph_id("lite")
    given, weight = {model.inputs[0].name: normal(*model.inputs[0].shape)}, next(iter(model.weights))
    model.weights[weight] = -model.weights[weight]
    found = ask(client, graph_id, given | {weight: model.weights[weight]}, output_mode=OutputMode.VARIABLE_SPACE)
    assert set(model.weights) < set(found.variables)
    for name, y in model.run(given).items():
        np.testing.assert_allclose(found.variables[name], y, atol=1e-5)


def test_numeric_checks_name_the_first_variable(client):
    assert ask(client, profiling_mode=ProfilingMode.INF_PANIC).variables.keys() == {"log", "total"}
    failed = refusal(ask, client, profiling_mode=ProfilingMode.NAN_PANIC, output_mode=OutputMode.EXPLICIT)
    assert failed == (Status.INTERNAL, "'log' is the first variable that holds NaN.")
    assert "'log' is the first variable that holds an inf" in refusal(ask, client, 7, {"x": 0 * X}, profiling_mode=3)[1]


def test_timings_come_when_asked_for(client):
    timings = ask(client, timestats=True).timings
    assert timings and set(timings) <= {"h", "y", "log", "total"} and sum(timings.values()) > 0
    assert not ask(client).timings


def test_any_format_offers_its_inputs_weights_and_outputs_by_name(server):
    given = {"x": ops.constant(X), "w": ops.constant(-W)}
    values = ModelFile.values_by_name(server.registry.get("dense").file, given)
    assert list(values) == ["x", "w", "y", "z"]
    np.testing.assert_allclose(values["z"].known, X @ -W, atol=1e-5)
