"""Offloading frames to another pipeline, and to a served model."""

import threading

import numpy as np
import pytest
from served_models import W, X, dense, server_for
from streams import PATIENCE, play, tensors

from strop import StropError
from strop.pipeline import Pipeline
from strop.serving import Client, ServingError, Status

ROW = tensors("4:1")


def offloaded(port, frames, more=""):
    client = f"tensor_query_client port=0 dest-host=127.0.0.1 dest-port={port} {more}"
    return play(f"appsrc name=in ! {ROW} ! {client} ! tensor_sink name=out", **{"in": frames})["out"]


def test_a_pipeline_serves_another_in_order(tmp_path):
    (tmp_path / "net.onnx").write_bytes(dense(batch=1))
    server = f"tensor_query_serversrc name=s port=0 http-port=0 ! {ROW} ! tensor_filter model={tmp_path}/net.onnx"
    before, rows = set(threading.enumerate()), [n * X[:1] for n in range(20)]
    with Pipeline(f"{server} ! tensor_query_serversink") as far:
        far.start()
        replies = offloaded(far.node("s")["port"], rows)
        np.testing.assert_allclose([z for _, z in replies], [x @ W for x in rows], rtol=1e-4, atol=1e-5)
        with Client(f"http://127.0.0.1:{far.node('s')['http-port']}") as client:
            np.testing.assert_allclose(client.infer("pipeline", X[:1])["output1"], X[:1] @ W, atol=1e-5)
            far.stop()
            with pytest.raises(ServingError, match="not playing"):
                client.infer("pipeline", X[:1])
    assert not [each.name for each in set(threading.enumerate()) - before if each.name.startswith("strop")]


def test_a_frame_that_the_server_drops_is_answered(tmp_path):
    with Pipeline(f"tensor_query_serversrc name=s port=0 ! {ROW} ! valve drop=true ! tensor_query_serversink") as far:
        far.start()
        assert offloaded(far.node("s")["port"], [X[:1]] * 3, f"timeout={PATIENCE * 1000}") == []
        with Client(f"grpc://127.0.0.1:{far.node('s')['port']}") as client, pytest.raises(ServingError) as caught:
            client.infer("pipeline", X[:1])
        assert caught.value.status is Status.ABORTED


def test_the_client_calls_a_served_model_and_names_one_that_is_missing(tmp_path):
    with server_for(tmp_path) as server:
        np.testing.assert_allclose(offloaded(server.grpc_port, [X[:1]], "model=dense")[0][1], X[:1] @ W, atol=1e-5)
        with pytest.raises(StropError, match=r"tensor_query_client0.*no model 'other'"):
            offloaded(server.grpc_port, [X[:1]], "model=other timeout=500")


@pytest.mark.parametrize(
    ("description", "problem"),
    [
        (
            f"tensor_query_serversrc port=0 ! {ROW} ! tensor_query_serversink id=1",
            "no tensor_query_serversink with id=0",
        ),
        ("tensor_query_serversrc port=0 ! tensor_query_serversink", "Put caps with dimensions"),
        (f"tensor_query_serversrc host=0.0.0.0 ! {ROW} ! tensor_query_serversink", "token"),
        (f"appsrc ! {ROW} ! tensor_query_client connect-type=HYBRID ! fakesink", "expected one of TCP"),
    ],
)
def test_mistakes_are_reported_before_the_start(description, problem, monkeypatch):
    monkeypatch.delenv("STROP_TOKEN", raising=False)
    with pytest.raises(StropError, match=problem):
        Pipeline(description)
