"""What the chooser is told, and what it answers. None holds a module, a tensor or a connection."""

from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from warmkiln_service.pipeline.shape import Profile, Shape


@dataclass(frozen=True, eq=False)
class Variant:
    """One engine that can do a component's work."""

    engine: str  # the digest of its key
    work: Hashable  # the same for engines that differ only in the shapes that they take
    backend: str
    precision: str
    shapes: Profile  # an exact engine's range is one point, and a block plan's is the widest
    sides: tuple[range, ...] = ()  # those that a profile takes, of all its inputs in turn
    takes_factors: bool = False  # of LoRAs, which are otherwise merged into its weights
    is_narrow: bool = False  # it is for when bf16 has been timed as faster
    copies_weights: bool = False


@dataclass(frozen=True)
class Loras:
    """How a request's LoRAs could run on one part of its model."""

    can_merge: bool = True
    can_be_factors: bool = True
    room_at: frozenset[str] = frozenset()  # the precisions at which a merged copy fits
    requests: int = 0  # that have named the same set before


@dataclass(frozen=True)
class Need:
    """One call that a request makes."""

    # The usual one comes first. If a backend has two, its second is for this shape alone.
    variants: tuple[Variant, ...]
    shape: Shape
    sides: tuple[int, ...] = ()  # of all its inputs in turn
    part: Hashable = None  # calls of one part share one set of weights
    loras: Loras | None = None


@dataclass(frozen=True)
class Comparison:
    """Engines that do the same work. One replica times them for the fleet."""

    field: Literal["precision", "backend"]
    variants: tuple[Variant, ...]


@dataclass(frozen=True)
class Facts:
    """What is known so far. Engines are named by their digests."""

    loaded: Sequence[Variant] = ()
    cached: Mapping[str, bool] = field(default_factory=dict)  # of those that were looked up
    winners: Mapping[Comparison, Variant | None] = field(default_factory=dict)  # None is untimed
    unbuildable: Container[str] = frozenset()
    passed_over: Mapping[str, int] = field(default_factory=dict)  # requests that went without it


@dataclass(frozen=True)
class Rules:
    may_build: bool
    exact_after_requests: int  # of one shape, or of one set of LoRAs


# A fact that costs a call to the cache: whether it has an engine, or who won a comparison.
Question = Variant | Comparison


@dataclass(frozen=True)
class Decision:
    """For one call of a request."""

    variant: Variant  # the one of its own variants that it is meant to run on
    use: Variant | None  # what runs it now. None is a miss of `variant`.
    candidates: tuple[Variant, ...]  # `variant`, and its like on other backends
    build: tuple[Variant, ...] = ()  # in the background
    time: tuple[Comparison, ...] = ()  # so too
    passed_over: Variant | None = None  # the exact engine, if one for a range serves in its place


@dataclass(frozen=True)
class Preparation:
    """For a call that is expected: the engine that its requests will keep to."""

    variant: Variant  # while a comparison is undecided, its first
    exact: Variant | None  # a faster one for this shape alone, worth loading if it is cached
    possible: tuple[Variant, ...]  # all that have not lost a comparison
    decided: tuple[Comparison, ...]
    undecided: Comparison | None  # the one to time next
