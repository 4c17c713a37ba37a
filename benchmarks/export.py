"""Writes a workload's files: the ONNX export, the PyTorch module that it came from, and one batch."""

import warnings

import numpy as np
import onnx
import torch

from benchmarks import models
from benchmarks.models.initialise import initialise
from benchmarks.workloads import Workload

OPSET = 17


def export(workload: Workload) -> None:
    x, y = random_batch(workload)
    torch.manual_seed(0)
    model = models.build(workload)
    initialise(model, torch.from_numpy(x))

    with warnings.catch_warnings():
        # The tracing exporter is deprecated, but it made most of the files that are on devices.
        warnings.simplefilter("ignore")
        for suffix, free in ((".onnx", None), (".free.onnx", {"x": {0: "batch"}, "logits": {0: "batch"}})):
            torch.onnx.export(
                model,
                (torch.from_numpy(x[:1]),),
                workload.path(suffix),
                input_names=["x"],
                output_names=["logits"],
                dynamic_axes=free,
                opset_version=OPSET,
                dynamo=False,
            )
    require_same_parameters(workload, model)
    torch.save(model, workload.path(".pt"))
    np.savez(workload.path(".npz"), x=x, y=y)


def random_batch(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    shape = (workload.batch, *workload.sample)
    if workload.vocabulary:
        x = random.integers(workload.vocabulary, size=shape)
    else:
        x = random.standard_normal(shape, dtype=np.float32)
        # Pooling averages plain noise away. An offset along the first axis keeps the samples apart.
        x += 0.5 * random.standard_normal(shape[:2] + (1,) * (len(shape) - 2), dtype=np.float32)
    return x, random.integers(workload.classes, size=workload.batch)


def require_same_parameters(workload: Workload, model: torch.nn.Module) -> None:
    """Constant folding may transpose or regroup parameters, but must not merge, copy or drop any."""
    stored = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(workload.path(".onnx")).graph.initializer]
    in_file = np.concatenate([array.ravel() for array in stored if array.dtype == np.float32])
    in_module = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    if not np.array_equal(np.sort(in_file), np.sort(in_module)):
        raise RuntimeError(
            f"The export of {workload.name} would train differently from its module: its {in_file.size} stored "
            f"values are not the module's {in_module.size} parameters."
        )
