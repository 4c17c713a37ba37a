"""Producers that decode each sample: a folder for each class, and pictures held in an array."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from strop.data.arrays import Arrays
from strop.data.augment import channels_last
from strop.data.classes import in_natural_order, numbered
from strop.data.examples import Column
from strop.data.images import ImagePreprocessing
from strop.data.npz import read_arrays
from strop.data.preprocessing import Preprocessing
from strop.data.producer import PROBES, Producer, Source, digest, spread
from strop.data.settings import kind_of
from strop.data.shapes import Dims, class_targets, only_slot
from strop.data.storage import CACHE_BYTES, SampleCache, reading
from strop.errors import StropError
from strop.graph.types import Array

_CLUTTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini", "$recycle.bin", "lost+found", "__pycache__"}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
DEEPEST = 32


class Decoded(Producer):
    """Classified samples that are costly to read, and so are cached from one epoch to the next."""

    thread_safe = True

    def __init__(self, numbers: Array, preprocessing: Preprocessing | None, cache_bytes: int) -> None:
        self.preprocessing, self._numbers = preprocessing, numbers
        self._cache = SampleCache(len(numbers), cache_bytes if preprocessing else 0)

    @abstractmethod
    def _decode(self, index: int) -> Array: ...

    def size(self, input_dims: Dims, label_dims: Dims) -> int:
        return len(self._numbers)

    def class_numbers(self, input_dims: Dims, label_dims: Dims) -> Array:
        return self._numbers

    def finalize(self, input_dims: Dims, label_dims: Dims, user_data: Any = None) -> Source:
        if label_dims is not None and not label_dims:
            return lambda index: (self._cache.get(index, self._decode), None)
        slot = only_slot(label_dims, "label", "A classified sample")
        class_targets(self._numbers.max(), slot)
        return lambda index: (self._cache.get(index, self._decode), class_targets(self._numbers[index], slot))


class Listing:
    """The files in a folder of class folders, at any depth. Hidden files and a file manager's own are left out."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        with reading(self.path):
            self.files = list(_walk(str(self.path), "", ()))
        nested = [file.split("/") for file in self.files if "/" in file and _kind(file)]
        if not nested:
            raise StropError(
                f"{self.path} has no folders of pictures, WAV clips, texts or .npy files.",
                remedy=f"Put each class's samples in a folder of its own, such as {self.path / 'cat' / '1.jpg'}.",
            )
        if all(parts[0].lower() in _SPLITS and len(parts) > 2 for parts in nested):
            names = sorted(
                {parts[0] for parts in nested}, key=lambda name: (not name.lower().startswith("train"), name)
            )
            raise StropError(
                f"{self.path} holds the splits {names}, not classes.", remedy=f"Use {self.path / names[0]}."
            )
        kinds = Counter(_kind(parts[-1]) for parts in nested)
        # Text files often lie beside other samples, as notes or captions.
        self.kind = str(max(kinds, key=lambda kind: (kind != "text", kinds[kind])))


class ClassFolders(Decoded):
    """A folder for each class, holding the files that `preprocessing` reads, or .npy files if it is None.

    Classes are numbered as in `labels` if every folder is among them, and otherwise in the order of their names.
    `skipped` lists the files that are not samples. At most `cache_bytes` of decoded samples are kept.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Listing,
        preprocessing: Preprocessing | None = None,
        labels: Sequence[str] | None = None,
        *,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        listing = path if isinstance(path, Listing) else Listing(path)
        kind = preprocessing.kind if preprocessing else "array"
        self.path = listing.path
        self.files: list[str] = []
        self.skipped: list[str] = []
        for file in listing.files:
            (self.files if "/" in file and _kind(file) == kind else self.skipped).append(file)
        if not self.files:
            raise StropError(f"{self.path} holds {listing.kind} files.", remedy="Give the preprocessing for those.")
        counts = Counter(file.partition("/")[0] for file in self.files)
        self.classes, numbers = numbered(list(counts), labels)
        super().__init__(np.repeat(numbers, list(counts.values())), preprocessing, cache_bytes)

    def name(self, index: int) -> str:
        return str(self.path / self.files[index])

    def fingerprint(self, input_dims: Dims, label_dims: Dims, user_data: Any = None) -> str:
        """Every file's name and size, and the start of a few. Copying or moving the folder does not change it."""
        sizes, starts = [], []
        for file in self.files:
            with reading(name := f"{self.path}/{file}"):
                sizes.append(os.stat(name).st_size)  # noqa: PTH116
        for index in spread(len(self.files), PROBES):
            with reading(self.name(index)):
                starts.append(np.fromfile(self.name(index), np.uint8, 1 << 16))
        return digest([self.files, sizes, self._numbers, *starts])

    def _decode(self, index: int) -> Array:
        path = self.path / self.files[index]
        return self.preprocessing.load(path) if self.preprocessing else read_arrays(path)["x"]


class PictureArrays(Decoded):
    """8-bit pictures in an array, to be resized and scaled as files would be, and their class numbers."""

    def __init__(
        self, pixels: Array, numbers: Array, preprocessing: ImagePreprocessing, *, cache_bytes: int = CACHE_BYTES
    ) -> None:
        self._arrays, self._steps = Arrays(pixels, numbers), preprocessing
        if (classes := self._arrays.class_numbers(None, None)) is None:
            raise StropError("Only pictures with a class each can be resized.", remedy="Save them at the model's size.")
        self._pixels = Column("pixels", channels_last(pixels), 0)
        super().__init__(classes, preprocessing, cache_bytes)

    def fingerprint(self, input_dims: Dims, label_dims: Dims, user_data: Any = None) -> str:
        return self._arrays.fingerprint(None, None)

    def _decode(self, index: int) -> Array:
        return self._steps.resized(self._pixels.take(np.array([index]))[0])


def _kind(file: str) -> str | None:
    return "array" if file.lower().endswith(".npy") else kind_of(file)


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back to a folder that is being listed
        return
    if len(above) > DEEPEST:
        raise StropError(f"{folder} is more than {DEEPEST} folders deep.")
    with reading(folder), os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: in_natural_order(entry.name))
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
            continue
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        elif entry.is_file() or entry.is_symlink():  # a broken link is a sample that cannot be read
            yield prefix + entry.name
