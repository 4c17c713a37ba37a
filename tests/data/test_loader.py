"""The loader keeps its promises for every kind of producer."""

import itertools
import threading
from dataclasses import replace

import numpy as np
import pytest

from strop import StropError
from strop.data import Arrays, Augment, Callback, Indexed, Loader, Producer, RandomOneHot, Stream, as_producer

COUNT = 23


class Cursor(Producer):
    """Reuses one buffer for each call of finalize, and notes which threads use it."""

    def __init__(self):
        self.readers = []

    def size(self, input_dims, label_dims):
        return COUNT

    def finalize(self, input_dims, label_dims, user_data=None):
        buffer, threads = np.zeros(2), set()
        self.readers.append((user_data, threads))

        def read(index):
            threads.add(threading.current_thread())
            buffer[:] = index
            return buffer, index % 3

        return read


def sample(index, _=None):
    return np.full(2, float(index)), index % 3


def values(batches):
    return [batch.inputs[0][:, 0].astype(int).tolist() for batch in batches]


def arrays():
    return Arrays(np.arange(COUNT, dtype=float).repeat(2).reshape(-1, 2), np.arange(COUNT) % 3)


PRODUCERS = [
    arrays,
    Cursor,
    lambda: Callback(sample, COUNT, thread_safe=True),
    lambda: Indexed(list(map(sample, range(COUNT)))),
]


@pytest.mark.parametrize("make", PRODUCERS)
@pytest.mark.parametrize("workers", [0, 1, 3, 9])
def test_order_depends_on_seed_and_epoch_alone(make, workers):
    loader = Loader(make(), batch_size=5, shuffle=True, seed=4, workers=workers)
    found = values(loader.batches(2))
    assert found == values(replace(loader, producer=arrays()).batches(2))
    assert sorted(itertools.chain(*found)) == list(range(COUNT))
    assert found != values(loader.batches(3))
    assert found != values(replace(loader, seed=5).batches(2))
    for start in (1, 4, 5):
        assert values(loader.batches(2, start)) == found[start:]
    assert all((batch.targets[0] == batch.rows % 3).all() for batch in loader)


def test_an_unsafe_producer_is_replicated():
    producer = Cursor()
    list(Loader(producer, batch_size=2, user_data="abc"))
    assert sorted((data, len(threads)) for data, threads in producer.readers) == [("a", 1), ("b", 1), ("c", 1)]


def test_a_stream_is_replicated_only_with_user_data():
    shards = Stream(lambda shard=range(COUNT): map(sample, shard))
    assert values(Loader(shards, batch_size=COUNT, workers=4)) == [list(range(COUNT))]
    loader = Loader(shards, batch_size=4, user_data=[range(3), range(3, 20), range(20, COUNT)])
    found = values(loader)
    assert sorted(itertools.chain(*found)) == list(range(COUNT))
    assert list(map(len, found)) == [4] * 5 + [3]
    assert values(loader.batches(start=2)) == found[2:]
    with pytest.raises(StropError, match="one entry for each of the 2 workers"):
        replace(loader, workers=2)
    with pytest.raises(StropError, match="same samples"):
        list(replace(loader, producer=Stream([sample(0)])))


def test_a_callback_ends_its_epoch_with_none():
    script = itertools.cycle([sample(0), sample(1), None])
    loader = Loader(Callback(next, user_data=script))
    assert values(loader) == values(loader) == [[0, 1]]


def test_a_used_iterator_is_not_an_empty_epoch():
    loader = Loader(as_producer(map(sample, range(3))))
    assert values(loader) == [[0, 1, 2]]
    with pytest.raises(StropError, match="only once"):
        list(loader)


def test_prefetch_is_bounded_and_closing_stops_the_workers():
    seen, filled = [], threading.Event()

    def endless():
        for index in itertools.count():
            seen.append(index)
            if index == 7:
                filled.set()
            yield sample(index)

    batches = Loader(Stream(endless), batch_size=2, prefetch=3).batches()
    next(batches)
    assert filled.wait(30)
    batches.close()
    assert len(seen) == 8
    assert "strop-loader" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda: 1 / 0, "sample 7: ZeroDivisionError"),
        (lambda: (np.zeros(3), 0), r"sample 7: 'input' takes samples of shape \[2\]"),
        (lambda: np.zeros(2), "sample 7: A sample is a pair"),
        (lambda: (np.zeros(2), "cat"), "sample 7: 'label' must hold real numbers"),
        (lambda: (np.zeros(2), [0, 1]), "both sample 4.* and sample 7"),
    ],
)
def test_an_error_names_its_sample(streamed, bad, message):
    def read(index, _=None):
        return bad() if index == 7 else sample(index)

    producer = Stream(lambda: map(read, range(9))) if streamed else Callback(read, 9)
    batches = Loader(producer, [(2,)], batch_size=4, workers=2).batches()
    assert values([next(batches)]) == [[0, 1, 2, 3]]
    with pytest.raises(StropError, match=message):
        next(batches)


def test_several_inputs_by_name_time_major_and_shared():
    steps, table = np.arange(30.0).reshape(3, 5, 2), np.eye(4)
    producer = Arrays({"table": table, "steps": steps}, (np.arange(5), np.ones((5, 2))), input_axes=[1, None])
    dims = {"steps": (None, 2), "table": (4, 4)}
    batch = Loader(producer, dims).take([4, 1])
    np.testing.assert_array_equal(batch.inputs[0], steps[:, [4, 1]])
    np.testing.assert_array_equal(batch.inputs[1], table)
    assert [each.shape for each in batch.targets] == [(2,), (2, 2)]
    np.testing.assert_array_equal(producer.finalize(dims, None)(3)[0][0], steps[:, 3])


def test_shapes_are_folded_but_never_transposed():
    assert Loader(Arrays(np.zeros((2, 6))), [(2, 3, 1)]).take([0]).inputs[0].shape == (1, 2, 3, 1)
    with pytest.raises(StropError, match=r"\[3, 4, 4\], but got \[4, 4, 3\]"):
        Loader(Arrays(np.zeros((2, 4, 4, 3))), [(3, 4, 4)])
    with pytest.raises(StropError, match="'input' has 2, 'label' has 3"):
        Loader(Arrays(np.zeros(2), np.zeros(3)))


@pytest.mark.parametrize("seed", range(20))
def test_split_is_stratified(seed):
    random = np.random.default_rng(seed)
    counts, fraction = np.array([1, 40, *random.integers(2, 60, 4)]), random.uniform(0.05, 0.5)
    y = random.permutation(np.arange(6).repeat(counts))
    training, held = Loader(Arrays(y, np.eye(6)[y] if seed % 2 else y), seed=seed).split(fraction)
    assert sorted([*training.rows, *held.rows]) == list(range(len(y)))
    assert (abs(np.bincount(y[held.rows], minlength=6) - fraction * counts) <= 1).all()
    assert set(y[training.rows]) == set(range(6))


def test_split_of_an_indexed_dataset_is_stratified():
    _, held = Loader(Indexed([(0.0, int(index < 10)) for index in range(100)])).split(0.5)
    assert (held.rows < 10).sum() == 5


@pytest.mark.parametrize("y", [np.linspace(0, 1, 20), np.arange(20)])
def test_split_of_measurements(y):
    assert [each.count for each in Loader(Arrays(y, y)).split(0.25)] == [15, 5]


def test_fingerprints():
    def of(producer):
        return Loader(producer).fingerprint()

    changed = arrays()
    changed.x[11, 1] += 1
    assert of(arrays()) == of(arrays()) != of(changed)
    assert of(Callback(sample, 9)) == of(Callback(sample, 9)) != of(Callback(lambda at, _: sample(at + 1), 9))
    noisy = [Callback(lambda at, _, n=n: (np.random.default_rng().random(), at % n), 9) for n in (2, 2, 3)]
    assert of(noisy[0]) == of(noisy[1]) != of(noisy[2])
    assert len({each.fingerprint() for each in Loader(arrays()).split()}) == 2


@pytest.mark.parametrize("channels_first", [False, True])
def test_augmentation_follows_the_sample_and_moves_its_mask(channels_first):
    masks = np.random.default_rng(0).integers(0, 200, (12, 9, 10), np.uint8)
    x = np.stack([masks] * 3, 1 if channels_first else 3)
    loader = Loader(Arrays(x.copy(), masks.copy()), batch_size=12, augment=Augment(shift=0.3))
    (whole,) = loader.batches(1)
    np.testing.assert_array_equal(whole.inputs[0].max(1 if channels_first else 3), whole.targets[0])
    for batch in replace(loader, batch_size=5, shuffle=True).batches(1):
        np.testing.assert_array_equal(batch.inputs[0], whole.inputs[0][batch.rows])
    assert not np.array_equal(whole.inputs[0], next(loader.batches(2)).inputs[0])
    np.testing.assert_array_equal(loader.take(range(12)).inputs[0], x)


def test_brightness_does_not_wrap():
    (batch,) = Loader(Arrays(np.full((30, 5, 5), 250, np.uint8)), augment=Augment(brightness=0.2))
    assert 200 <= batch.inputs[0].min() < 240
    assert batch.inputs[0].max() == 255


def test_random_one_hot():
    (batch,) = Loader(RandomOneHot(30, -2, -1), [(3, 2)], [(1, 1, 4)])
    assert -2 <= batch.inputs[0].min() < batch.inputs[0].max() <= -1
    assert batch.targets[0].shape == (30, 1, 1, 4)
    assert (batch.targets[0].sum(3) == 1).all() and batch.targets[0].any(0).all()
    with pytest.raises(StropError, match="single row"):
        list(Loader(RandomOneHot(), [(1,)], [(2, 4)]))
