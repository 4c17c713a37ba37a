"""Loss layers. Each gives the model's output, and says which of the trainer's losses goes on it."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from strop.graph import ops
from strop.graph.core import Value
from strop.layers.context import Layer
from strop.layers.properties import keys_of
from strop.layers.registry import LAYER_TYPES, LayerType

L = TypeVar("L", bound=Callable[..., Value])


def register_loss(name: str) -> Callable[[L], L]:
    """Make `loss(output, target, **properties)`, which gives each sample's loss, a type of loss layer."""

    def register(loss: L) -> L:
        def build(layer: Layer, x: Value) -> Value:
            layer.loss(partial(layer.spec.properties.call, loss))
            return x

        keys_of(loss)
        LAYER_TYPES[name.lower()] = LayerType(name.lower(), build, (loss,), is_loss=True)
        return loss

    return register


def _loss_layer(build: L) -> L:
    LAYER_TYPES[build.__name__] = LayerType(build.__name__, build, (), is_loss=True)
    return build


@_loss_layer
def mse(layer: Layer, x: Value) -> Value:
    layer.loss("mse")
    return x


@_loss_layer
def cross_softmax(layer: Layer, x: Value) -> Value:
    """A sample's rows are summed, where the trainer would average them."""
    layer.loss("cross_entropy", x.shape[1] * x.shape[2])
    return ops.softmax(x)


@_loss_layer
def cross_sigmoid(layer: Layer, x: Value) -> Value:
    layer.loss("binary_cross_entropy")
    return ops.sigmoid(x)


@_loss_layer
def constant_derivative(layer: Layer, x: Value) -> Value:
    """A batch of the model's own size has the loss 1, and a slope of 1 at every output."""
    batch_size = layer.batch_size

    def loss(output: Value, target: Value) -> Value:
        total = ops.sum(output, (1, 2, 3))
        return total - ops.stop_gradient(total) + 1 / batch_size

    layer.loss(loss, batch_size)
    return x
