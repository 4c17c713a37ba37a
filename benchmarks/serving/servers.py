"""Starts each server in a process of its own, on loopback."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.machine import read_fields
from strop.serving import Client

# Neither can share an environment with tritonclient, since both need an older protobuf.
PEERS = {"kserve": "kserve==0.21.0", "mlserver": "mlserver==1.7.1"}
PEER_FOLDER = Path(__file__).parents[2] / "build" / "peers"
QUIET = {"ORT_DISABLE_TELEMETRY": "1", "OTEL_SDK_DISABLED": "true"}


@dataclass
class Running:
    name: str
    threads: int
    http_port: int
    grpc_port: int
    process: subprocess.Popen[bytes]

    def url(self, scheme: str) -> str:
        return f"{scheme}://127.0.0.1:{getattr(self, f'{scheme}_port')}"

    def megabytes(self) -> float:
        return int(read_fields(f"/proc/{self.process.pid}/status")["VmRSS"].split()[0]) * 1024 / 1e6


def peer_python(name: str) -> Path:
    folder = PEER_FOLDER / name
    if not (folder / "installed").exists():
        print(f"installing {name} in {folder}", file=sys.stderr)
        uv = [sys.executable, "-m", "uv", "--quiet"]  # pip cannot resolve MLServer's dependencies
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
        subprocess.run([*uv, "pip", "install", "--python", folder, PEERS[name], "onnxruntime"], check=True)
        (folder / "installed").touch()
    return folder / "bin" / "python"


def free_ports() -> list[int]:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        return [each.getsockname()[1] for each in (one, two)]


@contextmanager
def launch(name: str, models: Sequence[Path], threads: int) -> Iterator[Running]:
    http_port, grpc_port = free_ports()
    if name == "strop":
        options = ["--http-port", http_port, "--grpc-port", grpc_port, "--threads", threads]
        command = [sys.executable, "-m", "strop", "serve", *options, *models]
    else:
        script = Path(__file__).with_name("peers") / f"run_{name}.py"
        command = [peer_python(name), script, http_port, grpc_port, threads, *models]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        process = subprocess.Popen(list(map(str, command)), cwd=folder, env=os.environ | QUIET, stdout=log, stderr=log)
        try:
            running = Running(name, threads, http_port, grpc_port, process)
            with Client(running.url("http")) as web, Client(running.url("grpc")) as rpc:
                while not all(client.ready(each.stem) for client in (web, rpc) for each in models):
                    if process.poll() is not None:
                        raise RuntimeError(f"{name} ended:\n{Path(log.name).read_text()}")
                    time.sleep(0.1)
            yield running
        finally:
            process.terminate()
            process.wait()
