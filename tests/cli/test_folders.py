"""From a folder of pictures to a tuned file: classes, preprocessing and the report."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import corpus_model, normal
from PIL import Image
from safetensors.numpy import load_file
from text_models import judge, write

import strop
from strop.cli import main
from strop.data import ClassFolders
from strop.training.checkpoints import Checkpoint

COLOURS = {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200), "grey": (99, 99, 99), "<b>&": (200, 200, 0)}
KNOWN = ["red", "green", "blue"]


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """Both take each channel's mean for that colour's score. Only named.onnx has labels and a pixel range."""
    monkeypatch.chdir(tmp_path)
    graph = """(float[1, 3, 4, 4] x) => (float[1, 3] y) {
        c = Conv(x, k) p = GlobalAveragePool(c) f = Flatten(p) z = Gemm(f, w, b) y = Softmax(z) }"""
    eye = np.eye(3, dtype=np.float32)
    write(tmp_path, graph, k=eye.reshape(3, 3, 1, 1), w=4 * eye, b=normal(3) / 9).rename("bare.onnx")
    model = strop.load("bare.onnx")
    model.labels, model.preprocessing = KNOWN, "0..1"
    model.save("named.onnx")


def pictures(*names, count=10):
    random = np.random.default_rng(0)
    for at, name in enumerate(names):
        Path("data", name).mkdir(parents=True)
        for number in range(count):
            pixels = random.integers(0, 40, (9, 7, 3)) + COLOURS.get(name.lower(), list(COLOURS.values())[at])
            Image.fromarray(pixels.astype(np.uint8)).save(f"data/{name}/{number}.png")


def command(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def train(model, more=""):
    result = command(f"train {model} data -o tuned{Path(model).suffix} --batch-size 4 --json {more}")
    return json.loads(result.stdout), result.stderr


def answer(picture, model="tuned.onnx"):
    (sample,) = json.loads(command(f"run {model} {picture} --json").stdout)["samples"]
    return sample["top"][0]["label"]


def test_a_subset_keeps_the_head_and_its_numbering_and_shows_the_drift():
    pictures("Blue", "red")
    Path("data/notes.md").touch()
    result, said = train("named.onnx")
    assert (result["head"], result["labels"], result["before"]["accuracy"]) == ("kept", KNOWN, 1)
    assert result["drift"]["furthest"][0]["label"] == "green"
    assert result["drift"]["probability_after"] < result["drift"]["probability_before"]
    assert "'notes.md'" in said
    assert answer("data/Blue/0.png") == "blue"
    assert not Path("tuned.onnx.checkpoint").exists()


def test_other_classes_get_a_new_head_and_the_file_remembers_how_to_read_pictures():
    pictures("cat", "dog")
    assert "0..255" in command("train bare.onnx data -o tuned.onnx", 1).stderr
    result, said = train("bare.onnx", "--preprocessing -1..1")
    assert (result["head"], result["after"]["accuracy"]) == ("replaced", 1)
    assert "new head, for 'cat', 'dog'" in said
    assert json.loads(command("eval tuned.onnx data --json").stdout)["accuracy"] == 1
    assert answer("data/dog/3.png") == "dog"
    (x,) = strop.load("tuned.onnx").preprocessing("data/dog/3.png")
    assert x.min() < -0.7
    assert judge("tuned.onnx", x)[0].argmax() == 1


@pytest.mark.parametrize(
    ("model", "names", "ways"),
    [
        ("named.onnx", ["red", "grey"], ["--add-classes", "--new-head"]),
        ("bare.onnx", ["blue", "green", "red"], ["--labels", "--new-head"]),
        ("bare.onnx", ["0", "2"], ["--labels", "--new-head"]),
        ("named.onnx", ["cat"], ["only the class 'cat'"]),
    ],
)
def test_doubt_about_the_classes_is_a_question(model, names, ways):
    pictures(*names)
    error = command(f"train {model} data -o tuned.onnx --preprocessing 0..1", 1).stderr
    assert all(way in error for way in ways)
    assert sorted(each.name for each in Path().iterdir()) == ["bare.onnx", "data", "named.onnx"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_labels_name_the_models_own_classes(encoding):
    pictures(*KNOWN)
    Path("labels.txt").write_bytes("red \r\ngreen\r\nblue\r\n\r\n".encode(encoding))
    result, _ = train("bare.onnx", "--preprocessing 0..1 --labels labels.txt --epochs 1")
    assert (result["head"], result["before"]["accuracy"], strop.load("tuned.onnx").labels) == ("kept", 1, KNOWN)
    assert "--new-head" in command("train bare.onnx data -o tuned.onnx --labels a,b", 1).stderr


def test_added_classes_come_after_the_old_ones():
    pictures("blue", "green", "grey", "red")
    result, _ = train("named.onnx", "--add-classes --epochs 20 --balance")
    assert (result["labels"], result["before"]["accuracy"], result["after"]["accuracy"]) == ([*KNOWN, "grey"], 0.75, 1)
    assert [answer(f"data/{name}/0.png") for name in ("red", "grey")] == ["red", "grey"]


def test_a_producer_with_its_own_numbering_is_renumbered_and_evaluation_never_changes_the_head():
    pictures(*KNOWN)
    model = strop.load("named.onnx")
    folders = ClassFolders("data", model.preprocessing)
    assert folders.classes == ["blue", "green", "red"]
    assert strop.Trainer(model).evaluate(folders)["accuracy"] == 1
    shutil.move("data/red", "data/pink")
    with pytest.raises(strop.StropError, match="'pink', which are not among the model's"):
        strop.Trainer(model).evaluate("data")


@pytest.fixture(scope="module", params=["mlperf_resnet8_float.tflite", "mlperf_resnet8_int8.tflite", "mnist_cntk.onnx"])
def deployed(request):
    return corpus_model(request.param).resolve()


def test_adding_classes_keeps_the_old_weights_and_the_file_keeps_its_annotations(deployed):
    model = strop.load(deployed, backends=["reference"])
    before, saved = dict(model.weights), f"more{deployed.suffix}"
    model.labels, model.preprocessing = list("abcdefghij"), "0..255"
    model.add_classes(["k", "é"])
    model.save(saved)
    again = strop.load(saved, backends=["reference"])
    assert (again.labels[-3:], again.preprocessing) == (["j", "k", "é"], model.preprocessing)
    for name, old in before.items():
        assert_allclose(again.weights[name][tuple(map(slice, old.shape))], old, rtol=1e-6, atol=1e-7)
    if deployed.suffix == ".tflite":
        interpreter = Interpreter(saved)
        interpreter.allocate_tensors()
        assert_array_equal(interpreter.get_output_details()[0]["shape"], [1, 12])


def test_an_interrupted_command_resumes_to_the_same_file(monkeypatch):
    pictures("cat", "dog")
    train("named.onnx", "--augment")
    expected, save = Path("tuned.onnx").read_bytes(), Checkpoint.save
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save", lambda *given: save(*given) or signal.raise_signal(signal.SIGTERM))
        assert "resumes from" in command("train named.onnx data -o tuned.onnx --batch-size 4 --augment", 143).stderr
    assert "--restart" in command("train named.onnx data -o tuned.onnx --batch-size 4", 1).stderr
    assert train("named.onnx", "--augment")[0]["resumed_steps"] == 4
    assert Path("tuned.onnx").read_bytes() == expected


def test_a_killed_command_leaves_a_checkpoint_that_loads():
    pictures("cat", "dog")
    line, file = (
        "train named.onnx data -o tuned.onnx --batch-size 4",
        Path("tuned.onnx.checkpoint/checkpoint.safetensors"),
    )
    with subprocess.Popen([sys.executable, "-m", "strop", *line.split(), "--epochs", "999999", "--json"]) as process:
        while not file.exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert load_file(file)
    assert train("named.onnx", "--epochs 1")[0]["resumed_steps"] > 0


def test_the_report_in_a_browser(tmp_path):
    pictures("red", "green", "<b>&")
    train("named.onnx", "--add-classes --report report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert "http" not in page.replace("http-equiv", "")
    if not (browser := shutil.which("chromium")):
        pytest.skip("Debian's chromium is not installed")
    flags = "headless disable-gpu no-first-run disable-background-networking disable-component-update disable-sync"
    flags += f" disable-quic dump-dom user-data-dir={tmp_path}/profile" + " no-sandbox" * (os.geteuid() == 0)
    arguments = [browser, *(f"--{each}" for each in flags.split()), (tmp_path / "report.html").as_uri()]
    dom = subprocess.run(arguments, capture_output=True, text=True, check=True, timeout=120).stdout
    for heading in (
        "Learning curves",
        "Confusion matrix",
        "Worst examples",
        "Classes that the data lacks",
        "Memory plan",
    ):
        assert f"<h2>{heading}</h2>" in dom
    assert "<th>&lt;b&gt;&amp;</th>" in dom
    assert (dom.count("<svg"), dom.count('src="data:image/png')) == (2, 6)
