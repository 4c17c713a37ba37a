"""Dense layers, tables and plain weights."""

from strop.errors import ShapeError
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.types import INT32
from strop.layers.context import Layer
from strop.layers.properties import Amount, Count, Dimensions, Name
from strop.layers.registry import TensorDtype, register_layer


@register_layer("fully_connected")
def fully_connected(
    layer: Layer, x: Value, *, unit: Count, lora_rank: Count | None = None, lora_alpha: Amount | None = None
) -> Value:
    width, frozen = x.shape[-1], lora_rank is not None
    y = x @ layer.weight("weight", (width, unit), frozen=frozen) + layer.bias("bias", (unit,), frozen=frozen)
    if lora_rank is None:
        return y
    down = layer.weight("loraA", (width, lora_rank), "zeros")
    up = layer.weight("loraB", (lora_rank, unit), "lecun_normal")
    return y + x @ down @ up * (lora_alpha / lora_rank if lora_alpha else 1)


@register_layer("embedding")
def embedding(layer: Layer, x: Value, *, in_dim: Count, out_dim: Count) -> Value:
    if x.shape[1:3] != (1, 1):
        raise ShapeError(f"It takes indices of the shape 1:1:T, not {':'.join(map(str, x.shape[1:]))}.")
    indices = x.reshape(x.shape[0], 1, -1).astype(INT32)
    # A negative index would count from the end of the table, so it is sent past the end to be refused.
    return ops.take(layer.weight("Embedding", (in_dim, out_dim)), ops.where(indices < 0, in_dim, indices))


@register_layer("weight")
def weight(layer: Layer, *, dim: Dimensions, weight_name: Name = "weight", tensor_dtype: TensorDtype = "fp32") -> Value:
    """One tensor that all samples share."""
    return ops.broadcast_to(layer.weight(weight_name, dim), (layer.samples, *dim[1:]))


@register_layer("centroid_knn", keys=())
def centroid_knn(layer: Layer, x: Value, *, num_class: Count) -> Value:
    """Minus the distance to each class's mean. It learns from the labels, not from a gradient."""
    features = x.reshape(x.shape[0], -1)
    means, counts = layer.state("map", (num_class, features.shape[1])), layer.state("num_samples", (num_class,))
    if layer.training:
        members = layer.label((x.shape[0], 1, 1, num_class)).reshape(-1, num_class).transpose(1, 0)
        joining = ops.sum(members, 1, keepdims=True)
        total = counts[:, None] + joining
        means = means + (members @ ops.stop_gradient(features) - joining * means) / ops.maximum(total, 1)
        layer.update("map", means)
        layer.update("num_samples", total)
    layer.loss("cross_entropy")
    offsets = ops.stop_gradient(features)[:, None] - means
    return -ops.sqrt(ops.sum(offsets * offsets, -1)).reshape(-1, 1, 1, num_class)
