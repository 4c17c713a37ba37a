"""SameDiff graphs, judged by upstream's own results, by ONNX Runtime and by NumPy."""

import contextlib

import numpy as np
import onnxruntime
import pytest
from onnx_models import ints, make_model, node, normal
from samediff_graphs import SAMPLES, flat_graph, needs_samples, op

import strop
from strop import StropError
from strop.formats.samediff import arrays
from strop.formats.samediff.file import SameDiffFile
from strop.formats.samediff.messages import FlatArray

X, IMAGE = normal(3, 4), normal(2, 4, 7, 6)
FILTERS, DEPTHWISE, BIAS, POSITIVE = normal(3, 2, 4, 5), normal(3, 2, 4, 2), normal(5), abs(normal(4)) + 0.5


def load(tmp_path, *graph, backend="reference", **more):
    (tmp_path / "m.fb").write_bytes(flat_graph(*graph, **more))
    return strop.load(tmp_path / "m.fb", backends=[backend])


def judged(operator, x, *stored, **attributes):
    names = {f"w{at}": each for at, each in enumerate(stored)}
    model = make_model([node(operator, " ".join(["x", *names]), "y", **attributes)], {"x": x}, {"y": None}, names, 19)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


def last(x):
    return np.ascontiguousarray(np.moveaxis(x, 1, -1))


OIHW, GROUPED = FILTERS.transpose(3, 2, 0, 1), DEPTHWISE.reshape(3, 2, 1, 8).transpose(3, 2, 0, 1)
POOL = {"kernel_shape": [3, 2], "strides": [2, 1]}
STATISTICS = (normal(4), POSITIVE, normal(4, seed=1), normal(4, seed=2))  # mean, variance, scale, offset
NORMALISED = (STATISTICS[2], STATISTICS[3], *STATISTICS[:2])

# The operator, its first input, its stored inputs, its arguments, and the right answer.
CASES = [
    ("conv2d", IMAGE, [FILTERS, BIAS], {"i": [3, 2, 2, 1, 1, 0, 1, 2, 0, 0]},
     lambda: judged("Conv", IMAGE, OIHW, BIAS, strides=[2, 1], pads=[1, 0, 1, 0], dilations=[1, 2])),
    ("conv2d", last(IMAGE), [OIHW], {"i": [3, 2, 2, 2, 0, 0, 1, 1, 1, 1, 1]},
     lambda: last(judged("Conv", IMAGE, OIHW, strides=[2, 2], auto_pad="SAME_UPPER"))),
    ("conv1d", IMAGE[..., 0], [FILTERS[:, 0]], {"i": [3, 1, 0, 2, 2, 0]},
     lambda: judged("Conv", IMAGE[..., 0], OIHW[..., 0], dilations=[2], pads=[4, 0])),
    ("depthwise_conv2d", IMAGE, [DEPTHWISE], {"i": [3, 2, 1, 1, 0, 0, 1, 1, 0, 0]},
     lambda: judged("Conv", IMAGE, GROUPED, group=4)),
    ("sconv2d", IMAGE, [DEPTHWISE, normal(1, 1, 8, 5), BIAS], {"i": [3, 2, 1, 1, 0, 0, 1, 1, 0, 0]},
     lambda: judged("Conv", judged("Conv", IMAGE, GROUPED, group=4), normal(1, 1, 8, 5).T.copy(), BIAS)),
    ("maxpool2d", last(IMAGE), [], {"i": [3, 2, 2, 1, 0, 0, 1, 1, 1, 0, 1]},
     lambda: last(judged("MaxPool", IMAGE, auto_pad="SAME_UPPER", **POOL))),
    ("avgpool2d", IMAGE, [], {"i": [3, 2, 2, 1, 1, 1, 1, 1, 0, 0]},
     lambda: judged("AveragePool", IMAGE, pads=[1] * 4, **POOL)),
    ("avgpool2d", IMAGE, [], {"i": [3, 2, 2, 1, 1, 1, 1, 1, 0, 1]},
     lambda: judged("AveragePool", IMAGE, pads=[1] * 4, count_include_pad=1, **POOL)),
    ("batchnorm", IMAGE, STATISTICS, {"i": [1, 1, 1], "t": [1e-3]},
     lambda: judged("BatchNormalization", IMAGE, *NORMALISED, epsilon=1e-3)),
    ("fused_batch_norm", last(IMAGE), NORMALISED, {"i": [0, 0]},
     lambda: last(judged("BatchNormalization", IMAGE, *NORMALISED, epsilon=1e-3))),
    ("layer_norm", X, STATISTICS[2:], {"i": [1]},
     lambda: judged("LayerNormalization", X, *STATISTICS[2:], epsilon=0.0)),
    ("standardize", np.ones((2, 4), np.float32), [], {"i": [1]}, lambda: np.zeros((2, 4))),
    ("lrn", last(IMAGE), [], {"i": [1], "t": [2, 0.1, 0.75]},
     lambda: last(judged("LRN", IMAGE, size=3, bias=2.0, alpha=0.3, beta=0.75))),
    ("biasadd", IMAGE, [POSITIVE], {"b": [True]}, lambda: IMAGE + POSITIVE[:, None, None]),
    ("matmul", X, [normal(5, 3)], {"i": [1, 1, 1], "t": [2, 0]}, lambda: 2 * normal(5, 3) @ X),
    ("relu_layer", X, [normal(4, 5), BIAS], {}, lambda: np.maximum(X @ normal(4, 5) + BIAS, 0)),
    *((name.lower(), X, [], {}, lambda name=name: judged(name, X))
      for name in ["Softmax", "Softplus", "Softsign", "Selu", "Elu", "Mish", "Sigmoid", "Tan", "Sign", "Erf"]),
    ("hard_sigmoid", X, [], {}, lambda: judged("HardSigmoid", X)),
    ("leakyrelu", X, [], {"scalar": 0.3}, lambda: judged("LeakyRelu", X, alpha=0.3)),
    ("relu6", 9 * X, [], {"scalar": 0}, lambda: np.clip(9 * X, 0, 6)),
    ("rsub_scalar", X, [], {"scalar": 2}, lambda: 2 - X),
    ("floormod", X, [POSITIVE], {}, lambda: X % POSITIVE),
    ("greater", X, [np.int32(0)], {}, lambda: X > 0),
    ("clipbyvalue", X, [], {"t": [-0.5, 0.25]}, lambda: np.clip(X, -0.5, 0.25)),
    ("reduce_mean", IMAGE, [], {"dimensions": [2, -1], "b": [True]}, lambda: IMAGE.mean((2, 3), keepdims=True)),
    ("reduce_norm2", X, [], {"dimensions": [2**31 - 1]}, lambda: np.linalg.norm(X)),
    ("reduce_max", X, [ints(1)], {"dimensions": [2**31 - 1]}, lambda: X.max(1)),
    ("argmax", IMAGE, [], {"i": [2, 3]}, lambda: IMAGE.reshape(2, 4, -1).argmax(-1)),
    ("cumsum", X, [], {"i": [0, 1, 1]}, lambda: X[:, ::-1].cumsum(1)[:, ::-1]),
    ("reshape", X, [], {"i": [-102, 2, -1]}, lambda: X.reshape(2, -1, order="F")),
    ("reshape", X, [], {"i": [-1, 2]}, lambda: X.reshape(-1, 2)),
    ("permute", IMAGE, [], {"i": [0, 2, 3, 1]}, lambda: last(IMAGE)),
    ("squeeze", X[None, :, None], [], {"i": [2]}, lambda: X[None]),
    ("concat", X, [X[:, :1], np.int32(1)], {"b": [True]}, lambda: np.hstack([X, X[:, :1]])),
    ("pad", X, [ints(0, 1, 2, 0).reshape(2, 2)], {"i": [1]}, lambda: np.pad(X, [(0, 1), (2, 0)], "reflect")),
    ("slice", X, [], {"i": [1, 0, -1, 2]}, lambda: X[1:, :2]),
    ("stridedslice", X, [ints(1, 1), ints(0, 0), ints(1, 2)], {"i": [0, 0, 2, 0, 1]}, lambda: X[1, 1::2]),
    ("gather", X, [ints(3, 0)], {"i": [1]}, lambda: X[:, [3, 0]]),
    ("reverse", X, [], {"i": [1]}, lambda: X[:, ::-1]),
    ("split", X, [], {"i": [2, 1]}, lambda: X[:, :2]),
    ("unstack", X, [], {"i": [1]}, lambda: X[:, 0]),
    ("shape_of", X, [], {}, lambda: ints(3, 4)),
    ("relu_layer", X, [normal(4, 5), BIAS], {"t": [0.5]}, lambda: np.maximum(X @ normal(4, 5) + BIAS, 0.5)),
    ("gelu", X, [], {}, lambda: X / (1 + np.exp(-1.702 * X))),
    ("reduce_sum", X, [], {"i": [1], "t": [1]}, lambda: X.sum(1, keepdims=True)),
    ("cumsum", X, [], {"i": [0, 0]}, lambda: X.cumsum().reshape(3, 4)),
    ("cumsum", IMAGE, [], {"i": [0, 0, 1, 0]}, lambda: IMAGE.reshape(8, 7, 6).cumsum(0).reshape(IMAGE.shape)),
    ("reverse", X, [], {}, lambda: X),
    ("gather", X, [], {"i": [1, 2]}, lambda: X[:, 2]),
    ("gather", X, [], {"i": [1, 2, 0]}, lambda: X[:, [2, 0]]),
    ("split", X, [np.int32(0)], {"i": [2, 1]}, lambda: X[:, :2]),
    ("squeeze", X[None, :, None], [ints(0)], {"i": [2]}, lambda: X[None]),
    ("lin_space", np.array(1, np.float32), [np.float32(5), np.int32(3)], {}, lambda: ints(1, 3, 5)),
    ("lin_space", np.array(1, np.float32), [np.float32(5), np.int32(3)], {"b": [False]}, lambda: ints(1, 6, 11)),
]  # fmt: skip


@pytest.mark.parametrize(("operator", "x", "others", "arguments", "answer"), CASES, ids=[case[0] for case in CASES])
def test_operator(operator, x, others, arguments, answer, tmp_path):
    stored = {f"w{at}": each for at, each in enumerate(others)}
    model = load(tmp_path, [op("y", operator, " ".join(["x", *stored]), **arguments)], {"x": x.shape}, stored)
    assert model(x).shape == answer().shape
    np.testing.assert_allclose(model(x), answer(), rtol=1e-4, atol=1e-5)


def test_an_argument_whose_meaning_depends_on_the_version_is_refused(tmp_path):
    layer = op("y", "xw_plus_b", "x w b", i=[1])
    with pytest.raises(StropError, match="transposed forms"):
        load(tmp_path, [layer], {"x": X.shape}, {"w": normal(4, 4), "b": POSITIVE})(X)


def test_a_graph_is_trained_and_saved_with_only_its_weights_changed(tmp_path):
    layers = [op("h", "xw_plus_b", "x w b"), op("y", "softmax", "h")]
    model = load(tmp_path, layers, {"x": [-1, 4]}, {"w": normal(4, 5), "b": BIAS}, backend="cpu")
    assert (model.inputs.shapes, model.outputs.shapes) == ([(None, 4)], [(None, 5)])
    trainer = strop.Trainer(model, loss="cross_entropy", optimizer=strop.SGD(0.1))
    assert trainer.step(X, [0, 1, 2]) > trainer.step(X, [0, 1, 2])
    model.save(tmp_path / "tuned.fb")
    assert (tmp_path / "tuned.fb").read_bytes() == flat_graph(layers, {"x": [-1, 4]}, dict(model.weights))


@needs_samples
def test_a_big_endian_file_is_written_back_as_it_was(tmp_path):
    path = SAMPLES / "channels_last_b1_k2_s1_d1_SAME_crelu.fb"
    model = strop.load(path, backends=["reference"])
    model.save(tmp_path / "same.fb")
    assert (tmp_path / "same.fb").read_bytes() == path.read_bytes()
    model.weights["conv2d/bias"] = [1, 2, 3]
    model.save(tmp_path / "changed.fb")
    assert strop.load(tmp_path / "changed.fb").weights["conv2d/bias"].tolist() == [1, 2, 3]


@needs_samples
def test_conditionals_take_the_side_that_their_inputs_choose():
    model, x = strop.load(SAMPLES / "simpleif_0_alt.fb"), np.ones((2, 2), np.float32)
    assert [model(x, limit)[0, 0] for limit in (np.float32(5), np.float32(3), np.float32(9))] == [3, -1, 3]
    assert strop.load(SAMPLES / "cond_true.fb")().tolist() == [1, 2, 3, 4, 5]


@needs_samples
def test_the_pooling_sample_agrees_with_onnx_runtime():
    model = strop.load(SAMPLES / "avg_pooling3d.fb")
    expected = judged("AveragePool", model.weights["in_0"], kernel_shape=[2, 2, 2], auto_pad="SAME_UPPER")
    np.testing.assert_allclose(model(), expected, atol=1e-6)


@needs_samples
def test_loops_and_tensor_arrays_are_refused_by_name():
    for pattern, name in (("*while*.fb", "loop_cond"), ("tensor_array*.fb", "tensorarrayv3")):
        for path in SAMPLES.glob(pattern):
            with pytest.raises(StropError, match=f"{path.name}.*loop frames, tensor arrays.*{name}"):
                strop.load(path)


@needs_samples
def test_a_damaged_file_gives_a_strop_error(tmp_path):
    whole, random = (SAMPLES / "non2d_1.fb").read_bytes(), np.random.default_rng(0)
    for cut in range(0, len(whole) - 100, 211):
        with pytest.raises(StropError, match=r"m\.fb"):
            SameDiffFile(tmp_path / "m.fb", whole[:cut])
    for _ in range(300):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[random.integers(len(whole), size=3)] = random.integers(256, size=3)
        with contextlib.suppress(StropError):
            SameDiffFile(tmp_path / "m.fb", damaged.tobytes())


def test_a_cycle_is_refused(tmp_path):
    with pytest.raises(StropError, match="cycle"):
        load(tmp_path, [op("a", "add", "x b"), op("b", "neg", "a")], {"x": [1]})


def test_arrays_are_written_as_in_real_files_and_read_in_any_order():
    assert arrays.encode(X[:2, :3]).shape.tolist() == [2, 2, 3, 3, 1, 8192, 1, 99]
    assert arrays.encode(np.array(1.0)).shape.tolist() == [0, 16384, 1, 99]
    assert arrays.encode(np.zeros(1, np.uint16)).shape[-3] == 65536 + 8388608
    raw = np.frombuffer(X.astype(">f4").tobytes("F"), np.uint8)
    assert np.array_equal(arrays.decode(FlatArray(ints(2, 3, 4, 1, 3, 8192, 1, 102), raw, 5, 1)), X)
    for dtype in ("?", "i1", ">u8", "f2", "U9"):
        assert np.array_equal(arrays.decode(arrays.encode(abs(X).astype(dtype))), abs(X).astype(dtype))
