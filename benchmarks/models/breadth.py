"""Six models of awkward shapes, to show whether speed comes from the compiler or from a list of known layers."""

from itertools import pairwise

from torch import Tensor, nn

from benchmarks.models.layers import (
    AddPositions,
    LastStep,
    Mean,
    Residual,
    SelfAttention,
    conv,
    feed_forward,
    pooled_head,
)


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), conv(channels, squeezed, 1), nn.SiLU(), conv(squeezed, channels, 1), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


def efficientnet(classes: int) -> nn.Module:
    """Inverted residuals with 5x5 depthwise kernels, SiLU and squeeze-excite."""
    model = nn.Sequential(conv(3, 24, 3, 2), nn.SiLU())
    inputs = 24
    for outputs, wide, size, stride in [
        (24, 72, 3, 1),
        (40, 88, 5, 2),
        (40, 168, 5, 1),
        (44, 168, 3, 2),
        (44, 264, 5, 1),
        (88, 264, 5, 2),
    ]:
        layers = [conv(inputs, wide, 1), nn.SiLU(), conv(wide, wide, size, stride, groups=wide), nn.SiLU()]
        layers += [SqueezeExcite(wide, inputs // 4), conv(wide, outputs, 1)]
        model.append(Residual(*layers) if stride == 1 else nn.Sequential(*layers))
        inputs = outputs
    return model.extend([conv(88, 360, 1), nn.SiLU(), pooled_head(360, classes)])


def dilated(classes: int) -> nn.Module:
    """Full 5x5 kernels and dilated 3x3 ones on an image that is not square."""
    model = nn.Sequential(conv(3, 24, 5), nn.ReLU(), conv(24, 44, 5, 2), nn.ReLU())
    for dilation in (2, 3, 4):
        model.extend([Residual(conv(44, 44, 3, dilation=dilation)), nn.ReLU()])
    return model.extend([nn.AvgPool2d(2), conv(44, 168, 3), nn.ReLU(), pooled_head(168, classes)])


def tcresnet(classes: int) -> nn.Module:
    """A keyword spotter of 1-D convolutions along time, strided and dilated."""
    model = nn.Sequential(nn.Conv1d(40, 24, 3, padding=1), nn.ReLU())
    for inputs, outputs in pairwise([24, 40, 44, 72]):
        block = Residual(
            nn.Conv1d(inputs, outputs, 9, stride=2, padding=4),
            nn.ReLU(),
            nn.Conv1d(outputs, outputs, 5, padding=4, dilation=2),
            shortcut=nn.Conv1d(inputs, outputs, 1, stride=2),
        )
        model.extend([block, nn.ReLU()])
    return model.extend([Mean(axis=2), nn.Linear(72, classes)])


def groupnorm(classes: int) -> nn.Module:
    """Residual blocks of GroupNorm and SiLU, as in a diffusion model's encoder."""

    def normalised_conv(width: int) -> nn.Module:
        return nn.Sequential(nn.GroupNorm(4, width), nn.SiLU(), conv(width, width, 3))

    model = nn.Sequential()
    for inputs, outputs in pairwise([3, 24, 40, 168]):
        model.extend([conv(inputs, outputs, 3, 2), Residual(normalised_conv(outputs), normalised_conv(outputs))])
    return model.extend([nn.SiLU(), pooled_head(168, classes)])


def gru(classes: int) -> nn.Module:
    recurrent = nn.GRU(40, 88, num_layers=2, batch_first=True)
    return nn.Sequential(nn.Linear(13, 40), nn.Tanh(), LastStep(recurrent), nn.Linear(88, classes))


class Patches(nn.Module):
    """An image as a sequence of embedded squares."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(3, width, size, stride=size)

    def forward(self, x: Tensor) -> Tensor:
        return self.embed(x).flatten(2).transpose(1, 2)


def vit(classes: int) -> nn.Module:
    """A pre-norm vision transformer of 49 tokens and 7 heads of width 24."""
    width = 168
    model = nn.Sequential(Patches(8, width), AddPositions(49, width))
    for _ in range(4):
        model.append(Residual(nn.LayerNorm(width), SelfAttention(width, heads=7)))
        model.append(Residual(nn.LayerNorm(width), feed_forward(width, 440)))
    return model.extend([nn.LayerNorm(width), Mean(axis=1), nn.Linear(width, classes)])
