"""What a server refuses, and how it stops."""

import asyncio
import gzip
import http.client
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing

import grpc
import numpy as np
import pytest
from served_models import W, X, dense, eventually, server_for

from strop import StropError, TensorsInfo
from strop.serving import Client, GraphClient, InferenceRequest, Limits, Server, ServingError, Status
from strop.serving.protos import MESSAGES, SERVICE
from strop.serving.served import Delegate

TOKEN, LIMIT, INFER = "a-token-for-these-tests", 100_000, "/v2/models/dense/infer"
GOOD = {"name": "x", "datatype": "FP32", "shape": [2, 4], "data": X.tolist()}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with server_for(tmp_path_factory.mktemp("models"), limits=Limits(body_bytes=LIMIT)) as running:
        yield running


def send(server, path, body=None, headers=None):
    with closing(http.client.HTTPConnection("127.0.0.1", server.http_port, timeout=60)) as connection:
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()


def with_input(**changes):
    return {"inputs": [GOOD | changes]}


MALFORMED = [
    (b"{", {}, "not JSON"),
    (b"[" * 50_000, {}, "not JSON"),
    (b"[]", {}, "JSON object"),
    ({"inputs": 1}, {}, "'inputs' must be a list"),
    ({"inputs": [1]}, {}, "JSON object"),
    ({"inputs": []}, {}, "Expected the inputs"),
    ({"inputs": [GOOD, GOOD]}, {}, "twice"),
    (with_input(name="q"), {}, "Expected the inputs"),
    (with_input(datatype="FLOAT"), {}, "Choose one of"),
    (with_input(datatype=[]), {}, "Choose one of"),
    (with_input(datatype="BYTES", data=["a"] * 8), {}, "real numbers"),
    (with_input(datatype="INT8", data=[300] * 8), {}, "cannot hold 300"),
    (with_input(shape=[2, 4.0]), {}, "whole numbers"),
    (with_input(shape=[-2, -4]), {}, "negative"),
    (with_input(shape=[0, 2**40], data=[]), {}, "limit"),
    (with_input(shape=[0, 4], data=[]), {}, "no samples"),
    (with_input(shape=[3, 4]), {}, "holds 12 elements, not 8"),
    (with_input(shape=[8]), {}, "the model takes"),
    (with_input(data=["1"] * 8), {}, "not all FP32"),
    (with_input(data=[None] * 8), {}, "not all FP32"),
    (with_input(parameters={"binary_data_size": 32}), {}, "takes 32 bytes, but has 0"),
    (with_input() | {"outputs": [{"name": "q"}]}, {}, "The outputs are"),
    (with_input() | {"outputs": [{"name": "y", "parameters": {"classification": "2"}}]}, {}, "classification"),
    (with_input(), {"Inference-Header-Content-Length": "9999"}, "but the body has"),
    (with_input(), {"Inference-Header-Content-Length": "-1"}, "number of bytes"),
    (with_input(), {"Content-Encoding": "gzip"}, "not valid gzip"),
    (gzip.compress(b"{}")[:-4], {"Content-Encoding": "gzip"}, "cut short"),
]


def test_malformed_requests_get_clear_errors_and_the_server_carries_on(server):
    for body, headers, cause in MALFORMED:
        status, reply = send(server, INFER, body, headers)
        assert (status, cause in json.loads(reply)["error"]) == (400, True), (cause, reply)
    assert [send(server, path)[0] for path in (INFER, "/v3", "/v2/models/dense/versions/9")] == [405, 404, 404]
    assert send(server, INFER, with_input())[0] == 200
    metrics = send(server, "/metrics")[1].decode()
    assert 'strop_requests_total{model="dense",outcome="success",version="1"}' in metrics


def test_json_as_people_write_it(server):
    text = json.dumps(with_input(data=[float("nan"), *[0] * 7]), indent=1).replace("\n", "\r\n")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        z = json.loads(send(server, INFER, text.encode(encoding))[1])["outputs"][1]["data"]
        np.testing.assert_equal(z, [np.nan] * 3 + [0] * 3)


def test_a_body_with_no_json_and_typed_grpc_contents(server):
    reply = send(server, INFER, X.tobytes(), {"Inference-Header-Content-Length": "0"})[1]
    np.testing.assert_allclose(np.frombuffer(reply[-24:], np.float32), (X @ W).ravel(), atol=1e-5)
    x = {"name": "x", "datatype": "FP32", "shape": [2, 4], "contents": {"fp32_contents": X.ravel()}}
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        call = channel.unary_unary(f"/{SERVICE}/ModelInfer")
        raw = call(MESSAGES["ModelInferRequest"](model_name="dense", inputs=[x]).SerializeToString())
        assert MESSAGES["ModelInferResponse"].FromString(raw).raw_output_contents[1] == reply[-24:]
        with pytest.raises(grpc.RpcError, match="not a ModelInferRequest"):
            call(b"\xff\xff")
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            call(bytes(10 * LIMIT), compression=grpc.Compression.Gzip)


def test_oversized_requests(server):
    big = bytes(10 * LIMIT)
    for body, headers in [(big, {}), (iter([big]), {}), (gzip.compress(big), {"Content-Encoding": "gzip"})]:
        status, reply = send(server, INFER, body, headers)
        assert (status, b"100,000 bytes" in reply) == (413, True)
    with socket.create_connection(("127.0.0.1", server.http_port)) as endless:
        endless.sendall(b"GET /v2 HTTP/1.1\r\nname: ".ljust(65_537, b"a"))
        assert endless.recv(1000).startswith(b"HTTP/1.1 431")
    assert send(server, INFER, with_input())[0] == 200


def test_connections_are_limited_and_idle_ones_are_closed(tmp_path):
    with server_for(tmp_path, {}, limits=Limits(connections=2, idle_seconds=1)) as server, ExitStack() as stack:
        address = ("127.0.0.1", server.http_port)
        first, _, third = (stack.enter_context(socket.create_connection(address, 60)) for _ in range(3))
        assert third.recv(1000).startswith(b"HTTP/1.1 503")
        assert first.recv(1000) == b""


def test_web_pages_cannot_call_it(server):
    pages = [{"Origin": "http://page.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}]
    for headers in [*pages, {"Host": "page.example:8000"}, {"Host": "localhost.page.example"}]:
        assert send(server, INFER, with_input(), headers)[0] == send(server, "/v2", None, headers)[0] == 403
    for host in ("localhost:1", "LOCALHOST", "[::1]:8000", "127.0.0.1"):
        assert send(server, "/v2", None, {"Host": host, "Sec-Fetch-Site": "none"})[0] == 200
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel, pytest.raises(grpc.RpcError, match="Web"):
        channel.unary_unary(f"/{SERVICE}/ServerLive")(b"", metadata=[("origin", "http://page.example")])


def test_models_cannot_be_changed_unless_allowed(server):
    with Client(server.http_url) as one, Client(server.grpc_url) as two, GraphClient(server.grpc_url) as graphs:
        calls = [lambda: graphs.forget_graph(0), lambda: graphs.register_graph(b""), lambda: graphs.replace_graph(b"")]
        calls += [lambda change=change: change("dense") for each in (one, two) for change in (each.load, each.unload)]
        for call in calls:
            with pytest.raises(ServingError, match="--allow-changes") as caught:
                call()
            assert caught.value.status is Status.PERMISSION_DENIED
        assert one.ready("dense")


def test_names_stay_inside_the_model_folder(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "outside.onnx").write_bytes(dense())
    with server_for(tmp_path / "models", allow_changes=True) as server:
        for url in (server.http_url, server.grpc_url):
            with Client(url) as client:
                for name in ("../outside", "../outside.onnx", str(tmp_path / "outside"), ".."):
                    with pytest.raises(ServingError) as caught:
                        client.load(name)
                    assert caught.value.status is Status.NOT_FOUND
                client.load("sent", tmp_path / "outside.onnx")
        server._service.load("sent", {str(tmp_path / "written.onnx"): dense()})
        assert server.registry.names() == ["dense", "sent"]
        assert sorted(each.name for each in tmp_path.rglob("*.onnx")) == ["dense.onnx", "outside.onnx"]


def test_another_address_needs_a_token_or_an_opt_out():
    """None of these is started, so nothing listens."""
    with pytest.raises(StropError, match="--no-token"):
        Server(host="0.0.0.0")
    with pytest.raises(StropError, match="16"):
        Server(token="short")
    for settings in ({"token": TOKEN}, {"no_token": True}):
        assert Server(host="0.0.0.0", **settings).host == "0.0.0.0"
    assert Server().host == "127.0.0.1"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_and_tokens(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    files = ["-out", certificate, "-keyout", key]
    subprocess.run([*make.split(), "subjectAltName=IP:127.0.0.1", *files], check=True, capture_output=True)
    with pytest.raises(StropError, match="for TLS"):
        Server(tls=(key, certificate))
    with server_for(tmp_path, tls=(certificate, key), token=TOKEN) as server:
        for url in (server.http_url, server.grpc_url):
            with Client(url, ca=certificate, token=TOKEN) as client:
                np.testing.assert_allclose(client.infer("dense", X)["z"], X @ W, atol=1e-5)
            for token in (None, TOKEN + "x"):
                with Client(url, ca=certificate, token=token) as client, pytest.raises(ServingError, match="token"):
                    assert client.ready()
                    client.models()
        with GraphClient(server.grpc_url, ca=certificate) as client, pytest.raises(ServingError, match="token"):
            client.infer(InferenceRequest(0))


def test_a_port_in_use_is_named(server):
    for ports in ({"http_port": server.http_port, "grpc_port": None}, {"http_port": 0, "grpc_port": server.grpc_port}):
        with pytest.raises(StropError, match=r"Cannot listen on 127.0.0.1:\d+: Address already in use"):
            Server(**ports).start()


def test_the_application_can_be_mounted(tmp_path):
    sent = []

    async def collect(message):
        sent.append(message)

    scope = {"type": "http", "method": "GET", "root_path": "/ml", "path": "/ml/v2/models/dense"}
    server = server_for(tmp_path, allow_hosts=["shop.example"], allow_origins=["https://shop.example"])
    headers = [(b"host", b"shop.example"), (b"origin", b"https://shop.example")]
    asyncio.run(server.app(scope | {"headers": headers}, None, collect))
    server.stop()
    assert (sent[0]["status"], json.loads(sent[1]["body"])["name"]) == (200, "dense")


def test_stopping_finishes_the_requests_under_way(tmp_path):
    answers, never, info = [], threading.Event(), TensorsInfo([("x", "float32", X.shape)])
    slow = Delegate(info, info, lambda _: answers.append(answer := Future()) or answer)
    with server_for(tmp_path, {}) as server, ThreadPoolExecutor(3) as pool, ExitStack() as stack:
        server.registry.register("slow", slow)
        channel = stack.enter_context(grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}"))
        stack.callback(never.set)
        idle = channel.stream_stream(f"/{SERVICE}/ModelStreamInfer")(iter(never.wait, True))
        clients = [stack.enter_context(Client(url)) for url in (server.http_url, server.grpc_url)]
        calls = [pool.submit(client.infer, "slow", X) for client in clients]
        eventually(lambda: len(answers) == 2)
        stopped = pool.submit(server.stop, 600)
        eventually(lambda: not any(client.ready() for client in clients))
        for answer in answers:
            answer.set_result([X])
        assert all(np.array_equal(call.result()[0], X) for call in calls)
        stopped.result(60)
        assert idle.done()


def test_the_command_serves_until_sigterm(tmp_path):
    (tmp_path / "dense.onnx").write_bytes(dense())
    (tmp_path / "token.txt").write_text(TOKEN + "\r\n", "utf-16")
    options = ["--http-port", "0", "--grpc-port", "0", "--token-file", "token.txt", "--limit", "queue=4", "--json"]
    command = [sys.executable, "-m", "strop", "serve", "dense.onnx", *options]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            report = json.loads(process.stdout.readline())
            with Client(report["http"], token=TOKEN) as client:
                np.testing.assert_allclose(client.infer("dense", X)["z"], X @ W, atol=1e-5)
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.wait(60), report["models"]) == (0, {"dense": 0})


def test_grpc_calls_are_limited_by_those_under_way_and_not_by_their_rate(tmp_path):
    answers, info = [], TensorsInfo([("x", "float32", X.shape)])
    server = server_for(tmp_path, limits=Limits(connections=4, queue=8))
    with server, Client(server.grpc_url) as client, ThreadPoolExecutor(12) as pool:
        for each in [pool.submit(lambda: [client.infer("dense", X) for _ in range(100)]) for _ in range(3)]:
            each.result()
        server.registry.register("slow", Delegate(info, info, lambda _: answers.append(answer := Future()) or answer))
        for _ in range(12):
            pool.submit(client.infer, "slow", {"x": X})
        try:
            eventually(lambda: len(answers) == 12)
            with pytest.raises(ServingError, match="12 calls are under way"):
                client.infer("dense", X)
        finally:
            for answer in answers:
                answer.set_result([X])
