"""Two real Ray workers against one process."""

import os
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from text_models import judge

import strop
from strop import demo

pytestmark = pytest.mark.engine("ray")
OPTIONS = {"epochs": 3, "batch_size": 32, "validation": 0.2}
WORKER = "ray::_Worker"


@pytest.fixture(scope="module")
def fleet():
    import ray

    from strop.fleet import ray as fleet

    fleet.start(cpus=2)
    yield fleet
    ray.shutdown()


@pytest.fixture(scope="module")
def data():
    pictures = np.load(demo.PICTURES)
    return demo.new_camera(pictures["x"][:160]), pictures["y"][:160]


def new_trainer():
    return strop.Trainer(strop.load(demo.MODEL, threads=1))


@pytest.fixture(scope="module")
def alone(data):
    """One process's history, and its running loss after every batch."""
    losses = []
    history = new_trainer().fit(data, **OPTIONS, progress=lambda at: losses.append(at.metrics["loss"]))
    return [pytest.approx(each, abs=1e-4) for each in history], pytest.approx(losses, abs=1e-4)


def workers():
    """The processes of this test's own Ray, which all descend from this one."""
    import psutil  # Ray brings its own

    return [each for each in psutil.Process().children(recursive=True) if WORKER in "".join(each.cmdline())]


def killing(killed):
    def progress(at):
        if at.epoch == 2 and at.done == 64 and not killed:
            first, _ = workers()
            os.kill(first.pid, signal.SIGKILL)
            killed.append(first.pid)

    return progress


def test_two_workers_match_one_process_although_one_is_killed(fleet, data, alone):
    losses, killed = [], []

    def progress(at):
        losses.append(at.metrics["loss"])
        killing(killed)(at)

    history = fleet.fit(new_trainer(), data, workers=2, progress=progress, **OPTIONS)
    assert killed
    assert (history, losses) == alone


def test_with_no_restarts_left_the_run_resumes_from_its_checkpoint(fleet, data, alone, tmp_path):
    options = OPTIONS | {"workers": 2, "restarts": 0, "checkpoint": tmp_path}
    with pytest.raises(strop.StropError, match="worker has died"):
        fleet.fit(new_trainer(), data, progress=killing([]), **options)
    history = fleet.fit(new_trainer(), data, **options)
    assert history.resumed == 4
    assert history == alone[0]


def test_ray_listens_on_loopback_and_does_not_look_for_a_cloud(fleet):
    import psutil
    import ray

    listening = subprocess.run(["ss", "-Hltn"], capture_output=True, text=True, check=True).stdout.splitlines()
    assert listening
    assert all("127.0.0.1" in line.split()[3] for line in listening)
    (head,) = [x for x in psutil.Process().children() if "dashboard.py" in "".join(x.cmdline())]
    assert head.environ()["HOME"] == os.devnull
    assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == os.environ["HOME"]


def test_more_workers_than_cpus(fleet, data):
    with pytest.raises(strop.StropError, match="2 CPUs, which is too few for 3 workers"):
        fleet.fit(new_trainer(), data, workers=3)


def test_predictions_match_onnx_runtime(fleet, data):
    import ray

    x = data[0][:40]
    dataset = ray.data.from_items(
        [{"id": at, "pixels": each.tolist()} for at, each in enumerate(x)], override_num_blocks=4
    )
    rows = fleet.predict(strop.load(demo.MODEL), dataset, "pixels", batch_size=10, workers=2).take_all()
    assert sorted(row["id"] for row in rows) == list(range(40))
    for row in rows:
        assert list(row) == ["id", "scores"]
        np.testing.assert_allclose(row["scores"], judge(demo.MODEL, x[None, row["id"]].astype("f"))[0][0], atol=1e-5)


def test_the_example_in_the_docs(fleet, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    strop.load(demo.MODEL).save("model.onnx")
    for name in ("train.npz", "test.npz"):
        np.savez(name, x=data[0][:64], y=data[1][:64])
    page = (Path(__file__).parents[2] / "docs/fleet.md").read_text(encoding="utf-8").partition("\n## Ray")[2]
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), {})
    assert Path("tuned.onnx").exists()
    assert list(Path("scored").glob("*.parquet"))
