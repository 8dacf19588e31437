"""What a replica knows about plans and engines."""

import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from warmkiln_service.backends.base import Runner
from warmkiln_service.backends.choices import Choices
from warmkiln_service.engines import scratch
from warmkiln_service.engines.keys import Need
from warmkiln_service.memory.residency import Tenant


class State(Enum):
    FETCHING = auto()
    QUEUED = auto()
    WAITING = auto()
    BUILDING = auto()
    CHECKING = auto()
    LOADED = auto()
    FAILED = auto()
    MISSING = auto()
    CACHED = auto()


class Outcome(Enum):
    LOADED = auto()
    FETCHED = auto()
    REBOUND = auto()
    BUILT = auto()
    EAGER = auto()


class Plan:
    """A plan's files, which are removed when the last engine that uses them goes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.loaded: Any = None
        self.size = 0
        self.choices = Choices()
        self.build_seconds = 0.0
        weakref.finalize(self, scratch.remove, folder)

    def files(self) -> list[Path]:
        return sorted(self.folder.iterdir())


@dataclass(frozen=True)
class Engine:
    plan: Plan
    bound: Tenant[Runner]
    relative_error: float


@dataclass(frozen=True)
class Use:
    """How one call gets a component run."""

    need: Need
    outcome: Outcome
    engine: Tenant[Runner] | None = None
    mismatch: tuple[str, ...] = ()
    reason: str = ""  # why it is eager
    bind_seconds: float = 0
    warnings: tuple[str, ...] = ()
    plan: Plan | None = None
    loras: tuple[str, ...] = ()
    shared: tuple[tuple[str, int, int], ...] = ()  # a wider engine's key and size, and its calls

    @property
    def rewrites(self) -> Mapping[str, int]:
        return self.plan.choices.rewrites if self.plan else {}


@dataclass(frozen=True)
class Missing:
    """The engine needs a build."""

    need: Need
    mismatch: tuple[str, ...]
    warnings: tuple[str, ...] = ()


@dataclass
class Record:
    need: Need
    state: State
    since: float = field(default_factory=time.monotonic)
    mismatch: tuple[str, ...] = ()
    engine: Engine | None = None
    published: bool = True
    failure: str = ""
    failures: int = 0
    retry_at: float = 0
    on_a_miss: bool = False  # only Generate has asked for its build
    is_awaited: bool = False  # a caller has waited for its build
    fleet_remembers: bool = False  # the failure is in a cache that outlasts this replica

    def enter(self, state: State) -> None:
        self.state, self.since = state, time.monotonic()

    def use(
        self, engine: Engine, outcome: Outcome, seconds: float = 0, warnings: Sequence[str] = ()
    ) -> Use:
        mismatch = () if outcome is Outcome.LOADED else self.mismatch
        return Use(
            self.need, outcome, engine.bound, mismatch, "", seconds, tuple(warnings), engine.plan
        )

    @property
    def failed_recently(self) -> bool:
        return time.monotonic() < self.retry_at

    @property
    def error(self) -> str:
        if not self.failure:
            return ""
        wait = self.retry_at - time.monotonic()
        reset = f"`warmkiln cache remove {self.need.plan_digest[:12]}`"
        sooner = reset if self.fleet_remembers else "a restart"
        when = f"in {wait:.0f} s, or after {sooner}" if wait > 0 else "when it is next needed"
        return f"{self.failure}\nIt is tried again {when}."


@dataclass(frozen=True)
class Notice:
    """A warning for the caller."""

    text: str


EngineReport = Callable[[Record | Use | Notice], None]  # called on the event loop
