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


def predictor(job: Inference) -> Callable[[], tuple[np.ndarray, ...]]:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": job.threads,
        "INFERENCE_PRECISION_HINT": "f32",  # Left alone, it picks bfloat16 where the CPU has it.
    }
    request = openvino.Core().compile_model(job.model, "CPU", settings).create_infer_request()
    return lambda: request.infer(job.inputs, share_inputs=True).to_tuple()
