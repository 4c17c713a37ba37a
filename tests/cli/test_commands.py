import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from onnx_models import corpus_model, normal
from text_models import classifier, judge, samples, write

from strop import demo
from strop.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classifier(tmp_path).rename("model.onnx")
    x, y = samples(128)
    np.savez("data.npz", x=x, y=y)
    np.savez("bad.npz", x=x, y=y + 1)


@pytest.fixture(scope="module")  # found before the tests leave the working folder
def digits():
    return corpus_model("mnist_cntk.onnx").resolve()


def strop(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report(line):
    return json.loads(strop(f"{line} --json").stdout)


def test_train_then_eval_and_run():
    original = Path("model.onnx").read_bytes()
    history = report("train model.onnx data.npz -o tuned.onnx --lr 0.1 --epochs 15 --validation data.npz")["history"]
    assert Path("model.onnx").read_bytes() == original
    assert len(history) == 15
    accuracy = report("eval tuned.onnx data.npz")["accuracy"]
    assert accuracy == max(each["val_accuracy"] for each in history) > 0.9
    assert f"accuracy {accuracy:.2%}" in strop("eval tuned.onnx data.npz").stdout

    scores = report("run tuned.onnx data.npz -o scores.npz")["y"]
    assert_allclose(np.load("scores.npz")["y"], scores)
    assert_allclose(scores[:1], judge("tuned.onnx", samples(128)[0][:1])[0], atol=1e-5)


def test_train_shows_each_epoch_and_run_shows_labels():
    options = "--labels a,b,c,[d] --new-head --validation 0 --epochs 2 --train head --optimizer sgd --momentum 0.9"
    result = strop(f"train model.onnx bad.npz -o model.onnx --overwrite {options}")
    assert [line[:9] for line in result.stderr.splitlines()[1:]] == ["Epoch 1/2", "Epoch 2/2"]
    assert result.stdout.startswith("Wrote model.onnx")
    assert "[d] 0." in strop("run model.onnx data.npz").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train model.onnx data.npz -o model.onnx", "--overwrite"),
        ("train model.onnx data.npz -o link.onnx", "--overwrite"),
        # The data is missing too, which shows that the output is checked first.
        ("train model.onnx none.npz -o nowhere/tuned.onnx", "Cannot write nowhere/tuned.onnx"),
        ("train model.onnx none.npz -o tuned.bin", "tuned.bin must end as model.onnx does"),
        ("train model.onnx bad.npz -o tuned.onnx", "has the label 3"),
        ("train model.onnx data.npz -o tuned.onnx --lr -1", "learning rate"),
        ("eval none.onnx data.npz", "none.onnx"),
        ("run model.onnx data.npz -o data.npz", "overwrite an input"),
        ("run model.onnx model.onnx", "Cannot tell what kind of data"),
        ("inspect data.npz", "not in a format"),
    ],
)
def test_errors_are_one_line(line, message):
    Path("link.onnx").symlink_to("model.onnx")
    result = strop(line, status=1)
    (error,) = result.stderr.splitlines()
    assert message in error
    assert not result.stdout
    assert not Path("tuned.onnx").exists()


def test_json_has_no_nan():
    np.save("x.npy", np.full((1, 2, 2), np.nan))
    assert report("run model.onnx x.npy") == {"y": [[None] * 3]}


def test_inspect():
    summary = report("inspect model.onnx --train head --batch-size 8")
    assert summary["inputs"] == [{"name": "x", "dtype": "float32", "shape": [1, 2, 2]}]
    weights = [(each["name"], each["trained"]) for layer in summary["layers"] for each in layer["weights"]]
    assert weights == [("w1", False), ("b1", False), ("w2", True), ("b2", True)]
    sizes = summary["step"]["bytes"]
    assert (sizes["weights"], sizes["moments"]) == (43 * 4, 2 * 18 * 4)
    assert sizes["total"] - sizes["working"] == 79 * 4
    assert "43 parameters, of which 43 would be trained" in strop("inspect model.onnx").stdout


def test_inspect_says_why_a_model_cannot_be_trained(tmp_path):
    path = write(
        tmp_path, "(float[N, 2] x) => (int64[N, 1] y) { z = MatMul(x, w) y = ArgMax<axis = 1>(z) }", w=normal(2, 3)
    )
    assert "a loss needs floats" in strop(f"inspect {path.name}").stdout


def test_a_real_export_from_2017_learns_clothes(digits):
    Path("digits.onnx").symlink_to(digits)
    with np.load(demo.PICTURES) as pictures:
        x, y = pictures["x"], pictures["y"]
    np.savez("train.npz", x=x[:2560], y=y[:2560])
    np.savez("test.npz", x=x[-64:], y=y[-64:])
    strop("train digits.onnx train.npz -o tuned.onnx --epochs 2")
    theirs = np.mean([judge("tuned.onnx", each[None].astype(np.float32))[0].argmax() for each in x[-64:]] == y[-64:])
    assert report("eval tuned.onnx test.npz")["accuracy"] == theirs > 0.7


def test_the_demo_repairs_its_model():
    result = report("demo -o repaired.onnx")
    assert result["accuracy_old_camera"] > 0.85
    assert result["accuracy_before"] < 0.35
    assert result["accuracy_after"] > 0.75
    assert judge("repaired.onnx", normal(1, 1, 28, 28))[0].sum() == pytest.approx(1)
    assert demo.MODEL.stat().st_size + demo.PICTURES.stat().st_size < 2_000_000


@pytest.mark.parametrize("option", [("--place", "Gemm=nowhere"), ("--executor", "nowhere")])
def test_eval_passes_on_where_the_nodes_run(tmp_path, option):
    result = CliRunner().invoke(main, ["eval", str(classifier(tmp_path)), "data.npz", *option])
    assert "nowhere" in result.stderr
