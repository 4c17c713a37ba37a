"""MLServer with ONNX Runtime. It runs in an environment of its own: HTTP_PORT GRPC_PORT THREADS MODEL..."""

import asyncio
import sys
from pathlib import Path

import mlserver
import onnxruntime
import uvloop
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Served(mlserver.MLModel):
    async def load(self) -> bool:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.settings.parameters.extra["threads"]
        self.session = onnxruntime.InferenceSession(self.settings.parameters.uri, options)
        self.names = [each.name for each in self.session.get_outputs()]
        return True

    async def predict(self, request):
        results = self.session.run(None, {each.name: NumpyCodec.decode_input(each) for each in request.inputs})
        outputs = [NumpyCodec.encode_output(name, y) for name, y in zip(self.names, results, strict=True)]
        return InferenceResponse(model_name=self.name, outputs=outputs)


async def main() -> None:
    http_port, grpc_port, threads = map(int, sys.argv[1:4])
    # Its quickest settings: no worker process to pass requests to, no request log and no metrics.
    lean = {"parallel_workers": 0, "debug": False, "metrics_endpoint": None, "gzip_enabled": False}
    settings = mlserver.Settings(host="127.0.0.1", http_port=http_port, grpc_port=grpc_port, **lean)
    models = [
        mlserver.ModelSettings(
            name=Path(each).stem, implementation=Served, parameters={"uri": each, "extra": {"threads": threads}}
        )
        for each in sys.argv[4:]
    ]
    await mlserver.MLServer(settings).start(models)


if __name__ == "__main__":
    asyncio.set_event_loop(uvloop.new_event_loop())
    asyncio.get_event_loop().run_until_complete(main())
