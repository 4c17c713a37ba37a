"""Each TFLite operator and option against LiteRT's reference kernels, and circle's own against their formulas."""

import random

import numpy as np
import pytest
from tflite_cases import CASES, make
from tflite_models import Builder, Spec, assert_agrees, assert_same, normal, random_inputs

import strop
from strop.formats import open_file
from strop.graph.types import type_of


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_litert(name, tmp_path):
    assert_agrees(make(name, tmp_path / "case.tflite"), **CASES[name][1])


@pytest.mark.parametrize("name", random.Random(0).sample(sorted(CASES), 24))
def test_generated_code_agrees_with_litert(name, tmp_path):
    assert_agrees(make(name, tmp_path / "case.tflite"), backend="cpu", **CASES[name][1])


@pytest.mark.parametrize("scale", [1e-6, 2**-12, 2**-11, 2**-13, 3.1e-4, 0.002, 0.05])
@pytest.mark.parametrize("operator", ["LOGISTIC", "TANH"])
def test_every_16_bit_code_of_a_sigmoid_is_exact(operator, scale, tmp_path):
    b, x = Builder(), np.arange(-32768, 32768).astype(np.int16)
    y = b.op(operator, b.input(x.shape, "int16", scale=scale), out=Spec("int16", (), 2**-15))
    assert_agrees(b.returns(y).save(tmp_path / "case.tflite"), x, backend="cpu" if scale == 0.002 else "reference")


def test_training_sees_what_runs(tmp_path):
    """The real graph skips the fixed-point details, and the rounding of a dynamic-range layer's input."""
    checked = 0
    for name in CASES:
        file = open_file(make(name, tmp_path / "case.tflite"))
        if file.quantization:
            inputs = random_inputs(file.path)
            types = [type_of(x) for x in inputs]
            ran = file.quantization.with_real_outputs(file.graph(types)).evaluate(*inputs)
            for real, expected in zip(file.real_graph(types).evaluate(*inputs), ran, strict=True):
                np.testing.assert_allclose(real, expected, atol=0.05 * abs(expected * 1.0).max(), err_msg=name)
            checked += 1
    assert checked > 150


def run_circle(tmp_path, operator, x, *operands, **options):
    b = Builder()
    path = b.returns(b.op(operator, b.input(x.shape), *operands, **options)).save(tmp_path / "case.circle")
    return strop.load(path, backends=["reference"])(x)


def test_circle_norms(tmp_path):
    x, gamma, beta = normal(2, 3, 4, 5), normal(5), normal(5, seed=1)
    expected = (x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + 0.1) * gamma + beta
    assert_same([run_circle(tmp_path, "INSTANCE_NORM", x, gamma, beta, epsilon=0.1)], [expected])
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * gamma
    assert_same([run_circle(tmp_path, "RMS_NORM", x, gamma, epsilon=0.1)], [expected])


def test_circle_rope_turns_pairs(tmp_path):
    x, angles = normal(1, 2, 1, 6), normal(3)
    turned = (x[..., :3] + 1j * x[..., 3:]) * np.exp(1j * angles)
    found = run_circle(tmp_path, "ROPE", x, np.tile(np.sin(angles), 2), np.tile(np.cos(angles), 2), mode=0)
    assert_same([found], [np.concatenate([turned.real, turned.imag], -1)])


def test_circle_gru(tmp_path):
    x, r, r_bias, w, bias, h = normal(4, 1, 2), normal(9, 3), normal(9), normal(9, 2), normal(9, seed=1), normal(1, 3)
    found = run_circle(tmp_path, "GRU", x, r, r_bias, w, bias, h, return_sequences=False)
    for step in x:
        given, echo = np.split(step @ w.T + bias, 3, 1), np.split(h @ r.T + r_bias, 3, 1)
        update, reset = (1 / (1 + np.exp(-given[at] - echo[at])) for at in (0, 1))
        h = update * h + (1 - update) * np.tanh(given[2] + reset * echo[2])
    assert_same([found], [h[None]])
