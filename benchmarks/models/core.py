"""Eight well-known models, from a microcontroller's size to a phone's."""

from itertools import pairwise

from torch import nn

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


def mlp(classes: int) -> nn.Module:
    model = nn.Sequential()
    for inputs, outputs in pairwise([640, 128, 128, 128, 128]):
        model.extend([nn.Linear(inputs, outputs), nn.ReLU()])
    return model.append(nn.Linear(128, classes))


def lenet(classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)),
    )


def dscnn(classes: int) -> nn.Module:
    """MLPerf Tiny's keyword spotter."""
    model = nn.Sequential(nn.Conv2d(1, 64, (10, 4), stride=2, padding=(5, 1)), nn.ReLU())
    for _ in range(4):
        model.extend([conv(64, 64, 3, groups=64), nn.ReLU(), conv(64, 64, 1), nn.ReLU()])
    return model.append(pooled_head(64, classes))


def basic_block(inputs: int, outputs: int) -> nn.Module:
    """ResNet's block of two convolutions. One that widens also halves the image."""
    stride, shortcut = (1, None) if inputs == outputs else (2, conv(inputs, outputs, 1, 2))
    branch = conv(inputs, outputs, 3, stride), nn.ReLU(), conv(outputs, outputs, 3)
    return nn.Sequential(Residual(*branch, shortcut=shortcut), nn.ReLU())


def resnet8(classes: int) -> nn.Module:
    """MLPerf Tiny's image classifier."""
    blocks = (basic_block(*widths) for widths in pairwise([16, 16, 32, 64]))
    return nn.Sequential(conv(3, 16, 3), nn.ReLU(), *blocks, pooled_head(64, classes))


def resnet18(classes: int) -> nn.Module:
    stem = conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1)
    blocks = (basic_block(*widths) for widths in pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]))
    return nn.Sequential(*stem, *blocks, pooled_head(512, classes))


def lstm(classes: int) -> nn.Module:
    return nn.Sequential(LastStep(nn.LSTM(9, 64, num_layers=2, batch_first=True)), nn.Linear(64, classes))


def inverted_residual(inputs: int, outputs: int, stride: int, expansion: int) -> nn.Module:
    wide = inputs * expansion
    layers = [conv(inputs, wide, 1), nn.ReLU6()] if expansion > 1 else []
    layers += [conv(wide, wide, 3, stride, groups=wide), nn.ReLU6(), conv(wide, outputs, 1)]
    return Residual(*layers) if stride == 1 and inputs == outputs else nn.Sequential(*layers)


def mobilenetv2(classes: int) -> nn.Module:
    model = nn.Sequential(conv(3, 32, 3, 2), nn.ReLU6(), inverted_residual(32, 16, stride=1, expansion=1))
    inputs = 16
    for width, blocks, stride in [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]:
        model.append(inverted_residual(inputs, width, stride, expansion=6))
        model.extend(inverted_residual(width, width, stride=1, expansion=6) for _ in range(blocks - 1))
        inputs = width
    return model.extend([conv(320, 1280, 1), nn.ReLU6(), pooled_head(1280, classes)])


def encoder(classes: int) -> nn.Module:
    """A BERT encoder of MiniLM-L6's size, mean-pooled into a classifier."""
    width = 384
    model = nn.Sequential(nn.Embedding(30522, width), AddPositions(128, width), nn.LayerNorm(width))
    for _ in range(6):
        model.extend([Residual(SelfAttention(width, heads=12)), nn.LayerNorm(width)])
        model.extend([Residual(feed_forward(width, 1536)), nn.LayerNorm(width)])
    return model.extend([Mean(axis=1), nn.Linear(width, classes)])
