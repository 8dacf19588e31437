"""How callers share places and the device's time, by weight. Plain data in and out."""

import threading
from collections.abc import Collection, Mapping

_KEPT_FREE = 4  # one place in so many


def may_take(name: str, held: Mapping[str, int], weights: Mapping[str, float], places: int) -> bool:
    """Whether a caller gets one more place. `weights` has every caller, also the idle ones.

    Beyond its share it borrows the others', but leaves them some, so that they never find it full.
    """
    free = places - sum(held.values())
    if free <= 0 or name not in weights:
        return free > 0
    total = sum(weights.values())
    shares = {n: max(1, int(places * weight / total)) for n, weight in weights.items()}
    if held.get(name, 0) < shares[name]:
        return True
    unused = sum(max(0, share - held.get(n, 0)) for n, share in shares.items())
    return free > min(unused, max(1, places // _KEPT_FREE))


class VirtualTimes:
    """Each busy caller's device seconds over its weight. The one with the least goes next."""

    def __init__(self) -> None:
        self._times: dict[str, float] = {}
        self._busy: Collection[str] = ()
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> float:
        return self._times.get(name, 0)

    def set_busy(self, names: Collection[str]) -> None:
        """One that was idle has saved nothing up, and still owes what it was ahead by."""
        with self._lock:
            staying = [self[each] for each in names if each in self._busy]
            least = min(staying, default=max(self._times.values(), default=0))
            self._times = {name: time for name, time in self._times.items() if time > least}
            self._times |= {name: max(self[name], least) for name in names}
            self._busy = frozenset(names)

    def charge(self, name: str, weight: float, seconds: float) -> None:
        with self._lock:
            if name in self._times:
                self._times[name] += seconds / weight
