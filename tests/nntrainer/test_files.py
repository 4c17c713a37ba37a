"""INI syntax, the layout of .bin files, backbones, and what is refused."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from ini_models import drawn, ini_text, load, weights_of

import strop
from strop.cli import main
from strop.formats.nntrainer import syntax
from strop.pipeline import Pipeline
from strop.serving import Registry

IN, FC = "in input input_shape=1:1:4", "fc fully_connected unit=2"
CLEAN = """[Model]
loss = mse
[In]
type = input
input_shape = 2:4:4
[conv]
type = conv2d
filters = 3
kernel_size = 2,2
"""


def assert_same_weights(a, b):
    np.testing.assert_equal(weights_of(a), weights_of(b))


@pytest.mark.parametrize(
    "stored",
    [
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.upper().rstrip().encode(),
        f"; gr\xf6\xdfe \\\n{CLEAN}".encode("latin-1"),
        CLEAN.replace("\n", "\t# why; not \n\n  ").encode(),
        CLEAN.replace("2,2", '" 2 , 2 " ;two').replace("conv2d", "'conv2d'").encode(),
        CLEAN.replace("2,2", "2,\\\n   2").replace(" = ", "\xa0=\xa0").encode(),
        (CLEAN.replace("= 3", "= 9") + "[ Conv ]\nFilters=3").encode(),
    ],
)
def test_files_as_editors_save_them(tmp_path, stored):
    (tmp_path / "clean.ini").write_text(CLEAN)
    (tmp_path / "saved.INI").write_bytes(stored)
    assert_same_weights(strop.load(tmp_path / "saved.INI"), strop.load(tmp_path / "clean.ini"))


@pytest.mark.parametrize("value", ["a b", "a#b", "it's;", '"quoted"', "ends\\"])
def test_written_values_read_back(value):
    assert syntax.parse(syntax.unparse({"s": {"k": value, "next": "1"}})) == {"s": {"k": value, "next": "1"}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ini_text(IN, "fc fully_connected units=2"), r"\[fc\]: There is no key 'units'. Did you mean 'unit'"),
        (ini_text(IN, "fc fully_connected"), r"\[fc\]: The key 'unit' is missing"),
        (ini_text(IN, "fc fully_connected unit="), r"\[fc\]: Key 'unit': It has no value"),
        (ini_text(IN, "fc fully_connected unit=0"), r"\[fc\]: Key 'unit': '0' is not a whole number"),
        (ini_text(IN, "fc fully_connected unit=2000000000"), r"\[fc\].*limit"),
        (ini_text(IN, f"{FC} activation=rellu"), r"\[fc\]: Key 'activation'.*'relu'"),
        (ini_text(IN, f"{FC} input_layers=inn"), r"\[fc\]: Key 'input_layers'.*Did you mean 'in'"),
        (ini_text(IN, f"{FC} input_layers=in(1)"), r"\[fc\]: Key 'input_layers'.*in\(1\)"),
        (ini_text(IN, f"{FC} input_layers=in,in"), r"\[fc\]: Key 'input_layers'.*2 input"),
        (ini_text(IN, "sum add"), r"\[sum\]: Key 'input_layers'.*1 input"),
        (ini_text(IN, "a addition input_layers=in,b", "b identity"), "reads its own result"),
        (ini_text(FC), r"\[fc\]: The key 'input_shape' is missing"),
        (ini_text(IN, "c conv2d filters=1 kernel_size=3"), r"\[c\]: Key 'kernel_size'.*2 numbers"),
        (ini_text(IN, "c conv2d filters=1 kernel_size=3,3"), r"\[c\].*does not fit"),
        (ini_text(IN, FC, "two fully_connected unit=2 shared_from=fc"), r"\[two\].*'fc:weight' in the shape"),
        (ini_text(IN, FC, model="loss=cross"), r"\[model\]: Key 'loss'.*softmax or sigmoid"),
        (ini_text(IN, FC, model="optimizer=sgd"), r"\[model\]: Key 'optimizer'"),
        (ini_text(IN, FC, model="model_tensor_type=QINT8-FP32"), r"\[model\]: Key 'model_tensor_type'"),
        (ini_text(IN, FC, optimizer="learning_rate=0,01"), r"\[optimizer\]: Key 'learning_rate': '0,01' is not"),
        (ini_text(IN, "learningratescheduler step learning_rate=1 iteration=1"), r"scheduler\]: Key 'iteration'"),
        (ini_text(IN, "trunk backbone=net.ini"), r"\[trunk\].*backbone of itself"),
        (ini_text(IN) + "[empty]\n", r"\[empty\]: The key 'type' is missing"),
        (ini_text(IN) + "unit: 3\n", "Line 9, 'unit: 3'"),
        ("\0".join(ini_text(IN)), "UTF-16"),
    ],
)
def test_an_error_names_the_file_section_and_key(tmp_path, text, message):
    (tmp_path / "net.ini").write_text(text)
    with pytest.raises(strop.StropError, match=rf"net\.ini: .*{message}"):
        strop.load(tmp_path / "net.ini")


def test_old_style_keys(tmp_path):
    keys = "loss=mse optimizer=adam learning_rate=0.5 decay_rate=0.25 decay_steps=2 beta2=0.5"
    trainer = strop.Trainer(load(tmp_path, IN, FC, model=keys, optimizer=""))
    assert trainer.optimizer == strop.Adam(0.5, (0.9, 0.5), 1e-7, early_eps=True)
    assert trainer.schedule(1, None) == 0.5
    assert strop.Trainer(load(tmp_path, IN, FC, model="learning_rate=0.5", optimizer="type=sgd")).learning_rate == 1e-4


def test_later_branches_and_inputs_come_first(tmp_path):
    layers = [f"{name} fully_connected unit=2 input_shape=1:1:4" for name in "ab"]
    model = load(tmp_path, *layers, "sum addition input_layers=a,b")
    assert model.inputs.names == ["b", "a"]
    assert list(model.weights) == ["b:weight", "b:bias", "a:weight", "a:bias"]


@pytest.mark.parametrize(("trainable", "order"), [("true", ["mid", "fc"]), ("false", ["fc", "mid"])])
def test_a_shared_weight_is_stored_once(tmp_path, trainable, order):
    keys = "fully_connected unit=4 disable_bias=true"
    model = load(tmp_path, IN, f"fc {keys} trainable={trainable}", f"mid {keys}", f"again {keys} shared_from=fc")
    model.save(tmp_path / "w.bin")
    assert (tmp_path / "w.bin").read_bytes()[:-8] == b"".join(model.weights[f"{x}:weight"].tobytes() for x in order)


@pytest.mark.parametrize("size", [0, 36, 44, 52])
def test_a_bin_file_of_the_wrong_length(tmp_path, size):
    load(tmp_path, IN, FC)
    (tmp_path / "w.bin").write_bytes(bytes(size))
    with pytest.raises(strop.StropError, match=rf"w\.bin has {size} bytes.* take 40"):
        strop.load(tmp_path / "net.ini", weights=tmp_path / "w.bin")


def test_half_float_weights(tmp_path):
    model = load(tmp_path, IN, FC, model="model_tensor_type=FP16-FP32", optimizer="")
    model.save(tmp_path / "w.bin")
    assert (tmp_path / "w.bin").stat().st_size == 20
    again = strop.load(tmp_path / "net.ini", weights=tmp_path / "w.bin")
    np.testing.assert_array_equal(again.weights["fc:weight"], model.weights["fc:weight"].astype(np.float16))


def test_a_checkpoint_serves_a_model_with_frozen_layers(tmp_path, caplog):
    model = load(tmp_path, IN, "pre fully_connected unit=3", FC, optimizer="type=adam")
    strop.Trainer(model).step(drawn(model.inputs, 2), drawn(model.outputs, 2))
    model.save(tmp_path / "w.bin")
    (tmp_path / "net.ini").write_text(ini_text(IN, "pre fully_connected unit=3 trainable=false", FC))
    assert_same_weights(strop.load(tmp_path / "net.ini", weights=tmp_path / "w.bin"), model)
    assert "afresh" in caplog.text


def test_a_saved_ini_opens_with_its_weights_and_labels(tmp_path):
    model = load(tmp_path, IN, f"{FC} activation=softmax", model="loss=cross")
    model.replace_head(["cat", "dog; #", "émeu"])
    strop.Trainer(model).step(drawn(model.inputs, 2), [0, 2])
    model.save(tmp_path / "tuned.ini")
    again = strop.load(tmp_path / "tuned.ini")
    assert_same_weights(again, model)
    assert (again.labels, again.outputs[0].shape) == (["cat", "dog; #", "émeu"], (None, 1, 1, 3))


def test_an_ini_backbone(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "trunk.ini").write_text(ini_text(IN, "pre fully_connected unit=3"))
    model = load(tmp_path, "trunk backbone=parts/trunk.ini trainable=false", FC)
    before = weights_of(model)
    strop.Trainer(model).step(drawn(model.inputs, 2), drawn(model.outputs, 2))
    assert [name for name, x in before.items() if (x != model.weights[name]).any()] == ["fc:weight", "fc:bias"]


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.parametrize("trainable", ["", "trainable=true"])
def test_a_backbone_in_another_format(tmp_path, suffix, trainable):
    trunk = load(tmp_path, "c conv2d input_shape=2:4:4 filters=3 kernel_size=3,3 activation=tanh flatten=true")
    trunk.save(tmp_path / f"trunk{suffix}")
    original = (tmp_path / f"trunk{suffix}").read_bytes()
    model = load(tmp_path, f"trunk backbone=trunk{suffix} input_shape=2:4:4 {trainable}", FC, backend="cpu")
    (x,), before = drawn(model.inputs, 3), weights_of(model)
    np.testing.assert_allclose(model(x), trunk(x) @ before["fc:weight"], atol=1e-5)

    strop.Trainer(model).step(x, drawn(model.outputs, 3))
    moved = {name.partition(":")[0] for name, old in before.items() if (old != model.weights[name]).any()}
    assert moved == ({"fc", "trunk"} if trainable else {"fc"})
    model.save(tmp_path / "w.bin")
    model.save(tmp_path / "tuned.ini")
    assert (tmp_path / "w.bin").stat().st_size == 4 * 26 + 8
    assert (tmp_path / f"trunk{suffix}").read_bytes() == original
    for again in (strop.load(tmp_path / "net.ini", weights=tmp_path / "w.bin"), strop.load(tmp_path / "tuned.ini")):
        np.testing.assert_allclose(again(x), model(x), atol=1e-6)


@pytest.mark.parametrize("data", ["[DataSet]\nTrainData=my data.raw", "[train_set]\ntype=file\npath=my data.raw"])
def test_strop_train_needs_only_the_file(tmp_path, data):
    path, keys = tmp_path / "net.ini", {"model": "loss=mse epochs=8 batch_size=7", "optimizer": "learning_rate=0.1"}
    path.write_text(ini_text(IN, FC, **keys) + data)
    assert "There is no file" in CliRunner().invoke(main, ["train", str(path)]).output
    x = np.random.default_rng(0).normal(size=(50, 4)).astype("<f4")
    np.hstack([x, x[:, :2]]).tofile(tmp_path / "my data.raw")
    result = CliRunner().invoke(main, ["train", str(path), "--json"], catch_exceptions=False)
    assert len(json.loads(result.stdout)["history"]) == 8
    model = strop.load(path, weights=tmp_path / "net.bin")
    assert abs(model(x[:, None, None])[:, 0, 0] - x[:, :2]).mean() < 0.1
    assert "already exists" in CliRunner().invoke(main, ["train", str(path)]).output


@pytest.mark.parametrize(("keys", "stored"), [("loss=mse", "net.bin"), ("loss=mse save_path=model.bin", "model.bin")])
def test_trained_weights_are_neither_ignored_nor_overwritten(tmp_path, monkeypatch, keys, stored):
    monkeypatch.chdir(tmp_path)
    load(tmp_path, IN, FC, model=keys).save(stored)
    original = (tmp_path / stored).read_bytes()
    np.save("x.npy", np.ones((1, 1, 1, 4), np.float32))
    for command in ("run net.ini x.npy", "eval net.ini x.npy", "convert net.ini -o net.onnx"):
        assert f"{stored} may hold its trained ones" in CliRunner().invoke(main, command).output
    with pytest.raises(strop.StropError, match="untrained weights"):
        Pipeline("appsrc ! tensor_filter model=net.ini ! fakesink")
    with pytest.raises(strop.StropError, match="untrained weights"):
        Registry().register("net", "net.ini")
    for command in ("run net.ini x.npy -o", "convert net.ini -o", "train net.ini x.npy -o new.bin --report"):
        assert "overwrite an input" in CliRunner().invoke(main, f"{command} {stored} --weights {stored}").output
    assert (tmp_path / stored).read_bytes() == original


@pytest.mark.parametrize(
    ("keys", "lost"),
    [
        ("save_path=model.bin", "model.bin"),
        ("save_path=net.bin save_best_path=best.bin", "best.bin"),
    ],
)
def test_training_again_loses_no_weights_that_it_did_not_start_from(tmp_path, monkeypatch, keys, lost):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.ini").write_text(ini_text(IN, FC, model=f"loss=mse batch_size=8 {keys}"))
    np.random.default_rng(0).normal(size=(40, 6)).astype("<f4").tofile("data.dat")
    command = "train net.ini data.dat --backend reference"
    assert CliRunner().invoke(main, command).exit_code == 0
    if lost == "best.bin":  # it goes on from net.bin, of which that is a copy
        assert CliRunner().invoke(main, command).exit_code == 0
        (tmp_path / lost).write_bytes(b"another model's")
    original = (tmp_path / lost).read_bytes()
    assert f"{lost} already exists" in CliRunner().invoke(main, f"{command} --seed 1").output
    assert (tmp_path / lost).read_bytes() == original
    assert CliRunner().invoke(main, f"{command} --seed 1 --overwrite").exit_code == 0
    assert (tmp_path / lost).read_bytes() != original


def test_drawn_weights_are_not_run_as_if_they_were_trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.ini").write_text(ini_text(IN, FC, model="loss=mse"))
    (tmp_path / "plain.ini").write_text(ini_text(IN, "a activation activation=relu", model="loss=mse"))
    np.save("x.npy", np.ones((1, 1, 1, 4), np.float32))
    for command in ("run net.ini x.npy", "eval net.ini x.npy"):
        assert "has no trained weights" in CliRunner().invoke(main, command).output
    with pytest.raises(strop.StropError, match="has no trained weights"):
        Registry().register("net", "net.ini")
    assert "untrained" in CliRunner().invoke(main, "convert net.ini -o drawn.ini").stderr
    for name in ("drawn", "plain"):
        assert CliRunner().invoke(main, f"run {name}.ini x.npy --backend reference").exit_code == 0


def test_commands_write_the_best_weights_and_read_raw_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.ini").write_text(ini_text(IN, FC, model="loss=mse batch_size=8 save_best_path=best.bin"))
    np.random.default_rng(0).normal(size=(40, 6)).astype("<f4").tofile("data.dat")

    def run(*words):
        return CliRunner().invoke(main, [*words, "--backend", "reference"], catch_exceptions=False)

    assert run("train", "net.ini", "data.dat", "-o", "elsewhere.bin").exit_code == 0
    assert run("train", "net.ini", "data.dat", "--validation", "0").exit_code == 0
    assert not (tmp_path / "best.bin").exists()
    assert run("train", "net.ini", "data.dat", "--overwrite").exit_code == 0
    assert (tmp_path / "best.bin").read_bytes() == (tmp_path / "net.bin").read_bytes()
    assert "--weights" in run("eval", "net.ini", "data.dat").stderr
    tuned = run("eval", "net.ini", "data.dat", "--weights", "best.bin")
    assert "loss" in tuned.stdout
