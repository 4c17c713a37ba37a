"""What Linux says about this CPU and this process."""

import os
import platform
from pathlib import Path


def read_fields(path: str) -> dict[str, str]:
    lines = (line.partition(":") for line in Path(path).read_text().splitlines())
    return {name.strip(): value.strip() for name, _, value in lines}


def describe() -> dict[str, str | int | bool]:
    cpu = read_fields("/proc/cpuinfo")
    return {
        "cpu": cpu.get("model name", platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "amx": "amx_bf16" in cpu.get("flags", "").split(),
    }


def peak_megabytes() -> float:
    """This process's peak resident size. Unlike `ru_maxrss`, it does not start from the parent's."""
    kibibytes = int(read_fields("/proc/self/status")["VmHWM"].split()[0])
    return kibibytes * 1024 / 1e6
