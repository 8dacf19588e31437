"""What must leave so that something else can come in. Pure."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warmkiln_service.memory.limits import MemoryLimits
from warmkiln_service.memory.placement import Lifetime


class Item(NamedTuple):
    """A tensor, or any other use of memory. It counts once, however many hold it."""

    name: Hashable
    device: str
    size: int


Items = frozenset[Item]


@dataclass(frozen=True)
class Occupant:
    items: Items
    lifetime: Lifetime
    is_held: bool


def usage(items: Iterable[Items]) -> Counter[str]:
    sizes = Counter[str]()
    for item in frozenset[Item]().union(*items):
        sizes[item.device] += item.size
    return sizes


def to_evict(
    occupants: Sequence[Occupant],
    coming: Items,
    limits: MemoryLimits,
    working: int,
    watermarks: bool,
) -> list[int] | None:
    """Indices in `occupants`, where the least recently used is first. None if there is no room.

    `working` bytes must stay free on the computing device.
    """
    holders = Counter(item for each in occupants for item in each.items) + Counter(coming)
    used = usage([frozenset(holders)])
    main = limits.device
    leaving = list[int]()
    idle = {at: each for at, each in enumerate(occupants) if not each.is_held}

    def evict(at: int) -> None:
        leaving.append(at)
        for item in idle.pop(at).items:
            holders[item] -= 1
            used[item.device] -= 0 if holders[item] else item.size

    def on(device: str) -> list[int]:
        return [at for at, each in idle.items() if any(i.device == device for i in each.items)]

    if watermarks and used[main] > limits.high:
        own = usage([coming])[main]
        for at in on(main):
            if used[main] - own > limits.low and idle[at].lifetime != "kept":
                evict(at)
    for device, budget in limits.budgets.items():
        room = budget - (working if device == main else 0)
        for at in on(device):
            if used[device] > room:
                evict(at)
        if used[device] > room:
            return None
    return leaving
