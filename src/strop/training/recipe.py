"""What Strop adds to Adam when no optimizer is named, because deployed weights come at every scale.

Folding a BatchNorm multiplies each filter by a factor of its own, and Adam would move them all equally far. So the
rate here is a part of each filter's own size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from strop.compiler.roles import weight_layers
from strop.graph.composites import Softmax
from strop.graph.core import Graph, Variable
from strop.graph.matmul import MatMul
from strop.graph.types import Array
from strop.training.lora import Adapters
from strop.training.products import Product, products
from strop.training.schedules import Decay

RATE = 0.03
# Runs are short and gradients change fast, so the moments remember less than usual.
BETAS = (0.8, 0.95)
DECAY, WARMUP_STEPS = Decay("linear", warmup=0.1), 30
# A filter counts as at least this part of its tensor's size, so one that is near zero may still come back.
LEAST_FILTER = 0.2
# The sizes that stand in for a weight's own, where that says nothing about how far it should move.
BIAS, ALL_ZERO = 0.5, 0.03
NEW_HEAD = 8  # over the root of its number of inputs
# Transformers are tuned at rates about this much lower than other models.
ATTENTION = 0.1
# A short run warms up too fast for a deep model: the moves of its layers add up, and its ReLUs die for good.
DEEP, LEAST_PACE = 16, 0.1
# How many samples a head is judged by, and a loss that only overconfidence explains.
PROBE_SAMPLES, WILD_LOSS = 64, 4


def schedule(step: int, total: int | None) -> float:
    """Warm-up, then straight down to zero. A run with no known end stays at a third of the rate."""
    return DECAY(step, total) if total else min(1, (step + 1) / WARMUP_STEPS) / 3


def strides(graph: Graph, trained: Sequence[Variable], adapters: Adapters | None) -> dict[Variable, Variable]:
    """The factor on the rate for each of `trained`."""
    found, layers = products(graph), weight_layers(graph)
    biases = {bias for layer in layers for bias in layer.biases}
    gentleness = ATTENTION if _has_attention(graph) else 1
    sizes = {}
    for weight, adapter in adapters.of.items() if adapters else ():
        sizes[adapter.down] = _size(adapter.down.evaluate())
        sizes[adapter.up] = _column_sizes(adapter.product.seen(weight.evaluate())).reshape(1, -1)
    for weight in trained:
        if weight not in sizes:
            size = np.array(BIAS) if weight in biases else _filter_sizes(weight.evaluate(), found.get(weight))
            sizes[weight] = gentleness * size
    return {each: Variable(f"{each.name}/stride", np.array(sizes[each], each.value.dtype)) for each in trained}


def _size(array: Array) -> Array:
    """The root mean square."""
    return np.array(np.linalg.norm(array) / np.sqrt(array.size) or ALL_ZERO)


def _column_sizes(seen: Array) -> Array:
    columns = seen.reshape(-1, seen.shape[-1])
    sizes = np.sqrt(np.einsum("ij,ij->j", columns, columns) / len(columns))
    floored: Array = np.maximum(sizes, LEAST_FILTER * _size(sizes))
    return floored


def _filter_sizes(array: Array, product: Product | None) -> Array:
    if product is None:
        return _size(array)
    seen = product.seen(array)
    sizes = product.stored(np.broadcast_to(_column_sizes(seen), seen.shape))
    for axis in range(sizes.ndim):
        if (sizes == (first := sizes.take([0], axis))).all():
            sizes = first
    return sizes


def _has_attention(graph: Graph) -> bool:
    """Whether a softmax leads to a product of two activations."""
    varying = graph.downstream(graph.inputs)
    weighted = graph.downstream(node.outputs[0] for node in graph.nodes if isinstance(node.primitive, Softmax))
    return any(
        isinstance(node.primitive, MatMul) and varying.issuperset(node.inputs) and node.outputs[0] in weighted
        for node in graph.nodes
    )


def pace(strides: dict[Variable, Variable], body: Sequence[Variable], steps: int) -> None:
    """Shorten the steps of a deep `body` if the warm-up of this run has fewer of them than it has layers."""
    if (layers := sum(sum(n > 1 for n in each.value.shape) > 1 for each in body)) > DEEP:
        factor = np.clip(DECAY.warmup * steps / layers, LEAST_PACE, 1)
        for each in body:
            strides[each].assign(strides[each].evaluate() * factor)


def prepare_head(
    head: Sequence[Variable], is_new: bool, strides: dict[Variable, Variable], loss: Callable[[], float]
) -> None:
    """A new head starts from zero, so that its noise does not reach the layers before it.

    It has far to go, as has an old one that is wildly wrong, so both take long steps.
    """
    factor, matrix = _temper(head, loss), max(head, key=lambda each: each.value.size)
    long = np.array(NEW_HEAD / np.sqrt(matrix.value.size / strides[matrix].value.size))
    for each in head if is_new or factor < 1 else ():
        strides[each].assign(factor * long)
        if is_new:
            each.assign(np.zeros(()))


def _temper(head: Sequence[Variable], loss: Callable[[], float]) -> float:
    """Halve a classifier's last layer, which changes none of its answers, for as long as that cuts a wild loss sharply.

    On new data a model can be wrong with logits in the thousands. Left to itself, gradient descent brings them down
    by switching off most of the model's ReLUs, for good. Returns the factor.
    """
    before, factor = loss(), 1.0
    while before > WILD_LOSS:
        for each in head:
            each.assign(each.evaluate() / 2)
        after = loss()
        # A loss made of overconfidence alone falls by half. Near calibration it hardly moves.
        if not after < 0.8 * before:
            for each in head:
                each.assign(each.evaluate() * 2)
            break
        before, factor = after, factor / 2
    return factor
