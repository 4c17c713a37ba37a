"""Examples to train and evaluate on: producers give samples, and a `Loader` cuts them into batches."""

from strop.data.arrays import Arrays
from strop.data.augment import Augment
from strop.data.loader import Batch, Loader
from strop.data.preprocessing import Preprocessing
from strop.data.producer import Producer

__all__ = ["Arrays", "Augment", "Batch", "Loader", "Preprocessing", "Producer"]
