"""The engine's operations, and who owns what."""

import re
import weakref
from pathlib import Path

import numpy as np
import pytest
from ini_models import weights_of

import strop
from strop import StropError, ops
from strop.engine import TrainingEngine
from strop.layers import LAYER_TYPES, register_layer

X = np.random.default_rng(0).normal(size=(10, 1, 1, 4)).astype(np.float32)
Y = X[..., :2] * 2


@pytest.fixture
def engine():
    return TrainingEngine("reference")


def built(engine, *middle, **settings):
    model = engine.create_model(loss="mse", batch_size=4, **settings)
    for layer in (engine.create_layer("input", input_shape=(1, 1, 4)), *middle):
        engine.add_layer(model, layer)
    engine.add_layer(model, engine.create_layer("Fully_Connected", "name = FC | unit=2"))
    engine.add_optimizer(model, engine.create_optimizer("adam", ["learning_rate=0.1", "beta1=0.8"]))
    engine.add_data(dataset := engine.create_dataset(), (X, Y))
    engine.set_dataset(model, dataset)
    return model


def test_a_model_trains_and_is_saved_in_every_format(engine, tmp_path):
    model, dataset = built(engine), engine.create_dataset()
    np.hstack([X[:, 0, 0], Y[:, 0, 0]]).tofile(tmp_path / "data.dat")
    for mode in ("train", "valid", "test"):
        engine.add_data(dataset, tmp_path / "data.dat", mode)
    engine.set_dataset(model, dataset)
    engine.compile_model(model)
    history = engine.train_model(model, "epochs=30", save_best_path=tmp_path / "best.bin")
    assert history[-1]["test_loss"] < history[0]["loss"] / 50
    assert "fc      fully_connected  1:1:2       10  input0" in engine.get_summary(model)
    for suffix in (".ini", ".onnx", ".tflite"):
        engine.save_model(model, tmp_path / f"net{suffix}")
        np.testing.assert_allclose(
            strop.load(tmp_path / f"net{suffix}", backends=["reference"])(X), model(X), atol=1e-5
        )
    best = strop.Trainer(strop.load(tmp_path / "net.ini", weights=tmp_path / "best.bin", backends=["reference"]))
    assert best.evaluate((X, Y))["loss"] == pytest.approx(min(each["val_loss"] for each in history), rel=1e-4)
    assert len(best.fit()) == 30


@pytest.mark.parametrize(("continued", "steps"), [(False, 3), (True, 6)])
def test_the_last_short_batch_counts_and_counters_restart(engine, tmp_path, continued, steps):
    engine.compile_model(model := built(engine, continue_train=continued, save_path=tmp_path / "w.bin"))
    engine.train_model(model)
    engine.train_model(model)
    assert np.fromfile(tmp_path / "w.bin", "<u4")[-2:].tolist() == [steps // 3, steps]


def test_a_scheduler_can_be_set_after_compiling(engine):
    model, optimizer = built(engine), engine.create_optimizer("sgd", learning_rate=1)
    engine.add_optimizer(model, optimizer)
    before = weights_of(engine.compile_model(model))
    engine.set_scheduler(optimizer, scheduler := engine.create_scheduler("constant"))
    with pytest.raises(StropError, match="'learning_rate' is missing"):
        engine.train_model(model)
    engine.set_scheduler_property(scheduler, learning_rate=0)
    engine.train_model(model)
    np.testing.assert_equal(weights_of(model.compiled), before)


def test_properties_are_set_all_or_none(engine):
    layer = engine.create_layer("conv2d", filters=2)
    with pytest.raises(StropError, match="Did you mean 'kernel_size'"):
        engine.set_layer_property(layer, filters=3, kernal_size=(3, 3))
    assert layer.contents.properties["filters"] == 2
    with pytest.raises(StropError, match="'beta1'.*below 1"):  # noqa: RUF043
        engine.set_optimizer_property(engine.create_optimizer(), "beta1=1")


@pytest.mark.parametrize(
    ("kind", "arguments", "parent_kind", "attach"),
    [
        ("layer", ["flatten"], "model", "add_layer"),
        ("optimizer", [], "model", "add_optimizer"),
        ("dataset", [], "model", "set_dataset"),
        ("scheduler", ["step"], "optimizer", "set_scheduler"),
    ],
)
def test_ownership(engine, kind, arguments, parent_kind, attach):
    create, destroy, attach = (getattr(engine, name) for name in (f"create_{kind}", f"destroy_{kind}", attach))
    parent, other = (getattr(engine, f"create_{parent_kind}")() for _ in range(2))
    with create(*arguments) as child:
        attach(parent, child)
    for refused in (lambda: destroy(child), lambda: attach(other, child), lambda: attach(parent, child)):
        with pytest.raises(StropError, match="owns it"):
            refused()
    attach(parent, second := create(*arguments))
    if kind != "layer":  # the second has replaced it
        destroy(child)
    getattr(engine, f"destroy_{parent_kind}")(parent)
    for refused in (lambda: destroy(child), lambda: attach(other, second), lambda: attach(parent, create(*arguments))):
        with pytest.raises(StropError, match="destroyed"):
            refused()
    with pytest.raises(StropError, match=f"not a {kind}"):
        destroy(other)


def test_the_order_of_calls(engine, tmp_path):
    model, twin = built(engine), engine.create_layer("flatten", name="fc")
    with pytest.raises(StropError, match="already has a layer 'fc'"):
        engine.add_layer(model, twin)
    with pytest.raises(StropError, match="not compiled"):
        engine.save_model(model, tmp_path / "w.bin")
    with pytest.raises(StropError, match="softmax"):
        engine.compile_model(model, loss="cross")
    engine.compile_model(model)
    for refused in (
        lambda: engine.add_layer(model, twin),
        lambda: engine.add_optimizer(model, engine.create_optimizer()),
        lambda: engine.set_layer_property(engine.get_layer(model, "FC"), unit=3),
    ):
        with pytest.raises(StropError, match="already compiled"):
            refused()
    engine.destroy_layer(twin)
    with pytest.raises(StropError, match="no key 'loss'"):
        engine.train_model(model, loss="mse")
    engine.set_dataset(model, engine.create_dataset())
    with pytest.raises(StropError, match="no training data"):
        engine.train_model(model)


def test_destroying_a_model_frees_its_weights():
    engine = TrainingEngine()
    with built(engine) as model:
        engine.compile_model(model)
        engine.train_model(model)
        weight = weakref.ref(model.file.weights["fc:weight"])
    assert weight() is None


def test_a_users_layer_gets_weights_and_gradients(engine, monkeypatch):
    monkeypatch.setitem(LAYER_TYPES, "gate", LAYER_TYPES["mse"])  # so that it is removed afterwards

    @register_layer("Gate")
    def gate(layer, x, *, sharpness: float = 1):
        return x * ops.sigmoid(sharpness * layer.weight("level", x.shape[1:], "zeros"))

    assert "gate" in engine.get_backend_capacity().layers
    engine.compile_model(model := built(engine, engine.create_layer("gate", sharpness=2)))
    engine.train_model(model)
    assert model.compiled.weights["gate0:level"].all()


def test_the_pages_examples(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "engine.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    for name in ("scale", "log_cosh"):
        monkeypatch.setitem(LAYER_TYPES, name, LAYER_TYPES["mse"])  # so that it is removed afterwards
    Path("model.ini").write_text(re.search(r"^```ini\n(.*?)^```", page, re.M | re.S)[1])
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), {})
    assert Path("model.tflite").exists()
    assert all(f"`{name}`" in page for name in LAYER_TYPES if name not in ("scale", "log_cosh"))
