"""Whose call the device makes next, and with whose others. Plain data in and out."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

_WORTHWHILE = 0.95  # a batch must take less than this share of its calls' own times
_MUCH_LONGER = 4
_FEWEST_SAMPLES, _KEPT_SAMPLES = 2, 5  # a first call is cold
_TRUSTED_SECONDS, _TRUSTED_CALLS = 30, 200


@dataclass(frozen=True)
class Candidate:
    """A request with a call waiting, or one that is between two steps and will soon have one."""

    request: int  # lower is older
    is_waiting: bool = True
    seconds_left: float = 0
    alone: float | None = None  # its call's seconds by itself. None means not timed.
    batch_key: Hashable = None  # calls with the same one can share a batch
    images: int = 1
    together: Mapping[int, float | None] = field(default_factory=dict)  # seconds, by batch size
    # Between steps, or at a ControlNet: the batch keys that its next denoiser call may have.
    bound_for: frozenset[Hashable] = frozenset()
    pads: bool = True  # false if one engine takes every size, so that a larger one is no faster
    caller: str = ""


@dataclass(frozen=True)
class Standing:
    """A caller's place in the sharing of the device."""

    time: float  # its device seconds so far, over its weight
    weight: float


@dataclass(frozen=True)
class ScheduledBatch:
    requests: tuple[int, ...]  # the first leads
    size: int = 0  # of the engine that they share, or zero for one call on its own


def next_batch(
    candidates: Sequence[Candidate], owed: float, guests: Sequence[Candidate] = ()
) -> ScheduledBatch | None:
    """None means that a better batch is a moment away. At least one candidate must be waiting.

    The device's time is split between the oldest request, so that none starves, and the one with
    least left, so that a short one is not stuck. `owed` says which is due: see `owed_after`.
    `guests` may join a batch, and never lead one.
    """
    ranked = sorted(candidates, key=lambda each: (owed <= 0 and each.seconds_left, each.request))
    waiting = [each for each in ranked if each.is_waiting]
    first = ranked[0]
    leader = waiting[0]
    if first.alone and (leader.alone or 0) > _MUCH_LONGER * first.alone:
        return None
    cost, batch = _best(leader, [*waiting, *(each for each in guests if each.is_waiting)])
    ranked += guests
    coming = {
        each.request: replace(each, batch_key=leader.batch_key, alone=None)
        for each in ranked
        if each.batch_key != leader.batch_key and leader.batch_key in each.bound_for
    }
    later_cost, later = _best(leader, [coming.get(each.request, each) for each in ranked])
    if later_cost >= cost:
        return batch
    # Let them catch up: requests whose steps have several calls would stay out of phase.
    behind = [n for n in later.requests if n in coming and coming[n].is_waiting]
    return ScheduledBatch((behind[0],)) if behind else None


def due_caller(candidates: Sequence[Candidate], standings: Mapping[str, Standing]) -> str:
    """The one that is furthest behind."""
    return min((each.caller for each in candidates), key=lambda name: standings[name].time)


def next_fair_batch(
    candidates: Sequence[Candidate], owed: float, standings: Mapping[str, Standing]
) -> ScheduledBatch | None:
    """The caller that is due leads, and is waited for if it is between two calls."""
    due = due_caller(candidates, standings)
    own = [each for each in candidates if each.caller == due]
    if not any(each.is_waiting for each in own):
        return None
    return next_batch(own, owed, _guests(own, candidates, standings))


def _guests(
    own: Sequence[Candidate], candidates: Sequence[Candidate], standings: Mapping[str, Standing]
) -> list[Candidate]:
    """Other callers' calls that would be due before the leader's are done.

    Any more would make a caller's few requests go at the pace of another's full batch.
    """
    leader = standings[own[0].caller]
    horizon = leader.time + sum(each.alone or 0 for each in own) / leader.weight
    times = {name: each.time for name, each in standings.items()}
    guests = []
    for each in candidates:
        if each.caller != own[0].caller and each.alone and times[each.caller] < horizon:
            times[each.caller] += each.alone / standings[each.caller].weight
            guests.append(each)
    return guests


def owed_after(owed: float, seconds: float, served_the_oldest: bool) -> float:
    """The device's seconds that the oldest request is behind by. Neither side saves up time."""
    return max(owed - seconds, -seconds) if served_the_oldest else min(owed + seconds, seconds)


def _best(
    leader: Candidate, others: Sequence[Candidate]
) -> tuple[tuple[float, int], ScheduledBatch]:
    best = (_WORTHWHILE, -1), ScheduledBatch((leader.request,))
    if leader.batch_key is None or not leader.alone:
        return best
    for size, seconds in sorted(leader.together.items()):
        members = [leader]
        images = leader.images
        for each in others:
            if (
                each is not leader
                and each.batch_key == leader.batch_key
                and images + each.images <= size
            ):
                members.append(each)
                images += each.images
        if len(members) == 1 or (seconds is None and 2 * images <= size):
            continue
        if images < size and not leader.pads:
            continue
        apart = sum(each.alone or leader.alone * each.images / leader.images for each in members)
        cost = (seconds or 0) / apart, -len(members)  # an untimed engine is tried, to time it
        if cost < best[0]:
            best = cost, ScheduledBatch(tuple(each.request for each in members), size)
    return best


@dataclass(frozen=True)
class LatencyEstimate:
    """How long one engine's call takes. Noise only adds time, so the least sample counts."""

    samples: tuple[float, ...] = ()
    at: float = 0

    def after(self, seconds: float, now: float) -> "LatencyEstimate":
        return LatencyEstimate((*self.samples, seconds)[-_KEPT_SAMPLES:], now)

    def seconds(self, now: float) -> float | None:
        """None if it should be timed, or timed again: one bad moment must not bar an engine."""
        if len(self.samples) < _FEWEST_SAMPLES:
            return None
        least = min(self.samples)
        return least if now - self.at < max(_TRUSTED_SECONDS, _TRUSTED_CALLS * least) else None
