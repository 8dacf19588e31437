"""How much memory the replica may use on each device."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from warmkiln.errors import InvalidArgumentError
from warmkiln.sizes import size_text
from warmkiln_service.config.memory import BudgetSettings
from warmkiln_service.system import cgroups

RAM = "cpu"
_USUAL_SHARE = 0.9
_USUAL_LOW = 0.2


@dataclass(frozen=True)
class MemoryLimits:
    """In bytes."""

    device: str  # the one that computes
    budgets: Mapping[str, int]  # that one first, then other GPUs, then RAM
    low: int
    high: int

    @property
    def budget(self) -> int:
        return self.budgets[self.device]

    @property
    def gpus(self) -> list[str]:
        return [name for name in self.budgets if name != RAM]


def limits_for(settings: BudgetSettings, device: str, free: Mapping[str, int]) -> MemoryLimits:
    """`free` is what each device has to give."""
    asked = dict(settings.max_memory)
    if settings.memory_budget is not None:
        if device in asked:
            raise InvalidArgumentError(f"memory_budget and max_memory both set {device}: keep one")
        asked[device] = settings.memory_budget
    for name in asked.keys() - free.keys():
        raise InvalidArgumentError(
            f"max_memory has {name}, which this server does not use: it has {', '.join(free)}",
            field="max_memory",
        )
    # As in accelerate, naming some GPUs leaves the others out.
    gpus = [name for name in settings.max_memory if name != RAM] or [n for n in free if n != RAM]
    names = dict.fromkeys([device, *gpus, RAM])
    budgets = {name: _share(asked.get(name, _USUAL_SHARE), free[name]) for name in names}
    budget = budgets[device]
    high = _share(settings.high_watermark, budget)
    low = min(high, _share(_USUAL_LOW, budget))
    if settings.low_watermark is not None:
        low = _share(settings.low_watermark, budget)
    if not low <= high <= budget:
        raise InvalidArgumentError(
            f"low_watermark is {size_text(low)}, high_watermark {size_text(high)} and the budget "
            f"{size_text(budget)}: each must be at most the next",
            field="high_watermark",
        )
    return MemoryLimits(device, budgets, low, high)


def free_memory(device: torch.device) -> dict[str, int]:
    allowed = min(psutil.virtual_memory().total, cgroup_memory() or 1 << 62)
    free = {RAM: max(0, allowed - psutil.Process().memory_info().rss)}
    if device.type != RAM:
        library = torch.get_device_module(device)
        # Asking what is free on a GPU takes some of it, so the others are taken to be empty.
        for index in range(library.device_count()):
            free[f"{device.type}:{index}"] = library.get_device_properties(index).total_memory
        free[str(device)] = library.mem_get_info(device)[0]
    return free


def cgroup_memory(root: Path = Path("/")) -> int | None:
    files = "memory.max", "memory.high", "memory.limit_in_bytes"
    found = (
        cgroups.read(each / f).strip() for each in cgroups.groups("memory", root) for f in files
    )
    return min((int(text) for text in found if text.isdigit()), default=None)


def _share(amount: float | int, whole: int) -> int:
    return int(amount * whole) if isinstance(amount, float) else amount
