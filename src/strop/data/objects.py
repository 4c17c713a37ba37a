"""Producers over Python functions and objects, and random samples."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from strop.data.arrays import Arrays
from strop.data.producer import Producer, Sample, Source, conformed
from strop.data.shapes import Dims, fixed_shapes
from strop.errors import ShapeError, StropError
from strop.system.settings import require_count


class Callback(Producer):
    """With a `size`, `function(index, user_data)` gives that sample.

    With none, `function(user_data)` gives the next sample, or None to end the epoch, and must then start again.
    A loader's entries of user data take the place of `user_data`.
    """

    def __init__(
        self, function: Callable[..., Any], size: int | None = None, *, user_data: Any = None, thread_safe: bool = False
    ) -> None:
        if not callable(function):
            raise StropError(f"A callback must be a function, not {function!r}.")
        self._function, self._user_data = function, user_data
        self._size = None if size is None else require_count("size", size)
        self.thread_safe = thread_safe and size is not None
        self._lock = threading.Lock()

    def size(self, input_dims: Dims, label_dims: Dims) -> int | None:
        return self._size

    def finalize(self, input_dims: Dims, label_dims: Dims, user_data: Any = None) -> Source:
        own = self._user_data if user_data is None else user_data
        if self._size is None:
            return self._stream(own)
        # Workers with no data of their own would share the function's state, so they take turns.
        guard = nullcontext() if self.thread_safe or user_data is not None else self._lock

        def read(index: int) -> Sample:
            with guard:
                inputs, targets = conformed(self._function(index, own), input_dims, label_dims)
            return tuple(inputs), tuple(targets)

        return read

    def _stream(self, user_data: Any) -> Iterator[Sample]:
        while (sample := self._function(user_data)) is not None:
            yield sample


class Indexed(Callback):
    """Anything with `len` whose items are pairs (x, y), such as a list or a PyTorch `Dataset`."""

    def __init__(self, dataset: Any, *, thread_safe: bool = False) -> None:
        size = require_count("The number of samples", len(dataset))
        super().__init__(lambda index, _: dataset[index], size, thread_safe=thread_safe)

    def finalize(self, input_dims: Dims, label_dims: Dims, user_data: Any = None) -> Source:
        return super().finalize(input_dims, label_dims)  # there is one dataset, whatever the workers are given


class Stream(Producer):
    """An iterable of pairs (x, y), or a function that returns one for each epoch, given any user data."""

    def __init__(self, samples: Iterable[Sample] | Callable[..., Iterable[Sample]]) -> None:
        self._samples, self._used = samples, False

    def finalize(self, input_dims: Dims, label_dims: Dims, user_data: Any = None) -> Source:
        samples = self._samples
        if not isinstance(samples, Iterable):
            return iter(samples() if user_data is None else samples(user_data))
        if user_data is not None:
            raise StropError("Every worker would read the same samples.", remedy="Pass a function of the user data.")
        if self._used:
            raise StropError("An iterator can be read only once.", remedy="Pass the function that makes it, or a list.")
        self._used = isinstance(samples, Iterator)
        return iter(samples)


class RandomOneHot(Producer):
    """Uniform inputs and random one-hot labels, the same in each epoch. The dims must be exact."""

    thread_safe = True

    def __init__(self, size: int = 512, low: float = 0.0, high: float = 1.0, seed: int = 0) -> None:
        if not low <= high:
            raise StropError(f"low must not be above high, but they are {low} and {high}.")
        self._size, self._range, self._seed = require_count("size", size), (low, high), require_count("seed", seed, 0)

    def size(self, input_dims: Dims, label_dims: Dims) -> int:
        return self._size

    def finalize(self, input_dims: Dims, label_dims: Dims, user_data: Any = None) -> Source:
        inputs, labels = (
            fixed_shapes(input_dims, "input", "Random data"),
            fixed_shapes(label_dims, "label", "Random data"),
        )
        for shape in labels:
            if not shape or math.prod(shape) != shape[-1]:
                raise ShapeError(f"A one-hot label is a single row, which {list(shape)} is not.")

        def read(index: int) -> Sample:
            random = np.random.default_rng([self._seed, index])
            x = tuple(random.uniform(*self._range, shape).astype(np.float32) for shape in inputs)
            return x, tuple(np.eye(1, n, int(random.integers(n)), np.float32)[0] for *_, n in labels)

        return read


def as_producer(data: Any) -> Producer:
    """From a producer, a pair (x, y) of arrays, an indexable dataset, an iterable, or a function that returns one."""
    if isinstance(data, Producer):
        return data
    if isinstance(data, tuple | list) and len(data) == 2:
        two_samples = isinstance(data, list) and all(isinstance(each, tuple) and len(each) == 2 for each in data)
        return Indexed(data) if two_samples else Arrays(*data)
    if not isinstance(data, str | bytes | Mapping | np.ndarray):
        # PyTorch's IterableDataset inherits a __getitem__ that only raises.
        iterable_only = any(each.__name__ == "IterableDataset" for each in type(data).__mro__)
        if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not iterable_only:
            return Indexed(data)
        if isinstance(data, Iterable) or callable(data):
            return Stream(data)
    raise StropError(f"Cannot use a {type(data).__name__} as data.", remedy="Pass a pair (x, y), a path or a producer.")
