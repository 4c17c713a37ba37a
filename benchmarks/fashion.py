"""Fashion-MNIST, from the four IDX files that Debian's dataset-fashion-mnist installs."""

import gzip
import os
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
LABELS = ["T-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]


def read(part: str) -> tuple[np.ndarray, np.ndarray]:
    """The pictures, as uint8 [n, 1, 28, 28], and the labels of "train" or "t10k"."""

    def after_header(name: str, header: int) -> np.ndarray:
        return np.frombuffer(
            gzip.decompress((FOLDER / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )

    return after_header("images-idx3", 16).reshape(-1, 1, 28, 28), after_header("labels-idx1", 8)
