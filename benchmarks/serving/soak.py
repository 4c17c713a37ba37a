"""Clients call a model while its file is replaced again and again."""

import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.serving.compare import agrees, example
from benchmarks.serving.servers import launch
from strop.serving import Client, ServingError
from strop.system.files import atomic_write

VARIANTS = 5


def variant(path: Path, seed: int) -> bytes:
    """Every weight differs, so that an answer from a mixture of two variants would match none."""
    model, random = onnx.load(path), np.random.default_rng(seed)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and tensor.dims:
            weights = numpy_helper.to_array(tensor) * random.uniform(0.7, 1.3, tensor.dims).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
    return model.SerializeToString()


def soak(path: Path, seconds: int, clients: int, threads: int) -> dict[str, object]:
    files = [variant(path, seed) for seed in range(VARIANTS)]
    (name, x, _), answers = example(path), [example(each)[2] for each in files]
    done, megabytes = threading.Event(), []

    def call(url: str) -> Counter[str]:
        counts, last = Counter(), 0
        with Client(url) as client:
            while not done.is_set():
                counts["requests"] += 1
                try:
                    (y,) = client.infer("model", {name: x})
                except ServingError:
                    counts["failed"] += 1
                    continue
                matches = [at for at, each in enumerate(answers) if agrees(y, each)]
                counts["wrong"] += len(matches) != 1
                if matches and matches[0] != last:
                    counts["changes"], last = counts["changes"] + 1, matches[0]
        return counts

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(clients) as pool:
        served = Path(folder, "model.onnx")
        served.write_bytes(files[0])
        with launch("strop", [served], threads) as server, Client(server.url("http")) as client:
            callers = [pool.submit(call, server.url(("http", "grpc")[at % 2])) for at in range(clients)]
            start = time.monotonic()
            try:
                for second in range(1, seconds + 1):
                    with atomic_write(served, durable=False) as file:
                        file.write(files[second % VARIANTS])
                    time.sleep(max(start + second - time.monotonic(), 0))
                    megabytes.append(server.megabytes())
            finally:
                done.set()
            counts, version = [each.result() for each in callers], int(client.models()[0]["version"])
    return {
        **{key: sum(each[key] for each in counts) for key in ("requests", "failed", "wrong")},
        "files written": seconds,
        "replacements": version - 1,
        "changes that a client saw": [min(each["changes"] for each in counts), max(each["changes"] for each in counts)],
        "resident MB by quarter": [
            round(statistics.median(part)) for part in np.array_split(megabytes, min(seconds, 4))
        ],
    }
