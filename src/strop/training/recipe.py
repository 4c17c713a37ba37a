"""What Strop adds to Adam when no optimizer is named, because deployed weights come at every scale."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from strop.compiler.roles import weight_layers
from strop.graph.core import Graph, Variable

RATE = 2e-3
# Adam moves every element by about the rate, which would swamp a tensor much smaller than this.
USUAL_WEIGHT = 0.03
# How many samples `temper` judges by.
PROBE_SAMPLES = 128


def falling(rate: float, steps: int) -> Iterator[float]:
    """Constant for the first half, then straight down to zero."""
    return (rate * min(1, 2 * (1 - step / steps)) for step in range(steps))


def step_scales(graph: Graph) -> dict[Variable, float]:
    """Shorter steps for small weights. They are powers of two, so that scaling rounds nothing."""
    scales = {}
    for layer in weight_layers(graph):
        for weight in layer.weights:
            size = np.linalg.norm(weight.evaluate()) / np.sqrt(weight.value.size)
            if 0 < size < USUAL_WEIGHT:
                scales[weight] = 2.0 ** round(np.log2(size / USUAL_WEIGHT))
    return scales


def temper(head: Sequence[Variable], loss: Callable[[], float]) -> None:
    """Halve a classifier's last layer, which changes none of its answers, for as long as that cuts the loss sharply.

    On new data a model can be wrong with logits in the thousands. Left to itself, gradient descent brings them down
    by switching off most of the model's ReLUs, for good.
    """
    before = loss()
    while True:
        kept = [each.read() for each in head]
        for each, array in zip(head, kept, strict=True):
            each.assign(array / 2)
        after = loss()
        # A loss made of overconfidence alone falls by half. Near calibration it hardly moves.
        if not after < 0.8 * before:
            break
        before = after
    for each, array in zip(head, kept, strict=True):
        each.assign(array)
