"""What a worker process is asked to run, and with which library."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class Side:
    """One library at one setting: a column of a table."""

    name: str
    runner: str  # A module of `benchmarks.runners`.
    options: Mapping[str, Any] = field(default_factory=dict)  # Keywords for that module's functions.
    environment: Mapping[str, str] = field(default_factory=dict)
    python: str = sys.executable

    @property
    def is_peer(self) -> bool:
        return self.runner != "strop"


STROP_SIDES = (Side("strop", "strop"), Side("strop-float32", "strop", {"precision": "float32"}))


@dataclass(frozen=True)
class Training:
    """Steps of cross-entropy on one batch, training every weight."""

    model: Path
    x: np.ndarray
    y: np.ndarray
    optimizer: Literal["SGD", "Adam"]
    rate: float
    threads: int


@dataclass(frozen=True)
class Inference:
    model: Path
    inputs: tuple[np.ndarray, ...]  # In the file's order.
    threads: int
