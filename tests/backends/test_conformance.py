"""Every backend meets the contract, and the manager finds backends and explains those that it cannot use."""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from cases import CASES, all_nodes, assert_close, each_case
from click.testing import CliRunner
from onnx_models import make_model, node, normal, write
from placed_models import usable

import strop
from strop import backends
from strop.backends import create_backend
from strop.backends.conformance import CHECKS
from strop.cli import main
from strop.compiler.backend import Config, Program
from strop.graph.core import Variable, trace
from strop.graph.host import Host
from strop.graph.types import type_of

PAGE = (Path(__file__).parents[2] / "docs/backends.md").read_text(encoding="utf-8")
# PoCL takes a tenth of a second or more to compile each kernel, so it gets all the cases only on request.
EVERYTHING = bool(os.environ.get("STROP_ALL_BACKENDS"))
AWKWARD = "shifts of uint8|cast through float16|maximum of bool|integers wrap|scatter by replace|host call|cond in a"


@pytest.fixture(autouse=True)
def fresh_manager():
    yield
    backends._initialized.cache_clear()


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", ["cpu", "reference", "onnxruntime", "opencl"])
def test_conformance(name, check):
    assert CHECKS[check](create_backend(usable(name), 2))


@each_case([case for case in CASES if EVERYTHING or re.match(AWKWARD, case.name)])
@pytest.mark.parametrize("name", ["onnxruntime", "opencl"])
def test_cases(name, case):
    case = case.with_gradients() if EVERYTHING and case.has_gradients else case
    graph, backend = case.graph(), create_backend(usable(name), 2)
    if name == "onnxruntime" and (calls := [x for x in all_nodes(graph) if isinstance(x.primitive, Host)]):
        assert not backend.config.supports(calls[0])
    else:
        assert_close(backend.compile(Program(graph))(*case.inputs), graph.evaluate(*case.inputs), 2e-5)


@pytest.mark.parametrize("check", ["gradient of convolution", "long sum"])
def test_tiles_for_a_gpu(check, monkeypatch):
    """Four lanes, groups of 64 and finely split reductions, on whatever device there is."""
    backend = create_backend(usable("opencl"), 2)
    from strop.backends.opencl.tiles import gpu_profile

    monkeypatch.setattr(backend._device, "profile", gpu_profile(4, 256))
    assert CHECKS[check](backend)


def test_weights_stay_on_the_device(monkeypatch):
    backend, x = create_backend(usable("opencl"), 2), normal(4, 4)
    weight, copies = Variable("weight", np.zeros((4, 4), np.float32)), []
    step = backend.compile(Program(trace(lambda x: weight.value + x, [type_of(x)]), (weight,)))
    step(x)
    opencl = sys.modules["pyopencl"]
    copy = opencl.enqueue_copy
    monkeypatch.setattr(opencl, "enqueue_copy", lambda *given, **more: copies.append(copy(*given, **more)))
    for _ in range(3):
        step(x)
    assert not copies
    assert_close([weight.read(), weight.read()], [4 * x] * 2)
    assert len(copies) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", ["onnxruntime", "opencl"])
def test_a_forked_child_gets_its_result_or_a_clear_refusal(name):
    x = normal(4, 4)
    program = create_backend(usable(name), 2).compile(Program(trace(lambda x: x @ x, [type_of(x)])))
    program(x)
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if np.allclose(program(x)[0], x @ x, atol=1e-5) else 1)
        except strop.StropError as error:
            os._exit(2 if "spawn" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (2 if name == "opencl" else 0)


def test_onnxruntime_takes_weights_back_once_they_stop_changing():
    x, weight = normal(4, 4), Variable("weight", normal(4, 4))
    program = create_backend("onnxruntime:cpu", 1).compile(Program(trace(lambda x: x @ weight.value, [type_of(x)])))
    weight.assign(x * 2)
    fed = [(assert_close(program(x), [x @ x * 2]), len(program._fed))[1] for _ in range(201)]
    assert (fed[0], fed[-1]) == (1, 0)


@pytest.mark.parametrize(
    ("name", "message"),
    [("gpu", "no backend called 'gpu'.*opencl"), ("cpu:1", "no device '1'"), ("onnxruntime:npu", "CPUExecution")],
)
def test_an_unknown_backend_or_device_is_named(name, message):
    with pytest.raises(strop.StropError, match=message):
        create_backend(name, 1)


def listing():
    return {x["name"]: x for x in json.loads(CliRunner().invoke(main, "inspect --backends --json").output)["backends"]}


def test_a_missing_extra_is_explained(monkeypatch):
    backends._initialized.cache_clear()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert listing()["cpu"]["problem"] is None
    assert "pip install '.[onnxruntime]'" in listing()["onnxruntime"]["problem"]
    assert "pip install '.[onnxruntime]'" in CliRunner().invoke(main, "inspect --backends").output


def test_the_backend_in_the_docs(tmp_path, monkeypatch):
    section = PAGE[PAGE.index("## Adding a backend") :]
    source, checks = re.findall(r"^```python\n(.*?)^```", section, re.M | re.S)
    (name, target), *_ = re.findall(r'^(\w+) = "(.*)"$', re.search(r"```toml(.*?)```", section, re.S)[1], re.M)
    (tmp_path / "strop_blas.py").write_text(source)
    (info := tmp_path / "strop_blas-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: strop-blas\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[strop.backends]\n{name} = {target}\nbroken = strop_blas:Missing\n")
    monkeypatch.syspath_prepend(tmp_path)
    exec(checks, {})
    assert CHECKS["updates read the old contents"](create_backend(name, 1))
    assert (listing()[name]["problem"], "Missing" in listing()["broken"]["problem"]) == (None, True)

    nodes, x, w = [node("MatMul", "x w", "a"), node("Tanh", "a", "y")], normal(1, 4), normal(4, 3)
    path = write(make_model(nodes, {"x": x}, {"y": (1, 3)}, {"w": w}), tmp_path)
    assert_close([strop.load(path, backends=[name])(x)], [np.tanh(x @ w)])
    graph = json.loads(CliRunner().invoke(main, ["inspect", str(path), "--backend", name, "--graph", "--json"]).output)
    assert [box["backend"] for box in graph["boxes"] if box["kind"] == "node"] == [name, "cpu"]


@pytest.mark.parametrize("kind", ["Conv", "Elementwise"])
def test_a_backend_with_no_matrix_product_still_has_its_duties_checked(kind):
    backend = create_backend("reference", 1)
    backend.config = Config("narrow", supports=lambda x: x.primitive.is_view or type(x.primitive).__name__ == kind)
    duties = ("results belong", "a changed weight", "updates read", "threads can", "stages pass")
    assert [check(backend) for name, check in CHECKS.items() if name.startswith(duties)] == [True] * 5
