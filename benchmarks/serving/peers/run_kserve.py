"""KServe with ONNX Runtime. It runs in an environment of its own: HTTP_PORT GRPC_PORT THREADS MODEL..."""

import logging
import sys
from pathlib import Path

import grpc
import kserve
import onnxruntime
import uvicorn
from kserve.utils.numpy_codec import from_np_dtype


class Served(kserve.Model):
    def __init__(self, path: Path, threads: int) -> None:
        super().__init__(path.stem)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session, self.ready = onnxruntime.InferenceSession(path, options), True
        self.names = [each.name for each in self.session.get_outputs()]

    async def predict(self, request, headers=None, response_headers=None):
        results = self.session.run(None, {each.name: each.as_numpy() for each in request.inputs})
        outputs = []
        for name, y in zip(self.names, results, strict=True):
            outputs.append(kserve.InferOutput(name, list(y.shape), from_np_dtype(y.dtype)))
            outputs[-1].set_data_from_numpy(y, binary_data=request.from_grpc or request.use_binary_outputs)
        return kserve.InferResponse(
            request.id or "0",
            self.name,
            outputs,
            use_binary_outputs=request.use_binary_outputs,
            requested_outputs=request.request_outputs,
        )


def keep_to_loopback() -> None:
    """KServe has no setting for its address, and would listen on every interface."""
    configure, make_server = uvicorn.Config.__init__, grpc.aio.server
    uvicorn.Config.__init__ = lambda *given, **named: configure(*given, **named | {"host": "127.0.0.1"})

    def server(*given, **named):
        made = make_server(*given, **named)
        add_port = made.add_insecure_port
        made.add_insecure_port = lambda address: add_port(address.replace("[::]", "127.0.0.1"))
        return made

    grpc.aio.server = server


if __name__ == "__main__":
    http_port, grpc_port, threads = map(int, sys.argv[1:4])
    keep_to_loopback()
    logging.disable(logging.INFO)  # it would write three lines for each request
    models = [Served(Path(each), threads) for each in sys.argv[4:]]
    kserve.ModelServer(http_port, grpc_port, enable_latency_logging=False).start(models)
