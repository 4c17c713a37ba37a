"""From a producer's samples to batches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from strop.data.augment import Augment
from strop.data.classes import classes_in
from strop.data.producer import Pair, Producer, Source, blaming, conformed, digest
from strop.data.shapes import Dims
from strop.data.workers import in_turn
from strop.errors import ShapeError, StropError
from strop.graph.types import Array
from strop.system.cpus import usable_cpus
from strop.system.settings import require_count

USUAL_WORKERS = 4
# Each use of the seed draws from a stream of its own.
_SHUFFLE, _SPLIT, _AUGMENT = range(1, 4)


class Batch(NamedTuple):
    """Arrays in the model's order and in the element types that the producer gave."""

    inputs: list[Array]
    targets: list[Array]
    rows: Array  # the samples' indices in the producer, or their places in a stream; see `Producer.name`


@dataclass(eq=False)
class Loader:
    """Cuts batches. They depend on the data, the seed and the epoch alone: never on workers or on earlier calls.

    Arrays are indexed on the caller's thread. Other producers are read by `workers` threads (0: the caller's), each at
    most `prefetch` batches ahead. `user_data` holds an entry for each worker, which is passed to `finalize`; only with
    it is a stream read by several. `rows` limits the loader to those samples. `dataclasses.replace` makes a variant.
    """

    producer: Producer
    input_dims: Dims = None
    label_dims: Dims = None
    _: KW_ONLY
    batch_size: int = 32
    shuffle: bool = False  # a stream is never shuffled
    seed: int = 0
    augment: Augment | None = None
    workers: int | None = None
    prefetch: int = 2
    user_data: Sequence[Any] | None = None
    rows: Array | None = field(default=None, repr=False)
    renumber: Array | None = field(default=None, repr=False)  # the model's number for each of the producer's classes
    count: int | None = field(init=False)  # samples in an epoch, or None for a stream

    def __post_init__(self) -> None:
        for name, least in (("batch_size", 1), ("seed", 0), ("prefetch", 1)):
            require_count(name, getattr(self, name), least)
        self._dims = self.input_dims, self.label_dims
        self.examples = self.producer.examples(*self._dims)  # all of the producer's, whatever `rows` is
        size = self.examples.count if self.examples else self.producer.size(*self._dims)
        self.count = size if self.rows is None else len(self.rows)
        if self.count == 0:
            raise StropError("The data has no samples.")
        if self.rows is not None and (size is None or self.rows.min() < 0 or self.rows.max() >= size):
            raise StropError("rows must be indices of samples in data of known size.")
        self._shared = self.producer.thread_safe and size is not None and self.user_data is None
        usual = min(usable_cpus(), USUAL_WORKERS) if self._shared else len(self.user_data or [None])
        self._threads = usual if self.workers is None else require_count("workers", self.workers, 0, 256)
        readers = 1 if size is None and self.user_data is None else max(1, self._threads)
        self._user_data = [None] * readers if self.user_data is None else self.user_data
        if not isinstance(self._user_data, Sequence) or len(self._user_data) != readers:
            raise StropError(f"user_data must be a list with one entry for each of the {readers} workers.")

    @property
    def batch_count(self) -> int | None:
        """Batches in an epoch. Every sample comes once, so the last may be short."""
        return None if self.count is None else math.ceil(self.count / self.batch_size)

    def batches(self, epoch: int = 0, start: int = 0) -> Generator[Batch, None, None]:
        """One epoch, less its first `start` batches. To stop the workers early, close the generator."""
        require_count("epoch", epoch, 0)
        if self.count is None:
            yield from self._streamed(epoch, require_count("start", start, 0))
            return
        order, size = self.order(epoch), self.batch_size
        starts = range(require_count("start", start, 0) * size, len(order), size)
        if self.examples:
            for at in starts:
                yield self._finished(self.examples.take(order[at : at + size]), order[at : at + size], epoch)
            return
        shared = self.producer.finalize(*self._dims) if self._shared else None

        def share(worker: int) -> Iterator[Batch]:
            read = shared or self.producer.finalize(*self._dims, self._user_data[worker])
            for at in starts[worker :: len(self._user_data)]:
                yield self._read(read, order[at : at + size], epoch)

        shares = [share(worker) for worker in range(min(len(self._user_data), len(starts)))]
        yield from in_turn(shares, self.prefetch) if self._threads else itertools.chain(*shares)

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def order(self, epoch: int = 0) -> Array:
        """The indices of the samples, as that epoch visits them."""
        rows = self._all_rows("put in order")
        return np.random.default_rng([self.seed, _SHUFFLE, epoch]).permutation(rows) if self.shuffle else rows

    def take(self, rows: Sequence[int] | Array) -> Batch:
        """Those samples of the producer, not augmented, read on this thread."""
        wanted = np.asarray(rows, np.int64)
        if self.examples:
            return self._finished(self.examples.take(wanted), wanted, None)
        return self._read(self.producer.finalize(*self._dims, self._user_data[0]), wanted, None)

    def split(self, fraction: float = 0.1) -> tuple[Loader, Loader]:
        """Loaders for training and for validation. The second is neither shuffled nor augmented.

        Each class gives that part of its samples, to the nearest one, and keeps at least one for training.
        Samples that overlap count as one.
        """
        if not 0 < fraction < 1:
            raise StropError(f"The part to hold back must be between 0 and 1, not {fraction!r}.")
        rows = np.random.default_rng([self.seed, _SPLIT]).permutation(self._all_rows("split"))
        groups = rows if self.producer.overlaps is None else self.producer.overlaps[rows]
        leaders = np.sort(np.unique(groups, return_index=True)[1])
        if len(leaders) < 2:
            raise StropError("One sample cannot be split.", remedy="Add samples, or give separate validation data.")
        held = np.isin(groups, groups[leaders][_stratified(self._classes(rows[leaders]), fraction)])
        validation = replace(self, rows=np.sort(rows[held]), shuffle=False, augment=None)
        return replace(self, rows=np.sort(rows[~held])), validation

    def fingerprint(self) -> str:
        """Identifies the samples and their preprocessing, but not the batch size, the order or the augmentation."""
        steps = self.producer.preprocessing
        data = self.producer.fingerprint(*self._dims, self._user_data[0])
        return digest([data, self.count, self.rows, self.producer.classes, steps.to_json() if steps else None])

    def _classes(self, rows: Array) -> Array:
        """All alike if the targets are not classes."""
        if (numbers := self.producer.class_numbers(*self._dims)) is not None:
            numbers = numbers[rows]
        elif not self.examples:
            with closing(replace(self, rows=rows, shuffle=False, augment=None).batches()) as batches:
                numbers = classes_in(each.targets[0] if each.targets else np.zeros((1, 0)) for each in batches)
        return np.zeros(len(rows)) if numbers is None else numbers

    def _all_rows(self, purpose: str) -> Array:
        if self.count is None:
            raise StropError(f"A stream cannot be {purpose}.", remedy="Give the producer a size, or use two streams.")
        return np.arange(self.count) if self.rows is None else self.rows

    def _read(self, read: Source, rows: Array, epoch: int | None) -> Batch:
        if not callable(read):
            raise StropError("Only a producer with a size, whose finalize returns a function, can be read by index.")
        samples = []
        for index in rows.tolist():
            with blaming(self.producer, index):
                samples.append(conformed(read(index), *self._sample_dims()))
        return self._finished(self._stacked(samples, rows), rows, epoch)

    def _sample_dims(self) -> tuple[Dims, Dims]:
        # Until `finish`, a preprocessed input does not have the model's shape.
        return None if self.producer.preprocessing else self.input_dims, self.label_dims

    def _streamed(self, epoch: int, start: int) -> Iterator[Batch]:
        streams = [_chunks(self._stream(each), self.batch_size) for each in self._user_data]
        with closing(in_turn(streams, self.prefetch) if self._threads else streams[0]) as chunks:
            count = 0
            for samples in _chunks(itertools.chain.from_iterable(chunks), self.batch_size):
                rows = np.arange(count, count := count + len(samples))
                if rows[0] >= start * self.batch_size:
                    yield self._finished(self._stacked(samples, rows), rows, epoch)
        if not count:
            raise StropError("The stream gave no samples.", remedy="It must start again for each epoch.")

    def _stream(self, user_data: Any) -> Iterator[Pair]:
        source = self.producer.finalize(*self._dims, user_data)
        if not isinstance(source, Iterable):
            raise StropError("A producer with no size must return an iterator from finalize.", remedy="Define size.")
        samples, end = iter(source), object()
        for index in itertools.count():
            with blaming(self.producer, index):
                if (sample := next(samples, end)) is end:
                    return
                pair = conformed(sample, *self._sample_dims())
            yield pair

    def _stacked(self, samples: Sequence[Pair], rows: Array) -> Pair:
        shapes = [[list(array.shape) for array in (*inputs, *targets)] for inputs, targets in samples]
        for row, shape in zip(rows.tolist(), shapes, strict=True):
            if shape != shapes[0]:
                first, other = self.producer.name(int(rows[0])), self.producer.name(row)
                raise ShapeError(
                    f"A batch cannot hold both {first}, with shapes {shapes[0]}, and {other}, with {shape}.",
                    remedy="Pad or cut the samples to one size, or use a batch size of 1.",
                )
        inputs, targets = (list(map(np.stack, zip(*side, strict=True))) for side in zip(*samples, strict=True))
        return inputs, targets

    def _finished(self, pair: Pair, rows: Array, epoch: int | None) -> Batch:
        inputs, targets = pair
        if self.augment and epoch is not None:
            self._require_pictures()
            self.augment.apply(inputs[0], targets, [[self.seed, _AUGMENT, epoch, row] for row in rows.tolist()])
        if self.producer.preprocessing:
            inputs = self.producer.preprocessing.finish(inputs[0])
        if self.renumber is not None:
            if targets[0].dtype.kind not in "iu" or targets[0].size != len(rows):
                raise StropError("The data numbers its classes in another way than the model, and has one-hot labels.")
            targets = [self.renumber[targets[0]], *targets[1:]]
        return Batch(inputs, targets, rows)

    def _require_pictures(self) -> None:
        steps = self.producer.preprocessing
        columns = [self.examples.inputs[0], *self.examples.targets] if self.examples else []
        if (steps and steps.kind != "image") or any(column.axis != 0 for column in columns):
            raise StropError("Augmentation is for pictures, with the samples on the first axis.", remedy="Turn it off.")


def _chunks(samples: Iterator[Pair], size: int) -> Generator[list[Pair], None, None]:
    while chunk := list(itertools.islice(samples, size)):
        yield chunk


def _stratified(classes: Array, fraction: float) -> Array:
    """Which samples to hold back: the first few of each class."""
    _, group, counts = np.unique(classes, return_inverse=True, return_counts=True)
    wanted = min(max(1, round(fraction * len(classes))), len(classes) - 1)
    if len(counts) > len(classes) - wanted:  # too many to be classes; such labels are measurements
        return np.arange(len(classes)) < wanted
    quota = np.floor(counts * fraction).astype(np.int64)
    # What rounding down left over goes to the classes that it cost most.
    spare = np.flatnonzero(quota < counts - 1)
    quota[spare[np.argsort((quota - counts * fraction)[spare], kind="stable")[: wanted - quota.sum()]]] += 1
    rank = np.empty(len(classes), np.int64)
    rank[np.argsort(group, kind="stable")] = np.arange(len(classes)) - np.repeat(counts.cumsum() - counts, counts)
    held: Array = rank < quota[group]
    return held
