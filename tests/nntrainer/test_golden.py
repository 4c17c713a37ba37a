"""NNTrainer's own training runs, and the files that it ships."""

import json
import shutil
import struct

import numpy as np
import pytest
from ini_models import CORPUS, drawn, needs_corpus

import strop
from strop.engine import TrainingEngine
from strop.layers import LAYER_TYPES, register_layer, register_loss

pytestmark = needs_corpus

RUNS = "conv_bn_pool_adam embedding_attention_sgd fc_mse_sgd frozen_lora_adam lstm_gru_adam residual_clip_adamw"
runs = pytest.mark.parametrize("run", [CORPUS / "golden" / name for name in RUNS.split()], ids=lambda run: run.name)


def opened(run, weights="init.bin", backend="reference"):
    model = strop.load(run / "model.ini", weights=run / weights, backends=[backend])
    expected = json.loads((run / "expected.json").read_text())
    x, y = np.split(np.fromfile(run / "data.dat", "<f4").reshape(24, -1), [expected["input_floats"]], axis=1)
    return model, x.reshape(24, *model.inputs[0].shape[1:]), y, expected


def steps(model, x, y):
    trainer = strop.Trainer(model)
    return [trainer.step(x[at : at + 4], y[at : at + 4]) for at in range(0, len(x), 4)]


def assert_same_floats(path, golden):
    np.testing.assert_allclose(np.fromfile(path, "<f4"), np.fromfile(golden, "<f4"), rtol=0, atol=1e-5)


@runs
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_losses_weights_moments_and_outputs(tmp_path, run, backend):
    model, x, y, expected = opened(run, backend=backend)
    listed = [(each["name"], tuple(each["shape"])) for each in expected["weights"]]
    assert [(name, array.shape) for name, array in model.weights.items()] == listed
    np.testing.assert_allclose(steps(model, x, y), expected["step_losses"], rtol=0, atol=1e-5)
    model.save(tmp_path / "out.bin")
    assert_same_floats(tmp_path / "out.bin", run / "checkpoint.bin")
    np.testing.assert_allclose(model(x[:4]).ravel(), np.fromfile(run / "final_output.dat", "<f4"), rtol=0, atol=1e-5)


@runs
def test_the_engine_writes_the_same_checkpoint(tmp_path, run):
    _, x, y, expected = opened(run)
    engine = TrainingEngine("reference")
    with engine.open_model(run / "model.ini", run / "init.bin") as model:
        engine.add_data(dataset := engine.create_dataset(), lambda: zip(x, y, strict=True))
        engine.set_dataset(model, dataset)
        engine.compile_model(model)
        (metrics,) = engine.train_model(model, save_path=tmp_path / "out.bin")
    assert metrics["loss"] == pytest.approx(np.mean(expected["step_losses"]), abs=1e-5)
    assert_same_floats(tmp_path / "out.bin", run / "checkpoint.bin")
    assert struct.unpack("<II", (tmp_path / "out.bin").read_bytes()[-8:]) == (1, 6)


@pytest.mark.parametrize("name", [name for name in RUNS.split() if "adamw" not in name])  # its state is not stored
def test_a_checkpoint_resumes(tmp_path, name):
    run = CORPUS / "golden" / name
    model, x, y, _ = opened(run)
    steps(model, x, y)
    resumed, *_ = opened(run, "checkpoint.bin")
    resumed.save(tmp_path / "same.bin")
    assert (tmp_path / "same.bin").read_bytes() == (run / "checkpoint.bin").read_bytes()
    np.testing.assert_allclose(steps(resumed, x, y), steps(model, x, y), rtol=0, atol=1e-5)


VALUES = {
    "mnist": 3_898,
    "vgg": 14_872_740,
    "LogisticRegression": 3,
    "Linear": 45_158_700,
    "Conv": 84,
    "LSTM": 6_021_600,
    "Model_A_Linear": 11_810_916,
    "Model_A_Conv": 252,
    "Model_C_Linear": 1_505_290,
    "Classification": 627_210,
    "mnist_inf": 3_898,
    "fc_model": 4_905,
    "custom_shortcut": 125_442,
}


def assert_trains(model):
    (x,), (y,) = drawn(model.inputs, 2), drawn(model.outputs, 2)
    before = model(x)
    assert np.isfinite(strop.Trainer(model).step(x, y / 2))
    assert not np.array_equal(model(x), before)


@pytest.mark.parametrize("name", VALUES)
def test_shipped_files_open_and_train(name):
    model = strop.load(CORPUS / "ini" / f"{name}.ini", backends=["reference"])
    assert sum(array.size for array in model.weights.values()) == VALUES[name]
    assert_trains(model)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Classification_new", r"\[inputlayer\].*'InputLayer'.*now called 'input'"),
        ("resnet18", r"\[out0\].*'output'.*now called 'multiout'"),
        ("draw_training", "'backbone'.*no file.*ssd_mobilenet_v2_coco_feature.tflite"),
        ("custom_layer_client", r"\[powlayer\].*'custom_pow'.*register_layer"),
        ("simple_fc", r"no \[Model\] section"),
    ],
)
def test_the_others_are_refused_with_their_cause(name, cause):
    with pytest.raises(strop.StropError, match=rf"{name}\.ini.*{cause}"):
        strop.load(CORPUS / "ini" / f"{name}.ini")


def test_the_stale_resnet_opens_once_its_type_is_renamed(tmp_path):
    path = shutil.copyfile(CORPUS / "ini" / "resnet18.ini", tmp_path / "resnet18.ini")
    path.write_text(path.read_text().replace("=output\n", "=multiout\n"))
    model = strop.load(path, backends=["reference"])
    assert sum(array.size for array in model.weights.values()) == 12_558_986
    assert np.prod(model.outputs[0].shape[1:]) == 20


def test_a_file_with_its_applications_own_types(monkeypatch):
    for name in ("custom_pow", "mae_loss"):
        monkeypatch.setitem(LAYER_TYPES, name, LAYER_TYPES["mse"])  # so that it is removed afterwards
    register_layer("custom_pow")(lambda layer, x, *, exponent=1.0: x**exponent)
    register_loss("mae_loss")(lambda output, target: abs(output - target))
    assert_trains(strop.load(CORPUS / "ini" / "custom_layer_client.ini"))
