"""What a replica knows about plans and engines."""

import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, Generic

from warmkiln.errors import BuildFailedError
from warmkiln.manifests import Key
from warmkiln_service.backends.choices import Choices
from warmkiln_service.engines.keys.keyed import SpecT
from warmkiln_service.memory.bound_engine import BoundEngine
from warmkiln_service.memory.residency import Allocation
from warmkiln_service.system import scratch


class EngineState(Enum):
    FETCHING = auto()
    QUEUED = auto()
    WAITING = auto()
    BUILDING = auto()
    CHECKING = auto()
    LOADED = auto()
    FAILED = auto()
    MISSING = auto()
    CACHED = auto()


class EngineOutcome(Enum):
    LOADED = auto()
    FETCHED = auto()
    REBOUND = auto()
    BUILT = auto()
    EAGER = auto()


class LocalBuildError(BuildFailedError):
    """The fault may be this machine's, so other replicas should still try."""


class Plan:
    """A plan's files, which are removed when the last engine that uses them goes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.loaded: Any = None
        self.size = 0
        self.choices = Choices()
        self.build_seconds = 0.0
        weakref.finalize(self, scratch.remove, folder)

    def hold(self, loaded: object) -> None:
        """What its backend has made of its files."""
        self.loaded = loaded
        self.choices = Choices.read(self.folder)
        self.size = sum(file.stat().st_size for file in self.files())

    def files(self) -> list[Path]:
        return sorted(self.folder.iterdir())


@dataclass(frozen=True)
class Engine:
    plan: Plan
    bound: Allocation[BoundEngine] | None  # None in a script, which binds at each call
    relative_error: float
    bind_seconds: float
    first_sizes: Key  # if it serves any size: the one for which it was built or checked


@dataclass(frozen=True)
class EngineUse(Generic[SpecT]):
    """What runs one component for one call, and where it came from."""

    spec: SpecT
    outcome: EngineOutcome
    engine: Allocation[BoundEngine] | None = None
    mismatch: tuple[str, ...] = ()
    reason: str = ""  # why it is eager
    bind_seconds: float = 0
    warnings: tuple[str, ...] = ()
    plan: Plan | None = None
    loras: tuple[str, ...] = ()
    adds_factors: bool = False  # in eager
    shared: tuple[tuple[str, int, int], ...] = ()  # a batch engine's key and size, and its calls

    @property
    def rewrites(self) -> Mapping[str, int]:
        return self.plan.choices.rewrites if self.plan else self.spec.eager_rewrites

    @property
    def lora_method(self) -> str:
        has_factors = self.spec.takes_factors if self.plan else self.adds_factors
        return "" if not self.loras else "factors" if has_factors else "merged"


@dataclass(frozen=True)
class EngineMiss(Generic[SpecT]):
    """The engine needs a build."""

    spec: SpecT
    mismatch: tuple[str, ...]
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class EngineEntry(Generic[SpecT]):
    """What the registry knew of one engine at one moment."""

    spec: SpecT
    state: EngineState
    since: float = field(default_factory=time.monotonic)
    mismatch: tuple[str, ...] = ()
    engine: Engine | None = None
    published: bool = True
    failure: str = ""
    failures: int = 0
    retry_at: float = 0
    fleet_remembers: bool = False  # the failure is in a cache that outlasts this replica

    @property
    def failed_recently(self) -> bool:
        return time.monotonic() < self.retry_at

    @property
    def error(self) -> str:
        if not self.failure:
            return ""
        wait = self.retry_at - time.monotonic()
        reset = f"`warmkiln cache remove {self.spec.plan_digest[:12]}`"
        sooner = reset if self.fleet_remembers else "a restart"
        when = f"in {wait:.0f} s, or after {sooner}" if wait > 0 else "when it is next needed"
        return f"{self.failure}\nIt is tried again {when}."


@dataclass(frozen=True)
class Notice:
    """A warning for the caller."""

    text: str


EngineReport = Callable[[EngineEntry | EngineUse | Notice], None]  # called on the event loop
