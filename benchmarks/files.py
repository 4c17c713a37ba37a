"""Keeps the exported files in step with the code that defines them."""

import hashlib
import sys
from collections.abc import Iterable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from benchmarks.workloads import FOLDER, Workload


def ensure_exported(workloads: Iterable[Workload]) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    for workload in workloads:
        stamp, expected = workload.path(".stamp"), fingerprint(workload)
        complete = all(workload.path(suffix).exists() for suffix in (".onnx", ".npz", ".pt", ".stamp"))
        if complete and stamp.read_text() == expected:
            continue
        from benchmarks.export import export  # It imports PyTorch, which takes seconds.

        print(f"exporting {workload.name}", file=sys.stderr)
        stamp.unlink(missing_ok=True)
        export(workload)
        stamp.write_text(expected)


def fingerprint(workload: Workload) -> str:
    """A digest of all that the files depend on, which leaves out the learning rate."""
    package = Path(__file__).parent
    digest = hashlib.sha256(f"{replace(workload, sgd_rate=0)} torch {version('torch')}".encode())
    for source in [package / "export.py", *sorted(package.glob("models/*.py"))]:
        digest.update(source.read_bytes())
    return digest.hexdigest()
