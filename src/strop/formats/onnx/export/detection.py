"""A detector's choice among its boxes, around ONNX's NonMaxSuppression."""

from __future__ import annotations

from strop.formats.common.boxes import Detector
from strop.formats.writing.calls import call
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.types import FLOAT32, INT64, TensorType


def detect(detector: Detector, corners: Value, table: Value) -> list[Value]:
    if detector.per_class is None:
        _, boxes = _survivors(detector, corners, ops.max(table, 1)[None], detector.most)
        _, ranked = ops.top_k(ops.take(table, boxes), min(detector.per_box, table.shape[1]))
        count = ops.sum((boxes >= 0).astype(FLOAT32))
        boxes, labels = ops.broadcast_to(boxes[:, None], ranked.shape).reshape(-1), ranked.reshape(-1)
    else:
        labels, boxes = _survivors(detector, corners, table.transpose(1, 0), detector.per_class)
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


def _survivors(detector: Detector, corners: Value, scores: Value, most: int) -> tuple[Value, Value]:
    """The class and the box of up to `most` choices for each row of `scores`, then -1 in each place left over.

    The operator gives as many rows as it chooses. Adding a full set of fillers and cutting makes the shape static.
    """
    room = most * scores.shape[0]
    settings = ops.constant([most], INT64), ops.constant(detector.overlap), ops.constant(detector.floor)
    chosen = call("NonMaxSuppression", TensorType(INT64, (room, 3)), corners[None], scores[None], *settings)
    rows = ops.concatenate([chosen, ops.full(chosen.shape, -1, INT64)])[:room]
    return rows[:, 1], rows[:, 2]
