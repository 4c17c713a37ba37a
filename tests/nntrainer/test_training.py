"""What training from scratch adds: statistics, random numbers, sharing, losses and schedules."""

import numpy as np
import pytest
from ini_models import drawn, load, weights_of

import strop
from strop.compiler.pieces import Split
from strop.formats.nntrainer.settings import SchedulerSpec
from strop.runtime.batch import Batch

IN, FC = "in input input_shape=1:1:4", "fc fully_connected unit=2"


def seen_in_training(folder, layer, shape, samples=8, **keywords):
    """A function that takes a step and gives the layer's output in it, which one-hot rows pick out of a gradient."""
    size = int(np.prod(shape))
    model = load(
        folder,
        f"x input input_shape={':'.join(map(str, shape))}",
        f"it {layer} flatten=true",
        f"row input input_shape=1:{samples}:1",
        f"table weight dim=1:{samples}:{size}",
        "product multiply input_layers=it,row",
        "scaled multiply input_layers=product,table",
        model=f"loss=constant_derivative batch_size={samples} input_layers=x,row",
        **keywords,
    )
    trainer, rows = strop.Trainer(model), np.eye(samples, dtype=np.float32)[:, None, :, None]

    def step(x):
        model.weights["table:weight"] = np.zeros((1, 1, samples, size))
        assert trainer.step((x, rows), np.zeros((samples, 1, samples, size))) == pytest.approx(1)
        return 0 - model.weights["table:weight"].reshape(samples, *shape)

    return step


def test_dropout_keeps_the_mean_with_fresh_masks(tmp_path):
    step, ones = seen_in_training(tmp_path, "dropout dropout_rate=0.25", (1, 1, 1000)), np.ones((8, 1, 1, 1000))
    masks = np.concatenate([step(ones), step(ones)]).reshape(16, -1)
    np.testing.assert_allclose(np.unique(masks), [0, 4 / 3], rtol=1e-6)
    assert (masks == 0).mean() == pytest.approx(0.25, abs=0.015)
    assert abs(np.corrcoef(masks) - np.eye(16)).max() < 0.13


@pytest.mark.parametrize("split", [Split(1, True), Split(3, False)])
def test_masks_depend_on_neither_the_split_nor_the_backend(tmp_path, monkeypatch, split):
    ones, layer = np.ones((8, 2, 3, 5)), "dropout dropout_rate=0.5"
    monkeypatch.setattr(Batch, "splits", lambda *_: {Split(8, False): 1})
    whole = seen_in_training(tmp_path, layer, (2, 3, 5))(ones)
    monkeypatch.setattr(Batch, "splits", lambda *_: {split: 1})
    np.testing.assert_array_equal(seen_in_training(tmp_path, layer, (2, 3, 5), backend="cpu", threads=2)(ones), whole)


@pytest.mark.parametrize(
    ("layer", "independent"),
    [
        ("dropout dropout_rate=0.5", True),
        ("lstm unit=3 dropout_rate=0.5", True),
        ("multi_head_attention dropout_rate=0.5 input_layers=fc,fc,fc", True),
        ("zoneout_lstmcell unit=2 hidden_state_zoneout_rate=0.5 input_layers=fc,fc,fc", True),
        ("zoneout_lstmcell unit=2 test=true input_layers=fc,fc,fc", False),
        ("preprocess_flip", True),
        ("preprocess_translate random_translate=0.5", True),
        ("batch_normalization", False),
    ],
)
def test_only_statistics_need_the_whole_batch(tmp_path, layer, independent):
    model = load(tmp_path, IN, FC, f"it {layer}", model="loss=mse batch_size=4", backend="cpu")
    assert model.network.training.batch([(4, 1, 1, 4)]).independent == independent
    assert model.network.batch([(4, 1, 1, 4)]).independent
    assert strop.Trainer(model).step(drawn(model.inputs, 4), drawn(model.outputs, 4)) > 0


def test_flips_and_shifts(tmp_path):
    x = np.broadcast_to(np.arange(1.0, 17).reshape(1, 4, 4), (32, 1, 4, 4))
    flipped = seen_in_training(tmp_path, "preprocess_flip", (1, 4, 4), 32)(x)
    assert {each.tobytes() for each in flipped} == {
        np.flip(x[0], axes).astype("f4").tobytes() for axes in [(), 1, 2, (1, 2)]
    }
    shifted = seen_in_training(tmp_path, "preprocess_translate random_translate=0.25", (1, 4, 4), 32)(x)
    padded = np.pad(x[0, 0], 1).astype("f4")
    shifts = {padded[h : h + 4, w : w + 4].tobytes() for h, w in np.ndindex(3, 3)}
    assert len(found := {each.tobytes() for each in shifted}) > 4 and found <= shifts


def test_statistics_move_in_a_frozen_layer_but_not_in_evaluation_or_a_failed_step(tmp_path):
    model = load(tmp_path, IN, "bn batch_normalization momentum=0.75 trainable=false", FC)
    (x,), y, trainer = drawn(model.inputs, 5), drawn(model.outputs, 5), strop.Trainer(model)
    trainer.step(x, y)
    after = weights_of(model)
    np.testing.assert_allclose(after["bn:moving_mean"][0], x.mean(0) / 4, rtol=1e-6)
    np.testing.assert_allclose(after["bn:moving_variance"][0], 0.75 + x.var(0) / 4, rtol=1e-6)
    assert (after["bn:gamma"] == 1).all()
    assert trainer.evaluate((x, y))["loss"] == pytest.approx(((model(x) - y[0]) ** 2).mean(), rel=1e-5)
    with pytest.raises(strop.StropError):
        trainer.step(x * np.nan, y)
    np.testing.assert_equal(weights_of(model), after)


@pytest.mark.parametrize("train", [None, "lora:2", "head"])
def test_a_run_with_statistics_and_dropout_resumes_bit_for_bit(tmp_path, train):
    def run(epochs, folder):
        layers = ("pre fully_connected unit=6", "bn batch_normalization", "drop dropout dropout_rate=0.5")
        model = load(tmp_path, IN, *layers, FC, model="loss=mse batch_size=4", optimizer="type=adam")
        data = drawn(model.inputs, 10), drawn(model.outputs, 10)
        strop.Trainer(model, train=train).fit(data, epochs, validation=data, checkpoint=tmp_path / folder)
        return weights_of(model)

    run(1, "parts")
    np.testing.assert_equal(run(2, "parts"), run(2, "whole"))


def test_every_user_of_a_shared_weight_adds_to_its_gradient(tmp_path):
    keys = "fully_connected unit=4 disable_bias=true"
    model = load(tmp_path, IN, f"fc {keys}", f"again {keys} shared_from=fc")
    (x,), w = drawn(model.inputs, 3), model.weights["fc:weight"][0, 0]
    strop.Trainer(model).step(x, np.zeros_like(x))
    x = x[:, 0, 0]
    error = 2 * x @ w @ w / x.size
    np.testing.assert_allclose(w - model.weights["fc:weight"][0, 0], (x @ w).T @ error + x.T @ error @ w.T, atol=1e-5)


def test_a_named_optimizer_replaces_the_files_clipping_and_decay(tmp_path):
    plain = load(tmp_path, IN, FC)
    treated = load(tmp_path, IN, f"{FC} weight_decay=1", model="loss=mse clip_grad_by_norm=0.001")
    for model in (plain, treated):
        strop.Trainer(model, optimizer=strop.SGD(1)).step(drawn(model.inputs, 3), drawn(model.outputs, 3))
    np.testing.assert_equal(weights_of(treated), weights_of(plain))


def test_loss_layers_add_up(tmp_path):
    ends = [f"{kind} {kind} input_layers=fc" for kind in ("mse", "cross_softmax", "cross_sigmoid")]
    model = load(
        tmp_path, "in input input_shape=2:3:4", FC, *ends, model="label_layers=mse,cross_softmax,cross_sigmoid"
    )
    (x,), t = drawn(model.inputs, 5), np.eye(2)[np.random.default_rng(0).integers(2, size=(5, 2, 3))]
    z, shares, chances = model(x)
    np.testing.assert_allclose(shares, np.exp(z) / np.exp(z).sum(3, keepdims=True), atol=1e-6)
    expected = ((z - t) ** 2).mean() - (t * np.log(shares)).sum() / 5 - np.log(np.where(t, chances, 1 - chances)).mean()
    assert strop.Trainer(model).step(x, (t, t, t)) == pytest.approx(expected, rel=1e-5)


def test_centroids_are_the_means_of_their_classes(tmp_path):
    model = load(tmp_path, IN, "knn centroid_knn num_class=3", model="batch_size=4")
    (x,), y = drawn(model.inputs, 10), np.arange(10) % 3
    strop.Trainer(model).fit((x, y))
    np.testing.assert_allclose(model.weights["knn:map"][0, 0], [x[y == at].mean(0)[0, 0] for at in range(3)], rtol=1e-5)
    assert model.weights["knn:num_samples"].ravel().tolist() == [4, 3, 3]


def test_an_index_outside_the_table_is_refused(tmp_path):
    model = load(tmp_path, "table embedding input_shape=1 in_dim=3 out_dim=2", backend="cpu")
    for index in (3, -1):
        with pytest.raises(strop.StropError, match="table"):
            model(np.full((1, 1, 1, 1), index))


@pytest.mark.parametrize(("kind", "rates"), [("cosine", [5, 3, 5, 3]), ("linear", [5, 3, 1, 1])])
def test_schedules(kind, rates):
    found = SchedulerSpec(kind, {"max_learning_rate": "5", "min_learning_rate": "1", "decay_steps": "2"}).rates()
    assert [found.usual * found(step, None) for step in range(4)] == pytest.approx(rates)


def test_the_seed_of_fit_decides_the_dropout_masks(tmp_path):
    def run(seed):
        model = load(tmp_path, "in input input_shape=1:1:64", "drop dropout dropout_rate=0.5", FC)
        strop.Trainer(model).fit((np.ones((1, 1, 1, 64)), np.ones((1, 1, 1, 2))), 2, seed=seed)  # nothing to shuffle
        return model.weights["fc:weight"]

    np.testing.assert_array_equal(run(1), run(1))
    assert not np.array_equal(run(0), run(1))
