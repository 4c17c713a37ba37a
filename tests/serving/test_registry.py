"""Replacing, watching, batching and state."""

import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_models import make_graph, make_model, node
from served_models import W, X, dense, eventually, server_for
from tflite_cases import make

import strop
from strop import StropError
from strop.serving import Client, Limits, Registry, ServingError, Status, runner
from strop.serving.repository import Repository
from strop.serving.served import awaited


@pytest.fixture
def registry():
    made = Registry(Limits(queue=8, compilations=6), versions=2, threads=1)
    yield made
    made.close()


def saved(tmp_path, contents, name="m.onnx"):
    (tmp_path / name).write_bytes(contents)
    return tmp_path / name


def scale_of(z):
    scale = round(float(z[0, 0] / (X @ W)[0, 0]))
    np.testing.assert_allclose(z, scale * X @ W, rtol=1e-4, atol=1e-4)
    return scale


class Held:
    """Keeps a model's turn, so that requests pile up behind it."""

    def __init__(self, model):
        self.model, self.started, self.released = model, threading.Event(), threading.Event()

    def __enter__(self):
        plan = runner.Plan(lambda: self.started.set() or self.released.wait())
        self.model.runner.submit(object(), lambda _: plan, (), 0)
        self.started.wait()

    def __exit__(self, *_):
        self.released.set()


def test_versions_are_kept_and_never_reused(registry, tmp_path):
    assert [registry.replace("m", saved(tmp_path, dense(scale))) for scale in (1, 2, 3)] == ["1", "2", "3"]
    assert [scale_of(awaited(registry.get("m", version).infer([X], {}))[1]) for version in ("", "2")] == [3, 2]
    with pytest.raises(ServingError, match="no version '1'"):
        registry.get("m", "1")
    with pytest.raises(ServingError, match="already"):
        registry.register("m", tmp_path / "m.onnx")
    registry.forget("m")
    assert registry.register("m", strop.load(tmp_path / "m.onnx")) == "4"


def test_only_so_many_forgotten_names_are_remembered(registry, tmp_path, monkeypatch):
    monkeypatch.setattr("strop.serving.registry._REMEMBERED", 3, raising=False)
    model, ids = strop.load(saved(tmp_path, dense(1)), backends=["reference"]), []
    for name in ("kept", "first", *"abcdef"):
        registry.register(name, model)
        ids.append(registry.graph_id(name))
        if name != "kept":
            registry.forget(name)
    assert ids == list(range(8))
    assert set(registry._registered) == set(registry._names.values()) == {"kept", *"def"}
    assert registry.register("first", model) != "1"
    registry.register("d", model)
    assert [registry.graph_id(name) for name in ("kept", "d", "first")] == [0, 5, 8]


def test_a_request_under_way_finishes_on_the_old_model_which_is_then_freed(registry, tmp_path):
    registry.register("m", saved(tmp_path, dense(1)))
    weight = weakref.ref(registry.get("m").file.weights["w"])
    with Held(registry.get("m")):
        answer = registry.get("m").infer([X], {})
        for scale in (2, 3):
            registry.replace("m", saved(tmp_path, dense(scale)))
    assert scale_of(answer.result()[1]) == 1
    eventually(lambda: weight() is None)


def test_no_request_fails_while_the_model_is_replaced(tmp_path):
    with server_for(tmp_path) as server, ThreadPoolExecutor(4) as pool:
        done = threading.Event()

        def call(url):
            with Client(url) as client:
                scales = [scale_of(client.infer("dense", X)["z"])]
                while not done.is_set() or scales[-1] < 5:
                    y, z = client.infer("dense", X)
                    assert np.array_equal(y, np.maximum(z, 0))
                    scales.append(scale_of(z))
                return scales

        clients = [pool.submit(call, url) for url in [server.http_url, server.grpc_url] * 2]
        for scale in range(2, 6):
            server.registry.replace("dense", saved(tmp_path, dense(scale), ".next.onnx"))
        done.set()
        assert all(each.result() == sorted(each.result()) for each in clients)


def test_files_are_picked_up_and_a_bad_one_leaves_the_old_serving(tmp_path):
    with server_for(tmp_path) as server, Client(server.grpc_url) as client:
        model = strop.load(tmp_path / "dense.onnx")
        model.weights["w"] = 2 * W
        model.save(tmp_path / "dense.onnx")
        eventually(lambda: scale_of(client.infer("dense", X)["z"]) == 2)
        saved(tmp_path, dense(3)[:50], "dense.onnx")
        eventually(lambda: "dense.onnx" in client.models()[0]["reason"])
        assert scale_of(client.infer("dense", X)["z"]) == 2
        saved(tmp_path, dense(4), "dense.onnx").rename(tmp_path / "new.onnx")
        eventually(lambda: [(each["name"], each["state"]) for each in client.models()] == [("new", "READY")])


def test_a_file_that_differs_at_every_look_is_picked_up_unless_it_is_being_written(registry, tmp_path):
    repository = Repository(registry, [saved(tmp_path, dense(1))])
    repository.load_all()
    for scale, age, served in [(2, 1, 2), (3, 2, 3), (4, -60, 3)]:
        os.utime(saved(tmp_path, dense(scale)), (0, time.time() - age))
        repository.refresh()
        assert scale_of(awaited(registry.get("m").infer([X], {}))[1]) == served


def test_a_folder_in_tritons_layout_is_explained(registry, tmp_path, caplog):
    (tmp_path / "m" / "1").mkdir(parents=True)
    saved(tmp_path, dense(), "m/1/model.onnx")
    Repository(registry, [tmp_path]).load_all()
    assert "no models" in caplog.text and "Triton's" in caplog.text


def test_a_wrong_name_or_port_is_explained(tmp_path):
    with server_for(tmp_path) as server:
        with Client(server.http_url) as client, pytest.raises(ServingError, match="Did you mean 'dense'"):
            client.describe("dense.onnx")
        with Client(server.grpc_url.replace("grpc", "http")) as client, pytest.raises(ServingError, match="grpc://"):
            client.models()


def test_two_files_with_one_stem_are_refused(tmp_path):
    with pytest.raises(StropError, match="would both be called 'm'"):
        server_for(tmp_path, {"m.onnx": dense(), "m.fb": b""})


def lookup(tmp_path):
    """Each request is one row of a table."""
    model = make_model([node("Gather", "w i", "y")], {"i": np.zeros(1, np.int64)}, {"y": [1, 3]}, {"w": W})
    return saved(tmp_path, model.SerializeToString())


def test_waiting_requests_are_merged_and_a_bad_one_fails_alone(registry, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "WORTHWHILE", float("inf"))
    monkeypatch.setattr(runner, "SHORTEST_MERGED", 0)
    monkeypatch.setattr(runner, "SERVED_BEFORE_MERGING", 0)
    monkeypatch.setattr(runner, "MERGED_SECONDS", 1e6)
    registry.register("m", lookup(tmp_path))
    model = registry.get("m")
    assert isinstance(model.infer([np.array([0])], {}), list)  # a lone request runs at once, in its caller's thread

    def pile_up(*rows):
        with Held(model):
            return [model.infer([np.array([row])], {}) for row in rows]

    def merges():
        assert [each.result()[0].tolist() for each in pile_up(3, 1, 0, 2)] == W[[3, 1, 0, 2], None].tolist()
        return 4 in model.statistics.runs

    eventually(merges)
    answers = pile_up(1, 9, 2, 3)
    assert [isinstance(each.exception(), StropError) for each in answers] == [False, True, False, False]


@pytest.mark.parametrize(("shortest", "served"), [(0, 1e9), (1e9, 0)])
def test_nothing_is_compiled_for_merging_where_it_cannot_pay(registry, tmp_path, monkeypatch, shortest, served):
    monkeypatch.setattr(runner, "SHORTEST_MERGED", shortest)
    monkeypatch.setattr(runner, "SERVED_BEFORE_MERGING", served)
    registry.register("m", saved(tmp_path, dense()))
    model = registry.get("m")
    awaited(model.infer([X], {}))
    with Held(model):
        answers = [model.infer([X], {}, 0) for _ in range(4)]
    assert [scale_of(awaited(each)[1]) for each in answers] == [1] * 4
    assert not any(plan.merged for plan in model.runner._plans.values())


def test_requests_are_not_merged_if_samples_affect_each_other(registry, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "SHORTEST_MERGED", 0)
    monkeypatch.setattr(runner, "SERVED_BEFORE_MERGING", 0)
    model = make_model([node("Softmax", "x", "y", axis=0)], {"x": ["n", 4]}, {"y": ["n", 4]})
    registry.register("m", saved(tmp_path, model.SerializeToString()))
    for _ in range(3):
        with Held(registry.get("m")):
            answers = [registry.get("m").infer([X[:1]], {}) for _ in range(4)]
        assert all(np.allclose(each.result(), 1) for each in answers)
    assert not any(plan.merged for plan in registry.get("m").runner._plans.values())


def test_a_full_queue_and_too_many_shapes_are_refused(registry, tmp_path):
    registry.register("m", saved(tmp_path, dense()))
    model = registry.get("m")
    with Held(model), pytest.raises(ServingError, match="8 requests are waiting") as caught:
        for _ in range(10):
            model.infer([X], {})
    assert caught.value.status is Status.UNAVAILABLE
    eventually(lambda: model.statistics.waiting == 0)
    with pytest.raises(ServingError, match="compile 6 times") as caught:
        for rows in range(2, 40):
            awaited(model.infer([np.ones((rows, 4), np.float32)], {}))
    assert caught.value.status is Status.TOO_MANY
    assert scale_of(awaited(model.infer([X], {}))[1]) == 1


def test_state_belongs_to_a_sequence_and_survives_a_replacement(tmp_path):
    path, x = make("variables", tmp_path / "m.tflite"), np.ones((1, 4), np.float32)
    server = server_for(tmp_path, {}, limits=Limits(sequences=2))
    with server, Client(server.http_url) as one, Client(server.grpc_url) as two:

        def total(client, step, **parameters):
            return client.infer("m", step * x, **parameters)[0][0, 0]

        assert [total(client, 1) for client in (one, two, one)] == [2, 2, 2]
        assert total(one, 1, sequence_id=1, sequence_start=True) == 2
        assert total(two, 10, sequence_id="b", sequence_start=True) == 11
        server.registry.replace("m", path)
        for sequence, problem in [(1, "already under way"), (3, "the limit")]:
            with pytest.raises(ServingError, match=problem):
                total(two, 1, sequence_id=sequence, sequence_start=True)
        assert [total(one, 1, sequence_id=1, sequence_end=True), total(two, 10, sequence_id="b")] == [3, 21]
        with pytest.raises(ServingError, match="has ended"):
            total(one, 1, sequence_id=1)


def test_a_run_that_never_ends_is_stopped(tmp_path):
    flag, count = np.array(True), np.array(0, np.int64)
    steps = [node("Identity", "go", "again"), node("Neg", "v", "w")]
    body = make_graph(steps, {"i": count, "go": flag, "v": [1]}, {"again": flag, "w": [1]})
    model = make_model([node("Loop", "_ on x", "y", body=body)], {"on": flag, "x": [1]}, {"y": [1]})
    server = server_for(tmp_path, {"m.onnx": model.SerializeToString()}, limits=Limits(run_seconds=1))
    with server, Client(server.http_url) as client:
        with pytest.raises(ServingError) as caught:
            client.infer("m", (True, np.ones(1)))
        assert caught.value.status is Status.DEADLINE_EXCEEDED
        assert client.infer("m", (False, np.ones(1)))[0] == 1
