"""From a detector's raw boxes to its answers. Suppression is a host call; all around it is graph."""

import numpy as np

from strop.errors import ShapeError
from strop.formats.common.boxes import Detector, Suppression
from strop.formats.limits import require_table_size
from strop.formats.tflite.registry import Setting, Static, tflite_rule
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.host import Host
from strop.graph.types import FLOAT32, INT32, TensorType

HOST_CALLS = ("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "custom:TFLite_Detection_PostProcess")
_COUNT = TensorType(INT32, ())


@tflite_rule("NON_MAX_SUPPRESSION_V5")
def soft_suppression(
    boxes: Value, scores: Value, most: Static, overlap: Setting, floor: Setting, sigma: Setting
) -> Values:
    if scores.ndim != 1 or boxes.shape != (scores.size, 4):
        raise ShapeError(f"The boxes {boxes.type} do not fit the scores {scores.type}.")
    require_table_size(most.item())
    types = (TensorType(INT32, (most.item(),)), TensorType(FLOAT32, (most.item(),)), _COUNT)
    settings = (each.reshape() for each in (overlap, floor, sigma))
    return Host("suppression", Suppression(most.item()), types).apply(boxes, scores, *settings)


@tflite_rule("NON_MAX_SUPPRESSION_V4")
def suppression(boxes: Value, scores: Value, most: Static, overlap: Setting, floor: Setting) -> Values:
    return soft_suppression(boxes, scores, most, overlap, floor, ops.constant(0.0))[::2]


@tflite_rule("custom:TFLite_Detection_PostProcess")
def detection_post_process(
    encodings: Value,
    scores: Value,
    anchors: Setting,
    *,
    max_detections: int,
    num_classes: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    max_classes_per_detection: int = 1,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
) -> Values:
    """Boxes, classes, scores and their count. Unused rows are zero."""
    counts = (max_detections, num_classes, max_classes_per_detection, detections_per_class)
    most, classes, per_box, per_class = map(int, counts)
    if scores.shape[:-1] != (1, anchors.shape[0]) or min(counts) < 1 or classes > scores.shape[-1]:
        raise ShapeError(f"The scores {scores.type} do not fit the anchors {anchors.type} and the options.")
    rows = most * per_box
    require_table_size(rows, 4)
    steps = encodings.reshape(anchors.shape[0], -1)[:, :4] / np.array([y_scale, x_scale, h_scale, w_scale])
    centres, halves = steps[:, :2] * anchors[:, 2:] + anchors[:, :2], 0.5 * ops.exp(steps[:, 2:]) * anchors[:, 2:]
    # A score that equals the threshold passes.
    floor = np.nextafter(np.float32(nms_score_threshold), np.float32(-np.inf)).item()
    detect = Detector(most, per_box, per_class if use_regular_nms else None, nms_iou_threshold, floor)
    types = tuple(TensorType(FLOAT32, shape) for shape in [(1, rows, 4), (1, rows), (1, rows), (1,)])
    corners = ops.concatenate([centres - halves, centres + halves], 1)
    return Host("detection", detect, types).apply(corners, scores[0, :, -classes:])
