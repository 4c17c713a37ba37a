"""What every format offers the rest of Strop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from strop.graph.core import Graph, Variable
from strop.graph.types import DType, TensorType


class TensorInfo(NamedTuple):
    """An input or output as the file declares it. A free axis is None."""

    name: str
    dtype: DType
    shape: tuple[int | None, ...]


class ModelFile(ABC):
    """An opened file. It owns the weights; graphs read them and trainers update them in place."""

    path: Path
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    weights: dict[str, Variable]  # every stored parameter, in the file's names and layouts
    labels: list[str] | None  # the classes' names, if the file has them

    @abstractmethod
    def graph(self, types: Sequence[TensorType]) -> Graph:
        """The model for inputs of these types.

        What the format knows must not be trained, such as running statistics, is read through `stop_gradient`.
        """

    @abstractmethod
    def replace_head(self, classes: int, labels: list[str] | None, types: Sequence[TensorType]) -> None:
        """Give the last layer `classes` outputs and fresh weights. `types` are inputs that the model accepts."""

    @abstractmethod
    def save(self, path: Path) -> None:
        """Write the file atomically, with the weights as they are now."""
