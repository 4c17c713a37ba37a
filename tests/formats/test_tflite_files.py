"""Signatures, state, stored forms, heads, circle+ and damage, on small generated files."""

import io
import threading
import zipfile

import flatbuffers
import numpy as np
import pytest
from tflite_cases import CASES, make
from tflite_fuzz import survives
from tflite_models import Builder, LiteRT, Spec, assert_agrees, assert_same, codes, normal, table

import strop
from strop import StropError
from strop.formats import open_file
from strop.formats.tflite.schema import generated


def load(path, **keywords):
    return strop.load(path, backends=["reference"], **keywords)


def two_layers(b, shared=False):
    first = b.constant(normal(4, 4), "first")
    second = b.constant(normal(4, 4, seed=1), "second")
    if shared:
        b.graph.tensors[second].buffer = b.graph.tensors[first].buffer
    hidden = b.op("FULLY_CONNECTED", b.input((1, 4), name="x"), first, None, fused_activation_function=1)
    return b.returns(b.op("FULLY_CONNECTED", hidden, second, b.constant(normal(4), "bias"), out=Spec(shape=(1, 4))))


def test_signatures(tmp_path):
    b = Builder()
    for key, part, operator in (("take", b, "SUB"), ("times", b.subgraph(), "MUL")):
        first, second = part.input((1, 2)), part.input((1, 2))
        result = part.op(operator, first, second)
        part.returns(result)
        inputs = [table("TensorMap", name=name, tensor_index=at) for name, at in (("b", second), ("a", first))]
        outputs = [table("TensorMap", name="y", tensor_index=result)]
        entry = table("SignatureDef", signature_key=key, subgraph_index=part.index, inputs=inputs, outputs=outputs)
        b.model.signatureDefs = [*(b.model.signatureDefs or ()), entry]
    path, feeds = b.save(tmp_path / "m.tflite"), {"a": normal(1, 2), "b": normal(1, 2, seed=1)}
    assert load(path).signatures == ["take", "times"]
    assert_same(load(path).run(feeds).values(), [feeds["a"] - feeds["b"]])
    for key in ("take", "times"):
        model = load(path, signature=key)
        assert model.inputs.names == ["b", "a"]
        assert_same([model.run(feeds)["y"]], [LiteRT(path).interpreter.get_signature_runner(key)(**feeds)["y"]])
    with pytest.raises(StropError, match=r"no signature 'add'.*take"):
        load(path, signature="add")


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_each_sample_is_its_own_stream(backend, tmp_path):
    model, x = strop.load(make("variables", tmp_path / "m.tflite"), backends=[backend]), normal(3, 4)
    assert_same([model(x), model(x)], [1 + x, 1 + 2 * x])
    with pytest.raises(StropError, match="reset_state"):
        model(x[:1])
    model.reset_state()
    assert_same([model(x[:1])], [1 + x[:1]])


def test_state_is_left_out_when_asked_and_in_evaluation(tmp_path):
    path, x = make("variables", tmp_path / "m.tflite"), normal(3, 4)
    model = load(path, stateful=False)
    assert_same([model(x), model(x)], [1 + x, 1 + x])
    model = load(path)
    model(x)
    assert strop.Trainer(model, loss="mse").evaluate((x, 1 + x), batch_size=2)["loss"] == 0
    assert_same([model(x)], [1 + 2 * x])
    assert not model.weights


def test_threads_take_turns_with_the_state(tmp_path):
    model, x = load(make("variables", tmp_path / "m.tflite")), np.ones((1, 4))
    threads = [threading.Thread(target=lambda: [model(x) for _ in range(20)]) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert model(x).tolist() == [[62] * 4]


@pytest.mark.parametrize(("steps", "remembers"), [(1, True), (3, False)])
def test_only_a_layer_of_one_step_streams(steps, remembers, tmp_path):
    b = Builder()
    cell = [b.input((1, steps, 4)), normal(5, 4), normal(5, 5), normal(5), b.variable((1, 5))]
    b.returns(b.op("UNIDIRECTIONAL_SEQUENCE_RNN", *cell, fused_activation_function=4))
    model, x = load(b.save(tmp_path / "m.tflite")), normal(1, steps, 4)
    assert (model(x) != model(x)).any() == remembers


def test_tensors_that_share_a_buffer_are_separate_weights(tmp_path):
    path = two_layers(Builder(), shared=True).save(tmp_path / "m.tflite")
    with zipfile.ZipFile(path, "a") as zipped:
        zipped.writestr("labels.txt", "\ufeffa\r\nb\r\nc\r\nd\r\n")
    model, saved = load(path), tmp_path / "saved.tflite"
    model.weights["second"] = normal(4, 4, seed=2)
    model.save(saved)
    again = load(saved)
    assert_same([again.weights["first"], again.weights["second"]], [normal(4, 4), normal(4, 4, seed=2)])
    assert_same([model(normal(1, 4))], LiteRT(saved)(normal(1, 4)))
    assert again.labels == list("abcd")
    data = saved.read_bytes()
    assert [data.index(weight.tobytes()) % 16 for weight in again.weights.values()] == [0, 0, 0]


def test_sparse_half_precision_weights_keep_their_pattern(tmp_path):
    b, dense = Builder(), np.array([[1, 2, 0, 0], [0, 0, 0, 0], [0, 0, 3, 4]], np.float16)
    indices = {"array_segments": [0, 1, 1, 2], "array_indices": [0, 1]}
    vectors = {name: table("Int32Vector", values=values) for name, values in indices.items()}
    levels = [
        table("DimensionMetadata", dense_size=3),
        table("DimensionMetadata", format=1, array_segments_type=1, array_indices_type=1, **vectors),
        table("DimensionMetadata", dense_size=2),
    ]
    sparsity = table("SparsityParameters", traversal_order=[0, 1, 2], block_map=[1], dim_metadata=levels)
    stored = b.tensor(Spec("float16", (3, 4)), "w", buffer=b.buffer(dense[dense != 0].tobytes()), sparsity=sparsity)
    weights = b.op("DEQUANTIZE", b.op("DENSIFY", stored, out="float16"))
    path = b.returns(b.op("FULLY_CONNECTED", b.input((1, 4)), weights, None)).save(tmp_path / "m.tflite")
    assert_agrees(path)
    model = load(path)
    strop.Trainer(model, "mse", strop.SGD(0.1)).step(normal(5, 4), normal(5, 3))
    assert ((model.weights["w"] != dense) == (dense != 0)).all()
    model.save(path)
    assert_same(load(path).weights.values(), [model.weights["w"].astype(np.float16).astype(np.float32)], 0)
    x = normal(1, 4)
    assert strop.Trainer(model, "mae").evaluate((x, LiteRT(path)(x)[0]))["loss"] < 1e-6
    assert_agrees(path)


def test_four_bit_weights(tmp_path):
    b, values = Builder(), codes(6, 8, reach=7).view(np.uint8) & 15
    packed = b.buffer((values[:, ::2] | values[:, 1::2] << 4).tobytes())
    weights = b.tensor(Spec("int4", (6, 8), 0.05), buffer=packed)
    b.returns(b.op("FULLY_CONNECTED", b.input((2, 8), "int8", scale=0.1), weights, None, out=Spec("int8", (), 0.1)))
    assert_agrees(b.save(tmp_path / "m.tflite"))


def test_a_counted_loop_trains(tmp_path):
    b = Builder()
    test, body = b.subgraph(), b.subgraph()
    test.returns(test.op("LESS", test.input((), "int32"), np.int32(3), out="bool"))
    test.input((1, 4))
    count = body.op("ADD", body.input((), "int32"), np.int32(1), out="int32")
    body.returns(count, body.op("FULLY_CONNECTED", body.input((1, 4)), body.constant(np.eye(4, dtype="f"), "w"), None))
    indices = {"cond_subgraph_index": test.index, "body_subgraph_index": body.index}
    b.returns(b.op("WHILE", np.int32(0), b.input((1, 4)), out=["int32", "float32"], **indices)[1])
    model, x = load(b.save(tmp_path / "m.tflite")), normal(5, 4)
    strop.Trainer(model, "mse", strop.SGD(1)).step(x, 0 * x)
    assert_same([model.weights["w"]], [np.eye(4, dtype="f") - 3 * 2 * x.T @ x / x.size])


@pytest.mark.parametrize("target", ["shared constant", "option", "pack"])
def test_reshapes_follow_a_new_head(target, tmp_path):
    b = Builder()
    shape = b.constant([1, 4])
    x = b.op("RESHAPE", b.input((1, 2, 2)), shape)
    y = b.op("CONV_2D", b.op("RESHAPE", x, [1, 1, 1, 4]), normal(4, 1, 1, 4), normal(4), stride_h=1, stride_w=1)
    if target == "pack":
        shape = b.op("PACK", np.int32(-1), np.int32(4), values_count=2, out=Spec("int32", (2,)))
    y = b.op("RESHAPE", y, new_shape=[1, 4]) if target == "option" else b.op("RESHAPE", y, shape)
    path = b.returns(b.op("SOFTMAX", y, beta=1.0, out=Spec(shape=(1, 4)))).save(tmp_path / "m.tflite")
    model = load(path)
    with pytest.raises(StropError, match="line break"):
        model.replace_head(["a", "b\nc"])
    model.replace_head(7)
    model.save(path)
    assert model.outputs[0].shape == (1, 7)
    assert_same([model(normal(1, 2, 2))], LiteRT(path)(normal(1, 2, 2)))


def test_activations_widen_but_the_ends_stay(tmp_path):
    b = Builder()
    y = b.input((1, 4), "int8", scale=0.02)
    for at, (before, after) in enumerate([(0.02, 0.002), (0.002, 0.05)]):
        weights = b.constant(codes(4, 4, seed=at, reach=127), scale=0.003)
        bias = b.constant(np.zeros(4, np.int32), scale=before * 0.003)
        y = b.op("FULLY_CONNECTED", y, weights, bias, out=Spec("int8", (1, 4), after))
    path, x = b.returns(y).save(tmp_path / "m.tflite"), normal(32, 4)
    model = load(path)
    trainer = strop.Trainer(model, "mse", strop.Adam(0.03))
    trainer.fit((x, x), epochs=60)
    assert trainer.evaluate((x, x))["loss"] < 0.1
    model.save(path)
    judge = LiteRT(path)
    scales = [each["quantization"][0] for each in judge.interpreter.get_tensor_details()]
    assert (scales[0], scales[-1]) == (np.float32(0.02), np.float32(0.05)) and scales[3] > 0.003
    assert_same([model(codes(8, 4))], judge(codes(8, 4)))


def training_settings(optimizer, rates, epochs, batch_size, reduction, trainable):
    builder = flatbuffers.Builder()
    operators = builder.CreateNumpyVector(np.array(trainable, np.int32))
    builder.StartObject(4)
    for field, rate in enumerate(rates):
        builder.PrependFloat32Slot(field, rate, 0)
    options = builder.EndObject()
    builder.StartObject(11)
    for field, number in {1: optimizer, 2: optimizer + 1, 4: 2, 9: reduction}.items():
        builder.PrependInt8Slot(field, number, 0)
    builder.PrependInt32Slot(7, epochs, 0)
    builder.PrependInt32Slot(8, batch_size, 0)
    builder.PrependUOffsetTRelativeSlot(3, options, 0)
    builder.PrependUOffsetTRelativeSlot(10, operators, 0)
    builder.Finish(builder.EndObject(), b"CTR0")
    return bytes(builder.Output())


@pytest.mark.parametrize(
    ("settings", "optimizer", "weight"),
    [((0, [2**-7], 2, 4, 1), strop.SGD(2**-7), 4), ((1, [0.25, 0.5, 0.75, 0.125], 2, 4, 0), None, 1)],
)
def test_circle_plus_settings_are_the_defaults(settings, optimizer, weight, tmp_path):
    b, data = two_layers(Builder()), (normal(8, 4), normal(8, 4, seed=1))
    plain = load(b.save(tmp_path / "plain.circle"))
    b.model.metadata = [table("Metadata", name="CIRCLE_TRAINING", buffer=b.buffer(training_settings(*settings, [1])))]
    model = load(b.save(tmp_path / "plus.circle"))
    optimizer = optimizer or strop.Adam(0.25, (0.5, 0.75), 0.125)
    spelled_out = strop.Trainer(plain, {plain.outputs[0].name: ("mse", weight)}, optimizer, ["second", "bias"])
    assert strop.Trainer(model).fit(data) == spelled_out.fit(data, epochs=2, batch_size=4)
    assert_same(model.weights.values(), plain.weights.values(), 0)
    assert len(strop.Trainer(model, train="all").fit(data, epochs=1)) == 1
    assert (model.weights["first"] != plain.weights["first"]).any()


def test_unsupported_operators_are_listed_together(tmp_path):
    b = Builder()
    b.returns(b.op("FlexErf", b.op("SKIP_GRAM", b.input((2,))), custom=b"?"))
    with pytest.raises(StropError, match=r"SKIP_GRAM.*custom:FlexErf"):
        load(b.save(tmp_path / "m.tflite"))


@pytest.mark.parametrize(
    "absurd",
    [
        lambda b, x: b.op("TILE", x, [1, 2**30, 2**30, 1]),
        lambda b, x: b.op("RESIZE_BILINEAR", x, [2**30, 2**30], align_corners=False),
        lambda b, x: b.op("RESIZE_NEAREST_NEIGHBOR", x, [1, 2**25], align_corners=False),
        lambda b, x: b.op("RFFT2D", x, [1, 2**25], out="complex64"),
        lambda b, x: b.op("RFFT2D", x, [1, 0], out="complex64"),
        lambda b, x: b.op("GATHER", x, [0], batch_dims=-(2**30)),
        lambda b, x: b.op("UNIDIRECTIONAL_SEQUENCE_LSTM", fused_activation_function=4),
        lambda b, x: b.op("RANGE", 0.0, 1e30, 1.0),
        lambda b, x: b.op("PAD", x, [[2**30, 0]] * 4),
        lambda b, x: b.op("MAX_POOL_2D", x, filter_height=2**30, filter_width=2**30, stride_h=1, stride_w=1),
        lambda b, x: b.op("CALL", x, subgraph=0),
        lambda b, x: b.op("ADD", x, b.variable((2**30, 2**30))),
        lambda b, x: b.op("QUANTIZE", x, out=Spec("int8", (), -1.0)),
    ],
)
def test_absurd_files_are_refused(absurd, tmp_path):
    b = Builder()
    path = b.returns(absurd(b, b.input((1, 2, 2, 1)))).save(tmp_path / "m.tflite")
    with pytest.raises(StropError, match=r"m\.tflite.*(limit|negative|batch axes|missing)"):
        load(path)(normal(1, 2, 2, 1))


def test_shared_tables_cannot_multiply_a_small_file(tmp_path):
    class Once:
        """Every entry of the vector of tensors points to one table, which has a long name."""

        offset = None

        def Pack(self, builder):
            self.offset = self.offset or table("Tensor", name="n" * 100_000).Pack(builder)
            return self.offset

    b = Builder()
    b.graph.tensors = [Once()] * 20_000
    with pytest.raises(StropError, match="far more than it holds"):
        load(b.save(tmp_path / "m.tflite"))


def test_damaged_files_fail_cleanly(tmp_path):
    random, refused = np.random.default_rng(0), 0
    for name in random.choice(list(CASES), 40):
        data = bytearray(make(name, tmp_path / "m.tflite").read_bytes())
        refused += not survives(bytes(data[: random.integers(len(data))]))
        for at in random.integers(8, len(data), 8):
            data[at] = random.integers(256)
            refused += not survives(bytes(data))
    assert refused > 100


def test_buffers_after_the_flatbuffer(tmp_path):
    file = open_file(two_layers(Builder()).save(tmp_path / "m.tflite"))
    draft, written = file.draft(), io.BytesIO()
    for buffer in draft.model.buffers[1:]:
        buffer.offset = 2
    file.container.write(written, draft.model, draft.contents, None)
    (tmp_path / "large.tflite").write_bytes(written.getvalue())
    assert generated("Model").GetRootAs(written.getvalue()).Buffers(1).Offset() > 2
    assert_agrees(tmp_path / "large.tflite")


@pytest.mark.parametrize("floor", [[1e-3] * 3, [1.0] * 3, [9e-4, 1e-3, 1.1e-3]])
def test_a_mel_filterbank_with_its_floor_as_a_bias_is_not_trained(floor, tmp_path):
    b = Builder()
    mel = b.op("FULLY_CONNECTED", b.op("ABS", b.input((1, 4))), abs(normal(3, 4)), np.array(floor, np.float32))
    scores = b.op("FULLY_CONNECTED", b.op("LOG", mel), normal(2, 3), None)
    model = load(b.returns(scores).save(tmp_path / "m.tflite"))
    before = dict(model.weights)
    strop.Trainer(model, optimizer=strop.SGD(0.1)).step(normal(4, 4), np.arange(4) % 2)
    assert [x.shape for name, x in before.items() if (model.weights[name] != x).any()] == [(2, 3)]
