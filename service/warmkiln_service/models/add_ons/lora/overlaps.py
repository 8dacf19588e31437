"""One change for each tensor, from keys that may name its rows one by one, or name them twice."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from warmkiln_service.models.add_ons.lora.changes import ByRows, Change, LowRank, Whole
from warmkiln_service.models.add_ons.lora.pieces import twice

_ROUNDING = 0.02  # two saves of one change in bf16 are well within this of each other


@dataclass(frozen=True)
class Claim:
    key: str
    # The least wins: a split key before a fused one, and diffusers' name before another.
    precedence: tuple[int, bool]
    tensor: str
    rows: range | None  # None for all
    change: Whole


def settled(label: str, claims: Iterable[Claim]) -> tuple[dict[str, Change], list[str]]:
    """The changes by tensor, and the keys that gave way to others that are not their copies.

    Some converters save a layer in two spellings, so that every loader finds one. Such a layer is
    changed once, as diffusers changes it.
    """
    winners = defaultdict[str, dict[range | None, Claim]](dict)
    overruled = []
    for claim in sorted(claims, key=lambda each: each.precedence):
        winner = winners[claim.tensor].setdefault(claim.rows, claim)
        if winner is not claim and winner.precedence == claim.precedence:
            raise twice(label, claim.key)
        if winner is not claim and not _is_copy(claim.change, winner.change):
            overruled.append(claim.key)
    changes: dict[str, Change] = {}
    for tensor, held in winners.items():
        shares = {rows: each.change for rows, each in held.items() if rows is not None}
        changes[tensor] = ByRows(shares) if shares else held[None].change
    return changes, list(dict.fromkeys(overruled))


def _is_copy(one: Whole, other: Whole) -> bool:
    if not (isinstance(one, LowRank) and isinstance(other, LowRank)):
        return False
    if not (one.is_plain and other.is_plain):
        return False
    first = _response(one)
    second = _response(other)
    return bool((first - second).norm() <= _ROUNDING * second.norm())


def _response(change: LowRank) -> Tensor:
    """To one arbitrary input. The two ranks may differ, and a whole product would be slow."""
    down = change.down.float().flatten(1)
    up = change.up.float().flatten(1)
    return change.factor * up @ (down @ torch.arange(1.0, down.shape[1] + 1).sin())
