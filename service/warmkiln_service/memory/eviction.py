"""What must leave so that something else can come in. Pure."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warmkiln_service.memory.limits import Limits
from warmkiln_service.memory.placement import Stay


class Item(NamedTuple):
    """A tensor, or any other use of memory. It counts once, however many hold it."""

    name: Hashable
    device: str
    size: int


Claims = frozenset[Item]


@dataclass(frozen=True)
class Occupant:
    claims: Claims
    stay: Stay
    is_held: bool


def usage(claims: Iterable[Claims]) -> Counter[str]:
    sizes = Counter[str]()
    for item in frozenset[Item]().union(*claims):
        sizes[item.device] += item.size
    return sizes


def to_evict(
    occupants: Sequence[Occupant], coming: Claims, limits: Limits, working: int, watermarks: bool
) -> list[int] | None:
    """Indices in `occupants`, where the least recently used is first. None if there is no room.

    `working` bytes must stay free on the computing device.
    """
    holders = Counter(item for each in occupants for item in each.claims) + Counter(coming)
    used, main, leaving = usage([frozenset(holders)]), limits.device, list[int]()
    idle = {at: each for at, each in enumerate(occupants) if not each.is_held}

    def evict(at: int) -> None:
        leaving.append(at)
        for item in idle.pop(at).claims:
            holders[item] -= 1
            used[item.device] -= 0 if holders[item] else item.size

    def on(device: str) -> list[int]:
        return [at for at, each in idle.items() if any(i.device == device for i in each.claims)]

    if watermarks and used[main] > limits.high:
        own = usage([coming])[main]
        for at in on(main):
            if used[main] - own > limits.low and idle[at].stay != "kept":
                evict(at)
    for device, budget in limits.budgets.items():
        room = budget - (working if device == main else 0)
        for at in on(device):
            if used[device] > room:
                evict(at)
        if used[device] > room:
            return None
    return leaving
