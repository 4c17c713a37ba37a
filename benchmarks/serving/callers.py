"""Ways to call a server. Prepared requests cost the client little, so the figure is mostly the server's."""

import selectors
import socket
import time
from contextlib import ExitStack
from queue import SimpleQueue

import grpc
import httptools
import numpy as np
import tritonclient.http

from benchmarks.serving.servers import Running
from strop.serving import bodies
from strop.serving.protos import MESSAGES, SERVICE
from strop.serving.rpc import read_tensors, write_tensors


class Reply:
    """One HTTP response, as httptools reports it."""

    def __init__(self) -> None:
        self.headers, self.body, self.complete = {}, b"", False
        self.parser = httptools.HttpResponseParser(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode().lower()] = value

    def on_body(self, part: bytes) -> None:
        self.body += part

    def on_message_complete(self) -> None:
        self.complete = True

    def read_from(self, connection: socket.socket) -> bool:
        if not (data := connection.recv(1 << 16)):
            raise ConnectionError("the server hung up")
        self.parser.feed_data(data)
        if self.complete and self.parser.get_status_code() != 200:
            raise ConnectionError(f"status {self.parser.get_status_code()}: {self.body[:200]}")
        return self.complete


class Http:
    def __init__(self, server: Running, model: str, name: str, x: np.ndarray, binary: bool) -> None:
        fields = {"parameters": {"binary_data_output": True}} if binary else {}
        body, length = bodies.pack(fields, "inputs", [(name, x, binary)])
        kind = f"{bodies.JSON_LENGTH}: {length}" if binary else "content-type: application/json"
        head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nhost: 127.0.0.1\r\n{kind}\r\ncontent-length: {len(body)}"
        self.request, self.port = f"{head}\r\n\r\n".encode() + body, server.http_port

    def run(self, clients: int, seconds: float) -> tuple[list[float], np.ndarray]:
        """Each client sends its next request when it has its answer. Returns each one's time, and the last answer."""
        times, end = [], time.perf_counter() + seconds
        with selectors.DefaultSelector() as waiting, ExitStack() as stack:
            under_way = {}

            def send(connection: socket.socket) -> None:
                under_way[connection] = Reply(), time.perf_counter()
                connection.sendall(self.request)

            for _ in range(clients):
                connection = stack.enter_context(socket.create_connection(("127.0.0.1", self.port)))
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                waiting.register(connection, selectors.EVENT_READ)
                send(connection)
            while under_way:
                for key, _ in waiting.select():
                    reply, start = under_way[key.fileobj]
                    if reply.read_from(key.fileobj):
                        times.append(time.perf_counter() - start)
                        del under_way[key.fileobj]
                        if time.perf_counter() < end:
                            send(key.fileobj)
        length = int(reply.headers.get(bodies.JSON_LENGTH, len(reply.body)))
        return times, bodies.unpack(reply.body, length, "outputs")[1][0][1]


class Grpc:
    def __init__(self, server: Running, model: str, name: str, x: np.ndarray) -> None:
        request = MESSAGES["ModelInferRequest"](model_name=model)
        write_tensors(request.inputs, request.raw_input_contents, [(name, x)])
        self.request, self.address = request.SerializeToString(), f"127.0.0.1:{server.grpc_port}"

    def run(self, clients: int, seconds: float) -> tuple[list[float], np.ndarray]:
        times, end, finished = [], time.perf_counter() + seconds, SimpleQueue()
        with grpc.insecure_channel(self.address) as channel:
            call = channel.unary_unary(f"/{SERVICE}/ModelInfer")
            reply, under_way = call(self.request), 0
            while under_way or not times or time.perf_counter() < end:
                if clients == 1:
                    start, reply = time.perf_counter(), call(self.request)
                elif under_way < clients and (not times or time.perf_counter() < end):
                    sent, under_way = time.perf_counter(), under_way + 1
                    call.future(self.request).add_done_callback(lambda done, sent=sent: finished.put((sent, done)))
                    continue
                else:
                    start, done = finished.get()
                    reply, under_way = done.result(), under_way - 1
                times.append(time.perf_counter() - start)
        response = MESSAGES["ModelInferResponse"].FromString(reply)
        return times, read_tensors(response.outputs, response.raw_output_contents)[0][1]


class Triton:
    """The stock HTTP client with its defaults, whose own time is included. It is one client."""

    def __init__(self, server: Running, model: str, name: str, x: np.ndarray) -> None:
        self.address, self.model = f"127.0.0.1:{server.http_port}", model
        self.inputs = [tritonclient.http.InferInput(name, x.shape, "FP32").set_data_from_numpy(x)]

    def run(self, _: int, seconds: float) -> tuple[list[float], np.ndarray]:
        times, end = [], time.perf_counter() + seconds
        with tritonclient.http.InferenceServerClient(self.address) as client:
            while (start := time.perf_counter()) < end or not times:
                result = client.infer(self.model, self.inputs)
                times.append(time.perf_counter() - start)
        return times, result.as_numpy(result.get_response()["outputs"][0]["name"])
