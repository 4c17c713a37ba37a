"""Strop runs and fine-tunes deployed neural-network files."""

import importlib
from typing import TYPE_CHECKING, Any

from strop.errors import StropError

if TYPE_CHECKING:
    from strop import ops
    from strop.runtime.model import Model, load, load_async
    from strop.runtime.tensors import TensorsData, TensorsInfo
    from strop.training.optimizers import SGD, Adam, AdamW
    from strop.training.quantize import quantize
    from strop.training.trainer import Trainer

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Model",
    "StropError",
    "TensorsData",
    "TensorsInfo",
    "Trainer",
    "load",
    "load_async",
    "ops",
    "quantize",
]

# Each name is imported when first used, so that `import strop` and `strop --help` do not wait for NumPy.
_HOMES = {
    "strop.runtime.model": ("Model", "load", "load_async"),
    "strop.runtime.tensors": ("TensorsData", "TensorsInfo"),
    "strop.training.optimizers": ("SGD", "Adam", "AdamW"),
    "strop.training.quantize": ("quantize",),
    "strop.training.trainer": ("Trainer",),
}


def __getattr__(name: str) -> Any:
    if name in ("engine", "layers", "ops"):
        return importlib.import_module(f"strop.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(home), name))
    raise AttributeError(f"module 'strop' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
