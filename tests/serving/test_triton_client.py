"""The stock tritonclient, unchanged and in the same process."""

import queue

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from served_models import W, X, dense, identity, server_for
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from strop.serving.protos import MESSAGES

TYPES = ["bool", "uint8", "uint64", "int8", "int16", "int64", "float16", "float64"]
EXAMPLES = {name: np.array([[0, 1, 100]]).astype(name) for name in TYPES} | {
    "text": np.array([["é", "", "a b"]], object)
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {f"{name}.onnx": identity(x) for name, x in EXAMPLES.items()}
    files |= {"dense.onnx": dense(batch=1), "bf16.onnx": identity(np.zeros((1, 3), ml_dtypes.bfloat16))}
    with server_for(tmp_path_factory.mktemp("models"), files, allow_changes=True) as running:
        yield running


@pytest.fixture(params=["http", "grpc"])
def triton(request, server):
    module = getattr(tritonclient, request.param)
    with module.InferenceServerClient(f"127.0.0.1:{getattr(server, f'{request.param}_port')}") as client:
        client.module, client.as_json = module, {"as_json": True} if request.param == "grpc" else {}
        yield client


def given(module, x, **options):
    return [module.InferInput("x", x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, **options)]


def test_health_and_descriptions(triton):
    assert triton.is_server_live() and triton.is_server_ready() and triton.is_model_ready("dense")
    assert not triton.is_model_ready("other") and not triton.is_model_ready("dense", "7")
    assert "binary_tensor_data" in triton.get_server_metadata(**triton.as_json)["extensions"]
    (x,) = triton.get_model_metadata("dense", **triton.as_json)["inputs"]
    assert (x["name"], x["datatype"], list(map(int, x["shape"]))) == ("x", "FP32", [-1, 4])
    config = triton.get_model_config("dense", **triton.as_json)
    config = config.get("config", config)
    assert config["max_batch_size"] > 1000
    assert [(y["name"], y["data_type"], int(*y["dims"])) for y in config["output"]] == [
        (n, "TYPE_FP32", 3) for n in "yz"
    ]


def test_inference_and_its_statistics(triton):
    def count():
        return int(
            triton.get_inference_statistics("dense", **triton.as_json)["model_stats"][0].get("inference_count", 0)
        )

    before, result = count(), triton.infer("dense", given(triton.module, X), request_id="r1", priority=1, timeout=10**6)
    np.testing.assert_allclose(result.as_numpy("y"), np.maximum(X @ W, 0), atol=1e-5)
    np.testing.assert_allclose(result.as_numpy("z"), X @ W, atol=1e-5)
    assert result.get_response(**triton.as_json)["id"] == "r1"
    assert count() == before + 2


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_datatype_comes_back(triton, name):
    x = EXAMPLES[name]
    y = triton.infer(name, given(triton.module, x)).as_numpy("y")
    assert y.dtype == x.dtype and y.tolist() == (np.char.encode(x.astype(str)) if name == "text" else x).tolist()
    if triton.module is tritonclient.http:
        outputs = [tritonclient.http.InferRequestedOutput("y", binary_data=False)]
        result = triton.infer(name, given(triton.module, x, binary_data=False), outputs=outputs)
        assert result.get_output("y")["data"] == x.ravel().tolist()


def test_bfloat16(triton):
    x = np.array([[1.5, -2, 256]], ml_dtypes.bfloat16)
    inputs = [triton.module.InferInput("x", x.shape, "BF16").set_data_from_numpy(x)]
    assert triton.infer("bf16", inputs).as_numpy("y").tolist() == x.tolist()


def test_classification(triton):
    outputs = [triton.module.InferRequestedOutput("z", class_count=2)]
    result = triton.infer("dense", given(triton.module, X), outputs=outputs)
    assert result.as_numpy("y") is None
    for texts, scores in zip(result.as_numpy("z"), X @ W, strict=True):
        for text, at in zip(texts, np.argsort(-scores)[:2], strict=True):
            score, index, label = text.decode().split(":")
            assert (float(score), int(index), label) == (
                pytest.approx(scores[at], abs=1e-5),
                at,
                ["ant", "bee", "cat"][at],
            )


@pytest.mark.parametrize("method", ["gzip", "deflate"])
def test_compression(triton, method):
    ways = ["request_", "response_"] if triton.module is tritonclient.http else [""]
    result = triton.infer("dense", given(triton.module, X), **{f"{way}compression_algorithm": method for way in ways})
    np.testing.assert_allclose(result.as_numpy("z"), X @ W, atol=1e-5)


def test_errors_name_their_cause(triton):
    with pytest.raises(InferenceServerException, match=r"(404|NOT_FOUND).*no model 'other'"):
        triton.infer("other", given(triton.module, X))
    with pytest.raises(InferenceServerException, match=r"(400|INVALID_ARGUMENT).*'x' has the shape \[2, 3\]"):
        triton.infer("dense", given(triton.module, X[:, :3]))


def test_the_repository_calls(triton):
    def states():
        index = triton.get_model_repository_index(**triton.as_json)
        return {each["name"]: each["state"] for each in (index["models"] if triton.as_json else index)}

    triton.unload_model("dense")
    assert states()["dense"] == "UNAVAILABLE" and not triton.is_model_ready("dense")
    triton.load_model("dense")
    triton.load_model("sent", config="{}", files={"file:1/model.onnx": dense(2)})
    assert states()["dense"] == states()["sent"] == "READY"
    np.testing.assert_allclose(triton.infer("sent", given(triton.module, X)).as_numpy("z"), 2 * X @ W, atol=1e-5)


def test_a_stream_keeps_its_order_and_outlives_an_error(server):
    answers = queue.Queue()
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
        client.start_stream(lambda result, error: answers.put(error or result.get_response().id))
        for number, name in enumerate(["dense", "other", "dense"]):
            client.async_stream_infer(name, given(tritonclient.grpc, X), request_id=str(number))
        first, failed, third = (answers.get(timeout=60) for _ in range(3))
    assert (first, third) == ("0", "2") and "no model 'other'" in str(failed)


def test_our_messages_match_tritons_field_for_field():
    def compare(ours, theirs):
        for field in ours.fields:
            if field.name != "properties":  # the open specification has it, and Triton does not
                other = theirs.fields_by_name[field.name]
                assert (field.number, field.type, field.is_repeated) == (other.number, other.type, other.is_repeated)
                if field.message_type:
                    compare(field.message_type, other.message_type)
                for value in field.enum_type.values if field.enum_type else ():
                    assert other.enum_type.values_by_name[value.name].number == value.number

    for name, message in MESSAGES.items():
        if name.endswith(("Request", "Response")):
            compare(message.DESCRIPTOR, getattr(service_pb2, name).DESCRIPTOR)
