"""What this process has used."""

import re
from pathlib import Path


def peak_memory() -> int:
    """The most bytes that have been resident. `getrusage` would count those of the process that started this one."""
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes[0]) * 1024
