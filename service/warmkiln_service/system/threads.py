"""How many threads to compute on. Past a container's quota, every thread is stalled in turn."""

import math
from pathlib import Path

import torch

from warmkiln_service.system.cgroups import groups, read


def default_threads() -> int:
    """torch's own choice, which follows OMP_NUM_THREADS, the cores and the affinity, or fewer."""
    return min(torch.get_num_threads(), cgroup_cpus() or torch.get_num_threads())


def cgroup_cpus(root: Path = Path("/")) -> int | None:
    """The tightest quota of this process's groups and their parents, in whole CPUs."""
    quotas = [quota for folder in groups("cpu", root) if (quota := _quota(folder))]
    return max(1, math.floor(min(quotas))) if quotas else None


def _quota(folder: Path) -> float | None:
    version_1 = (read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    match (read(folder / "cpu.max") or " ".join(version_1)).split():
        case [quota, period] if quota.isdigit():  # no limit reads "max" or "-1"
            return int(quota) / int(period)
    return None
