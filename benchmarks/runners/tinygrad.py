"""tinygrad on its OpenCL device, training the ONNX file through its own importer, with the whole step jitted."""

from collections.abc import Callable

from tinygrad import Context, Device, Tensor, TinyJit, nn
from tinygrad.nn.onnx import OnnxRunner

from benchmarks.jobs import Training


def trainer(job: Training) -> Callable[[], float]:
    runner = OnnxRunner(job.model.with_suffix(".free.onnx"))
    weights = []
    for name, value in runner.graph_values.items():
        if isinstance(value, Tensor) and value.is_floating_point():
            weights.append(Tensor(value.numpy()).realize())
            runner.graph_values[name] = weights[-1]
    optimizer = getattr(nn.optim, job.optimizer)(weights, job.rate)
    # The batch stays on the device, where Strop is handed it again for each step.
    x, y = Tensor(job.x).realize(), Tensor(job.y.astype("int32")).realize()

    @TinyJit
    def step(x: Tensor, y: Tensor) -> Tensor:
        with Context(TRAINING=1):
            optimizer.zero_grad()
            (logits,) = runner({"x": x}).values()
            loss = logits.sparse_categorical_crossentropy(y).backward()
            return loss.realize(*optimizer.schedule_step())

    print("tinygrad runs on", Device[Device.DEFAULT].device_name)
    return lambda: step(x, y).item()
