"""From sizes and budgets to a placement for each component of a model. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from warmkiln.errors import FailedPreconditionError
from warmkiln.sizes import size_text
from warmkiln_service.config.memory import DISK, Mode, OffloadSettings
from warmkiln_service.memory import device_maps
from warmkiln_service.memory.blocks import Block, inside
from warmkiln_service.memory.filling import fill, fill_ram
from warmkiln_service.memory.limits import RAM, MemoryLimits
from warmkiln_service.memory.placement import Lifetime, Placement


@dataclass(frozen=True)
class Piece:
    """One module of a model."""

    names: tuple[str, ...]  # its own, and then its components'
    blocks: tuple[Block, ...]

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)


def place(
    pieces: Sequence[Piece], offloading: OffloadSettings, limits: MemoryLimits
) -> list[Placement]:
    """The first pieces get room first."""
    if offloading.device_map:
        return _mapped(pieces, offloading.device_map, limits)
    modes = [_mode_of(piece, offloading) for piece in pieces]
    kept = sum(piece.size for piece, mode in zip(pieces, modes, strict=True) if mode == "none")
    placed = []
    for piece, mode in zip(pieces, modes, strict=True):
        each = _by_mode(piece, mode, limits, kept)
        is_brief = not {*piece.names}.isdisjoint(offloading.always_offload)
        placed.append(_fitted(piece, replace(each, lifetime="brief") if is_brief else each, limits))
    all_fit = sum(piece.size for piece in pieces) <= limits.high
    leaving = (
        p for p in placed if p.lifetime == "brief" or (p.lifetime == "cached" and not all_fit)
    )
    # Those that stream are read at every step, so they get RAM first.
    waiting = [block for each in placed for block, where in each.places.items() if where == DISK]
    waiting += [block for each in leaving for block, where in each.places.items() if where != DISK]
    return _with_ram(placed, waiting, limits)


def low_memory(piece: Piece, limits: MemoryLimits) -> Placement:
    """The least memory that it can run in."""
    return _fitted(
        piece, replace(_by_mode(piece, "sequential", limits, 0), lifetime="brief"), limits
    )


def _mode_of(piece: Piece, offloading: OffloadSettings) -> Mode:
    if not {*piece.names}.isdisjoint(offloading.never_offload):
        return "none"
    if offloading.offload == "none" and not {*piece.names}.isdisjoint(offloading.always_offload):
        return "model"
    return offloading.offload


def _by_mode(piece: Piece, mode: Mode, limits: MemoryLimits, kept: int) -> Placement:
    device = limits.device
    if mode in ("none", "model"):
        lifetime: Lifetime = "kept" if mode == "none" else "brief"
        places = dict.fromkeys(piece.blocks, device)
        reason = "it is larger than the memory budget"
        return Placement(
            device=device,
            places=places,
            lifetime=lifetime,
            prefetch=False,
            room=limits.budget,
            why_not_whole=reason,
        )
    if mode == "balanced":
        room = max(0, limits.high - kept)
        places = fill(piece.blocks, device, [(device, room)])
        reason = "it does not fit under the high watermark, so some of its blocks are streamed"
        return Placement(
            device=device,
            places=places,
            lifetime="cached",
            prefetch=DISK in places.values(),
            room=room,
            why_not_whole=reason,
        )
    reason = f"offload is {mode}, which streams its layers, and an engine needs them all at once"
    return Placement(
        device=device,
        places=fill(piece.blocks, device, []),
        lifetime="cached",
        prefetch=mode == "group",
        room=0,
        why_not_whole=reason,
    )


def _fitted(piece: Piece, placement: Placement, limits: MemoryLimits) -> Placement:
    """Gives up prefetching if that is what it takes."""
    if DISK not in placement.places.values():
        return placement
    for each in (placement, replace(placement, prefetch=False)):
        if (needed := each.footprint[limits.device] + each.window) <= limits.budget:
            return each
    largest = max(placement.passing, key=lambda block: block.window)
    raise FailedPreconditionError(
        f"the memory budget of {size_text(limits.budget)} is below the {size_text(needed)} that it "
        f"takes to run {inside(piece.names[0], largest.paths[0])}, the largest layer or block: "
        "raise memory_budget"
    )


def _mapped(
    pieces: Sequence[Piece], asked: str | Mapping[str, str], limits: MemoryLimits
) -> list[Placement]:
    parts = {block: piece.names[0] for piece in pieces for block in piece.blocks}
    if isinstance(asked, str):
        places = device_maps.by_strategy(list(parts), asked, limits)
    else:
        places = device_maps.as_written(parts, asked, limits)
    # On a GPU, a block in RAM streams as one on disk does.
    in_ram = [b for b, where in places.items() if where == RAM != limits.device]
    places |= {block: DISK if block.movable else limits.device for block in in_ram}
    placed = []
    for piece in pieces:
        own = {block: places[block] for block in piece.blocks}
        room = limits.budget if {*own.values()} == {limits.device} else 0
        reason = f"device_map puts some of it outside {limits.device}"
        each = Placement(
            device=limits.device,
            places=own,
            lifetime="kept",
            prefetch=DISK in own.values(),
            room=room,
            why_not_whole=reason,
        )
        placed.append(_fitted(piece, each, limits))
    used = sum((each.footprint for each in placed), Counter[str]())
    used[limits.device] += max(each.window for each in placed)
    used[RAM] += sum(block.as_stored for block in in_ram)
    for device, size in used.items():
        if size > limits.budgets[device]:
            raise FailedPreconditionError(
                f"device_map needs {size_text(size)} on {device}, whose budget is "
                f"{size_text(limits.budgets[device])}: raise that, or move some of it elsewhere"
            )
    streamed = [block for block, where in places.items() if where == DISK]
    return _with_ram(placed, streamed if isinstance(asked, str) else in_ram, limits)


def _with_ram(
    placed: list[Placement], waiting: Sequence[Block], limits: MemoryLimits
) -> list[Placement]:
    if limits.device == RAM:
        return placed
    in_ram = fill_ram(waiting, limits.budgets[RAM])
    return [replace(each, in_ram=in_ram.intersection(each.places)) for each in placed]
