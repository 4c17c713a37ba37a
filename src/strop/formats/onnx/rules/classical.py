"""The linear models of `ai.onnx.ml`. The rest of that domain runs through onnx.reference."""

from typing import Literal

import numpy as np

from strop.formats.common.dynamic import OBJECT
from strop.formats.onnx.registry import Floats, Ints, Strings, onnx_rule
from strop.formats.onnx.rules.reductions import euclidean_norm
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.types import FLOAT32, INT64

ML = "ai.onnx.ml"


@onnx_rule("LinearClassifier", domain=ML)
def linear_classifier(
    x: Value,
    *,
    coefficients: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: Literal["NONE", "LOGISTIC", "SOFTMAX"] = "NONE",
) -> Values:
    rows = x.reshape(-1, x.shape[-1]).astype(FLOAT32)
    count = len(intercepts) or len(coefficients) // rows.shape[1]
    # Early converters wrote more coefficients than there are classes, and ONNX Runtime ignores the rest.
    weights = np.array(coefficients[: count * rows.shape[1]], FLOAT32).reshape(count, -1)
    scores = rows @ weights.T + np.array(intercepts or 0, FLOAT32)
    both = ops.concatenate([-scores, scores], 1) if count == 1 else scores  # one score is that of the second class
    labels = np.array(classlabels_strings, OBJECT) if classlabels_strings else np.array(classlabels_ints, INT64)
    chosen = ops.take(ops.constant(labels), ops.argmax(both))
    if post_transform == "LOGISTIC":
        return chosen, ops.sigmoid(both)
    if count == 1:
        return chosen, ops.concatenate([1 - scores, scores], 1)
    return chosen, ops.softmax(scores) if post_transform == "SOFTMAX" else scores


@onnx_rule("Normalizer", domain=ML)
def normalizer(x: Value, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Value:
    x = x.astype(FLOAT32)
    size = {"MAX": ops.max(x, -1, True), "L1": ops.sum(abs(x), -1, True), "L2": euclidean_norm(x, -1, True)}[norm]
    return x / ops.where(ops.equal(size, 0), 1, size)


@onnx_rule("Scaler", domain=ML)
def scaler(x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Value:
    return (x.astype(FLOAT32) - np.array(offset, FLOAT32)) * np.array(scale, FLOAT32)
