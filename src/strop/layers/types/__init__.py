"""The built-in layer types. Importing a module registers its types."""

from strop.layers.types import arithmetic, attention, dense, losses, norms, preprocessing, recurrent, shapes, windows

__all__ = ["arithmetic", "attention", "dense", "losses", "norms", "preprocessing", "recurrent", "shapes", "windows"]
