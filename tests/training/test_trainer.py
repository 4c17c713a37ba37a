import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import normal
from text_models import classifier, judge, samples, write

import strop
from strop.training import recipe


def changed_by(model, action):
    before = dict(model.weights)
    action()
    return {name for name, weight in before.items() if not np.array_equal(weight, model.weights[name])}


@pytest.mark.parametrize(("batch", "threads"), [(1, 1), (1, 2), ("N", 2), (38, 2)])
def test_a_step_is_backpropagation_however_the_batch_is_declared(tmp_path, batch, threads):
    model, (x, y) = strop.load(classifier(tmp_path, batch), threads=threads), samples(38)
    w1, b1, w2, b2 = (weight.astype(np.float64) for weight in model.weights.values())
    hidden = np.tanh(x.reshape(38, 4) @ w1 + b1)
    p = np.exp(hidden @ w2 + b2)
    p /= p.sum(1, keepdims=True)
    late = (p - np.eye(3)[y]) / 38
    early = late @ w2.T * (1 - hidden**2)

    assert strop.Trainer(model, optimizer=strop.SGD(1)).step(x, y) == pytest.approx(
        -np.log(p[range(38), y]).mean(), 1e-5
    )
    expected = [w1 - x.reshape(38, 4).T @ early, b1 - early.sum(0), w2 - hidden.T @ late, b2 - late.sum(0)]
    for ours, theirs in zip(model.weights.values(), expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


def test_fit_learns_and_onnx_runtime_agrees_on_the_saved_file(tmp_path):
    path, (x, y) = classifier(tmp_path, "N"), samples(320)
    model = strop.load(path)
    trainer = strop.Trainer(model, optimizer=strop.Adam(0.05))
    history = trainer.fit((x[:256], y[:256]), epochs=12, validation=(x[256:], y[256:]))
    assert list(history[0]) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert history[0]["accuracy"] < 0.7 < 0.9 < history[-1]["val_accuracy"]

    model.save(tmp_path / "tuned.onnx")
    (p,) = judge(tmp_path / "tuned.onnx", x)
    expected = {"loss": pytest.approx(-np.log(p[range(320), y]).mean(), 1e-4), "accuracy": np.mean(p.argmax(1) == y)}
    assert trainer.evaluate((x, y)) == expected
    original, tuned = onnx.load(path), onnx.load(tmp_path / "tuned.onnx")
    for each in (original, tuned):
        for tensor in each.graph.initializer[1:]:
            tensor.ClearField("raw_data")
    assert tuned == original  # its Softmax included


@pytest.mark.parametrize(("train", "tempered"), [("all", True), ("biases", False)])
def test_the_default_recipe_calms_huge_logits_without_changing_answers(tmp_path, train, tempered):
    model, (x, y) = strop.load(classifier(tmp_path, ending="Identity")), samples(128)
    model.weights["w2"] = model.weights["w2"] * 1000
    answers, trainer = model(x).argmax(1), strop.Trainer(model, train=train)
    trainer.learning_rate = 0
    assert (trainer.fit((x, y), epochs=1)[0]["loss"] < 3) == tempered
    assert_array_equal(model(x).argmax(1), answers)


def test_the_default_recipe_moves_each_filter_by_its_own_size(tmp_path):
    model = strop.load(classifier(tmp_path))
    model.weights["w2"] = np.ones((5, 1)) * [2e-3, 3e-3, 4e-3]
    before = model.weights["w2"]
    strop.Trainer(model, schedule="constant").step(*samples(8))
    # Adam's first step moves every element by its rate.
    assert_allclose(abs(model.weights["w2"] - before), recipe.RATE * before, rtol=1e-2)


def test_a_short_last_batch_counts_for_its_own_size(tmp_path):
    trainer, data, seen = strop.Trainer(strop.load(classifier(tmp_path)), optimizer=strop.SGD(0)), samples(35), []
    (epoch,) = trainer.fit(data, epochs=1, progress=lambda at: seen.append(at.done))
    assert seen == [32, 35]
    assert epoch == pytest.approx(trainer.evaluate(data, batch_size=35))


def test_the_seed_decides_the_result(tmp_path):
    path = classifier(tmp_path)
    first, again, other = (strop.Trainer(strop.load(path)).fit(samples(64), 2, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_file_with_a_fixed_batch_fits_at_that_size(tmp_path):
    fixed, free = (strop.Trainer(strop.load(classifier(tmp_path, n))).fit(samples(16), 1, 4)[0] for n in (4, "N"))
    assert fixed == pytest.approx(free, 1e-5)


def test_time_major_data_is_cut_along_its_batch_axis(tmp_path):
    def fit(batch):
        graph = f"(float[5, {batch}, 3] x) => (float[1, {batch}, 4] y) {{ all, y = RNN<hidden_size = 4>(x, w, r) }}"
        model = strop.load(path := write(tmp_path, graph, w=normal(1, 4, 3), r=normal(1, 4, 4)))
        trainer = strop.Trainer(model, "mse", strop.SGD(0.1))
        return path, trainer.evaluate((x, y), 4)["loss"], trainer.fit((x, y), 2, 4)[-1]["loss"]

    x, y = normal(5, 8, 3), normal(1, 8, 4)
    (_, *fixed), (path, *free) = fit(1), fit("N")
    assert fixed == pytest.approx(free, 1e-5)
    assert free[1] < free[0] == pytest.approx(np.mean((judge(path, x)[0] - y) ** 2), 1e-5)


def test_samples_that_mix_are_trained_as_one_batch(tmp_path):
    graph = "(float[N, 3] x) => (float[N, 3] y) { mean = ReduceMean<axes = [0]>(x) c = Sub(x, mean) y = MatMul(c, w) }"
    path, x = write(tmp_path, graph, w=normal(3, 3)), np.sort(normal(64, 3), axis=0)
    loss = strop.Trainer(strop.load(path, threads=2), "mse").step(x, x)
    assert loss == pytest.approx(np.mean((judge(path, x)[0] - x) ** 2), 1e-5)


@pytest.mark.parametrize(
    ("train", "expected"),
    [
        ("all", {"w1", "b1", "w2", "b2"}),
        ("head", {"w2", "b2"}),
        ("biases", {"b1", "b2"}),
        ("last:2", {"w1", "b1", "w2", "b2"}),
        (["*1", "b2"], {"w1", "b1", "b2"}),
        ("w?", {"w1", "w2"}),
    ],
)
def test_only_the_chosen_weights_change(tmp_path, train, expected):
    model = strop.load(classifier(tmp_path))
    trainer = strop.Trainer(model, optimizer=strop.AdamW(), train=train)
    assert changed_by(model, lambda: trainer.step(*samples(4))) == expected


@pytest.mark.parametrize("train", ["haed", "last:0", "last:x", ["w1", "w3"], [], "lora:0"])
def test_a_choice_that_matches_nothing_is_refused_at_once(tmp_path, train):
    with pytest.raises(strop.StropError, match="Use 'all'"):
        strop.Trainer(strop.load(classifier(tmp_path)), train=train)


def test_parameters_are_found_and_statistics_are_left_alone(tmp_path):
    graph = """(float[1, 2] x) => (float[1, 2] y) {
        centred = Sub(x, input_mean)
        scaled = Div(centred, input_deviation)
        turned = Transpose(w)
        a = MatMul(scaled, turned)
        b = BatchNormalization(a, gain, shift, running_mean, running_variance)
        held = Constant<value = float[2, 2] {1, 2, 3, 5}>()
        y = MatMul(b, held)
    }"""
    names = ["input_mean", "input_deviation", "gain", "shift", "running_mean", "running_variance"]
    stored = {name: 1 + abs(normal(2, seed=seed)) for seed, name in enumerate(names)}
    model = strop.load(write(tmp_path, graph, w=normal(2, 2), **stored))
    trainer = strop.Trainer(model, "mse", strop.AdamW())
    assert changed_by(model, lambda: trainer.step(normal(4, 2), normal(4, 2))) == {"w", "gain", "shift", "held"}


@pytest.mark.parametrize("second", ["w", "copy"])
def test_weights_merged_through_identity_part_and_tied_ones_stay(tmp_path, second):
    graph = f"(float[1, 2] x) => (float[1, 2] y) {{ copy = Identity(w) a = MatMul(x, w) y = MatMul(a, {second}) }}"
    w, x = normal(2, 2), normal(1, 2)
    model = strop.load(write(tmp_path, graph, w=w))
    strop.Trainer(model, "mse", strop.SGD(1)).step(x, np.zeros((1, 2)))
    error = x @ w @ w
    early, late = x.T @ error @ w.T, (x @ w).T @ error
    first, last = (w - early - late,) * 2 if second == "w" else (w - early, w - late)
    model.save(tmp_path / "tuned.onnx")
    assert_allclose(judge(tmp_path / "tuned.onnx", x)[0], x @ first @ last, rtol=1e-4)


@pytest.mark.parametrize(
    ("pixel", "label", "message"),
    [
        (np.nan, 0, "Sample 41 has NaN in input 'x'"),
        (np.inf, 0, "Sample 41 has inf in input 'x'"),
        (0, 3, "Sample 41 has the label 3, but 'y' takes class numbers from 0 to 2"),
        (0, -1, "Sample 41 has the label -1"),
    ],
)
def test_a_bad_sample_is_named_and_changes_nothing(tmp_path, pixel, label, message):
    model, (x, y) = strop.load(classifier(tmp_path)), samples(48)
    x[41, 1, 0], y[41] = pixel, label
    trainer = strop.Trainer(model)

    def attempts():
        for attempt in (lambda: trainer.step(x, y), lambda: trainer.fit((x, y), batch_size=48)):
            with pytest.raises(strop.StropError, match=message):
                attempt()

    assert not changed_by(model, attempts)


def test_fit_finds_a_bad_label_before_its_first_step(tmp_path):
    model, (x, y) = strop.load(classifier(tmp_path)), samples(64)
    with pytest.raises(strop.StropError, match="label 3"):
        strop.Trainer(model).fit((x, y), validation=(x, y + 1))
    assert_array_equal(model.weights["w2"], normal(5, 3))


def test_a_trainer_follows_a_new_head(tmp_path):
    model, (x, y) = strop.load(classifier(tmp_path)), samples(8)
    trainer = strop.Trainer(model, train="head")
    trainer.step(x, y)
    model.replace_head(5)
    expected = -np.log(model(x)[range(8), y + 2]).mean()
    assert trainer.step(x, y + 2) == pytest.approx(expected, 1e-5)
    assert -np.log(model(x)[range(8), y + 2]).mean() < expected


def test_data_from_files(tmp_path):
    trainer, (x, y) = strop.Trainer(strop.load(classifier(tmp_path))), samples(8)
    path = tmp_path / "data.npz"
    np.savez(path, x=x, y=y)
    assert trainer.evaluate(path) == trainer.evaluate(({"x": x}, y))
    for write_it, message in [
        (lambda: path.write_bytes(path.read_bytes()[:200]), "not a zip file"),
        (lambda: path.write_text("x,y"), "not a .npz"),
        (lambda: np.savez(path, x=x, labels=y), r"no array called 'y'; it has \['x', 'labels'\]"),
        (lambda: np.savez(path, x=x, y=y.astype(object)), "never unpickled"),
        (lambda: np.savez(path, x=x, y=y.astype(str)), "real numbers"),
        (lambda: np.savez(path, x=x[:0], y=y[:0]), "no samples"),
        (path.unlink, "No such file"),
    ]:
        write_it()
        with pytest.raises(strop.StropError, match=f"data.npz.*{message}"):
            trainer.evaluate(path)


@pytest.mark.parametrize(("layers", "pace"), [(4, 1), (20, recipe.LEAST_PACE)])
def test_a_short_run_moves_a_deep_model_gently(tmp_path, layers, pace):
    nodes = "\n".join(f"x{at + 1} = MatMul(x{at}, w{at})" for at in range(layers))
    weight = np.full((2, 2), 0.5, np.float32)
    graph = f"(float[n, 2] x0) => (float[n, 2] x{layers}) {{ {nodes} }}"
    model = strop.load(write(tmp_path, graph, **{f"w{at}": weight for at in range(layers)}), backends=["reference"])
    strop.Trainer(model, loss="mse").fit((np.ones((4, 2)), np.full((4, 2), 9.0)), epochs=1)
    assert_allclose(model.weights["w0"] - weight, pace * recipe.schedule(0, 1) * recipe.RATE * weight, rtol=1e-2)
