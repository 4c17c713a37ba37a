"""A quantised file trains, stays quantised, and does in ONNX Runtime what Strop reported."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_models import make_model, node, normal, run_onnxruntime, write
from quantized_models import FORMS, convolutional, in_blocks, optimized, pictures, quantized

import strop

TRAINING, HELD_BACK = pictures(128), pictures(64, seed=1)


def load(path, backend="reference"):
    return strop.load(path, backends=[backend])


def tensors(path):
    return {each.name: numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}


def assert_saves_what_it_reports(trainer, path, data):
    """Both as the file stands and with its nodes fused, which relies on each bias having its layer's scale."""
    x, y = data
    accuracy = trainer.evaluate(data, batch_size=len(y))["accuracy"]
    trainer.model.save(path)
    assert accuracy > 0.9
    np.testing.assert_array_equal(strop.load(path, backends=["reference"])(x).argmax(1), trainer.model(x).argmax(1))
    for each in (path, optimized(path)):
        assert (run_onnxruntime(each, {"x": x})[0].argmax(1) == y).mean() == pytest.approx(accuracy, abs=1 / len(y))


@pytest.mark.parametrize(("form", "backend"), [*((form, "reference") for form in FORMS), ("qdq channels", "cpu")])
def test_it_learns_and_keeps_its_types(tmp_path, form, backend):
    path, tuned = quantized(convolutional(tmp_path), form), tmp_path / "tuned.onnx"
    trainer = strop.Trainer(load(path, backend), optimizer=strop.Adam(1e-2))
    assert trainer.evaluate(HELD_BACK)["accuracy"] < 0.5
    trainer.fit(TRAINING, epochs=5)
    assert_saves_what_it_reports(trainer, tuned, HELD_BACK)
    old, new = tensors(path), tensors(tuned)
    assert {k: (x.dtype, x.shape) for k, x in new.items()} == {k: (x.dtype, x.shape) for k, x in old.items()}
    assert onnx.load(tuned).graph.node == onnx.load(path).graph.node
    assert all(new[name] == old[name] for name in old if name.startswith(("x_", "y_")))
    assert all(not np.array_equal(new[name], old[name]) for name in trainer.model.weights if name.startswith("w"))


@pytest.mark.parametrize("gemm", [True, False])
@pytest.mark.parametrize(
    "form", ["qdq channels", "qdq float weights", "operators", "operators channels", "dynamic channels"]
)
def test_a_new_head(tmp_path, form, gemm):
    model = load(quantized(convolutional(tmp_path, gemm=gemm), form))
    model.replace_head(["none", "a", "b", "c", "d"])
    trainer = strop.Trainer(model, optimizer=strop.Adam(1e-2), train="head")
    trainer.fit((TRAINING[0], TRAINING[1] + 1), epochs=4)
    assert_saves_what_it_reports(trainer, tmp_path / "tuned.onnx", (HELD_BACK[0], HELD_BACK[1] + 1))
    assert load(tmp_path / "tuned.onnx").labels == ["none", "a", "b", "c", "d"]


def test_what_is_not_trained_keeps_its_bytes(tmp_path):
    path = quantized(convolutional(tmp_path), "qdq channels")
    model = load(path)
    strop.Trainer(model, optimizer=strop.Adam(1e-2), train="head").fit(TRAINING, epochs=5)
    model.save(tmp_path / "tuned.onnx")
    old, new = tensors(path), tensors(tmp_path / "tuned.onnx")
    changed = {name.split("_")[0] for name in old if not np.array_equal(old[name], new[name])}
    assert changed == {"wd", "bd", "logits"}


def test_updates_smaller_than_a_step_add_up(tmp_path):
    model = load(quantized(convolutional(tmp_path), "qdq"))
    trainer, before = strop.Trainer(model, optimizer=strop.Adam(1e-5)), model.weights["w1_quantized"]
    for _ in range(10):
        trainer.step(*HELD_BACK)
        model(HELD_BACK[0][:1])  # bringing the integers up to date must not round the masters
    assert abs(model.weights["w1_quantized"] - before).max() == pytest.approx(1e-4, rel=0.1)


def test_an_activation_that_outgrows_its_range_gets_a_wider_one(tmp_path):
    """The hidden layer must grow fourfold, and only the weights before it may change."""
    stored = {"w1": np.eye(4, dtype=np.float32), "w2": np.eye(4, dtype=np.float32), "zero": np.int8(0)}
    nodes = [
        node("MatMul", "x w1", "h"),
        node("QuantizeLinear", "h scale zero", "codes"),
        node("DequantizeLinear", "codes scale zero", "rounded"),
        node("MatMul", "rounded w2", "y"),
    ]
    path = write(make_model(nodes, {"x": ["n", 4]}, {"y": ["n", 4]}, stored | {"scale": np.float32(1 / 127)}), tmp_path)
    x = np.random.default_rng(0).uniform(-1, 1, (32, 4)).astype(np.float32)
    trainer = strop.Trainer(load(path), "mse", strop.Adam(5e-2), train=["w1"])
    assert trainer.evaluate((x, 4 * x))["loss"] > 2
    trainer.fit((x, 4 * x), epochs=200)
    assert trainer.evaluate((x, 4 * x))["loss"] < 0.01
    trainer.model.save(path)
    np.testing.assert_allclose(run_onnxruntime(path, {"x": x})[0], trainer.model(x), atol=1e-6)


def test_weights_are_read_and_set_as_real_values(tmp_path):
    source = convolutional(tmp_path)
    model = load(quantized(source, "operators channels"))
    np.testing.assert_allclose(model.weights["w1_quantized"], tensors(source)["w1"], atol=0.005)
    x = HELD_BACK[0]
    before = model(x)
    model.weights["wd_quantized"] = -10 * model.weights["wd_quantized"]  # far outside the old grid
    model.save(tmp_path / "set.onnx")
    assert (model(x).argmax(1) != before.argmax(1)).all()
    assert abs(model(x) - run_onnxruntime(tmp_path / "set.onnx", {"x": x})[0]).max() <= 1.01 / 255
    saved = load(tmp_path / "set.onnx").weights["wd_quantized"]
    np.testing.assert_allclose(saved, model.weights["wd_quantized"], atol=abs(saved).max() / 120)
    with pytest.raises(strop.StropError, match="cannot hold NaN"):
        model.weights["w1_quantized"] = normal(8, 3, 3, 3) * np.nan


@pytest.mark.parametrize("symmetric", [True, False])
def test_packed_weights_train(tmp_path, symmetric):
    nodes = [node("MatMul", "x a", "h"), node("Relu", "h", "r"), node("MatMul", "r w", "y")]
    stored = {"a": normal(192, 24) / 50, "w": normal(24, 4) / 20}
    stored["a"][:16, 0] = 0  # a block with no scale
    model = make_model(nodes, {"x": ["n", 192]}, {"y": ["n", 4]}, stored, opset=21)
    path = in_blocks(model, tmp_path, symmetric)
    training, held_back = ((x.reshape(len(x), -1), y) for x, y in (TRAINING, HELD_BACK))
    trainer = strop.Trainer(load(path), optimizer=strop.Adam(3e-3))
    trainer.model.save(tmp_path / "same.onnx")
    assert onnx.load(tmp_path / "same.onnx") == onnx.load(path)
    assert [each.shape for each in trainer.model.weights.values()] == [(24, 12, 16), (4, 2, 16)]
    trainer.fit(training, epochs=5)
    assert_saves_what_it_reports(trainer, tmp_path / "tuned.onnx", held_back)
    with pytest.raises(strop.StropError, match="Cannot replace the head"):
        trainer.model.replace_head(3)


def test_a_new_head_for_float_weights_with_a_scale_for_each_class(tmp_path):
    nodes = [
        node("QuantizeLinear", "w scale zero", "codes", axis=0),
        node("DequantizeLinear", "codes scale zero", "rounded", axis=0),
        node("Gemm", "x rounded", "y", transB=1),
    ]
    stored = {"w": normal(3, 192), "scale": np.float32([0.001, 0.003, 0.002]), "zero": np.zeros(3, np.int8)}
    model = load(write(make_model(nodes, {"x": ["n", 192]}, {"y": ["n", 3]}, stored), tmp_path))
    model.replace_head(4)
    training, held_back = ((x.reshape(len(x), -1), y) for x, y in (TRAINING, HELD_BACK))
    trainer = strop.Trainer(model, optimizer=strop.Adam(1e-2))
    trainer.fit(training, epochs=3)
    assert_saves_what_it_reports(trainer, tmp_path / "tuned.onnx", held_back)


def test_the_default_recipe_moves_codes_from_its_first_step(tmp_path):
    """On average they follow the masters, though no master has moved half a step."""
    path = quantized(convolutional(tmp_path), "qdq 4-bit weights")
    model = load(path)
    before, trainer = model.weights["wd_quantized"], strop.Trainer(model)
    trainer.learning_rate = 0
    trainer.step(*TRAINING)
    model.save(tmp_path / "same.onnx")
    np.testing.assert_array_equal(load(tmp_path / "same.onnx").weights["wd_quantized"], before)
    start, trainer.learning_rate = model.weights["wd_quantized"], 0.03
    for _ in range(10):
        trainer.step(*TRAINING)
    model.save(tmp_path / "tuned.onnx")
    moved, saved = model.weights["wd_quantized"] - start, load(tmp_path / "tuned.onnx").weights["wd_quantized"] - before
    assert abs(moved).max() < tensors(path)["wd_scale"] / 2
    assert (saved * moved).sum() / (moved * moved).sum() == pytest.approx(1, abs=0.5)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_the_gradient_passes_a_resize_of_codes(tmp_path, mode):
    nodes = [
        node("Conv", "x w", "maps"),
        node("QuantizeLinear", "maps scale zero", "codes"),
        onnx.helper.make_node("Resize", ["codes", "", "factors"], ["large"], mode=mode),
        node("DequantizeLinear", "large scale zero", "y"),
    ]
    stored = {"w": normal(2, 2, 1, 1), "scale": np.float32(0.05), "zero": np.uint8(128)}
    stored["factors"], x = np.array([1, 1, 2, 2], np.float32), normal(3, 2, 4, 4)
    path = write(make_model(nodes, {"x": x}, {"y": [3, 2, 8, 8]}, stored), tmp_path)
    (y,), trainer = run_onnxruntime(path, {"x": x}), strop.Trainer(load(path), "mse", strop.SGD(0.5))
    losses = [trainer.step(x, np.zeros_like(y)) for _ in range(10)]
    assert losses[0] == pytest.approx(np.mean(y * y), rel=0.02)
    assert losses[-1] < losses[0] / 10
