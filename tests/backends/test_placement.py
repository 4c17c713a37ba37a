"""Several backends in one model. STROP_ALL_BACKENDS=1 adds the sweeps that take PoCL minutes to compile."""

import itertools
import json
import os
import re
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from onnx_models import assert_close, corpus_model, make_model, node, normal, run_onnxruntime, write
from placed_models import branching_model, usable
from tflite_models import Builder, Spec

import strop
from strop import StropError
from strop.backends.reference import Interpreted
from strop.cli import main
from strop.compiler import pieces
from strop.compiler.partition import Move, Stage
from strop.runtime import tuning
from strop.runtime.drawing import partition_of, placed_graph
from strop.runtime.executors import Dataflow, Run, Task, linear
from strop.runtime.profile import example_inputs

EVERYTHING = bool(os.environ.get("STROP_ALL_BACKENDS"))
ORT, EXECUTORS = "onnxruntime", ["linear", "dataflow"]
FOUR = ["cpu", "reference", ORT, "opencl"]
X, LABELS = normal(4, 3, 6, 6), np.array([0, 3, 4, 1])
FLOAT_SAMPLES = ["mlperf_resnet8_float.tflite", "mnist_cntk.onnx"]
MORE_SAMPLES = """mlperf_kws_float.tflite mlperf_vww_float.tflite mnist_lstm_float.tflite deeplabv3_257_float.tflite
face_detection_short_fp16.tflite face_detection_full_sparse.tflite selfie_segmentation_fp16.tflite hand_recrop.tflite
dilated_conv.tflite movie_review_text.tflite one_from_onnx.circle one_while.circle ultraface_slim_320.onnx
mlperf_ad_float.tflite yunet_s_dynamic.onnx ppocr_cls.onnx basic_pitch.onnx dtln_1.onnx sklearn_logreg_iris.onnx"""


@pytest.fixture
def path(tmp_path):
    return write(branching_model(), tmp_path)


def where(model):
    """The backend of each node, by its name without "_node"."""
    return {x["name"].split("_")[0]: x["backend"] for x in placed_graph(model.network)["boxes"] if x["kind"] == "node"}


def on(backend, names):
    return {f"{name}_node": usable(backend) for name in names.split()}


def steps(path, **settings):
    return partition_of(strop.load(path, **settings).network).steps


def randomly_placed(path, seed, executor):
    """Unless everything is asked for, `opencl` gets only two nodes."""
    random, count = np.random.default_rng(seed), len(strop.load(path).network.file.node_labels())
    choices = list(random.choice(list(map(usable, FOUR if EVERYTHING else FOUR[:3])), count))
    for at in random.choice(count, min(count, 2), replace=False):
        choices[at] = usable("opencl")
    placement = dict(enumerate(map(str, choices)))
    return strop.load(path, backends=[choices[-1]], placement=placement, executor=executor, precision="float32")


def losses(model, x, labels, steps=5, rate=0.002):
    trainer = strop.Trainer(model, loss="cross_entropy", optimizer=strop.SGD(rate, momentum=0.9), train="all")
    return [trainer.step(x, labels) for _ in range(steps)]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", FLOAT_SAMPLES + MORE_SAMPLES.split() * EVERYTHING)
def test_random_placements_give_the_same_outputs(name, executor):
    single = strop.load(corpus_model(name), precision="float32")
    shapes = [each.shape for each in single.inputs]
    shapes = single.network.example_shapes() if any(None in each for each in shapes) else shapes
    inputs = dict(zip(single.inputs.names, example_inputs(single.network, shapes), strict=True))
    found = randomly_placed(corpus_model(name), 1 + EVERYTHING * EXECUTORS.index(executor), executor).run(inputs)
    # On basic_pitch, `reference` alone and `onnxruntime` alone each differ from `cpu` by 3e-4.
    assert_close(list(found.values()), list(single.run(inputs).values()), 1e-3 if "basic_pitch" in name else 1e-4)


@pytest.mark.parametrize("seed", range(4 if EVERYTHING else 1))
@pytest.mark.parametrize("executor", EXECUTORS)
def test_random_placements_give_the_same_losses_on_resnet8(executor, seed):
    path, x = corpus_model("mlperf_resnet8_float.tflite"), abs(normal(4, 32, 32, 3)) * 50
    single, mixed = strop.load(path, precision="float32"), randomly_placed(path, seed, executor)
    expected = losses(single, x, LABELS, rate=1e-6)
    assert expected[-1] < expected[0] / 2
    np.testing.assert_allclose(losses(mixed, x, LABELS, rate=1e-6), expected, rtol=1e-3, atol=1e-5)
    assert_close(list(mixed.weights.values()), list(single.weights.values()), 1e-4)


@pytest.mark.parametrize(
    ("names", "fewest"),
    [
        ("left bend far right", 3),  # the stem's result once for both branches, and each branch's result
        ("left far right", 3),  # the Relu between them does not care, so it works with the channels first
        ("stem left bend far right pool head", 0),  # nor do the sum and the mean
        ("bend", 0),
        ("head", 1),  # the mean has no rows or columns left
        ("stem", 1),
    ],
)
@pytest.mark.parametrize("executor", EXECUTORS)
def test_layout_changes_are_the_fewest(path, names, fewest, executor):
    placed = {"placement": on(ORT, names), "executor": executor}
    assert sum(isinstance(step, Move) for step in steps(path, **placed)) == fewest
    assert fewest == fewest_changes(steps(path, **placed))
    assert_close([strop.load(path, **placed)(X[:1])], run_onnxruntime(path, {"x": X[:1]}))


def fewest_changes(steps):
    """By trying every layout for each stage that has no window, on the file's own nodes."""
    nodes = {each.name: each for each in branching_model().graph.node}
    stages = [(x.backend, {nodes[n.origin.split()[0]].name for n in x.nodes}) for x in steps if isinstance(x, Stage)]
    windows = {name for name, each in nodes.items() if each.op_type in ("Conv", "MaxPool")}
    choices = [[backend == ORT] if names & windows else [False, True] for backend, names in stages]

    def count(layouts):
        first = {name: flag for (_, names), flag in zip(stages, layouts, strict=True) for name in names}
        edges = [(f"{x}_node", name) for name in first for x in nodes[name].input if f"{x}_node" in first]
        return len({maker for maker, reader in edges if first[maker] != first[reader] and maker != "mean_node"})

    return min(map(count, itertools.product(*choices)))


def test_a_value_is_copied_once_and_not_between_stages_of_one_device(path):
    found = steps(path, backends=[usable("opencl")], placement=on("cpu", "left right"))
    moves = Counter((x.source.value.node.origin.split("_")[0], x.target.memory) for x in found if isinstance(x, Move))
    assert moves == Counter([("", "opencl"), ("stem", ""), ("left", "opencl"), ("right", "opencl"), ("y", "")])


def test_neighbours_form_one_stage_and_dataflow_keeps_branches_apart(path):
    def stages(executor):
        found = steps(path, placement=on("reference", "left bend far"), executor=executor)
        return [" ".join(dict.fromkeys(node.origin.split("_")[0] for node in x.nodes)) for x in found]

    assert stages("linear") == ["stem right pool", "left bend far", "join head mean"]
    assert stages("dataflow") == ["stem", "right pool", "left bend far", "join head mean"]


def test_with_only_cpu_nothing_is_wrapped(path):
    for settings in ({}, {"backends": ["cpu", ORT]}, {"backends": ["cpu"], "placement": "auto"}):
        network = strop.load(path, **settings).network
        assert type(network.program((X.shape,))).__name__ == "CompiledProgram"


def test_the_more_exact_rule_wins(path):
    rules = {7: "cpu", "far_node": "cpu", "conv": ORT, "*_node": "cpu", "[bj]*": "reference"}
    expected = dict.fromkeys(["stem", "left", "right"], ORT) | dict.fromkeys(["bend", "join"], "reference")
    assert where(strop.load(path, placement=rules)) == expected | dict.fromkeys(["far", "pool", "head", "mean"], "cpu")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"placement": {"Conv": "gpu"}}, "no backend called 'gpu'"),
        ({"placement": {"Conv": None}}, "no backend called None"),
        ({"placement": {"Gemm": "cpu"}}, "'Gemm' matches no node.*MaxPool"),
        ({"placement": {"stem_nod": "cpu"}}, "Did you mean 'stem_node'"),
        ({"placement": {10: "cpu"}}, "from 0 to 9"),
        ({"placement": {-1: "cpu"}}, "from 0 to 9"),
        ({"placement": "fast"}, "Give 'auto'"),
        ({"executor": "parallel"}, "no executor called"),
        ({"backends": []}, "empty"),
    ],
)
def test_bad_settings_are_named(path, settings, message):
    with pytest.raises(StropError, match=message):
        strop.load(path, **settings)


def test_what_a_backend_lacks_falls_to_the_next(tmp_path):
    nodes = [node("Tanh", "x", "bent"), node("TopK", "bent k", "best at")]
    x, outputs = normal(1, 6), {"best": (1, 2), "at": np.zeros((1, 2), np.int64)}
    path = write(make_model(nodes, {"x": x}, outputs, {"k": np.array([2])}), tmp_path)
    model = strop.load(path, backends=[usable("opencl"), ORT])
    assert [x.backend for x in partition_of(model.network).steps if isinstance(x, Stage)][:2] == ["opencl", ORT]
    assert_close(model(x), run_onnxruntime(path, {"x": x}))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_batch_too_large_for_one_piece_still_follows_the_rules(path, executor, monkeypatch):
    monkeypatch.setattr(pieces, "WHOLE_BYTES", 1)
    single, mixed = strop.load(path), strop.load(path, placement=on(ORT, "left far"), executor=executor)
    np.testing.assert_allclose(losses(mixed, X, LABELS), losses(single, X, LABELS), rtol=1e-5)
    assert_close([mixed(X)], [single(X)])


def test_the_host_sees_weights_that_a_device_has_trained(path, tmp_path):
    single, mixed = strop.load(path), strop.load(path, placement={"optimizer": usable("opencl")})
    for model in (single, mixed):
        model(X)
        losses(model, X, LABELS, 2)
    assert_close([mixed(X)], [single(X)])
    for model in (single, mixed):
        losses(model, X, LABELS, 1)
    mixed.save(tmp_path / "tuned.onnx")
    assert_close(run_onnxruntime(tmp_path / "tuned.onnx", {"x": X[:1]}), [single(X[:1])])


def test_dataflow_runs_branches_at_the_same_time(path, monkeypatch):
    meeting, call = threading.Barrier(2, timeout=20), Interpreted.__call__
    monkeypatch.setattr(Interpreted, "__call__", lambda *given: (meeting.wait(), call(*given))[1])
    session = "strop.backends.onnxruntime.executable.SessionProgram._follow_changes"
    monkeypatch.setattr(session, lambda _: meeting.wait())
    model = strop.load(path, placement=on("reference", "pool") | on(ORT, "right"), executor="dataflow")
    assert_close([model(X[:1])], run_onnxruntime(path, {"x": X[:1]}))


@pytest.mark.parametrize("executor", [linear, Dataflow()])
def test_executors_free_tensors_and_pass_errors_on(executor):
    def tasks(last):
        sums = [("a", "x", "p"), ("b", "x", "q"), ("a", "pq", "r")]
        return [*(Task(lane, lambda xs: [sum(xs) + 1], *ends) for lane, *ends in sums), Task("b", last, "x", "s")]

    run = Run({"x": 1}, Counter("xxxpqrs"))
    executor(tasks(list), run)
    assert run.tensors == {"r": 5, "s": 1}
    with pytest.raises(ZeroDivisionError):
        executor(tasks(lambda _: 1 / 0), Run({"x": 1}, Counter("xxxpqrs")))


def test_auto_trains_once_a_step_and_remembers(path, tmp_path, monkeypatch):
    expected = losses(strop.load(path), X, LABELS)
    monkeypatch.setattr(tuning, "_cache", lambda: tuning.KernelCache(str(tmp_path)))
    monkeypatch.setattr(tuning, "_ROUNDS", 1)
    for remembered in (False, True):
        if remembered:
            monkeypatch.delattr(tuning.TunedBackend, "tune")
        model = strop.load(path, backends=["cpu", ORT], placement="auto")
        np.testing.assert_allclose(losses(model, X, LABELS), expected, rtol=1e-5)


def test_auto_keeps_a_mixture_that_wins(path, tmp_path, monkeypatch):
    """The clock is made up: ONNX Runtime is quick only on the left branch."""

    def by_node(profile, _seconds, labels):
        return {
            x: 1 + 9 * ((x.split("_")[0] in ("left", "bend", "far")) != (profile[0].backend == ORT)) for x in labels
        }

    monkeypatch.setattr(tuning, "_cache", lambda: tuning.KernelCache(str(tmp_path)))
    monkeypatch.setattr(tuning, "_race", lambda calls: {key: 20 if key is True else 40 for key in calls})
    monkeypatch.setattr(tuning, "_copy_cost", lambda _: (0.1, 0))
    monkeypatch.setattr(tuning, "_by_node", by_node)
    model = strop.load(path, backends=["cpu", ORT], placement="auto")
    assert {name for name, backend in where(model).items() if backend == ORT} == {"left", "bend", "far"}
    x = normal(64, 3, 6, 6)
    assert_close([model(x)], [strop.load(path)(x)])


@pytest.mark.parametrize(("seconds_a_byte", "expected"), [(0, "aba"), (0.1, "aba"), (1, "aaa")])
def test_auto_counts_the_cost_of_copies(seconds_a_byte, expected):
    costs = {"a": {"x": 1, "y": 5, "z": 1}, "b": {"x": 4, "y": 1, "z": 4}}
    _, path = tuning.cheapest_path(costs, {"x": 0, "y": 10, "z": 10}, lambda size, *_: size * seconds_a_byte)
    assert "".join(path[name] for name in "xyz") == expected


def package(folder, settings, encoding="utf-8"):
    (folder / "metadata").mkdir()
    (folder / "metadata/MANIFEST").write_text(json.dumps({"models": ["m.tflite"], "configs": ["config.cfg"]}))
    (folder / "metadata/config.cfg").write_bytes(settings.encode(encoding))
    b, out = Builder(), Spec(shape=(1, 3))
    x = b.op("FULLY_CONNECTED", b.input((1, 5)), b.constant(normal(3, 5), "w"), None, out=out)
    b.returns(b.op("MUL", b.op("ADD", x, x, out=out), x, out=out)).save(folder / "m.tflite")
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("BACKENDS=trix;acl_cl;cpu", ["opencl"] * 3),
        ("# mine\r\nBACKENDS = ruy\r\nOP_BACKEND_BinaryArithmetic=gpu_cl # quick\r\n", ["cpu", "opencl", "opencl"]),
        ("BACKENDS=cpu\nOP_BACKEND_ALLOPS=acl_cl\nOP_BACKEND_MAP=1=cpu;", ["opencl", "cpu", "opencl"]),
        ('OP_BACKEND_FullyConnected="onnxruntime"\nOP_BACKEND_MAP=2=trix', [ORT, "cpu", "cpu"]),
    ],
)
def test_a_package_chooses_backends_unless_the_user_does(tmp_path, settings, expected, encoding):
    def backends(**given):
        graph = placed_graph(strop.load(tmp_path, **given).network)
        return [box["backend"] for box in graph["boxes"] if box["kind"] == "node"]

    usable("opencl")
    package(tmp_path, settings, encoding)
    assert (backends(), backends(backends=["cpu"])) == (expected, ["cpu"] * 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("BACKENDS=cuda", "no backend called 'cuda'"),
        ("OP_BACKEND_Conv2D=cpu", "'CONV2D' matches no node"),
        ("OP_BACKEND_MAP=3=cpu", "from 0 to 2"),
        ("OP_BACKEND_MAP=first=cpu", "0=cpu;3=acl_cl"),
        ("\nBACKENDS cpu", "Line 2 of metadata/config.cfg"),
    ],
)
def test_a_bad_setting_of_a_package_is_named(tmp_path, settings, message):
    with pytest.raises(StropError, match=message):
        strop.load(package(tmp_path, settings))


def test_the_trace_has_a_lane_for_each_backend_and_the_models_names(path, tmp_path):
    arguments = f"bench {path} --place Conv=onnxruntime --place 5=reference --seconds 0 --trace {tmp_path / 't.json'}"
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    lanes = {each["tid"]: each["args"]["name"] for each in events if each["ph"] == "M"}
    seen = {(lanes[each["tid"]], each["name"]) for each in events if each["ph"] == "X"}
    assert seen >= {(ORT, "left_node (Conv)"), ("reference", "pool_node (MaxPool)"), ("cpu", "bend_node (Relu)")}
    spans = sorted((each["ts"], each["ts"] + each["dur"]) for each in events if each["ph"] == "X")
    assert all(a[1] <= b[0] + 1e-3 for a, b in itertools.pairwise(spans))


def test_a_stage_with_no_profile_of_its_own_is_traced_under_its_nodes(path, tmp_path, monkeypatch):
    monkeypatch.delattr("strop.backends.reference.Interpreted.profile")
    arguments = f"bench {path} --place 5=reference --seconds 0 --trace {tmp_path / 't.json'}"
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    names = {each["name"] for each in json.loads((tmp_path / "t.json").read_text())["traceEvents"]}
    assert "pool_node (MaxPool)" in names


def test_a_misspelt_operator_is_put_right(path):
    with pytest.raises(strop.StropError, match="Did you mean 'MaxPool'"):
        strop.load(path, placement={"MaxPol": "cpu"})


def test_the_drawing_keeps_names_as_text(tmp_path):
    model = branching_model()
    model.graph.node[1].name = 'a"];\nb\\'
    arguments = ["inspect", str(write(model, tmp_path)), "--graph", "--place", "1=onnxruntime"]
    drawing = CliRunner().invoke(main, arguments, catch_exceptions=False).output
    assert r'[label="a\"]; b\\ (Conv)"]' in drawing
    assert (drawing.count("layout change"), drawing.count('label="stage 1: onnxruntime"')) == (2, 1)


def test_the_examples_in_the_docs(path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/backends.md").read_text(encoding="utf-8")
    (_, python), (_, shell), *_ = re.findall(r"^```(python|sh)\n(.*?)^```", page, re.M | re.S)
    monkeypatch.chdir(path.parent)
    exec(python, {})
    for line in shell.splitlines():
        assert CliRunner().invoke(main, line.removeprefix("strop "), catch_exceptions=False).exit_code == 0
