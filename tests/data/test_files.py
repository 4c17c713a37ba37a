"""Folders and files of arrays, as people have them."""

import gzip
import io
import shutil
import struct
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from PIL import Image

from strop import StropError
from strop.data import ClassFolders, ImagePreprocessing, Loader, NumpyFile, RawFile, open_data
from strop.formats.base import TensorInfo

INPUTS = [TensorInfo("image", np.dtype(np.float32), (1, 8, 8, 3))]
STEPS = ImagePreprocessing(8, 8)


def put(path, grey=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (10 + grey, 12), grey).save(path, "PNG")


@pytest.fixture
def photos(tmp_path):
    root = tmp_path / "photos"
    for grey, name in enumerate(
        ["猫/a.PNG", "猫/2024/b.jpeg", unicodedata.normalize("NFD", "émeu/ü.png"), "Sea_Lion/1.JPG"]
    ):
        put(root / name, grey)
    for name in [
        "猫/.DS_Store",
        "猫/._a.PNG",
        "猫/Thumbs.db",
        "猫/notes.txt",
        "README.md",
        "__MACOSX/猫/a.png",
        ".git/a.png",
    ]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("not a picture")
    (root / "猫" / "loop").symlink_to(root)
    return root


def test_a_real_folder(photos):
    data = open_data(photos, INPUTS, preprocessing="0..255")
    assert data.found == {"Sea_Lion": 1, "émeu": 1, "猫": 2}
    assert data.skipped == ["README.md", "猫/notes.txt"]
    (batch,) = Loader(data.producer, data.input_dims)
    assert batch.inputs[0].mean((1, 2, 3)).tolist() == [3, 2, 1, 0]
    assert batch.targets[0].tolist() == [0, 1, 2, 2]


def test_the_models_labels_keep_their_numbers(photos):
    labels = ["猫", "dog", "émeu", "sea lion"]
    producer = ClassFolders(photos, STEPS, labels)
    assert producer.classes == labels
    assert Loader(producer, None, [(4,)]).take(range(4)).targets[0].argmax(1).tolist() == [3, 2, 0, 0]
    assert ClassFolders(photos, STEPS, labels[:3]).classes == ["Sea_Lion", "émeu", "猫"]
    with pytest.raises(StropError, match=r"could be any of the classes \[0, 4\]"):
        ClassFolders(photos, STEPS, [*labels, "猫"])


def test_numbered_folders_of_arrays_count_up(tmp_path):
    for number in range(12):
        (tmp_path / str(number)).mkdir()
        np.save(tmp_path / str(number) / "a.npy", np.full((8, 8, 3), number))
    data = open_data(tmp_path, INPUTS)
    (batch,) = Loader(data.producer, data.input_dims)
    assert batch.inputs[0][:, 0, 0, 0].tolist() == batch.targets[0].tolist() == list(range(12))


@pytest.mark.parametrize("name", ["cut.png", "phone.HEIC"])
def test_an_unreadable_sample_is_named(photos, name):
    (photos / "猫" / name).write_bytes((photos / "猫/a.PNG").read_bytes()[: 45 if name == "cut.png" else 0])
    with pytest.raises(StropError, match=f"Cannot read .*猫/{name}"):
        list(Loader(ClassFolders(photos, STEPS)))


def test_splits_are_not_taken_for_classes(tmp_path):
    put(tmp_path / "train/cat/1.png")
    put(tmp_path / "test/cat/1.png")
    with pytest.raises(StropError, match=r"not classes. Use .*train"):
        open_data(tmp_path, INPUTS)


@pytest.mark.parametrize(("room", "again"), [(0, 4), (3, 1), (4, 0)])
def test_the_cache_is_bounded(photos, monkeypatch, room, again):
    loader = Loader(ClassFolders(photos, STEPS, cache_bytes=room * 8 * 8 * 3))
    (first,) = loader
    calls, decode = [], ImagePreprocessing.decode
    monkeypatch.setattr(ImagePreprocessing, "decode", lambda *args: calls.append(1) or decode(*args))
    np.testing.assert_array_equal(next(iter(loader)).inputs[0], first.inputs[0])
    assert len(calls) == again


def test_a_folders_fingerprint(photos, tmp_path):
    def of(path, steps=STEPS):
        return Loader(ClassFolders(path, steps)).fingerprint()

    before = of(photos)
    moved = shutil.move(photos, tmp_path / "moved")
    (moved / "猫" / "loop").unlink()
    assert of(moved) == before != of(moved, ImagePreprocessing(8, 8, std=255))
    put(moved / "猫/a.PNG", 9)
    assert of(moved) != before


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("count", [5, 1500])
def test_npz(tmp_path, save, order, count):
    x = np.arange(count * 768, dtype=">f4").reshape(count, 3, 256).copy(order) % 251
    save(tmp_path / "a.npz", y=np.arange(count), ids=x, mask=x[:, 0])
    batch = Loader(NumpyFile(tmp_path / "a.npz"), {"mask": None, "ids": None}).take([count - 1, 2])
    np.testing.assert_array_equal(batch.inputs[1], x[[-1, 2]])
    assert batch.targets[0].tolist() == [count - 1, 2]


def test_npy_finds_its_labels(tmp_path):
    np.save(tmp_path / "X_mixed.npy", np.zeros((3, 8, 8, 3), np.uint8) + 51)
    np.save(tmp_path / "y_mixed.npy", [4, 4, 7])
    data = open_data(tmp_path / "X_mixed.npy", INPUTS, declared={"mean": 0, "std": 255})
    assert data.found == {"4": 2, "7": 1}
    np.testing.assert_allclose(Loader(data.producer, data.input_dims).take([0]).inputs[0], 0.2)


def test_damaged_arrays(tmp_path):
    stored = io.BytesIO()
    np.savez(stored, x=np.zeros(1 << 20))
    (tmp_path / "flipped.npz").write_bytes(stored.getvalue()[:9000] + b"\1" + stored.getvalue()[9001:])
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "cut.npy", np.zeros(1 << 20))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-1])
    for name, message in [("flipped.npz", "CRC"), ("objects.npy", "never unpickled"), ("cut.npy", "cut short")]:
        with pytest.raises(StropError, match=f"{name}.*{message}"):
            NumpyFile(tmp_path / name)


def test_raw_file(tmp_path):
    np.arange(21, dtype="<f4").tofile(tmp_path / "a.dat")
    batch = Loader(RawFile(tmp_path / "a.dat"), [(2, 2), (1,)], [(2,)]).take([2])
    assert [each.tolist() for each in (*batch.inputs, *batch.targets)] == [[[[14, 15], [16, 17]]], [[18]], [[19, 20]]]
    with pytest.raises(StropError, match="ends with 4 bytes"):
        Loader(RawFile(tmp_path / "a.dat"), [(3,)], [(1,)])


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_idx(tmp_path, suffix, pack):
    images = tmp_path / f"train-images-idx3-ubyte{suffix}"
    images.write_bytes(pack(struct.pack(">4I", 0x803, 2, 5, 6) + bytes([0] * 30 + [255] * 30)))
    (tmp_path / f"train-labels-idx1-ubyte{suffix}").write_bytes(pack(struct.pack(">2I2B", 0x801, 2, 7, 3)))
    data = open_data(images, INPUTS, preprocessing="-1..1")
    (batch,) = Loader(data.producer, data.input_dims)
    assert batch.inputs[0].shape == (2, 8, 8, 3)
    assert (batch.inputs[0].mean((1, 2, 3)).tolist(), batch.targets[0].tolist()) == ([-1, 1], [7, 3])


def test_memory_stays_flat_with_ten_times_the_data(tmp_path):
    script = """if True:
        import sys
        from strop.data import Loader, RawFile
        from strop.system.usage import peak_memory
        loader = Loader(RawFile(sys.argv[1]), [(65535,)], [(1,)], batch_size=2, shuffle=True)
        print(sum(len(batch.rows) for batch in loader), peak_memory())
    """
    peaks = []
    for count in (64, 640):
        with (tmp_path / "zeros").open("wb") as file:
            file.truncate(count << 18)
        seen, peak = subprocess.check_output([sys.executable, "-c", script, tmp_path / "zeros"]).split()
        assert int(seen) == count
        peaks.append(int(peak))
    assert peaks[1] - peaks[0] < 10 << 20
