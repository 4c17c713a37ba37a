"""The training engine: a model built from handles, layer by layer."""

from strop.engine.engine import Capacity, TrainingEngine
from strop.engine.handles import DatasetHandle, LayerHandle, ModelHandle, OptimizerHandle, SchedulerHandle
from strop.layers import register_layer, register_loss

__all__ = [
    "Capacity",
    "DatasetHandle",
    "LayerHandle",
    "ModelHandle",
    "OptimizerHandle",
    "SchedulerHandle",
    "TrainingEngine",
    "register_layer",
    "register_loss",
]
