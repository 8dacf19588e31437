"""Attention's projections, where a trainer has them as one layer and we as several, or reversed."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from warmkiln_service.models.add_ons.lora.aliases import ADDED_QKV, QKV, inside, joined_targets
from warmkiln_service.models.add_ons.lora.targets import Target

Named = Mapping[str, tuple[Target, ...]]
# What diffusers' `fuse_qkv_projections` makes.
_FUSED = {"to_qkv": QKV, "to_kv": QKV[1:], "to_added_qkv": ADDED_QKV}
_WITH_MLP = "to_qkv_mlp_proj"


def sections(module: nn.Module) -> Named:
    """The rows of q, k, v and the MLP, by the path of each layer that has all four."""
    found = {}
    for path, layer in module.named_modules():
        if path.endswith(f".{_WITH_MLP}"):
            attention: Any = module.get_submodule(path.removesuffix(f".{_WITH_MLP}"))
            starts = [at * attention.inner_dim for at in range(4)]
            ends = itertools.pairwise([*starts, len(layer.get_parameter("weight"))])
            found[path] = tuple(Target(path, range(*each), into=range(*each)) for each in ends)
    return found


def fused_and_split_names(module: nn.Module, aliased: Named) -> Named:
    """`aliased` has the makers' names."""
    split = sections(module)
    return dict([*_fused(module), *_split(split), *_numbered(aliased, split)])


def _fused(module: nn.Module) -> Iterator[tuple[str, tuple[Target, ...]]]:
    layers = dict(module.named_modules())
    for path in (each.removesuffix(".to_k") for each in layers if each.endswith(".to_k")):
        for name, members in _FUSED.items():
            paths = inside(path, members)
            if all(isinstance(layers.get(each), nn.Linear) for each in paths):
                yield f"{path}.{name}", tuple(joined_targets(layers, paths))


def _split(split: Named) -> Iterator[tuple[str, tuple[Target, ...]]]:
    """By the names that FLUX.1 has for the same rows."""
    for path, four in split.items():
        attention = path.removesuffix(f".{_WITH_MLP}")
        block = attention.rpartition(".")[0]
        names = *inside(attention, QKV), f"{block}.proj_mlp"
        yield from zip(names, map(_alone, four), strict=True)
        yield f"{attention}.proj_mlp", _alone(four[3])
        yield f"{attention}.to_qkv", four[:3]
        yield f"{block}.proj_out", (Target(f"{attention}.to_out"),)


def _numbered(aliased: Named, split: Named) -> Iterator[tuple[str, tuple[Target, ...]]]:
    """OneTrainer's `qkv.1` is k. ComfyUI's `linear1_qkv` is `linear1` without the MLP."""
    for name, targets in aliased.items():
        members = split.get(targets[0].path, targets)
        if len(members) > 1:
            yield from ((f"{name}.{at}", _alone(each)) for at, each in enumerate(members))
        if len(members) == len(QKV) + 1:
            yield f"{name}_qkv", members[: len(QKV)]


def _alone(member: Target) -> tuple[Target]:
    return (replace(member, rows=None),)
