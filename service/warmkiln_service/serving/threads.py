"""How many threads to compute on. Past a container's quota, every thread is stalled in turn."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch


def default_threads() -> int:
    """torch's own choice, which follows OMP_NUM_THREADS, the cores and the affinity, or fewer."""
    return min(torch.get_num_threads(), cgroup_cpus() or torch.get_num_threads())


def cgroup_cpus(root: Path = Path("/")) -> int | None:
    """The tightest quota of this process's groups and their parents, in whole CPUs."""
    quotas = [quota for folder in _groups(root) if (quota := _quota(folder))]
    return max(1, math.floor(min(quotas))) if quotas else None


def _groups(root: Path) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            # In a container the path is often the host's, and only the mount's top exists.
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / each


def _quota(folder: Path) -> float | None:
    version_1 = (_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    match (_read(folder / "cpu.max") or " ".join(version_1)).split():
        case [quota, period] if quota.isdigit():  # no limit reads "max" or "-1"
            return int(quota) / int(period)
    return None


def _read(path: Path) -> str:
    return path.read_text() if path.is_file() else ""
