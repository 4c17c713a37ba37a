"""Losses against their formulas in float64, and their gradients against central differences of those."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx_models import normal
from text_models import write

import strop
from strop.compiler.pieces import Split
from strop.runtime.batch import Batch


def ending_in(folder, body, shape=(3,), out=None, threads=None):
    """A dense layer that starts as the identity, then `body`, which takes `z` to `y`."""
    size, sizes = int(np.prod(shape)), ", ".join(map(str, out or shape))
    graph = f"(float[1, {size}] x) => (float[1, {sizes}] y) {{ a = Gemm(x, w, b) z = Reshape(a, shape) {body} }}"
    stored = {"w": np.eye(size, dtype=np.float32), "b": np.zeros(size, np.float32), "shape": np.array([1, *shape])}
    return strop.load(write(folder, graph, **stored), threads=threads)


def log_softmax(z, axis=-1):
    return z - np.logaddexp.reduce(z, axis, keepdims=True)


def logistic(z, y):
    return np.mean(np.logaddexp(0, z) - z * y)


def require_loss(model, loss, x, y, formula, **settings):
    """`formula` takes the dense layer's output to the batch's loss."""
    z = np.asarray(x, np.float64)
    assert strop.Trainer(model, loss, strop.SGD(1), **settings).step(x, y) == pytest.approx(formula(z), rel=1e-5)
    slopes = [(formula(z + nudge) - formula(z - nudge)) / 2e-6 for nudge in 1e-6 * np.eye(z.shape[1])]
    assert_allclose(-model.weights["b"], slopes, atol=1e-5)


SAME = "y = Identity(z)"
ENDINGS = [SAME, "y = Softmax(z)", "y = LogSoftmax(z)", "p = Softmax(z) t = Transpose(p) y = Reshape(t, shape)"]
Z, LABELS = normal(6, 3), np.array([0, 1, 2, 2, 1, 0])
ONE_HOT, SOFT = np.eye(3)[LABELS], np.exp(log_softmax(normal(6, 3, seed=1)))


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_final_softmax_is_applied_once(tmp_path, ending):
    trainer = strop.Trainer(ending_in(tmp_path, ending), optimizer=strop.SGD(0))
    assert trainer.step([[2, 0, 0]], [0]) == pytest.approx(0.2395, abs=1e-4)
    assert trainer.step([[-200, 200, 0]], [0]) == pytest.approx(400)  # the softmax itself underflows


@pytest.mark.parametrize("y", [LABELS, LABELS[:, None].astype(np.uint8), LABELS * 1.0, ONE_HOT, ONE_HOT > 0, SOFT])
def test_cross_entropy_takes_numbers_or_rows(tmp_path, y):
    rows = SOFT if y is SOFT else ONE_HOT
    require_loss(ending_in(tmp_path, SAME), "cross_entropy", Z, y, lambda z: -np.sum(rows * log_softmax(z)) / 6)


@pytest.mark.parametrize(
    ("body", "shape", "axis"),
    [
        (SAME, (3, 3), 2),
        (SAME, (3, 3, 3), 1),
        (SAME, (3, 1, 1), 1),
        (SAME, (3, 2), 1),
        ("y = Softmax<axis = 1>(z)", (3, 3), 1),
        ("p = Softmax(z) y = Transpose<perm = [0, 2, 1]>(p)", (3, 3), 2),
    ],
)
def test_labels_for_each_token_or_pixel(tmp_path, body, shape, axis):
    x = normal(4, int(np.prod(shape)))
    y = normal(4, *shape, seed=1).argmax(axis, keepdims=True)

    def formula(z):
        return -np.take_along_axis(log_softmax(z.reshape(4, *shape), axis), y, axis).mean()

    require_loss(ending_in(tmp_path, body, shape), "cross_entropy", x, y.squeeze(axis), formula)


@pytest.mark.parametrize("ending", [SAME, "y = Sigmoid(z)"])
def test_a_final_sigmoid_is_applied_once(tmp_path, ending):
    x = np.concatenate([Z[:5], [[0, 200, -200]]])
    require_loss(ending_in(tmp_path, ending), "binary_cross_entropy", x, SOFT, lambda z: logistic(z, SOFT))


def test_cross_entropy_on_sigmoids_asks_yes_or_no_of_each(tmp_path):
    require_loss(ending_in(tmp_path, "y = Sigmoid(z)"), "cross_entropy", Z, LABELS, lambda z: logistic(z, ONE_HOT))
    y = LABELS % 2
    require_loss(ending_in(tmp_path, SAME, (1,)), "cross_entropy", Z[:, :1], y, lambda z: logistic(z[:, 0], y))


def test_binary_cross_entropy_on_a_softmax(tmp_path):
    def formula(z):
        p = np.exp(log_softmax(z))
        return -np.mean(ONE_HOT * np.log(p) + (1 - ONE_HOT) * np.log(1 - p))

    require_loss(ending_in(tmp_path, "y = Softmax(z)"), "binary_cross_entropy", Z, ONE_HOT, formula)


@pytest.mark.parametrize(
    ("loss", "of_error"),
    [
        ("mse", np.square),
        ("mae", np.abs),
        ("huber", lambda e: np.where(abs(e) < 1, e * e / 2, abs(e) - 0.5)),
        (lambda output, target: strop.ops.mean((output - target) ** 4, 1), lambda e: e**4),
        (None, np.square),
    ],
)
def test_regression_losses(tmp_path, loss, of_error):
    y = normal(6, 3, seed=2)
    require_loss(ending_in(tmp_path, SAME), loss, Z, y, lambda z: of_error(z - y).mean())


@pytest.mark.parametrize(
    ("ending", "y", "loss"),
    [
        (SAME, ONE_HOT, "cross_entropy"),
        (SAME, Z > 0, "binary_cross_entropy"),
        ("y = Softmax(z)", SOFT, "cross_entropy"),
        ("y = Sigmoid(z)", SOFT, "binary_cross_entropy"),
    ],
)
def test_the_default_loss(tmp_path, ending, y, loss):
    model = ending_in(tmp_path, ending)
    assert strop.Trainer(model).evaluate((Z, y)) == strop.Trainer(model, loss).evaluate((Z, y))


def test_a_loss_for_each_output(tmp_path):
    graph = "(float[N, 3] x) => (float[N, 3] size, float[N, 3] kind) {"
    graph += " z = Gemm(x, w, b) size = Neg(z) kind = Softmax(z) }"
    model = strop.load(write(tmp_path, graph, w=np.eye(3, dtype=np.float32), b=np.zeros(3, np.float32)))

    def formula(z):
        return 0.25 * np.mean((z + SOFT) ** 2) - np.sum(ONE_HOT * log_softmax(z)) / 6

    require_loss(model, {"kind": "cross_entropy", "size": ("mse", 0.25)}, Z, {"size": SOFT, "kind": LABELS}, formula)


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        ("hinge", LABELS, "no loss called 'hinge'"),
        ({"z": "mse"}, Z, r"outputs are \['y'\]"),
        ("mse", LABELS, r"target has the shape \[\], but its output has \[3\]"),
        ("cross_entropy", ONE_HOT[:, :2], r"target has the shape \[2\], but its output has \[3\]"),
        ("cross_entropy", LABELS[:5], r"6 samples, but the targets for 'y' have the shape \[5\]"),
        ("cross_entropy", LABELS + 0.5, "Sample 0 has the label 0.5"),
        ("binary_cross_entropy", ONE_HOT * 2, "Sample 0 has the label 2.0, but 'y' takes probabilities"),
        (lambda output, target: strop.ops.sum(output - target), Z, "each sample's loss"),
        (lambda output, target: 1.0, Z, "must return a float tensor"),
    ],
)
def test_losses_that_do_not_fit_are_named(tmp_path, loss, y, message):
    with pytest.raises(strop.StropError, match=message):
        strop.Trainer(ending_in(tmp_path, SAME), loss).step(Z, y)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("weights", [None, [0.2, 1, 5]])
def test_weights_and_ignored_labels_are_normalised_over_the_whole_batch(
    tmp_path, monkeypatch, threads, smoothing, weights
):
    monkeypatch.setattr(Batch, "splits", lambda *_: {Split(2, threads > 1): 0})  # each piece has another mass
    x, y = normal(7, 6), np.array([[0, 1], [9, 9], [9, 9], [9, 9], [2, 2], [9, 1], [2, 0]])
    w, kept = np.array(weights or [1, 1, 1]), y != 9
    wanted = np.eye(3)[y[kept]] * (1 - smoothing) + smoothing / 3

    def formula(z):
        return -np.sum(wanted * w * log_softmax(z.reshape(7, 2, 3))[kept]) / w[y[kept]].sum()

    model = ending_in(tmp_path, SAME, (2, 3), threads=threads)
    settings = {"ignore_index": 9, "label_smoothing": smoothing, "class_weights": weights}
    accuracy = np.mean(x.reshape(7, 2, 3).argmax(2)[kept] == y[kept])
    expected = {"loss": formula(x), "accuracy": accuracy}
    assert strop.Trainer(model, **settings).evaluate((x, y), 3) == pytest.approx(expected, 1e-5)
    require_loss(model, None, x, y, formula, **settings)


def test_class_weights_by_label_apply_to_rows_and_to_a_single_score(tmp_path):
    model, w = ending_in(tmp_path, SAME), np.array([1, 1, 4])[LABELS]
    model.labels = ["a", "b", "c"]
    formula = lambda z: -np.sum(w * log_softmax(z)[range(6), LABELS]) / w.sum()  # noqa: E731
    require_loss(model, None, Z, ONE_HOT, formula, class_weights={"c": 4})
    y = LABELS % 2
    formula = lambda z: np.average(np.logaddexp(0, z[:, 0]) - z[:, 0] * y, weights=1 + 2 * y)  # noqa: E731
    require_loss(ending_in(tmp_path, SAME, (1,)), "cross_entropy", Z[:, :1], y, formula, class_weights=[1, 3])


def test_a_batch_of_ignored_labels_has_no_loss(tmp_path):
    require_loss(ending_in(tmp_path, SAME), None, Z, np.full(6, -100), lambda z: 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"class_weights": [1, 2]}, "2 class weights for 3 classes"),
        ({"class_weights": {"cat": 2}}, "the model's labels are None"),
        ({"class_weights": [1, 2, 3], "loss": "mse"}, "need a cross-entropy"),
        ({"label_smoothing": 1}, "below 1"),
        ({"schedule": "steep"}, "no schedule called 'steep'"),
    ],
)
def test_bad_options_are_named(tmp_path, settings, message):
    with pytest.raises(strop.StropError, match=message):
        strop.Trainer(ending_in(tmp_path, SAME), **settings).step(Z, ONE_HOT)
