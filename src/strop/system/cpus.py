"""How many processors this process may use, what they can do, and the size of their caches."""

import importlib
import math
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from strop.system.groups import group_folders, read

# NumPy's names for features, where LLVM has another.
_FEATURE_NAMES = {
    "FMA3": "fma",
    "SSE41": "sse4.1",
    "SSE42": "sse4.2",
    "ASIMD": "neon",
    "ASIMDDP": "dotprod",
    "NEON": "",
}


def usable_cpus() -> int:
    """The affinity mask, cut down to the container's quota."""
    return max(1, math.floor(min(len(os.sched_getaffinity(0)), cpu_quota(group_folders("cpu")))))


def cpu_quota(folders: Iterable[Path]) -> float:
    """The tightest quota of these groups, in processors."""
    quota = math.inf
    for folder in folders:
        words = " ".join(read(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        allowed, period, *_ = [*words.split(), "max", ""]
        if allowed.isdigit():
            quota = min(quota, int(allowed) / int(period))
    return quota


@cache
def processor_features() -> frozenset[str]:
    """In LLVM's spelling. NumPy has already asked the processor, and whether the system saves its registers."""
    found = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return frozenset(_FEATURE_NAMES.get(name, name.lower()) for name, present in found.items() if present)


@cache
def level2_cache() -> int:
    """The bytes of one core's second-level cache. Boards often do not say; theirs is small."""
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        if read(folder / "level") == "2" and (size := read(folder / "size")).endswith("K"):
            return int(size[:-1]) << 10
    return 512 << 10
