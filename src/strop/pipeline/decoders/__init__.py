"""From a model's outputs to what they mean. Each mode of `tensor_decoder` gives data, and can draw it."""

from strop.pipeline.decoders.base import Decoder
from strop.pipeline.decoders.boxes import Boxes, Regions
from strop.pipeline.decoders.pictures import Labels, Poses, Segments

MODES: dict[str, type[Decoder]] = {
    "image_labeling": Labels,
    "bounding_boxes": Boxes,
    "tensor_region": Regions,
    "image_segment": Segments,
    "pose_estimation": Poses,
}
