"""ONNX Runtime's CPU provider, with all of its graph optimisations."""

import os
from collections.abc import Callable

import numpy as np

from benchmarks.jobs import Inference

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Official builds report usage unless this is set before they load.

import onnxruntime


def predictor(job: Inference) -> Callable[[], list[np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    options.log_severity_level = 3  # Errors only.
    session = onnxruntime.InferenceSession(job.model, options, providers=["CPUExecutionProvider"])
    feed = {tensor.name: array for tensor, array in zip(session.get_inputs(), job.inputs, strict=True)}
    names = [tensor.name for tensor in session.get_outputs()]
    return lambda: session.run(names, feed)
