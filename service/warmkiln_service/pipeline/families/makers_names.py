"""Renames a checkpoint's tensors by the table that its family has for LoRAs."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from warmkiln_service.models.add_ons.lora.aliases import Aliases, Renamed
from warmkiln_service.models.formats.sections import FileTensor, Section

_SHARES = {"proj_mlp": 4}  # of a joined tensor's rows, where a layer has more than the others


def renamed_by(aliases: Aliases, section: Section) -> Section:
    tensors = dict[str, FileTensor]()
    for name, each in section.tensors.items():
        layer, _, ending = name.rpartition(".")
        ending = "weight" if ending == "scale" else ending  # as some makers' norms call it
        found = next(filter(None, (dict(_ours(group, layer, each)) for group in aliases)), None)
        tensors |= {f"{path}.{ending}": t for path, t in found.items()} if found else {name: each}
    return replace(section, tensors=tensors)


def _ours(group: Renamed, layer: str, tensor: FileTensor) -> Iterator[tuple[str, FileTensor]]:
    start = re.escape(group.theirs).replace(r"\*", r"(\d+)") + (r"\." if group.theirs else "")
    place = re.match(start, layer)
    if not place or not (ours := group.layers.get(layer[place.end() :])):
        return
    parent = group.ours.replace("*", "".join(place.groups()))
    rows = tensor.stored.shape[0]
    names = [ours] if isinstance(ours, str) else ours
    order = torch.arange(rows).roll(rows // 2 if group.is_swapped else 0)
    shares = [_SHARES.get(name, 1) for name in names]
    sizes = [rows * share // sum(shares) for share in shares]
    for name, own in zip(names, order.split(sizes), strict=True):
        yield f"{parent}.{name}".lstrip("."), tensor.with_rows(own)
