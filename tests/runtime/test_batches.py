"""Any number of samples goes through a file, and a wrong shape is never taken for a batch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx_models import normal
from text_models import classifier, judge, write

import strop


def one_by_one(path, inputs, input_axes, output_axes):
    """ONNX Runtime on each sample alone."""
    count = inputs[0].shape[input_axes[0]]
    runs = [
        judge(path, *(x if axis is None else x.take([at], axis) for x, axis in zip(inputs, input_axes, strict=True)))
        for at in range(count)
    ]
    return [np.concatenate(parts, axis) for *parts, axis in zip(*runs, output_axes, strict=True)]


def recurrent(folder, time, batch):
    signature = f"(float[{time}, {batch}, 3] x, float[1, {batch}, 4] h)"
    signature += f" => (float[{time}, 1, {batch}, 4] y, float[1, {batch}, 4] last)"
    body = '{ y, last = RNN<hidden_size = 4>(x, w, r, "", "", h) }'
    return write(folder, signature + body, w=normal(1, 4, 3), r=normal(1, 4, 4))


@pytest.mark.parametrize("batch", [1, "N"])
@pytest.mark.parametrize("count", [1, 7, 64])
def test_any_batch_size(tmp_path, batch, count):
    path, x = classifier(tmp_path, batch), normal(count, 2, 2)
    expected = judge(classifier(tmp_path, "N"), x)[0]
    assert_allclose(strop.load(path, threads=2)(x), expected, atol=1e-5)


@pytest.mark.parametrize(("time", "batch"), [(5, 1), ("T", 1), (5, "N"), ("T", "N")])
def test_time_major_input_with_a_state(tmp_path, time, batch):
    path, inputs = recurrent(tmp_path, time, batch), [normal(5, 6, 3), normal(1, 6, 4)]
    for ours, theirs in zip(strop.load(path)(*inputs), one_by_one(path, inputs, [1, 1], [2, 1]), strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("batch", [1, "N"])
def test_inputs_without_a_batch_axis_are_shared(tmp_path, batch):
    graph = f"(float[{batch}, 3] x, float[3] shift, float[1] gain) => (float[{batch}, 3] y)"
    path = write(tmp_path, graph + "{ moved = Add(x, shift) y = Mul(moved, gain) }")
    x, shift, gain = normal(3, 3), normal(3), normal(1)
    assert_allclose(strop.load(path)(x, shift, gain), (x + shift) * gain, atol=1e-6)


def test_samples_that_mix_are_never_split(tmp_path):
    graph = "(float[N, 3] x) => (float[N, 3] y) { mean = ReduceMean<axes = [0]>(x) y = Sub(x, mean) }"
    x = normal(4096, 3) + np.arange(4096, dtype=np.float32)[:, None] / 4096
    assert_allclose(strop.load(write(tmp_path, graph), threads=2)(x), x - x.mean(0), atol=1e-4)


def test_a_free_batch_declared_over_a_constant_reshape(tmp_path):
    graph = "(float[N, 2, 2] x) => (float[N, 4] y) { y = Reshape(x, row) }"
    x = normal(6, 2, 2)
    assert_allclose(strop.load(write(tmp_path, graph, row=np.array([1, 4])))(x), x.reshape(6, 4))


def test_an_output_whose_batch_axis_was_squeezed_away_gets_one_back(tmp_path):
    model = strop.load(write(tmp_path, "(float[1, 3] x) => (float[3] y) { y = Squeeze(x) }"))
    assert model(normal(1, 3)).shape == (3,)
    assert_allclose(model(normal(4, 3)), normal(4, 3))


@pytest.mark.parametrize(
    ("declared", "given"),
    [
        ("1, 1, 4, 4", (1, 3, 4, 4)),  # colour for grey
        ("1, 1, 4, 4", (3, 4, 4)),
        ("1, 3, 4, 4", (1, 4, 4, 3)),
        ("N, 1, 4, 4", (5, 3, 4, 4)),
        ("N, 1, 4", (5, 3, 4)),  # a channel, since nothing flows along the first axis
        ("4, 1, 4, 4", (4, 3, 4, 4)),
        ("4, 3", (8, 3)),
        ("1, 4", (4,)),
        ("1, 4", (1, 8)),
    ],
)
def test_a_wrong_shape_is_not_a_batch(tmp_path, declared, given):
    model = strop.load(write(tmp_path, f"(float[{declared}] x) => (float[{declared}] y) {{ y = Relu(x) }}"))
    with pytest.raises(strop.StropError, match=rf"'x' has the shape \{list(given)}, but the model takes"):
        model(np.ones(given))


def test_inputs_must_agree_on_the_batch(tmp_path):
    model = strop.load(write(tmp_path, "(float[1, 3] a, float[1, 3] b) => (float[1, 3] y) { y = Add(a, b) }"))
    with pytest.raises(strop.StropError, match="'b' has 1 samples, but 'a' has 4"):
        model(np.ones((4, 3)), np.ones((1, 3)))


@pytest.mark.parametrize("ending", ["Softmax<axis = 1>", "Tanh"])
@pytest.mark.parametrize("count", [2, 5, 257])
def test_a_squeeze_that_would_take_the_batch_axis_from_a_piece_of_one(tmp_path, ending, count):
    def model(middle):
        body = f"{{ a = MatMul(x, w) b = {middle}(a) y = {ending}(b) }}"
        return write(tmp_path, "(float[N, 4] x) => (float[N, 3] y)" + body, w=normal(4, 3))

    path, x, y = model("Squeeze"), normal(count, 4), normal(count, 3)
    squeezing, plain = strop.load(path, threads=2), strop.load(model("Identity"), threads=2)
    assert_allclose(squeezing(x), judge(path, x)[0], atol=1e-5)
    for each in (squeezing, plain):
        trainer = strop.Trainer(each, "mse", strop.SGD(0.5))
        trainer.step(x, y)
        trainer.step(x[:1], y[:1])  # a short last batch
    assert_allclose(squeezing.weights["w"], plain.weights["w"], atol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        "n = Shape<end = 1>(x)  m = Max(n, four)  d = Cast<to = 1>(m)  y = Div(x, d)",
        "first = Slice(x, zero, four, zero)  y = Relu(first)",
    ],
)
def test_a_function_that_changes_past_a_few_samples(tmp_path, body):
    path = write(
        tmp_path, f"(float[N, 512] x) => (float[M, 512] y) {{ {body} }}", four=np.array([4]), zero=np.array([0])
    )
    x = normal(600, 512)
    assert_allclose(strop.load(path, threads=2)(x), judge(path, x)[0], atol=1e-6)
