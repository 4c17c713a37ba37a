import numpy as np
import pytest
from cases import generator, lstm, normal

from strop.compiler.roles import weight_layers
from strop.graph import ops
from strop.graph.core import Variable, origin, trace
from strop.graph.types import FLOAT32, TensorType

T, C = 5, 4


def stored(name, *shape, contents=None):
    array = normal(*shape)(generator(name)) if contents is None else np.asarray(contents, FLOAT32)
    return Variable(name, array).value


def dense(name, x, width=C):
    return x @ stored(f"{name}.w", width, x.shape[-1]).transpose(1, 0) + stored(f"{name}.b", width)


def layers(function):
    """Each layer as 'kind weights / biases'."""
    found = weight_layers(trace(function, [TensorType(FLOAT32, (2, T, C))]))
    return [
        " ".join([each.kind, *(w.name for w in each.weights), "/", *(b.name for b in each.biases)]) for each in found
    ]


def between_layers(function):
    first, *middle, last = layers(lambda x: dense("out", function(ops.tanh(dense("in", x)))))
    assert (first, last) == ("dense in.w / in.b", "dense out.w / out.b")
    return middle


def affine(x, width=C):
    return x * stored("scale", width) + stored("shift", width)


def batch_norm(x):
    return affine((x - stored("mean", C)) / ops.sqrt(stored("variance", C) + stored("epsilon", 1)))


def folded_batch_norm(x, read=lambda value: value):
    width = x.shape[-1]
    k = stored("scale", width) / ops.sqrt(read(stored("variance", width)) + stored("epsilon", 1))
    return x * k + (stored("shift", width) - read(stored("mean", width)) * k)


def keras_batch_norm(x):
    k = 1 / ops.sqrt(stored("variance", C) + 1e-3) * stored("scale", C)
    return x * k + (-stored("mean", C) * k + stored("shift", C))


def rms_norm(x):
    return affine(x * (ops.mean(x * x, -1, keepdims=True) + stored("epsilon", 1)) ** -0.5)


def group_norm(x):
    groups = ops.normalize(x.reshape(2, 2, -1))
    dummy = groups * stored("ones", contents=np.ones((2, 1))) + stored("zeros", contents=np.zeros((2, 1)))
    return affine(dummy.reshape(*x.shape))


NORMS = [
    lambda x: affine(ops.normalize(x)),
    batch_norm,
    folded_batch_norm,
    lambda x: folded_batch_norm(x, ops.stop_gradient),
    lambda x: folded_batch_norm(x[..., :1]),
    keras_batch_norm,
    rms_norm,
    group_norm,
]


@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_trains_its_scale_and_shift_wherever_it_is(norm):
    expected = "normalisation scale / shift"
    assert between_layers(norm) == [expected]
    assert layers(lambda x: dense("out", norm(x)))[:-1] == [expected]
    assert layers(lambda x: norm(dense("in", x)))[1:] == [expected]


def sinusoid():
    angles = np.arange(T)[:, None] / np.array([1, 100])
    return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(T, C)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x + x * stored("gamma", C), ["scale gamma /"]),
        (affine, ["scale scale / shift"]),
        (lambda x: x + stored("positions", 1, 9, C)[:, :T], ["embedding positions /"]),
        (lambda x: x + stored("positions", contents=np.zeros((T, C))), ["embedding positions /"]),
        (lambda x: x + stored("positions", contents=sinusoid()), []),
        (lambda x: ops.concatenate([ops.broadcast_to(stored("token", C), (2, 1, C)), x], 1), ["embedding token /"]),
        (lambda x: ops.take(stored("table", 9, C), ops.argmax(x)) + x, ["embedding table /"]),
        (lambda x: ops.where(x < 0, x * stored("slope", 1), x), ["activation slope /"]),
        (lambda x: ops.relu(x) + stored("slope", 1) * ops.minimum(x, 0), ["activation slope /"]),
        (lambda x: x * stored("gain", 1) / stored("temperature", 1) + stored("offset", 1), []),
        (lambda x: x + stored("mask", contents=np.triu(np.full((T, C), -np.inf), 1)), []),
        (lambda x: x + stored("mask", contents=[0, 0, -1e4, -1e4]), []),
        (lambda x: x * stored("mask", contents=np.tri(T, C)), []),
        (lambda x: x * stored("rotation", T, C), []),
        (lambda x: x * ops.cos(stored("frequencies", C) * np.arange(T)[:, None]), []),
        (lambda x: x @ stored("w", contents=np.eye(C)), ["dense w /"]),
        (lambda x: x @ (stored("w", C, C) * stored("mask", contents=np.tri(C))), ["dense w /"]),
        (lambda x: x @ (stored("a", C, 2) @ stored("b", 2, C) * stored("alpha", 1)), ["dense a b /"]),
        (lambda x: x @ ops.concatenate([stored("q", C, 2), stored("k", C, 2)], 1), ["dense q k /"]),
        (lambda x: x @ ops.stop_gradient(stored("w", C, C)), []),
        (lambda x: x + ops.floor(dense("dead", x)) + ops.where(dense("gate", x) > 0, x, 0), []),
        (lambda x: ops.conv(x, stored("w", 2, C, 3)) + stored("b", 1, 3), ["convolution w / b"]),
        (lambda x: lstm(dense("x", x, 8).transpose(1, 0, 2), stored("r", 2, 8)), ["recurrent x.w r / x.b"]),
    ],
)
def test_what_lies_between_layers(function, expected):
    assert between_layers(function) == expected


def test_preparing_the_input_is_not_trained():
    assert layers(lambda x: dense("a", (affine(x) - stored("mean", C)) / stored("std", C))) == ["dense a.w / a.b"]


def test_the_filters_of_a_spectrogram_are_not_trained():
    def spectrogram(x):
        real, imaginary = x @ stored("cos", C, 3), x @ stored("sin", C, 3)
        return ops.log((real * real + imaginary * imaginary) @ stored("mel", 3, C) + 1e-6)

    assert layers(lambda x: dense("a", spectrogram(x))) == ["dense a.w / a.b"]
    assert layers(lambda x: dense("b", rms_norm(x @ stored("w", C, C))))[0] == "dense w /"


def test_a_folded_norm_on_one_channel_is_trained():
    assert between_layers(lambda x: affine(x[..., :1], 1)) == ["normalisation scale / shift"]


def test_decoding_the_answer_is_not_trained():
    def function(x):
        y = dense("a", x)
        return affine(y), y[..., :2] * 0.1 * stored("sizes", T, 2) + stored("centres", T, 2), y + stored("grid", C)

    assert layers(function) == ["dense a.w / a.b"]


def test_one_number_is_a_bias_only_for_one_output():
    assert layers(lambda x: dense("a", x, 1) + stored("offset", 1)) == ["dense a.w / a.b"]
    assert layers(lambda x: x @ stored("w", C, 3) + stored("offset", 1)) == ["dense w /"]


def test_a_tied_weight_belongs_to_its_first_layer():
    w = stored("w", C, C)
    assert layers(lambda x: ops.relu(x @ w) @ w.transpose(1, 0) + stored("b", C)) == ["dense w /", "dense / b"]


def test_layers_take_the_name_of_their_node():
    def function(x):
        with origin("encoder/fc"):
            x = dense("a", x)
        return dense("b", x)

    found = weight_layers(trace(function, [TensorType(FLOAT32, (2, C))]))
    assert [each.name for each in found] == ["encoder/fc", "b.w"]
