"""The control groups that limit this process."""

from collections.abc import Iterator
from pathlib import Path


def groups(controller: str, root: Path) -> Iterator[Path]:
    """Its own and their parents, of version 1 and 2."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # In a container the path is often the host's, and only the mount's top exists.
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / each


def read(path: Path) -> str:
    return path.read_text() if path.is_file() else ""
