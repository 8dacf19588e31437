"""The ledger of what is in memory. It unloads the least recently used, never what is held."""

import itertools
import logging
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar
from weakref import WeakKeyDictionary

from warmkiln.errors import ResourceExhaustedError
from warmkiln.sizes import size_text
from warmkiln_hosting.allocator import return_freed_memory
from warmkiln_service.memory.eviction import Items, Occupant, to_evict, usage
from warmkiln_service.memory.limits import MemoryLimits
from warmkiln_service.memory.placement import Lifetime

log = logging.getLogger(__name__)

T = TypeVar("T")
POLL_SECONDS = 0.02
# A "call" never waits. A "request" waits for all but builds. Nothing waits for what is "fixed".
Purpose = Literal["call", "request", "check", "build", "fixed"]


class NoRoomError(ResourceExhaustedError):
    """The budget does not allow it."""


@dataclass(frozen=True)
class Label:
    model: str
    part: str
    kind: Literal["weights", "engine", "factors", "copy", "build", "decoding"]
    loras: tuple[str, ...] = ()

    def __str__(self) -> str:
        loras = f" with {', '.join(self.loras)}" if self.loras else ""
        return f"the {self.kind} of the {self.part} of {self.model}{loras}"


class Allocation(Generic[T]):
    """Something that can be loaded. It goes for good when its owner drops it."""

    def __init__(self, label: Label, items: Items, load: Callable[[], T]) -> None:
        self.label = label
        self.items = items
        self._load = load
        self._loaded: list[T] = []
        self._lock = threading.Lock()

    @property
    def is_loaded(self) -> bool:
        return bool(self._loaded)

    def value(self) -> T:
        """Call it only while the allocation is held."""
        with self._lock:
            if not self._loaded:
                self._loaded.append(self._load())
                log.debug("moved in %s (%s)", self.label, _sizes(usage([self.items])))
            return self._loaded[0]

    def unload(self) -> list[T]:
        was = self._loaded
        self._loaded = []
        return was


@dataclass(eq=False)
class Reservation:
    lifetimes: Mapping[Allocation[Any], Lifetime]
    purpose: Purpose
    working: int = 0  # bytes that its calls need on the computing device
    is_over: bool = False


@dataclass
class _Entry:
    lifetime: Lifetime
    used_at: int


@dataclass(frozen=True)
class Resident:
    label: Label
    sizes: Mapping[str, int]
    is_held: bool


@dataclass
class Residency:
    limits: MemoryLimits
    wait_for_device: Callable[[], None] = lambda: None
    peak: int = 0  # the most that the computing device was taken to hold, with working memory
    _entries: WeakKeyDictionary[Allocation[Any], _Entry] = field(default_factory=WeakKeyDictionary)
    _reservations: set[Reservation] = field(default_factory=set)
    _queue: list[Reservation] = field(default_factory=list)
    _at_most: int = 0  # on the computing device. Allocations that were dropped may still count.
    _clock: Iterator[int] = field(default_factory=itertools.count)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def reserving(self, reservation: Reservation) -> Iterator[None]:
        """For a purpose that never waits."""
        self.take(reservation)
        try:
            yield
        finally:
            self.release(reservation)

    def take(self, reservation: Reservation) -> bool:
        """Makes room, and loads nothing. False means: ask again soon, or release it."""
        with self._lock:
            leaving = None if reservation.is_over else self._leaving_for(reservation)
            if leaving is None:
                return False
            is_change = leaving or any(each not in self._entries for each in reservation.lifetimes)
            is_close = self._at_most + reservation.working > self.limits.budget
            gone = self._remove(leaving)
            self._reservations.add(reservation)
            for allocation, lifetime in reservation.lifetimes.items():
                self._entries[allocation] = _Entry(lifetime, next(self._clock))
            if is_change or is_close:
                self._at_most = self._usage()[self.limits.device]
            self.peak = max(self.peak, self._at_most + reservation.working)
        self._free(gone)
        return True

    def release(self, reservation: Reservation) -> None:
        with self._lock:
            reservation.is_over = True
            self._reservations.discard(reservation)
            self._leave_queue(reservation)
            self._remove(self._idle(each for each in reservation.lifetimes if not each.is_loaded))

    def dismiss(self, allocations: Iterable[Allocation[Any]] | None = None) -> None:
        """These, or all, unless they are held."""
        with self._lock:
            gone = self._remove(
                self._idle(list(self._entries) if allocations is None else allocations)
            )
        self._free(gone)

    def residents(self) -> tuple[list[Resident], Counter[str]]:
        """Each by itself, and the total, in which shared tensors count once."""
        with self._lock:
            held = self._held()
            each = [Resident(t.label, usage([t.items]), t in held) for t in self._entries]
            return each, self._usage()

    def has_room_for(self, reservation: Reservation) -> bool:
        """Whether nothing would have to leave for it."""
        with self._lock:
            return self._room(reservation, self._reservations, reservation.working) == []

    def free_bytes(self) -> int:
        """Of the computing device's budget."""
        with self._lock:
            return self.limits.budget - self._usage()[self.limits.device]

    def _leaving_for(self, reservation: Reservation) -> list[Allocation[Any]] | None:
        if reservation.purpose in ("call", "fixed"):
            if (
                leaving := self._room(reservation, self._reservations, reservation.working)
            ) is None:
                raise self._no_room(reservation)
            return leaving
        if reservation not in self._queue:
            self._queue.append(reservation)
        if self._queue[0] is not reservation:
            return None
        working = max(each.working for each in (reservation, *self._reservations))
        if (leaving := self._room(reservation, self._reservations, working)) is not None:
            self._leave_queue(reservation)
            return leaving
        if self._room(reservation, self._for("fixed", "build"), reservation.working) is not None:
            return None
        self._leave_queue(reservation)  # nobody may wait behind one that waits for a build
        if (
            reservation.purpose == "request"
            or self._room(reservation, self._for("fixed"), reservation.working) is None
        ):
            raise self._no_room(reservation)
        return None

    def _room(
        self, reservation: Reservation, reservations: Collection[Reservation], working: int
    ) -> list[Allocation[Any]] | None:
        held = {
            allocation for each in (reservation, *reservations) for allocation in each.lifetimes
        }
        entries = dict(self._entries)
        has_had_its_turn = (t for t, each in entries.items() if each.lifetime == "brief")
        brief = [t for t in has_had_its_turn if t not in held and reservation.purpose == "call"]
        new = [allocation for allocation in reservation.lifetimes if allocation not in entries]
        if not new and self._at_most + working <= self.limits.budget:
            return brief
        others = sorted(
            entries.keys() - {*brief, *reservation.lifetimes}, key=lambda t: entries[t].used_at
        )
        leaving = to_evict(
            [Occupant(each.items, entries[each].lifetime, each in held) for each in others],
            frozenset().union(*(each.items for each in reservation.lifetimes)),
            self.limits,
            working,
            watermarks=any(reservation.lifetimes[each] == "cached" for each in new),
        )
        return None if leaving is None else brief + [others[at] for at in leaving]

    def _no_room(self, reservation: Reservation) -> NoRoomError:
        needed = usage(each.items for each in reservation.lifetimes)
        needed[self.limits.device] += reservation.working
        budgets = {device: self.limits.budgets[device] for device in needed}
        is_alone = any(needed[device] > budgets[device] for device in needed)
        # It names no model or LoRA: what callers share is labelled by the first who used it.
        labels = (each.label for each in reservation.lifetimes)
        subject = next((f"the {each.kind} of the {each.part}" for each in labels), "a call")
        return NoRoomError(
            f"it takes {_sizes(needed)} for {subject}, and the memory budget is {_sizes(budgets)}"
            + ("" if is_alone else ", with the rest in use")
        )

    def _for(self, *purposes: Purpose) -> list[Reservation]:
        return [each for each in self._reservations if each.purpose in purposes]

    def _held(self) -> set[Allocation[Any]]:
        return {
            allocation for reservation in self._reservations for allocation in reservation.lifetimes
        }

    def _idle(self, allocations: Iterable[Allocation[Any]]) -> list[Allocation[Any]]:
        held = self._held()
        return [each for each in set(allocations) if each in self._entries and each not in held]

    def _usage(self) -> Counter[str]:
        return usage(each.items for each in self._entries)

    def _leave_queue(self, reservation: Reservation) -> None:
        self._queue = [each for each in self._queue if each is not reservation]

    def _remove(self, allocations: Iterable[Allocation[Any]]) -> list[object]:
        gone: list[object] = []
        for each in allocations:
            del self._entries[each]
            if each.is_loaded:
                log.debug("moved out %s", each.label)
            gone += each.unload()
        return gone

    def _free(self, values: list[object]) -> None:
        """Outside the lock, as it can take a while."""
        if values:
            self.wait_for_device()  # it may still be running an engine's code
            values.clear()
            return_freed_memory()


def _sizes(sizes: Mapping[str, int]) -> str:
    return " and ".join(f"{size_text(size)} on {device}" for device, size in sizes.items())
