"""LiteRT with its default XNNPACK delegate, or with its reference kernels as the judge of the others."""

from collections.abc import Callable

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from benchmarks.jobs import Inference


def predictor(job: Inference, reference: bool = False) -> Callable[[], list[np.ndarray]]:
    kernels = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
    interpreter = Interpreter(str(job.model), num_threads=job.threads, experimental_op_resolver_type=kernels)
    feed = [(tensor["index"], x) for tensor, x in zip(interpreter.get_input_details(), job.inputs, strict=True)]
    for index, x in feed:
        interpreter.resize_tensor_input(index, x.shape)
    interpreter.allocate_tensors()
    outputs = [tensor["index"] for tensor in interpreter.get_output_details()]

    def call() -> list[np.ndarray]:
        for index, x in feed:
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call
