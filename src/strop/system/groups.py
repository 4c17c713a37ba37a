"""The control groups that hold this process, which is how containers limit it."""

from collections.abc import Iterator
from pathlib import Path


def group_folders(
    controller: str, root: Path = Path("/sys/fs/cgroup"), membership: str | None = None
) -> Iterator[Path]:
    """The folders of the groups with this controller, and of their ancestors."""
    for line in (read(Path("/proc/self/cgroup")) if membership is None else membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            yield from (root / controllers / each.relative_to("/") for each in (Path(group), *Path(group).parents))


def read(path: Path) -> str:
    """A file of the kernel's, or nothing if this system does not have it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
