"""Dense layers and matrix products."""

from strop.formats.tflite.registry import tflite_rule
from strop.formats.tflite.rules.activations import fused
from strop.graph import ops
from strop.graph.core import Value


def dense(x: Value, weights: Value, bias: Value | None = None) -> Value:
    """Weights are [outputs, inputs]."""
    product = x @ weights.transpose(1, 0)
    return product if bias is None else product + bias


@tflite_rule("FULLY_CONNECTED")
def fully_connected(
    x: Value, weights: Value, bias: Value | None, *, fused_activation_function: int = 0, keep_num_dims: bool = False
) -> Value:
    units, depth = weights.shape
    y = fused(dense(x.reshape(-1, depth), weights, bias), fused_activation_function)
    return y.reshape(*x.shape[:-1], units) if keep_num_dims else y


@tflite_rule("BATCH_MATMUL")
def batch_matmul(a: Value, b: Value, *, adjoint_lhs: bool = False, adjoint_rhs: bool = False) -> Value:
    return (ops.moveaxis(a, -1, -2) if adjoint_lhs else a) @ (ops.moveaxis(b, -1, -2) if adjoint_rhs else b)


@tflite_rule("custom:BatchMatMulV2")
def tensorflow_batch_matmul(a: Value, b: Value, *, adj_x: bool = False, adj_y: bool = False, T: int = 0) -> Value:
    """circle's converter keeps TensorFlow's operator, with its element type as the option T."""
    return batch_matmul(a, b, adjoint_lhs=adj_x, adjoint_rhs=adj_y)
