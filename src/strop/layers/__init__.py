"""Named layer types with declared properties, as builders of graphs."""

from strop.layers import types
from strop.layers.context import Layer
from strop.layers.registry import LAYER_TYPES, register_layer
from strop.layers.types.losses import register_loss

__all__ = ["LAYER_TYPES", "Layer", "register_layer", "register_loss", "types"]
