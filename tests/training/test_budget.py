"""A memory budget bounds the whole process, and changes no result."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cases import CASES, assert_close, each_case
from click.testing import CliRunner
from onnx import TensorProto, helper, numpy_helper, save
from text_models import classifier, samples, write

import strop
from strop import StropError
from strop.backends import create_backend
from strop.cli import main
from strop.compiler.backend import Program
from strop.graph import ops
from strop.graph.core import Graph, Input, Variable
from strop.graph.gradient import value_and_gradients
from strop.graph.recompute import in_segments
from strop.graph.types import FLOAT32, TensorType
from strop.system.usage import free_memory
from strop.training.budget import parse_budget
from strop.training.step import Problem

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("text", "size"),
    [("256MB", 256e6), (" 1.5 gib", 1.5 * 2**30), ("64m", 64e6), ("1000", 1000), (5e8, 5e8), (None, None)],
)
def test_budgets_are_read_as_people_write_them(text, size):
    assert parse_budget(text) == size


@pytest.mark.parametrize("text", ["", "MB", "-1MB", "1,5GB", "lots", True, 0, float("nan"), [1]])
def test_other_budgets_are_refused(text):
    with pytest.raises(StropError, match="memory budget"):
        parse_budget(text)


def test_a_container_can_have_less_free_than_its_machine(tmp_path):
    for name, text in {
        "memory.max": "5000",
        "memory.current": "4000",
        "memory.stat": "anon 1\ninactive_file 300",
    }.items():
        (tmp_path / name).write_text(text)
    assert free_memory([tmp_path]) == 1300 < free_memory([])


@each_case([case for case in CASES if case.has_gradients][::3])
def test_recomputing_gives_the_same_gradients(case):
    graph = case.graph()
    floats, one = [x for x in graph.inputs if x.dtype.kind == "f"], Input(TensorType(FLOAT32, ()))()
    outputs = graph(*(x * one.astype(x.dtype) if x in floats else x for x in graph.inputs))
    loss = sum(ops.sum(ops.sin(y)).astype(FLOAT32) for y in outputs if y.dtype.kind == "f")
    lean, plain = in_segments(3, loss, floats)[1], value_and_gradients(loss, floats)[1]
    assert_close(*(Graph([*graph.inputs, one], x).evaluate(*case.inputs, np.float32(1)) for x in (lean, plain)), 1e-5)


def test_recomputing_holds_less():
    weights = [Variable(str(at), RANDOM.standard_normal((32, 32), np.float32) / 6) for at in range(32)]
    x = y = Input(TensorType(FLOAT32, (2048, 32)))()
    for weight in weights:
        y = y + ops.tanh(y @ weight.value) * 0.1
    plain, lean = (Program(Graph([x], in_segments(n, ops.sum(y), [each.value for each in weights])[1])) for n in (1, 8))
    assert create_backend("cpu", 1).working_memory(lean) < create_backend("cpu", 1).working_memory(plain) / 3
    data = RANDOM.standard_normal(x.shape, np.float32)
    assert_close(*(create_backend("cpu", 2).compile(each)(data) for each in (lean, plain)), 1e-5)


def deep_network(path, mixes_samples):
    """Forty layers of 8 MB each, at a batch of 16."""
    nodes, weights, name = [], [], "x"
    for at in range(40):
        weights.append(
            numpy_helper.from_array(np.float32(np.eye(32) + RANDOM.standard_normal((32, 32)) / 50), f"w{at}")
        )
        nodes += [
            helper.make_node("MatMul", [name, f"w{at}"], [f"p{at}"]),
            helper.make_node("Tanh", [f"p{at}"], [name := f"t{at}"]),
        ]
    nodes.append(helper.make_node("ReduceMean", [name], ["pooled"], axes=[1], keepdims=0))
    nodes.append(
        helper.make_node(
            "Softmax" if mixes_samples else "Identity", ["pooled"], ["y"], **({"axis": 0} if mixes_samples else {})
        )
    )
    x, y = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in (("x", ["n", 4096, 32]), ("y", ["n", 32]))
    )
    save(
        helper.make_model(
            helper.make_graph(nodes, "deep", [x], [y], weights), opset_imports=[helper.make_opsetid("", 13)]
        ),
        path,
    )
    return path


TRAIN = """
import json, sys, numpy as np, strop
from strop.system.usage import peak_memory
x = np.random.default_rng(0).standard_normal((16, 4096, 32), np.float32)
model = strop.load(sys.argv[1], threads=2)
trainer = strop.Trainer(model, "mse", strop.SGD(10), memory_budget=json.loads(sys.argv[2]))
y = x[:, 0].copy()
losses = [trainer.step(x, y) for _ in range(2)] + [trainer.evaluate((x, y), 16)["loss"]]
print(json.dumps([peak_memory(), losses, model.weights["w0"].tolist()]))
"""


def train(path: Path, budget):
    run = subprocess.run([sys.executable, "-c", TRAIN, path, json.dumps(budget)], capture_output=True, text=True)
    return json.loads(run.stdout) if run.returncode == 0 else run.stderr.splitlines()[-1]


@pytest.mark.parametrize("mixes_samples", [False, True], ids=["in pieces", "as a whole"])
def test_the_smallest_budget_that_is_offered_is_kept(tmp_path, mixes_samples):
    path = deep_network(tmp_path / "deep.onnx", mixes_samples)
    smallest = re.search(r"BudgetError: .*smallest that would do is (\d+)MB", train(path, "20MB"))[1]
    unbounded, *expected = train(path, None)
    peak, *results = train(path, f"{smallest}MB")
    assert peak <= int(smallest) * 1e6 < (unbounded * 0.6 if mixes_samples else 3e8)
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-6)


def test_paging_keeps_a_window_of_the_arena():
    x = Input(TensorType(FLOAT32, (4096, 256)))()
    layers = [x]
    for _ in range(24):
        layers.append(layers[-1][::-1] * 0.5 + x)
    graph = Graph([x], [ops.stack([ops.sum(each * layers[-1][::-1]) for each in layers])])
    backend, data = create_backend("cpu", 2), RANDOM.standard_normal(x.shape, np.float32)
    paged = Program(graph, room=30e6, may_page=True)
    assert backend.working_memory(paged) <= 30e6 < backend.working_memory(Program(graph)) / 3
    assert_close(backend.compile(paged)(data), backend.compile(Program(graph))(data), 0)


@pytest.mark.parametrize("train", ["all", "head"])
def test_the_step_and_not_the_first_validation_says_what_budget_would_do(tmp_path, monkeypatch, train):
    monkeypatch.setattr(Problem, "evaluation", lambda _: pytest.fail("It would name its own, smaller need."))
    trainer = strop.Trainer(strop.load(classifier(tmp_path)), train=train, memory_budget="1MB")
    with pytest.raises(StropError, match="The smallest that would do"):
        trainer.fit(samples(40), validation=0.25, keep_best=True)


def test_no_program_is_left_to_be_refused_after_the_first_step(tmp_path, monkeypatch):
    def forbid(_):
        for name in ("step", "evaluation"):
            monkeypatch.setattr(Problem, name, lambda *_: pytest.fail("A program was built during the run."))

    trainer = strop.Trainer(strop.load(classifier(tmp_path), backends=["reference"]), memory_budget="1TB")
    assert len(trainer.fit(samples(40), 1, batch_size=7, validation=0.25, progress=forbid)) == 1


@pytest.mark.parametrize(("review", "step"), [(5000, 9000), (9000, 5000), (5000, 1)])
def test_a_report_does_not_hide_what_the_step_needs(tmp_path, monkeypatch, review, step):
    def working_memory(_, program):
        return (step if program.updated else review) * 10**6

    monkeypatch.setattr("strop.backends.reference.ReferenceBackend.working_memory", working_memory)
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "(float[n, 2] x) => (float[n, 2] y) { y = MatMul(x, w) }", w=np.eye(2, dtype="f")).rename("m.onnx")
    np.savez("data.npz", x=np.ones((8, 2), "f"), y=np.arange(8) % 2)
    command = "train m.onnx data.npz -o t.onnx --report r.html --validation 0 --backend reference --memory-budget "
    smallest = re.search(r"would do is\s+(\d+)MB", CliRunner().invoke(main, command + "4GB").output)[1]
    assert int(smallest) > max(review, step)
    assert CliRunner().invoke(main, f"{command}{smallest}MB").exit_code == 0
