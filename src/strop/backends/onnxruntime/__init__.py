"""The backend that hands graphs to ONNX Runtime, and through its execution providers to vendors' GPUs and NPUs."""

import os
import threading

from strop.backends.onnxruntime.executable import SessionProgram
from strop.compiler.backend import Backend, Config, Precision, Program
from strop.graph.core import Node
from strop.graph.host import Host
from strop.system.forks import PerProcess


def _providers() -> list[str]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    # Azure's is not a device: it sends work to a remote service.
    return [name for name in onnxruntime.get_available_providers() if name != "AzureExecutionProvider"]


def _supports(node: Node) -> bool:
    plain = all(x.dtype.kind in "biuf" for x in (*node.inputs, *node.outputs))
    return plain and not isinstance(node.primitive, Host)


class OnnxRuntimeBackend(Backend):
    config = Config("onnxruntime", _providers, "channels_first", _supports, whole_batches=True)

    def __init__(self, threads: int, precision: Precision, device: str) -> None:
        super().__init__(threads, precision, device)
        self._lock = PerProcess(threading.Lock)

    def compile(self, program: Program) -> SessionProgram:
        return SessionProgram(program, self, self._lock)

    def working_memory(self, program: Program) -> int:
        """ONNX Runtime plans its own, so this is the bound that holds if it never frees anything."""
        return program.unplanned_bytes
