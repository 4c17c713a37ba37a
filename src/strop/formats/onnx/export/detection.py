"""A detector's choice among its boxes, around ONNX's NonMaxSuppression."""

from __future__ import annotations

import numpy as np

from strop.errors import UnsupportedError
from strop.formats.common.boxes import Detector
from strop.formats.writing.calls import call
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.types import FLOAT32, INT32, INT64, TensorType


def suppress(most: int, corners: Value, scores: Value, overlap: Value, floor: Value, sigma: Value) -> list[Value]:
    if sigma.scalar is None or sigma.scalar > 0:
        raise UnsupportedError("ONNX has no soft suppression.", remedy="Export the model with soft_nms_sigma=0.")
    # ONNX keeps a box whose overlap equals the threshold, so it gets the float below. At zero only the best is left.
    _, boxes = _survivors(corners, scores[None], most, ops.clip(overlap * (1 - 2**-24), 0, 1), floor)
    found = (boxes >= 0) & ((overlap > 0) | ops.equal(ops.constant(np.arange(most)), 0))
    boxes = ops.where(found, boxes, 0)
    return [boxes.astype(INT32), ops.where(found, ops.take(scores, boxes), 0), ops.sum(found.astype(INT32))]


def detect(detector: Detector, corners: Value, table: Value) -> list[Value]:
    thresholds = ops.constant(detector.overlap), ops.constant(detector.floor)
    if detector.per_class is None:
        _, boxes = _survivors(corners, ops.max(table, 1)[None], detector.most, *thresholds)
        _, ranked = ops.top_k(ops.take(table, boxes), min(detector.per_box, table.shape[1]))
        count = ops.sum((boxes >= 0).astype(FLOAT32))
        boxes, labels = ops.broadcast_to(boxes[:, None], ranked.shape).reshape(-1), ranked.reshape(-1)
    else:
        labels, boxes = _survivors(corners, table.transpose(1, 0), detector.per_class, *thresholds)
        scores = ops.where(boxes >= 0, _scores(table, boxes, labels), -float("inf"))
        _, best = ops.top_k(scores, min(detector.most, scores.size))
        boxes, labels = ops.take(boxes, best), ops.take(labels, best)
        count = ops.sum((boxes >= 0).astype(FLOAT32))

    def filled(x: Value) -> Value:
        kept = ops.where((boxes >= 0).reshape(-1, *[1] * (x.ndim - 1)), x.astype(FLOAT32), 0)
        return ops.pad(kept, [(0, detector.rows - boxes.size), *[(0, 0)] * (x.ndim - 1)])[None]

    return [*map(filled, (ops.take(corners, boxes), labels, _scores(table, boxes, labels))), count[None]]


def _scores(table: Value, boxes: Value, labels: Value) -> Value:
    return ops.take(table.reshape(-1), boxes * table.shape[1] + ops.maximum(labels, 0))


def _survivors(corners: Value, scores: Value, most: int, overlap: Value, floor: Value) -> tuple[Value, Value]:
    """The class and the box of up to `most` choices for each row of `scores`, then -1 in each place left over.

    The operator gives as many rows as it chooses. Adding a full set of fillers and cutting makes the shape static.
    """
    room = most * scores.shape[0]
    settings = ops.constant([most], INT64), overlap, floor
    chosen = call("NonMaxSuppression", TensorType(INT64, (room, 3)), corners[None], scores[None], *settings)
    rows = ops.concatenate([chosen, ops.full(chosen.shape, -1, INT64)])[:room]
    return rows[:, 1], rows[:, 2]
