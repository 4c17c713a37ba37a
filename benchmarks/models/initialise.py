"""Random weights whose activations are scaled like a trained model's."""

import torch
from torch import Tensor, nn

from benchmarks.models.layers import Residual

LINEAR = (nn.Linear, nn.Conv1d, nn.Conv2d)
NORMS = (nn.LayerNorm, nn.GroupNorm)
BIAS_SPREAD = 0.1
BRANCH_GAIN = 0.5


@torch.no_grad()
def initialise(model: nn.Module, x: Tensor) -> None:
    """Scale each linear layer in turn so that its output on `x` has unit variance, as BatchNorm would have.

    With PyTorch's defaults the signal of a deep model without BatchNorm dies out, and a wrong gradient in an early
    layer would not show in the loss.
    """
    for layer in model.modules():
        if isinstance(layer, LINEAR + NORMS):
            layer.bias.normal_(0, BIAS_SPREAD)
        if isinstance(layer, NORMS):
            # All ones, the exporter would store the scales of different layers as one tensor.
            layer.weight.uniform_(0.8, 1.2)

    # A residual branch is a correction to its shortcut, so it ends smaller.
    branch_ends = {linear_layers(block.branch)[-1] for block in model.modules() if isinstance(block, Residual)}

    def rescale(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        layer.weight *= (BRANCH_GAIN if layer in branch_ends else 1) / output.std()
        return layer.forward(*inputs)

    hooks = [layer.register_forward_hook(rescale) for layer in linear_layers(model)]
    model(x)
    for hook in hooks:
        hook.remove()


def linear_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, LINEAR)]
