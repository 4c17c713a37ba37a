"""A device's rounds, with the averaging done here in place of a server."""

import importlib
import sys

import numpy as np
import pytest
from ini_models import ini_text
from text_models import classifier, judge, samples

import strop
from strop.fleet.device import Device


def device(path, data, train=None, **options):
    trainer = strop.Trainer(strop.load(path, backends=["reference"]), train=train)
    return Device(trainer, data, path.with_name("tuned.onnx"), **options)


@pytest.mark.parametrize(
    ("train", "sent"),
    [("all", {"w1", "b1", "w2", "b2"}), ("head", {"w2", "b2"}), ("lora:2", {"w1/down", "w1/up", "w2/down", "w2/up"})],
)
def test_only_trained_tensors_travel_and_they_make_the_file(tmp_path, train, sent):
    path, (x, y), tensors = classifier(tmp_path, "n"), samples(90), {}
    _, before = device(path, (x, y), train).evaluate({})
    for round in range(1, 4):
        devices = [device(path, (x[own], y[own]), train, batch_size=8) for own in (y == 0, y > 0)]
        counts = [each.train(tensors, round)[0] for each in devices]
        assert counts == [sum(y == 0), sum(y > 0)]
        replies = [each.tensors() for each in devices]
        tensors = {name: np.average([reply[name] for reply in replies], 0, counts) for name in replies[0]}
    assert set(tensors) == sent

    count, after = device(path, (x[:5], y[:5]), train, validation=(x, y)).evaluate(tensors)
    assert count == 90
    assert after["loss"] < 0.9 * before["loss"]
    (scores,) = judge(tmp_path / "tuned.onnx", x)
    assert -np.log(scores[np.arange(90), y]).mean() == pytest.approx(after["loss"], rel=1e-5)


def test_the_server_sets_the_rate_and_each_round_has_its_own_order(tmp_path):
    path = classifier(tmp_path)

    def trained(round, rate=None):
        one = device(path, samples(16), batch_size=4)
        one.train({}, round, rate)
        return one.tensors()["w1"]

    assert np.array_equal(trained(1, 0.0), strop.load(path).weights["w1"])
    assert np.array_equal(trained(1), trained(1))
    assert not np.array_equal(trained(1), trained(2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w1": np.zeros((4, 5))}, "disagree on training 'w1'"),
        ({"b2": np.zeros(1)}, r"'b2' is \[1\], not \[3\]"),
        ({"b2": np.full(3, np.nan)}, "finite"),
    ],
)
def test_tensors_that_do_not_fit_change_nothing(tmp_path, change, message):
    one = device(classifier(tmp_path), samples(4), "head")
    own = one.tensors()
    with pytest.raises(strop.StropError, match=message):
        one.evaluate(own | {"w2": own["w2"] + 1} | change)
    assert np.array_equal(one.tensors()["w2"], own["w2"])
    assert not (tmp_path / "tuned.onnx").exists()


def test_the_starting_weights_are_never_the_output(tmp_path):
    (tmp_path / "net.ini").write_text(ini_text("in input input_shape=1:1:4", "fc fully_connected unit=2"))
    strop.load(tmp_path / "net.ini").save(weights := tmp_path / "start.bin")
    trainer = strop.Trainer(strop.load(tmp_path / "net.ini", weights=weights), "mse")
    with pytest.raises(strop.StropError, match="cannot be the output"):
        Device(trainer, (np.ones((2, 1, 1, 4), "f"), np.ones((2, 1, 1, 2), "f")), weights)


def test_the_starting_file_is_never_the_output(tmp_path):
    path = classifier(tmp_path)
    with pytest.raises(strop.StropError, match="cannot be the output"):
        Device(strop.Trainer(strop.load(path)), samples(4), path)


def test_a_device_keeps_the_fleets_classes(tmp_path):
    model = strop.load(classifier(tmp_path), backends=["reference"])
    model.labels = ["cat", "dog", "fox"]
    for name in ("known/dog", "known/fox", "strange/ant", "strange/bee"):
        (tmp_path / name).mkdir(parents=True)
        np.save(tmp_path / name / "0.npy", samples(1)[0][0])
    Device(strop.Trainer(model), tmp_path / "known", tmp_path / "tuned.onnx").train({}, 1)
    with pytest.raises(strop.StropError, match="not among the model's"):
        Device(strop.Trainer(model), tmp_path / "strange", tmp_path / "tuned.onnx")
    assert model.labels == ["cat", "dog", "fox"]


@pytest.mark.parametrize(("extra", "modules"), [("flower", ["flwr", "flwr.app"]), ("ray", ["ray"])])
def test_a_missing_engine_names_its_extra(monkeypatch, extra, modules):
    monkeypatch.delitem(sys.modules, f"strop.fleet.{extra}", raising=False)
    for name in modules:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(strop.StropError, match=rf"pip install '\.\[{extra}\]'"):
        importlib.import_module(f"strop.fleet.{extra}")
