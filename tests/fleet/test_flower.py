"""The app in the docs, on a real SuperLink and a SuperNode for each device."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import strop
from strop import demo

pytestmark = pytest.mark.engine("flwr")
PAGE = (Path(__file__).parents[2] / "docs/fleet.md").read_text(encoding="utf-8")
SAMPLES, ROUNDS, PATIENCE = 8000, 10, 1200
LINK = "127.0.0.1:8000"


class Fleet:
    """Flower's processes, each in a group of its own so that its children end with it."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []
        (folder / "app").mkdir()
        for name, text in re.findall(r"^```\w+\n# (?:app/|~/\.flwr/)(\S+)\n(.*?)^```", PAGE, re.M | re.S):
            (folder / ("." if name == "config.toml" else "app") / name).write_text(text)
        self.start("link", "flower-superlink", "--insecure", "--disable-runtime-dependency-installation")
        self.wait_until(lambda: socket.create_connection(("127.0.0.1", 8000)).close() or True)

    def start(self, name, *command):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "FLWR_HOME": str(self.folder), "PYTHONUNBUFFERED": "1"}
        with (self.folder / f"{name}.log").open("w") as log:
            streams = {"stdout": log, "stderr": log}
            self.processes.append(subprocess.Popen(command, env=environment, start_new_session=True, **streams))
        return self.processes[-1]

    def add_device(self, name, x, y):
        (home := self.folder / name).mkdir()
        strop.load(demo.MODEL).save(home / "model.onnx")
        np.savez(home / "train.npz", x=x, y=y)
        options = "--insecure", "--superlink", LINK, "--port", str(9100 + len(self.processes))
        return self.start(name, "flower-supernode", *options, "--node-config", f'folder="{home}"')

    def run(self, settings):
        return self.start("run", "flwr", "run", self.folder / "app", "--stream", "--run-config", settings)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def wait_until(self, ready):
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            with suppress(OSError):
                if ready():
                    return
            time.sleep(0.2)
        pytest.fail(self.log("link"))


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    yield fleet
    for process in fleet.processes:
        kill(process)


def accuracy(path, x, y):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return np.mean([session.run(None, {"picture": each[None]})[0].argmax() for each in x.astype(np.float32)] == y)


def test_four_skewed_devices_come_close_to_pooled_training(fleet, tmp_path):
    from benchmarks import fashion

    if not fashion.FOLDER.exists():
        pytest.skip("needs Fashion-MNIST: install Debian's dataset-fashion-mnist")
    (x, y), test = ((demo.new_camera(a[:SAMPLES]), b[:SAMPLES]) for a, b in map(fashion.read, ("train", "t10k")))
    # Each device gets 85% of two or three classes, and 5% of the others.
    random = np.random.default_rng(0)
    owners = np.where(random.random(SAMPLES) < 0.8, y * 4 // 10, random.integers(0, 4, SAMPLES))
    for at in range(4):
        fleet.add_device(f"device{at}", x[owners == at], y[owners == at])
    fleet.run(f"rounds={ROUNDS} devices=4").wait(PATIENCE)
    assert fleet.log("run").count("aggregate_train: Received 4 results and 0 failures") == ROUNDS, fleet.log("run")

    pooled = strop.load(demo.MODEL)
    strop.Trainer(pooled).fit((x, y), ROUNDS)
    pooled.save(tmp_path / "pooled.onnx")
    files = [tmp_path / f"device{at}/tuned.onnx" for at in range(4)]
    before, federated, best = (accuracy(path, *test) for path in (demo.MODEL, files[0], tmp_path / "pooled.onnx"))
    print(f"Before: {before:.1%}, federated: {federated:.1%}, pooled: {best:.1%}")
    assert before + 0.5 < best < federated + 0.05
    assert len({path.read_bytes() for path in files}) == 1


def test_a_device_that_dies_or_fails_does_not_stop_the_round(fleet):
    pictures = np.load(demo.PICTURES)
    x, y = pictures["x"][:64], pictures["y"][:64]
    for name in ("first", "second"):
        fleet.add_device(name, x, y)
    fleet.add_device("faulty", x, np.full(64, 31337))
    doomed = fleet.add_device("doomed", x, y)
    run = fleet.run("rounds=1 devices=4")
    fleet.wait_until(lambda: "Receiving: train message" in fleet.log("doomed") or run.poll() is not None)
    kill(doomed)
    run.wait(PATIENCE)

    assert "aggregate_train: Received 2 results and 2 failures" in fleet.log("run"), fleet.log("run")
    tuned = strop.load(fleet.folder / "first/tuned.onnx")
    assert not np.array_equal(tuned.weights["head_bias"], strop.load(demo.MODEL).weights["head_bias"])
    assert "the label 31337" in fleet.log("faulty")
    assert "the label 31337" not in fleet.log("run") + fleet.log("link")
