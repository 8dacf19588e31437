"""A device for each block of a model, by a strategy or as the operator wrote it. Pure."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from warmkiln.errors import FailedPreconditionError, quoted, suggestion
from warmkiln_service.config.memory import DISK
from warmkiln_service.memory.blocks import Block, inside
from warmkiln_service.memory.filling import fill
from warmkiln_service.memory.limits import MemoryLimits


def by_strategy(blocks: Sequence[Block], strategy: str, limits: MemoryLimits) -> dict[Block, str]:
    """The computing device is filled only to its high watermark, as calls need the rest."""
    rooms = {name: limits.budgets[name] for name in limits.gpus} | {limits.device: limits.high}
    sharing = [] if strategy == "sequential" else list(rooms)
    if strategy == "balanced_low_0":
        sharing.remove(limits.device)
    sizes = [block.size for block in blocks]
    share = sum(sizes) // max(1, len(sharing)) + max(sizes)
    shares = [(name, min(share, rooms[name])) for name in sharing]
    in_full = [(name, rooms[name]) for name in dict.fromkeys([*sharing, *rooms])]
    return fill(blocks, limits.device, shares + in_full)


def as_written(
    parts: Mapping[Block, str], asked: Mapping[str, str], limits: MemoryLimits
) -> dict[Block, str]:
    """`parts` has each block's part. The longest name that covers a module counts."""
    paths = {block: [inside(part, path) for path in block.paths] for block, part in parts.items()}
    _check_entries(asked, {path for several in paths.values() for path in several}, limits)
    places = {}
    for block, several in paths.items():
        named = {next((asked[n] for n in _outwards(path) if n in asked), "") for path in several}
        if len(named - {""}) > 1:
            raise _bad_map(
                f"parts {' and '.join(several)}, whose weights are tied: give one device"
            )
        place = max(named)
        if not place and not block.is_anchored:
            raise _bad_map(f"leaves out {several[0]}: give it, or a module that holds it, a device")
        cannot_go = block.is_anchored or (place == DISK and not block.movable)
        places[block] = limits.device if cannot_go else place
    return places


def _check_entries(asked: Mapping[str, str], paths: Collection[str], limits: MemoryLimits) -> None:
    known = {outer for path in paths for outer in _outwards(path)}
    for name, device in asked.items():
        if name not in known:
            parent = next(each for each in _outwards(name) if each in known)
            inner = sorted(each for each in known if each and each.rpartition(".")[0] == parent)
            advice = suggestion(name, inner) if inner else f"{parent} cannot be split"
            raise _bad_map(f"has {quoted(name, 200)}, which is no module to place; {advice}")
        if device != DISK and device not in limits.budgets:
            devices = ", ".join([*limits.budgets, DISK])
            raise _bad_map(f"has {device}, which this server does not use: choose from {devices}")


def _outwards(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def _bad_map(problem: str) -> FailedPreconditionError:
    return FailedPreconditionError(f"device_map {problem}", field="device_map")
