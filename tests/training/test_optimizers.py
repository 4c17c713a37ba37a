import numpy as np
import pytest
from numpy.testing import assert_allclose
from text_models import write

import strop

X, Y = [[1, 0.5], [-1, 2]], [1.0, 0.0]
# The weights after 8 steps on mse_loss(X @ w, Y), as PyTorch 2.13 gives them in float64.
PYTORCH = [
    (strop.SGD(lr=0.1), [0.5290191, 0.2547439]),
    (strop.SGD(lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.1), [1.6577058, -0.3962629]),
    (strop.SGD(lr=0.1, momentum=0.9, nesterov=True), [1.1559173, 0.4744274]),
    (strop.SGD(maximize=True), [1.032672, -2.0854316]),
    (strop.Adam(), [0.9920015, -1.9920009]),
    (strop.Adam(lr=0.1, weight_decay=0.5, eps=0.1), [0.2484459, -1.2210468]),
    (strop.Adam(lr=0.3, betas=(0.5, 0.6), amsgrad=True), [-0.0998743, -0.270956]),
    (strop.AdamW(lr=0.1), [0.2243723, -1.2011073]),
    (strop.AdamW(lr=0.1, weight_decay=0.5, maximize=True), [1.3395303, -2.0009547]),
]


@pytest.fixture
def model(tmp_path):
    graph = "(float[1, 2] x) => (float[1, 1] y) { y = MatMul(x, w) }"
    return strop.load(write(tmp_path, graph, w=np.float32([[1], [-2]])))


@pytest.mark.parametrize(("optimizer", "expected"), PYTORCH)
def test_updates_are_pytorchs_and_a_refused_step_leaves_no_trace(model, optimizer, expected):
    trainer = strop.Trainer(model, "mse", optimizer)
    for _ in range(8):
        with pytest.raises(strop.StropError, match="not finite"):
            trainer.step(np.multiply(X, 1e30), Y)
        trainer.step(X, Y)
    assert_allclose(model.weights["w"].ravel(), expected, atol=2e-6)


def test_fit_adds_no_schedule_to_a_named_optimizer(model):
    optimizer, expected = PYTORCH[0]
    strop.Trainer(model, "mse", optimizer).fit((X, Y), epochs=8)
    assert_allclose(model.weights["w"].ravel(), expected, atol=2e-6)


def test_the_learning_rate_changes_without_compiling(model, monkeypatch):
    trainer = strop.Trainer(model, "mse", strop.SGD(0))
    trainer.step(X, Y)
    monkeypatch.setattr(model.network.backend, "compile", None)
    trainer.learning_rate = 0.1
    trainer.step(X, Y)
    assert_allclose(model.weights["w"].ravel(), [1 - 0.4, -2 + 1.05], atol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: strop.SGD(-1),
        lambda: strop.SGD(0.1, nesterov=True),
        lambda: strop.Adam("fast"),
        lambda: strop.Adam(float("nan")),
        lambda: strop.AdamW(betas=(0.9, 1)),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(strop.StropError):
        make()
