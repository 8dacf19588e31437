"""What a running call reports as it goes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from warmkiln_service.engines.entries import EngineEntry, EngineUse, Notice
from warmkiln_service.serving.output.encoding import EncodedImage


@dataclass(frozen=True)
class Queued:
    ahead: int


@dataclass(frozen=True)
class Step:
    step: int
    total: int
    pass_name: str


@dataclass(frozen=True)
class Preview:
    step: int
    images: list[EncodedImage]
    pass_name: str


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class Change:
    kind: str
    name: str
    outcome: Literal["unchanged", "added", "updated", "removed", "failed"]
    hash: str = ""
    error: str = ""


Event = Queued | Step | Preview | Notice | EngineEntry | EngineUse | Heartbeat | Change
Report = Callable[[Event], None]  # called on the event loop
