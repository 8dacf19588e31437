"""How often each kind of request came: counts that decay, in a table of bounded size."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from warmkiln.errors import InvalidArgumentError
from warmkiln.v1.cache_pb2 import Demand
from warmkiln.v1.engine_pb2 import RequestKind

MAX_KINDS, MAX_KIND_BYTES, MAX_PLANS, MAX_REPORTED_COUNT = 2048, 4096, 16, 1_000_000
MAX_BYTES = 900_000  # so that a table fits in one stored record, and in one message
HALF_LIFE_SECONDS, UNBUILT_HALF_LIFE_SECONDS = 2 * 24 * 3600, 3600
_KEPT_WHEN_FULL = MAX_KINDS * 3 // 4
_NEGLIGIBLE = 0.001
_DIGEST_BYTES, _FRAMING_BYTES = 32, 4


@dataclass(frozen=True, slots=True)
class Counts:
    hits: float = 0
    misses: float = 0
    unbuilt_misses: float = 0
    plans: Sequence[bytes] = ()
    wanted_plans: Sequence[bytes] = ()

    @property
    def requests(self) -> float:
        return self.hits + self.misses

    def then(self, later: "Counts") -> "Counts":
        return Counts(
            self.hits + later.hits,
            self.misses + later.misses,
            self.unbuilt_misses + later.unbuilt_misses,
            later.plans or self.plans,
            tuple(dict.fromkeys((*later.wanted_plans, *self.wanted_plans)))[:MAX_PLANS],
        )

    def after(self, seconds: float) -> "Counts":
        left = 0.5 ** (seconds / HALF_LIFE_SECONDS)
        unbuilt = self.unbuilt_misses * 0.5 ** (seconds / UNBUILT_HALF_LIFE_SECONDS)
        kept = replace(self, hits=self.hits * left, misses=self.misses * left)
        if unbuilt < _NEGLIGIBLE:
            return replace(kept, unbuilt_misses=0, wanted_plans=())
        return replace(kept, unbuilt_misses=unbuilt)


class DemandTable:
    """When it is full the rarest kinds go, and a newcomer inherits nothing of their counts.

    So kinds that come once, as in a sweep of sizes, only push each other out.
    """

    def __init__(self, demand: Iterable[Demand] = ()) -> None:
        self._counts: dict[bytes, Counts] = {}  # by encoded kind, the latest to come last
        self.extend(demand)

    def __len__(self) -> int:
        return len(self._counts)

    def add(self, kind: RequestKind, counts: Counts) -> None:
        self._add(kind.SerializeToString(deterministic=True), counts)

    def extend(self, demand: Iterable[Demand]) -> None:
        for each in demand:
            self.add(
                each.kind,
                Counts(
                    each.hits,
                    each.misses,
                    each.unbuilt_misses,
                    tuple(each.plans),
                    tuple(each.wanted_plans),
                ),
            )

    def then(self, later: "DemandTable", seconds: float = 0) -> "DemandTable":
        """Both together, with this one's counts older by `seconds`."""
        both = DemandTable()
        aged = ((kind, each.after(max(0, seconds))) for kind, each in self._counts.items())
        both._counts = {kind: each for kind, each in aged if each.requests >= _NEGLIGIBLE}
        for kind, each in later._counts.items():
            both._add(kind, each)
        return both

    def messages(self) -> list[Demand]:
        """The most frequent first."""
        listed = []
        size = 0
        for kind, each in self._most_frequent(MAX_KINDS):
            message = Demand(
                kind=RequestKind.FromString(kind),
                hits=each.hits,
                misses=each.misses,
                unbuilt_misses=each.unbuilt_misses,
                plans=each.plans,
                wanted_plans=each.wanted_plans,
            )
            if (size := size + message.ByteSize() + _FRAMING_BYTES) > MAX_BYTES:
                break
            listed.append(message)
        return listed

    def _add(self, kind: bytes, counts: Counts) -> None:
        earlier = self._counts.pop(kind, None)
        self._counts[kind] = earlier.then(counts) if earlier else counts
        if len(self._counts) > MAX_KINDS:
            self._counts = dict(reversed(self._most_frequent(_KEPT_WHEN_FULL)))

    def _most_frequent(self, count: int) -> list[tuple[bytes, Counts]]:
        """The later one wins a tie, so that a new kind has time to come again."""
        return heapq.nlargest(count, reversed(self._counts.items()), lambda e: e[1].requests)


def check_report(demand: Sequence[Demand]) -> None:
    def refuse(field: str, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{field} {problem}", field=field)

    if len(demand) > MAX_KINDS:
        raise refuse("demand", f"has {len(demand)} kinds: send at most {MAX_KINDS}")
    for index, each in enumerate(demand):
        if each.kind.ByteSize() > MAX_KIND_BYTES:
            raise refuse(f"demand[{index}].kind", f"must be at most {MAX_KIND_BYTES} bytes")
        for name in ("hits", "misses", "unbuilt_misses"):
            if not 0 <= getattr(each, name) <= MAX_REPORTED_COUNT:
                raise refuse(f"demand[{index}].{name}", f"must be from 0 to {MAX_REPORTED_COUNT}")
        for name in ("plans", "wanted_plans"):
            digests = getattr(each, name)
            if len(digests) > MAX_PLANS or set(map(len, digests)) - {_DIGEST_BYTES}:
                advice = f"must be up to {MAX_PLANS} digests of {_DIGEST_BYTES} bytes"
                raise refuse(f"demand[{index}].{name}", advice)
