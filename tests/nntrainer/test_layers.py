"""Every layer type against its formula in float64 NumPy, whose finite differences also judge the gradients."""

# ruff: noqa: E501 (a row of a table stays on one line)

import itertools
import math

import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from ini_models import drawn, load, weights_of

import strop
from strop.layers import LAYER_TYPES
from strop.layers.activations import ACTIVATIONS
from strop.layers.initializers import initial


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x - x.max(-1, keepdims=True)) / np.exp(x - x.max(-1, keepdims=True)).sum(-1, keepdims=True)


def windows(x, size, stride=(1, 1), pads=((0, 0), (0, 0)), dilation=(1, 1), fill=0):
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    views = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (0, 0), *pads], constant_values=fill), spans, (2, 3)
    )
    return views[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def conv(w, x, groups=1, **window):
    parts = zip(
        np.split(windows(x, w["filter"].shape[2:], **window), groups, 1), np.split(w["filter"], groups), strict=True
    )
    return np.concatenate([np.einsum("nchwij,fcij->nfhw", *part) for part in parts], 1) + w["bias"]


def conv_transpose(w, x, stride, pad, size):
    y = np.zeros((len(x), len(w["filter"]), 20, 20))
    for h, v, i, j in np.ndindex(*x.shape[2:], *w["filter"].shape[2:]):
        y[:, :, h * stride + i, v * stride + j] += x[:, :, h, v] @ w["filter"][:, :, i, j].T
    return y[:, :, pad : pad + size[0], pad : pad + size[1]] + w["bias"]


def bilinear(x, factors):
    for axis, factor in zip((2, 3), factors, strict=True):
        at = (np.arange(x.shape[axis] * factor) + 0.5) / factor - 0.5
        x = np.apply_along_axis(lambda row, at=at: np.interp(at, np.arange(len(row)), row), axis, x)
    return x


def normalized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-3)


def driven(w, x, h, side=""):
    biases = (w[f"{side}bias_ih"], w[f"{side}bias_hh"]) if f"{side}bias_ih" in w else (w[f"{side}bias_h"], 0)
    return x @ w[f"{side}weight_ih"] + biases[0], h @ w[f"{side}weight_hh"] + biases[1]


def rnn(w, x, h):
    return [np.tanh(sum(driven(w, x, h)))]


def lstm(w, x, h, c, side=""):
    i, f, g, o = np.split(sum(driven(w, x, h, side)), 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return [sigmoid(o) * np.tanh(c), c]


def gru(w, x, h, after=True):
    (xz, xr, xg), (hz, hr, hg) = (np.split(each, 3, -1) for each in driven(w, x, h))
    z, r = sigmoid(xz + hz), sigmoid(xr + hr)
    recalled = r * hg if after else np.split(driven(w, x, r * h)[1], 3, -1)[2]
    return [z * h + (1 - z) * np.tanh(xg + recalled)]


def unrolled(cell, w, x, states=1, **keys):
    state, steps = [np.zeros((len(x), 1, 1, 2))] * states, []
    for row in np.split(x, x.shape[2], 2):
        state = cell(w, row, *state, **keys)
        steps.append(state[0])
    return np.concatenate(steps, 2)


def both_ways(w, x):
    return unrolled(lstm, w, x, 2), unrolled(lstm, w, x[:, :, ::-1], 2, side="reverse_")


def multi_head(w, query, key, value, mask):
    q, k, v = (
        np.concatenate(np.split(x @ w[f"{name}_fc_weight"] + w[f"{name}_fc_bias"], 2, -1), 1)
        for name, x in (("query", query), ("key", key), ("value", value))
    )
    shares = softmax(q @ k.mT / math.sqrt(3) + mask)
    return [
        np.concatenate(np.split(shares @ v, 2, 1), -1) @ w["fc_weight"] + w["fc_bias"],
        shares.mean(1, keepdims=True),
    ]


def mol(w, query, value, state, length):
    kappa, beta, alpha = np.split(np.tanh(query @ w["fc_w"] + w["fc_bias"]) @ w["fc_proj_w"], 3, -1)
    u = np.arange(1, value.shape[2] + 1)[:, None]
    upper, lower = (sigmoid((u + half - state - np.exp(kappa)) / np.exp(beta)) for half in (0.5, -0.5))
    return (((upper - lower) * softmax(alpha)).sum(-1, keepdims=True) * (u <= np.floor(length))).mT @ value


def encoding(x):
    table = [[(math.cos if j % 2 else math.sin)(t / 10000 ** (2 * (j // 2) / 5)) for j in range(5)] for t in range(3)]
    return x + np.array(table)


def flat_norm(x):
    return np.sqrt((x * x).sum((1, 2, 3), keepdims=True))


def standardized(x):
    x = (x - x.min()) / np.ptp(x)
    x = x - x.mean((1, 2, 3), keepdims=True)
    return x / (flat_norm(x) / x[0].size)


IMAGE, ROWS, CELL = "4:5:6", "1:3:4", "1:1:3,1:1:2"
# The layer, the shapes of its inputs, and what it computes from its weights and those.
CASES = [
    ("input normalization=true standardization=true", IMAGE, lambda w, x: standardized(x)),
    ("fully_connected unit=3", IMAGE, lambda w, x: x @ w["weight"] + w["bias"]),
    ("fully_connected unit=3 disable_bias=true distribute=true", ROWS, lambda w, x: x @ w["weight"]),
    ("fully_connected unit=3 lora_rank=2 lora_alpha=6", ROWS, lambda w, x: x @ (w["weight"] + 3 * w["loraA"] @ w["loraB"]) + w["bias"]),
    ("conv2d filters=2 kernel_size=2,3 stride=2,2 padding=same", IMAGE, lambda w, x: conv(w, x, stride=(2, 2), pads=[(0, 1), (0, 1)])),
    ("conv2d filters=4 groups=2 kernel_size=2,2 dilation=2,1 padding=1,0,2,1", IMAGE, lambda w, x: conv(w, x, 2, dilation=(2, 1), pads=[(1, 0), (2, 1)])),
    ("depthwiseconv2d filters=8 kernel_size=3,3 padding=1,2", IMAGE, lambda w, x: conv(w, x, 4, pads=[(1, 1), (2, 2)])),
    ("conv1d filters=2 kernel_size=3 dilation=2 padding=causal", "3:1:7", lambda w, x: conv(w, x, dilation=(1, 2), pads=[(0, 0), (4, 0)])),
    ("conv2dtranspose filters=3 kernel_size=3,3 stride=2,2 padding=1", "2:3:4", lambda w, x: conv_transpose(w, x, 2, 1, (5, 7))),
    ("conv2dtranspose filters=3 kernel_size=3,2", "2:3:4", lambda w, x: conv_transpose(w, x, 1, 0, (5, 6))),
    ("pooling2d pooling=max pool_size=2,3 padding=1", IMAGE, lambda w, x: windows(x, (2, 3), pads=[(1, 1)] * 2, fill=-9).max((4, 5))),
    ("pooling2d pooling=average pool_size=2,2 padding=same", IMAGE, lambda w, x: np.nanmean(windows(x, (2, 2), pads=[(0, 1)] * 2, fill=np.nan), (4, 5))),
    ("pooling2d pooling=global_max", IMAGE, lambda w, x: x.max((2, 3), keepdims=True)),
    ("upsample2d kernel_size=2,3", ROWS, lambda w, x: x.repeat(2, 2).repeat(3, 3)),
    ("upsample2d upsample=bilinear kernel_size=2,3", "2:3:4", lambda w, x: bilinear(x, (2, 3))),
    ("layer_normalization axis=1,3", IMAGE, lambda w, x: normalized(x, (1, 3)) * w["gamma"] + w["beta"]),
    ("embedding in_dim=3 out_dim=4", "1:1:5", lambda w, x: w["Embedding"][0, 0][x[:, 0].astype(int)]),
    ("rnn unit=2 integrate_bias=true", ROWS, lambda w, x: unrolled(rnn, w, x)[:, :, -1:]),
    ("lstm unit=2 bidirectional=true", ROWS, lambda w, x: np.concatenate(both_ways(w, x), 3)[:, :, -1:]),
    ("lstm unit=2 bidirectional=true return_sequences=true", ROWS, lambda w, x: np.concatenate([both_ways(w, x)[0], both_ways(w, x)[1][:, :, ::-1]], 3)),
    ("gru unit=2 reset_after=false return_sequences=true", ROWS, lambda w, x: unrolled(gru, w, x, after=False)),
    ("rnncell unit=2", CELL, rnn),
    ("grucell unit=2", CELL, gru),
    ("lstmcell unit=2", f"{CELL},1:1:2", lstm),
    ("zoneout_lstmcell unit=2", f"{CELL},1:1:2", lstm),
    ("attention", "1:2:4,1:3:4", lambda w, q, v: softmax(q @ v.mT) @ v),
    ("attention scaled_dot_product=true causal_mask=true", f"{ROWS},1:3:2,{ROWS}", lambda w, q, v, k: softmax(q @ k.mT / 2 - 1e10 * np.triu(np.ones((3, 3)), 1)) @ v),
    ("multi_head_attention num_heads=2 projected_key_dim=3 projected_value_dim=2 output_shape=5 return_attention_weight=after", f"1:2:4,{ROWS},1:3:6,2:2:3", multi_head),
    ("mol_attention unit=3 MoL_K=2", f"1:1:4,{ROWS},1:1:2,1:1:1", mol),
    ("positional_encoding max_timestep=4", "1:3:5", lambda w, x: encoding(x)),
    ("flatten end_dimension=2", IMAGE, lambda w, x: x.reshape(-1, 1, 20, 6)),
    ("reshape target_shape=2:-1:3", IMAGE, lambda w, x: x.reshape(-1, 2, 20, 3)),
    ("permute direction=3,1,2", IMAGE, lambda w, x: x.transpose(0, 3, 1, 2)),
    ("concat", f"{IMAGE},4:5:1", lambda w, *x: np.concatenate(x, 3)),
    ("concat", f"{ROWS},{ROWS}", lambda w, *x: np.concatenate(x, 1)),
    ("split axis=3 split_number=2", IMAGE, lambda w, x: np.split(x, 2, 3)),
    ("slice axis=2 start_index=2 end_index=4", IMAGE, lambda w, x: x[:, :, 1:3]),
    ("gather axis=3", f"{ROWS},1:3:2", lambda w, x, at: np.take_along_axis(x, at.astype(int), 3)),
    ("channel_shuffle split_number=2", "6:1:2", lambda w, x: x[:, [0, 3, 1, 4, 2, 5]]),
    ("identity", f"{ROWS},{IMAGE}", lambda w, *x: list(x)),
    ("multiout", ROWS, lambda w, x: x),
    ("addition", f"{ROWS},{ROWS},{ROWS}", lambda w, *x: sum(x)),
    *((name, f"{ROWS},{ROWS}", lambda w, a, b, name=name: getattr(np, name)(a, b)) for name in ("add", "subtract", "multiply", "divide")),
    ("matmul", f"{ROWS},1:4:2", lambda w, a, b: a @ b),
    *((name, ROWS, lambda w, x, name=name: getattr(np, name)(x)) for name in ("sqrt", "sin", "cos", "tan", "negative")),
    ("pow exponent=1.5", ROWS, lambda w, x: x**1.5),
    ("cast tensor_dtype=UINT8", ROWS, lambda w, x: np.floor(x)),
    ("reduce_mean axis=2", IMAGE, lambda w, x: x.mean(2, keepdims=True)),
    ("reduce_sum axis=1", IMAGE, lambda w, x: x.sum(1, keepdims=True)),
    ("preprocess_l2norm epsilon=0.5", IMAGE, lambda w, x: x / (flat_norm(x) + 0.5)),
]  # fmt: skip
FORMULAS = {
    "none": lambda x: x,
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.maximum(x, x / 100),
    "softmax": softmax,
    "swish": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "tanh_gelu": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "sigmoid_gelu": lambda x: x * sigmoid(1.702 * x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
}
CASES += [(f"activation activation={name}", ROWS, lambda w, x, f=f: f(x)) for name, f in FORMULAS.items()]
IN_TRAINING = [
    ("batch_normalization", IMAGE, lambda w, x: normalized(x, (0, 2, 3)) * w["gamma"] + w["beta"]),
    ("batch_normalization", ROWS, lambda w, x: normalized(x, (0, 1, 2)) * w["gamma"] + w["beta"]),
]
AT_REST = [
    ("batch_normalization axis=2", IMAGE, lambda w, x: (x - w["moving_mean"]) / np.sqrt(w["moving_variance"] + 1e-3) * w["gamma"] + w["beta"]),
    ("centroid_knn num_class=3", "1:1:4", lambda w, x: -np.linalg.norm(x - w["map"], axis=3)[:, :, None]),
    *((each, IMAGE, lambda w, x: x) for each in ("dropout dropout_rate=0.5", "preprocess_flip", "preprocess_translate random_translate=0.3")),
]  # fmt: skip
TESTED_ELSEWHERE = {"weight", "backbone", "backbone_tflite", "backbone_nnstreamer"}


def cases(*groups):
    return pytest.mark.parametrize("case", list(itertools.chain(*groups)), ids=lambda case: case[0])


def prepared(folder, case, backend="reference"):
    """The layer with random weights. A weight is added to its first input, so that the gradient there shows too."""
    layer, shapes, formula = case
    shapes = shapes.split(",")
    names = [f"x{at}" for at in range(len(shapes))]
    model = load(
        folder,
        *(f"{name} input input_shape={shape}" for name, shape in zip(names, shapes, strict=True)),
        f"shift weight dim={shapes[0]}",
        "sum add input_layers=x0,shift",
        f"it {layer} input_layers={','.join(['sum', *names[1:]])}",
        model=f"loss=mse input_layers={','.join(names)}",
        backend=backend,
    )
    random = np.random.default_rng(1)
    for name, array in model.weights.items():
        shifts = (-2, -0.5) if "activation" in layer else (-0.1, 0.1)
        bounds = shifts if name == "shift:weight" else (0.1, 1) if "moving" in name else (-0.6, 0.6)
        model.weights[name] = random.uniform(*bounds, array.shape)

    def expected(weights, inputs):
        own = {name.partition(":")[2]: x.astype(float) for name, x in weights.items() if name.startswith("it:")}
        first, *others = (x.astype(float) for x in inputs)
        outputs = formula(own, first + weights["shift:weight"], *others)
        return outputs if isinstance(outputs, list) else [outputs]

    return model, drawn(model.inputs, 3), expected


def assert_outputs(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5)


def test_every_type_and_activation_has_a_case():
    own = {name for name, each in LAYER_TYPES.items() if each.build.__module__.startswith("strop") and not each.is_loss}
    assert own - TESTED_ELSEWHERE == {layer.split()[0] for layer, *_ in CASES + AT_REST}
    assert FORMULAS.keys() == ACTIVATIONS.keys()


@cases(CASES, AT_REST)
def test_outputs_here_and_in_other_runtimes(tmp_path, case):
    model, inputs, expected = prepared(tmp_path, case)
    named = dict(zip(model.inputs.names, inputs, strict=True))
    assert_outputs(model.run(named).values(), expected(weights_of(model), inputs))

    model.save(tmp_path / "net.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    assert_outputs(session.run(None, named), expected(weights_of(model), inputs))

    model.save(tmp_path / "net.tflite")
    interpreter = Interpreter(str(tmp_path / "net.tflite"))
    interpreter.allocate_tensors()
    for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], x[:1])
    interpreter.invoke()
    found = [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]
    assert_outputs(found, expected(weights_of(model), [x[:1] for x in inputs]))


@cases(CASES, IN_TRAINING)
def test_a_step_follows_the_slope(tmp_path, case):
    model, inputs, expected = prepared(tmp_path, case, "cpu")
    targets, before = drawn(model.outputs, 3, seed=2), weights_of(model)

    def loss(weights):
        return sum(((y - t) ** 2).mean() for y, t in zip(expected(weights, inputs), targets, strict=True))

    assert strop.Trainer(model).step(inputs, targets) == pytest.approx(loss(before), rel=1e-4)
    for name, old in before.items():
        moved = old - model.weights[name].astype(float)
        if "lora" in case[0] and name in ("it:weight", "it:bias"):
            assert not moved.any()
        elif "moving" not in name:
            way = np.random.default_rng(3).normal(size=old.shape)
            slope = (loss(before | {name: old + 1e-7 * way}) - loss(before | {name: old - 1e-7 * way})) / 2e-7
            assert (moved * way).sum() == pytest.approx(slope, rel=1e-3, abs=2e-5), name


@pytest.mark.parametrize(
    ("name", "shape", "deviation"),
    [
        ("lecun_normal", (1, 1, 100, 300), 100**-0.5),
        ("xavier_normal", (40, 30, 3, 3), (2 / 630) ** 0.5),
        ("he_normal", (1, 1, 1, 20000), 0.01),
        ("lecun_uniform", (1, 1, 100, 300), 300**-0.5),
        ("xavier_uniform", (1, 1, 100, 300), (2 / 400) ** 0.5),
        ("he_uniform", (40, 30, 3, 3), (2 / 270) ** 0.5),
    ],
)
def test_initializers(name, shape, deviation):
    array = initial(name, shape, np.random.default_rng(0))
    assert array.std() == pytest.approx(deviation, rel=0.03)
    assert abs(array.mean()) < deviation / 20
    assert (abs(array).max() < 1.75 * deviation) == name.endswith("uniform")
