"""What `fit` does around its steps: schedules, the best weights, checkpoints and the frozen trunk's cache."""

import json
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import corpus_model, normal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from text_models import classifier, samples, write

import strop
from strop.data import Augment, Callback
from strop.training import features
from strop.training.schedules import Decay

DATA = samples(80)


@pytest.fixture
def path(tmp_path):
    return classifier(tmp_path)


def assert_same_weights(first, second):
    for name, weight in first.weights.items():
        assert weight.tobytes() == second.weights[name].tobytes(), name


def signalling(number, at_call):
    calls = iter(range(1, 10**6))
    return lambda at: at.epoch != 0 and next(calls) == at_call and signal.raise_signal(number)


def test_a_schedule_multiplies_the_rate(path):
    scheduled, by_hand = strop.load(path), strop.load(path)
    strop.Trainer(scheduled, optimizer=strop.SGD(0.5), schedule=Decay("linear", warmup=2)).fit(DATA, 6, 80)
    trainer = strop.Trainer(by_hand, optimizer=strop.SGD())
    for factor in (0.5, 1, 1, 0.75, 0.5, 0.25):
        trainer.learning_rate = 0.5 * factor
        trainer.step(*DATA)
    assert_allclose(scheduled.weights["w1"], by_hand.weights["w1"], atol=1e-5)


@pytest.mark.parametrize("limit", [0.01, 100])
def test_clipping_shortens_the_whole_gradient(path, limit):
    def change(**settings):
        model = strop.load(path)
        before = dict(model.weights)
        strop.Trainer(model, optimizer=strop.SGD(1), **settings).step(*DATA)
        return np.concatenate([(model.weights[name] - old).ravel() for name, old in before.items()])

    whole = change()
    assert_allclose(change(clip_norm=limit), whole * min(1, limit / np.linalg.norm(whole)), atol=1e-6)


def test_the_start_is_kept_if_no_epoch_beats_it_and_patience_ends_the_run(path):
    model = strop.load(path)
    answers = model(DATA[0]).argmax(1)
    history = strop.Trainer(model).fit(
        (DATA[0], (answers + 1) % 3), 9, 8, (DATA[0], answers), keep_best=True, patience=2
    )
    assert (len(history), history.best, history.before["accuracy"]) == (2, 0, 1)
    assert_same_weights(model, strop.load(path))


def test_the_best_epoch_is_kept_and_callbacks_steer_the_run(path):
    trainer = strop.Trainer(strop.load(path), optimizer=strop.Adam(0.05))

    def ruin(epoch, metrics):
        assert "val_loss" in metrics
        trainer.learning_rate = 100 if epoch >= 3 else 0.05
        return epoch == 4

    history = trainer.fit(DATA, 9, 8, DATA, keep_best=True, callbacks=[ruin])
    assert (len(history), history.best) == (4, 3)
    assert trainer.evaluate(DATA, 8)["loss"] == history[2]["val_loss"] < history[3]["val_loss"]


def test_every_kind_of_data_trains_alike(path):
    x, y = DATA
    kinds = [DATA, list(zip(x, y, strict=True)), Callback(lambda at, _: (x[at], y[at]), len(x))]
    first, *others = (strop.Trainer(strop.load(path)).fit(each, 2, 8) for each in kinds)
    assert others == [first, first]


def test_a_stream_that_can_be_read_once_loses_no_sample(path):
    seen = []
    strop.Trainer(strop.load(path)).fit(zip(*DATA, strict=True), 1, 8, progress=seen.append)
    assert (seen[-1].done, seen[-1].total) == (80, 80)


@pytest.mark.parametrize("train", ["all", "head", "lora:2"])
@pytest.mark.parametrize("stop", [7, 11, 25])  # in an epoch, in its validation, and later
def test_ctrl_c_checkpoints_and_the_run_resumes_bit_for_bit(path, tmp_path, train, stop):
    def fit(model, **more):
        return strop.Trainer(model, train=train).fit(DATA, 4, 8, 0.2, keep_best=True, **more)

    expected = fit(straight := strop.load(path))
    with pytest.raises(KeyboardInterrupt):
        fit(
            strop.load(path),
            checkpoint=tmp_path / "run",
            progress=signalling(signal.SIGINT, stop),
        )
    history = fit(resumed := strop.load(path), checkpoint=tmp_path / "run")
    assert history == expected
    assert 0 < history.resumed < 32
    assert_same_weights(straight, resumed)


def test_ten_steps_then_sigterm_and_ten_in_a_new_process_equal_twenty(path, tmp_path):
    np.savez(tmp_path / "data.npz", x=DATA[0], y=DATA[1])
    code = f"""import signal, strop
stop = lambda at: at.done == 40 and signal.raise_signal(signal.SIGTERM)
strop.Trainer(strop.load({path.name!r})).fit("data.npz", 1, 4, checkpoint="run", progress=stop)"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False).returncode == -signal.SIGTERM
    strop.Trainer(straight := strop.load(path)).fit(DATA, 1, 4)
    history = strop.Trainer(resumed := strop.load(path)).fit(DATA, 1, 4, checkpoint=tmp_path / "run")
    assert history.resumed == 10
    assert_same_weights(straight, resumed)


def test_a_quantised_run_resumes_with_its_widened_ranges(tmp_path):
    source, x = corpus_model("hello_world_int8.tflite"), np.linspace(0, 6, 96, dtype=np.float32)[:, None]

    def fit(epochs, folder):
        model = strop.load(source)
        strop.Trainer(model, "mse", strop.Adam(0.02)).fit((x, 5 * np.sin(x)), epochs, 4, checkpoint=tmp_path / folder)
        model.save(tmp_path / "tuned.tflite")
        return (tmp_path / "tuned.tflite").read_bytes(), scales(model)

    def scales(model):
        return [float(each.scale) for each in model.network.file.quantization.activations]

    fit(2, "halves")
    assert (resumed := fit(4, "halves")) == fit(4, "whole")
    assert resumed[1] != scales(strop.load(source))


@pytest.mark.parametrize("same_trainer", [True, False])
def test_a_finished_run_can_be_extended_on_the_model_that_it_left(path, tmp_path, same_trainer):
    straight, model = strop.load(path), strop.load(path)
    strop.Trainer(straight, optimizer=strop.Adam()).fit(DATA, 3, 8)
    trainer = strop.Trainer(model, optimizer=strop.Adam())
    trainer.fit(DATA, 1, 8, checkpoint=tmp_path / "run")
    trainer = trainer if same_trainer else strop.Trainer(model, optimizer=strop.Adam())
    assert len(trainer.fit(DATA, 3, 8, checkpoint=tmp_path / "run")) == 3
    assert_same_weights(straight, model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": "w1"}, "another model"),
        ({"weight": "w2"}, "another model"),
        ({"data": (DATA[0], DATA[1][::-1])}, "other data"),
        ({"seed": 1}, "another seed"),
        ({"batch_size": 16}, "another batch size"),
        ({"optimizer": strop.SGD()}, "another optimizer"),
        ({"train": "all"}, "another choice of weights"),
        ({"loss": "mse", "data": (DATA[0], np.eye(3)[DATA[1]])}, "other data"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_nothing_changes(path, tmp_path, change, message):
    def fit(model, weight=None, loss=None, optimizer=None, train="head", **settings):
        strop.Trainer(model, loss, optimizer, train).fit(
            **{"data": DATA, "batch_size": 8} | settings, checkpoint=folder
        )

    folder, model = tmp_path / "run", strop.load(path)
    fit(strop.load(path))
    if name := change.get("weight"):
        model.weights[name] = model.weights[name] + 1
    before, stored = model.weights["w2"], (folder / "checkpoint.safetensors").read_bytes()
    with pytest.raises(strop.StropError, match=message):
        fit(model, **change)
    assert_array_equal(model.weights["w2"], before)
    assert (folder / "checkpoint.safetensors").read_bytes() == stored


def test_a_damaged_or_newer_checkpoint_is_named(path, tmp_path):
    def fit():
        strop.Trainer(model).fit(DATA, 1, 8, checkpoint=tmp_path)

    model, file = strop.load(path), tmp_path / "checkpoint.safetensors"
    fit()
    tensors, whole = load_file(file), file.read_bytes()
    assert_array_equal(tensors["weights/w1"], model.weights["w1"])
    with safe_open(file, "numpy") as opened:
        metadata = opened.metadata()
    assert json.loads(metadata["run"])["steps"] == 10
    save_file(tensors, file, metadata | {"strop_checkpoint": "2"})
    with pytest.raises(strop.StropError, match="has version 2"):
        fit()
    file.write_bytes(whole[:-9])
    with pytest.raises(strop.StropError, match=r"checkpoint\.safetensors.*delete"):
        fit()


def test_a_write_that_fails_leaves_the_last_checkpoint(path, tmp_path):
    def fit(epochs):
        return strop.Trainer(strop.load(path), optimizer=strop.Adam()).fit(DATA, epochs, 8, checkpoint=tmp_path / "run")

    fit(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(strop.StropError, match=r"Cannot write .*checkpoint"):
            fit(2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.name for each in (tmp_path / "run").iterdir()] == ["checkpoint.safetensors"]
    assert fit(2).resumed == 10


def residual(folder):
    """Its head reads two of the trunk's values."""
    graph = """(float[N, 1, 6, 6] x) => (float[N, 3] y) {
        c = Conv(x, k) r = Relu(c) f = Flatten(r) a = Gemm(f, w1) skip = Gemm(f, w3) h = Tanh(a)
        z = Gemm(h, w2, b2) y = Add(z, skip) }"""
    stored = {
        "k": normal(4, 1, 3, 3),
        "w1": normal(64, 5),
        "w3": normal(64, 3) / 9,
        "w2": normal(5, 3),
        "b2": normal(3),
    }
    return write(folder, graph, **stored)


def test_a_frozen_trunk_sees_each_sample_once_and_the_result_is_the_same(tmp_path, monkeypatch):
    path, data = residual(tmp_path), (normal(50, 1, 6, 6), np.arange(50) % 3)

    def fit(**more):
        trainer, seen = strop.Trainer(strop.load(path), optimizer=strop.SGD(0.1), train=["w2", "b2"]), []
        history = trainer.fit(data, 3, 8, 0.2, progress=seen.append, **more)
        return history[-1], [at.done for at in seen if at.epoch == 0 and at.done == at.total]

    cached, passes = fit()
    assert passes == [40, 10]
    assert not fit(augment=Augment())[1]
    monkeypatch.setattr(features, "CACHE_BYTES", 0)
    assert fit() == (pytest.approx(cached, 1e-5), [])


def test_a_users_own_producer_is_read_in_each_epoch(tmp_path):
    reads = []
    data = Callback(lambda at, _: reads.append(at) or (normal(1, 6, 6, seed=len(reads)), at % 3), 8)
    strop.Trainer(strop.load(residual(tmp_path)), optimizer=strop.SGD(), train=["w2"]).fit(data, 3, 8)
    assert reads.count(5) >= 3


def test_a_moved_folder_still_resumes(path, tmp_path):
    np.savez(tmp_path / "a.npz", x=DATA[0], y=DATA[1])
    strop.Trainer(strop.load(path)).fit(tmp_path / "a.npz", 1, 8, checkpoint=tmp_path / "run")
    moved = shutil.move(tmp_path / "run", tmp_path / "elsewhere")
    assert strop.Trainer(strop.load(path)).fit(DATA, 2, 8, checkpoint=moved).resumed == 10


def test_a_checkpoint_blames_the_seed_and_not_the_split_that_it_changed(tmp_path):
    def run(seed):
        trainer = strop.Trainer(strop.load(classifier(tmp_path), backends=["reference"]))
        trainer.fit(samples(40), epochs=1, validation=0.25, checkpoint=tmp_path / "run", seed=seed)

    run(0)
    with pytest.raises(strop.StropError, match="another seed"):
        run(1)
