import array
import weakref

import numpy as np
import pytest

from strop import StropError, TensorsData, TensorsInfo

INFO = TensorsInfo([("image", "uint8", (2, 3)), ("scores", np.float32, [4])])


class OnlyDLPack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


def test_info():
    assert (len(INFO), INFO.names, INFO.sizes, INFO.shapes) == (2, ["image", "scores"], [6, 16], [(2, 3), (4,)])
    renamed = INFO.replace("image", name="picture")
    assert renamed.equals(INFO) and renamed != INFO and INFO.clone() == INFO
    assert not INFO.replace(1, dtype="int32").equals(INFO) and not INFO.replace(1, shape=(5,)).equals(INFO)
    assert TensorsInfo().add(None, "int8", [1]) == (("", np.dtype("int8"), (1,)),)


def test_data_is_taken_without_a_copy():
    x, raw, typed = np.zeros((2, 3), np.uint8), bytearray(16), array.array("f", [0] * 4)
    first, second = TensorsData([OnlyDLPack(x), raw], INFO), TensorsData({"a": x.T, "b": typed})
    x[0, 1], typed[2], raw[:4] = 7, 3, np.float32(5).tobytes()
    assert (first["image"][0, 1], first["scores"][0], second["a"][1, 0], second[1][2]) == (7, 5, 7, 3)
    assert first.info == INFO and second.info.names == ["a", "b"]


def test_a_lone_tensor_may_be_bare_or_listed():
    info = TensorsInfo([("x", "float32", (None, 2))])
    x = np.float32([[1, 2]])
    for given in (x, [x], (x,), {"x": x}, [[1, 2]], x.tobytes(), [x.tobytes()], TensorsData(x)):
        assert TensorsData(given, info) == TensorsData(x)


def test_regions():
    data = INFO.zeros()
    data.write("image", [1, 2, 3], location=[1])
    data.write(0, [[8], [9]], location=[0, 2], size=[-1, 1])
    assert data[0].tolist() == [[0, 0, 8], [1, 2, 9]]
    box = data.read(0, [1, 1])
    box[...] = 0
    assert data.read(0, [1, 1]).tolist() == [[2, 9]]


def test_a_clone_shares_nothing():
    data = TensorsData([bytes(6), np.ones(4, np.float32)], INFO)
    clone = data.clone()
    assert clone == data and clone.info == INFO and not any(map(np.shares_memory, clone, data))
    clone.write(0, range(6))
    assert clone != data


def test_a_failed_clone_leaves_nothing():
    copies = []

    class Watched(np.ndarray):
        def copy(self):
            if copies:
                raise MemoryError
            made = np.array(self)
            copies.append(weakref.ref(made))
            return made

    data = INFO.zeros()
    data.arrays = tuple(x.view(Watched) for x in data)
    with pytest.raises(StropError, match="22 bytes") as kept:
        data.clone()
    assert kept.value and copies[0]() is None


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: TensorsInfo([("x", "real", [1])]), "name, dtype, shape"),
        (lambda: TensorsInfo([("x", "int8", [-1])]), "free axis is None"),
        (lambda: INFO.replace(0, shape=(None, 3)).zeros(), "free axis"),
        (lambda: INFO.replace("picture", name="x"), "no tensor 'picture'"),
        (lambda: TensorsData([bytes(5), bytes(16)], INFO), "5 bytes"),
        (lambda: TensorsData([np.zeros((3, 2)), bytes(16)], INFO), r"\[3, 2\].*\[2, 3\]"),
        (lambda: INFO.zeros().read(0, [0, 2], [1, 2]), "not inside"),
        (lambda: INFO.zeros().write(0, [1, 2], [1]), r"\[2\].*\[3\]"),
        (lambda: INFO.zeros().write(0, [300], [1, 2]), "cannot hold 300"),
        (lambda: TensorsData(bytes(2)).write(0, [1, 2]), "read-only"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(StropError, match=message):
        mistake()
