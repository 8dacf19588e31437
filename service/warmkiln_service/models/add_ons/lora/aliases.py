"""What a model's makers and trainers call its layers, where diffusers has other names."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from warmkiln_service.models.add_ons.lora.targets import Target

QKV = "to_q", "to_k", "to_v"
ADDED_QKV = "add_q_proj", "add_k_proj", "add_v_proj"


@dataclass(frozen=True)
class Renamed:
    """Layers under one path. Both paths may hold a `*`, for a block's number."""

    theirs: str
    ours: str
    # Their name for ours, or for several of ours whose rows they have joined.
    layers: Mapping[str, str | Sequence[str]]
    is_swapped: bool = False  # they have its two halves in the other order
    where: str = ""  # if it is set, only our modules that have this flag on are meant


Aliases = Sequence[Renamed]


def inside(path: str, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"{path}.{name}" for name in names)


def aliased_layers(module: nn.Module, aliases: Aliases) -> dict[str, tuple[Target, ...]]:
    present = dict(module.named_modules())
    named = dict[str, tuple[Target, ...]]()
    for group in aliases:
        pattern = re.escape(group.ours).replace(r"\*", r"(\d+)")
        for place in filter(None, (re.fullmatch(pattern, path) for path in present)):
            if group.where and not getattr(present[place[0]], group.where):
                continue
            start = group.theirs.replace("*", "".join(place.groups()))
            for theirs, ours in group.layers.items():
                joined = inside(place[0], [ours] if isinstance(ours, str) else ours)
                if (paths := [each.lstrip(".") for each in joined])[0] in present:
                    targets = joined_targets(present, paths, group.is_swapped)
                    named[f"{start}.{theirs}".lstrip(".")] = tuple(targets)
    # Some makers' norms call their weight a scale.
    return named | {f"{name}.scale": each for name, each in named.items() if name.endswith("norm")}


def joined_targets(
    layers: Mapping[str, nn.Module], paths: Sequence[str], swapped: bool = False
) -> Iterator[Target]:
    rows = (len(layers[each].get_parameter("weight")) for each in paths)
    ends = itertools.pairwise(itertools.accumulate(rows, initial=0))
    for path, (start, end) in zip(paths, ends, strict=True):
        yield Target(path, range(start, end) if len(paths) > 1 else None, swapped)
