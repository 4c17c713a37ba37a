"""nnpackages: folders and zips, with one model or several wired together."""

import json
import shutil

import numpy as np
import pytest
from tflite_models import Builder, LiteRT, Spec, assert_same, codes, normal

import strop
from strop import StropError

WIRING = {"pkg-inputs": ["1:0:0"], "pkg-outputs": ["0:0:0"], "model-connect": [{"from": "1:0:0", "to": ["0:0:0"]}]}


def write_manifest(folder, **fields):
    manifest = {"major-version": "1", "models": ["head.tflite", "body.tflite"], "model-types": ["tflite"] * 2}
    (folder / "metadata/MANIFEST").write_text(json.dumps(manifest | fields), encoding="utf-8-sig")


@pytest.fixture
def package(tmp_path):
    """A quantised body that feeds a float head, listed in the other order."""
    folder = tmp_path / "package"
    (folder / "metadata").mkdir(parents=True)
    (folder / "metadata/config.cfg").write_text("BACKENDS=cpu\n")
    b = Builder()
    x, weights = b.input((1, 4), "int8", scale=0.02), b.constant(codes(5, 4, reach=127), "w", scale=0.004)
    b.returns(b.op("FULLY_CONNECTED", x, weights, None, out=Spec("int8", (1, 5), 0.03, 4))).save(folder / "body.tflite")
    b = Builder()
    y = b.op("FULLY_CONNECTED", b.input((1, 5)), b.constant(normal(3, 5), "w"), None, out=Spec(shape=(1, 3)))
    b.returns(y).save(folder / "head.tflite")
    write_manifest(folder, **WIRING)
    return folder


def judged(folder, x):
    (middle,) = LiteRT(folder / "body.tflite")(x)
    return LiteRT(folder / "head.tflite")((middle - np.float32(4)) * np.float32(0.03))


@pytest.mark.parametrize("form", ["folder", "zip", "zip of the folder"])
def test_wired_models_train_and_save(form, package, tmp_path):
    inside = (tmp_path, "package") if "of" in form else (package,)
    path = package if form == "folder" else shutil.make_archive(tmp_path / "packed", "zip", *inside)
    model, x = strop.load(path, backends=["reference"]), codes(6, 4)
    assert_same([model(x)], judged(package, x))
    model.replace_head(["no", "yes"])
    before = dict(model.weights)
    strop.Trainer(model, optimizer=strop.Adam(0.05)).fit((x, np.arange(6) % 2), epochs=3)
    assert [name for name in before if (model.weights[name] != before[name]).any()] == ["0/w", "1/w"]
    for name in ("tuned", "tuned.zip"):
        model.save(tmp_path / name)
        again = strop.load(tmp_path / name, backends=["reference"])
        assert again.labels == ["no", "yes"]
        assert_same([model(x), again(x)], judged(tmp_path / "tuned", x) * 2)
    assert (tmp_path / "tuned/metadata/config.cfg").read_text() == "BACKENDS=cpu\n"


def test_without_wiring_the_first_model_runs(package, tmp_path):
    write_manifest(package)
    model = strop.load(package, backends=["reference"])
    assert list(model.weights) == ["w"]
    model.save(tmp_path / "copy")
    model.save(tmp_path / "head.tflite")
    for name in ("head.tflite", "copy/head.tflite", "copy/body.tflite"):
        assert (tmp_path / name).read_bytes() == (package / name.removeprefix("copy/")).read_bytes()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"models": ["../body.tflite"]}, "outside the package"),
        ({"models": ["gone.tflite"]}, "not in the package"),
        ({"models": "head.tflite"}, "must list"),
        (WIRING | {"pkg-inputs": ["1:0:3"]}, "not one of the models' inputs"),
        (WIRING | {"model-connect": []}, "0:0:0 has 0 sources"),
        (WIRING | {"model-connect": [{"from": "0:0:0", "to": ["0:0:0"]}]}, "circle"),
    ],
)
def test_bad_manifests(fields, message, package):
    write_manifest(package, **fields)
    with pytest.raises(StropError, match=message):
        strop.load(package)
