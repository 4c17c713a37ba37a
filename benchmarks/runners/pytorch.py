"""PyTorch, training the module that the ONNX file was exported from."""

from collections.abc import Callable

import torch

from benchmarks.jobs import Training


def trainer(job: Training, compiled: bool = False) -> Callable[[], float]:
    torch.set_num_threads(job.threads)
    # Adam's moments for dead units decay into denormals, which would slow PyTorch down as the run goes on.
    torch.set_flush_denormal(True)

    model = torch.load(job.model.with_suffix(".pt"), weights_only=False)  # Written by `benchmarks.export`.
    x, y = torch.from_numpy(job.x), torch.from_numpy(job.y)
    if x.ndim == 4:
        # The batch is converted outside the timed call, since a data loader could deliver it this way.
        model = model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    optimizer = getattr(torch.optim, job.optimizer)(model.parameters(), job.rate, fused=True)
    forward = torch.compile(model) if compiled else model

    def step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
