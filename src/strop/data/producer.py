"""The contract between a source of samples and the loader."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from strop.data.examples import Examples
from strop.data.preprocessing import Preprocessing
from strop.data.shapes import Dims, fitted, matched
from strop.errors import StropError
from strop.graph.types import Array

# (x, y), with no batch axis. Each is an array or a number, a tuple or dict of them, or None.
Sample: TypeAlias = tuple[Any, Any]
Source: TypeAlias = Callable[[int], Sample] | Iterator[Sample]
Pair: TypeAlias = tuple[list[Array], list[Array]]  # inputs and targets, in the model's order
PROBES = 16


class Producer(ABC):
    """A source of samples. Only `finalize` is required; add `size` if samples can be read by index."""

    # Whether many threads may call the one function that `finalize` returned. Otherwise each worker calls `finalize`
    # for a function of its own. A stream is never thread-safe, whatever this says.
    thread_safe: bool = False
    # The names of the classes, in the order of their numbers, if the data has names.
    classes: list[str] | None = None
    # How files became inputs. If set, a sample's x is what its `load` gave, and the loader applies its `finish`.
    preprocessing: Preprocessing | None = None
    # A number for each sample, if some have data in common. A split keeps those with the same number on one side.
    overlaps: Array | None = None

    @abstractmethod
    def finalize(self, input_dims: Dims, label_dims: Dims, user_data: Any = None) -> Source:
        """Check the shapes. Return a function from index to sample if `size` is known, and an iterator if not.

        This is called again for each epoch. The loader copies each sample, so a producer may reuse its arrays.
        """

    def size(self, input_dims: Dims, label_dims: Dims) -> int | None:
        """The number of samples, or None for a stream."""
        return None

    def name(self, index: int) -> str:
        """What errors and reports call a sample."""
        return f"sample {index}"

    def class_numbers(self, input_dims: Dims, label_dims: Dims) -> Array | None:
        """Each sample's class, if that is known without reading the samples. Otherwise a split reads them all once."""
        return None

    def examples(self, input_dims: Dims, label_dims: Dims) -> Examples | None:
        """All the samples as arrays, if they are held so. The loader then cuts batches by indexing, with no threads."""
        return None

    def fingerprint(self, input_dims: Dims, label_dims: Dims, user_data: Any = None) -> str:
        """Cheap to compute, the same for the same data in any process, and very likely another for other data.

        By default it covers a few samples, less any part that differs between two readings, as a random crop does.
        Reading a stream may use it up, so nothing of one is covered.
        """
        count, parts = self.size(input_dims, label_dims), []
        if count is not None and callable(read := self.finalize(input_dims, label_dims, user_data)):
            readings, wanted = [], None if self.preprocessing else input_dims
            for index in 2 * spread(count, PROBES).tolist():
                with blaming(self, index):
                    readings.append([digest(each) for each in conformed(read(index), wanted, label_dims)])
            half = len(readings) // 2
            parts = [each for each in zip(*readings, strict=True) if each[:half] == each[half:]]
        return digest([type(self).__name__, parts])


def conformed(sample: Any, input_dims: Dims, label_dims: Dims) -> Pair:
    """Copies of a sample's arrays, in the order and shapes wanted."""
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        raise StropError(f"A sample is a pair (x, y), not this {type(sample).__name__}.")
    inputs, targets = (
        [array.reshape(fitted(array.shape, slot)).copy() for slot, array in matched(*side)]
        for side in zip(sample, (input_dims, label_dims), ("input", "label"), strict=True)
    )
    return inputs, targets


@contextmanager
def blaming(producer: Producer, index: int) -> Iterator[None]:
    """Put the sample's name on whatever goes wrong inside."""
    try:
        yield
    except Exception as error:
        name = producer.name(index)
        if isinstance(error, StropError) and name in str(error):
            raise
        cause = str(error) if isinstance(error, StropError) else f"{type(error).__name__}: {error}"
        raise StropError(f"Cannot read {name}: {cause}") from error


def spread(count: int, most: int) -> Array:
    """Indices from first to last, evenly spaced."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def digest(parts: Iterable[Array | Sequence[object] | int | None]) -> str:
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype}{part.shape}".encode())
            state.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            state.update(ascii(part).encode())
    return state.hexdigest()
