"""Six models that were written after the compiler was tuned, and that it has not been tuned on."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.models.breadth import Patches
from benchmarks.models.layers import Mean, Residual, conv, feed_forward, pooled_head


class Beside(nn.Module):
    """Branches whose channels are put side by side."""

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)


class Permute(nn.Module):
    def __init__(self, *order: int) -> None:
        super().__init__()
        self.order = order

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.order)


def squeezenet(classes: int) -> nn.Module:
    """Fire modules: a narrow 1x1 layer, then 1x1 and 3x3 ones side by side."""
    model = nn.Sequential(nn.Conv2d(3, 56, 3, 2), nn.ReLU())
    for at, (inputs, outputs) in enumerate(pairwise([56, 104, 104, 200, 200, 296])):
        if at % 2 == 0:
            model.append(nn.MaxPool2d(3, 2, ceil_mode=True))
        narrow = outputs // 8
        expand = Beside(conv(narrow, outputs // 2, 1), conv(narrow, outputs // 2, 3))
        model.extend([conv(inputs, narrow, 1), nn.ReLU(), expand, nn.ReLU()])
    return model.append(pooled_head(296, classes))


def resnext(classes: int) -> nn.Module:
    """Bottlenecks whose 3x3 layers are in groups of 12 channels."""
    model = nn.Sequential(conv(3, 36, 3, 2), nn.Hardswish())
    for inputs, outputs in pairwise([36, 72, 144, 216]):
        for width, stride in ((inputs, 2), (outputs, 1)):
            grouped = conv(outputs, outputs, 3, stride, groups=outputs // 12)
            branch = [conv(width, outputs, 1), nn.ReLU(), grouped, nn.ReLU(), conv(outputs, outputs, 1)]
            model.extend([Residual(*branch, shortcut=conv(width, outputs, 1, 2) if stride == 2 else None), nn.ReLU()])
    return model.append(pooled_head(216, classes))


def convnext(classes: int) -> nn.Module:
    """7x7 depthwise layers, each followed by a layer norm and a GELU network over the channels."""
    model = nn.Sequential()
    for size, (inputs, outputs) in zip((4, 2, 2), pairwise([3, 52, 104, 208]), strict=True):
        model.append(nn.Conv2d(inputs, outputs, size, size))
        for _ in range(2):
            dense = [
                Permute(0, 2, 3, 1),
                nn.LayerNorm(outputs),
                feed_forward(outputs, 3 * outputs),
                Permute(0, 3, 1, 2),
            ]
            model.append(Residual(conv(outputs, outputs, 7, groups=outputs), *dense))
    return model.append(pooled_head(208, classes))


def mixer(classes: int) -> nn.Module:
    """Dense layers that mix 36 patches and 136 channels in turn."""
    model = nn.Sequential(Patches(10, 136))
    for _ in range(4):
        model.append(Residual(nn.LayerNorm(136), Permute(0, 2, 1), feed_forward(36, 90), Permute(0, 2, 1)))
        model.append(Residual(nn.LayerNorm(136), feed_forward(136, 300)))
    return model.extend([Mean(axis=1), nn.Linear(136, classes)])


class Gated(nn.Module):
    """A causal, dilated convolution of two taps, with one half of its channels gating the other."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.filter, self.gate = (nn.Conv1d(width, width, 2, dilation=dilation) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        x = functional.pad(x, (self.gate.dilation[0], 0))
        return torch.tanh(self.filter(x)) * torch.sigmoid(self.gate(x))


def wavenet(classes: int) -> nn.Module:
    blocks = (Residual(Gated(28, 2**level), nn.Conv1d(28, 28, 1)) for level in range(7))
    return nn.Sequential(nn.Conv1d(6, 28, 1), *blocks, nn.ReLU(), Mean(axis=2), nn.Linear(28, classes))


class BothWays(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.recurrent = nn.LSTM(inputs, width, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.recurrent(x)[0].amax(1)


def bilstm(classes: int) -> nn.Module:
    """A text classifier: embeddings, a two-way LSTM, and the maximum over time."""
    return nn.Sequential(nn.Embedding(7000, 50), BothWays(50, 76), nn.Linear(152, classes))
