"""OpenVINO's CPU plug-in, tuned for latency."""

import os
import sys
from collections.abc import Callable

import numpy as np

from benchmarks.jobs import Inference

# Importing OpenVINO reports usage. Opt out, and hide the package that sends, so that releases which do not know the
# variable fall back on their silent stub.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
sys.modules["openvino_telemetry"] = None

import openvino  # noqa: E402


def predictor(job: Inference, precision: str = "float32") -> Callable[[], tuple[np.ndarray, ...]]:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": job.threads,
        # Left alone, it picks bfloat16 where the CPU has it.
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[precision],
    }
    core = openvino.Core()
    model = core.read_model(job.model)
    model.reshape({at: x.shape for at, x in enumerate(job.inputs)})  # Static shapes are its fast path.
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(job.inputs, share_inputs=True).to_tuple()
