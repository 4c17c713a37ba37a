"""Batches shared among replicas give one process's result. No engine is needed: these replicas are copies in memory."""

import copy

import numpy as np
import onnx
import pytest
import text_models
from onnx_models import corpus_model, normal
from text_models import classifier, samples

import strop
from strop.fleet.parcel import Parcel
from strop.fleet.shares import Crew

INI = """
[model]
loss = cross
[optimizer]
type = sgd
learning_rate = 0.1
[in]
type = input
input_shape = 1:1:4
[hidden]
type = fully_connected
unit = 16
weight_regularizer = l2norm
weight_regularizer_constant = 0.01
[middle]
{}
[out]
type = fully_connected
unit = 3
activation = softmax
"""


class Copies(Crew):
    def hire(self, replica):
        self.replicas = [copy.deepcopy(replica) for _ in range(self.size)]
        self.sizes = set()

    def publish(self, tensors):
        self.tensors = copy.deepcopy(tensors)

    def work(self, shares):
        self.sizes.add(tuple(len(share.arrays[-1]) for share in shares))
        return [replica.work(share, self.tensors) for replica, share in zip(self.replicas, shares, strict=False)]


def assert_same_run(make, data, tolerance=1e-5, **options):
    alone, shared, options = make(), make(), {"epochs": 2, "batch_size": 8, "validation": data} | options
    expected, crew = alone.fit(data, **options), Copies(shared, 3, threads=1)
    with crew:
        history = shared.fit(data, **options)
    assert history == [pytest.approx(each, rel=tolerance, abs=tolerance) for each in expected]
    for name, weight in alone.model.weights.items():
        np.testing.assert_allclose(shared.model.weights[name], weight, atol=10 * tolerance)
    assert shared.learner.delegate is None
    return crew


def load(path):
    return strop.load(path, backends=["reference"])


def test_uneven_shares_on_generated_code(tmp_path):
    path = classifier(tmp_path)
    crew = assert_same_run(lambda: strop.Trainer(strop.load(path)), samples(18))
    assert crew.sizes == {(2, 3, 3), (1, 1)}


@pytest.mark.parametrize(
    "settings",
    [
        {"class_weights": [1, 5, 0.2], "label_smoothing": 0.1, "ignore_index": 1},
        {"optimizer": strop.SGD(0.5, momentum=0.9), "clip_norm": 0.05, "schedule": "cosine"},
        {"train": "head"},
        {"loss": lambda output, target: (output[:, 0] - target.astype("float32")) ** 2},
    ],
    ids=["weighted", "clipped", "head", "function"],
)
def test_settings(tmp_path, settings):
    path = classifier(tmp_path, "n")
    assert_same_run(lambda: strop.Trainer(load(path), **settings), samples(17), keep_best=True)


@pytest.mark.parametrize("new_head", [False, True])
def test_lora_that_has_already_been_trained(tmp_path, new_head):
    path = classifier(tmp_path)

    def make():
        model = load(path)
        if new_head:
            model.replace_head(4)
        trainer = strop.Trainer(model, train="lora:2")
        trainer.fit(samples(16), 2)
        return trainer

    assert_same_run(make, samples(17))


def test_dropout_and_penalties(tmp_path):
    (path := tmp_path / "model.ini").write_text(INI.format("type = dropout\ndropout_rate = 0.5"))
    x, y = samples(17)
    assert_same_run(lambda: strop.Trainer(load(path)), (x.reshape(-1, 1, 1, 4), y))


def test_a_quantised_file():
    path, data = corpus_model("hello_world_int8.tflite"), (abs(normal(16, 1)), normal(16, 1))
    assert_same_run(lambda: strop.Trainer(load(path), optimizer=strop.SGD(0.01)), data, 1e-4)


def test_a_parcel_holds_the_model_as_it_is_now_with_its_external_data(tmp_path):
    path, x = tmp_path / "external.onnx", samples(3)[0]
    onnx.save(onnx.load(classifier(tmp_path, "n")), path, save_as_external_data=True, size_threshold=0)
    model = strop.load(path)
    model.replace_head(5)
    parcel, expected = Parcel(model), model(x)
    for each in tmp_path.iterdir():
        each.unlink()
    np.testing.assert_allclose(parcel.open(threads=1)(x), expected, atol=1e-6)


def test_a_step_that_is_not_finite_changes_nothing(tmp_path):
    path = text_models.write(tmp_path, "(float[1, 1] x) => (float[1, 1] y) { y = MatMul(x, w) }", w=normal(1, 1))
    trainer, x = strop.Trainer(load(path)), np.float32([[1], [1], [1], [1e30]])
    with Copies(trainer, 2, 1), pytest.raises(strop.StropError, match="not finite in step 1"):
        trainer.fit((x, x * 0.5))
    assert trainer.model.weights["w"] == normal(1, 1)


def test_models_that_need_the_whole_batch_are_refused(tmp_path):
    (path := tmp_path / "model.ini").write_text(INI.format("type = batch_normalization"))
    x, y = samples(8)
    for model, inputs in ((load(classifier(tmp_path, 4)), x), (load(path), x.reshape(-1, 1, 1, 4))):
        trainer = strop.Trainer(model)
        with Copies(trainer, 2, 1), pytest.raises(strop.StropError, match="needs each batch whole"):
            trainer.fit((inputs, y), batch_size=4)
