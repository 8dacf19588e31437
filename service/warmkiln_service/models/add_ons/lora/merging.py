"""LoRAs merged into a copy of the weights that they touch."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from warmkiln_service.models.add_ons.lora.changes import Change
from warmkiln_service.models.mapped import Stored
from warmkiln_service.models.module_copies import copied
from warmkiln_service.models.quantized.packed_layers import FP8_SCALES, VALUES
from warmkiln_service.models.quantized.rounded_layers import rounded_to_fp8, rounded_to_int8
from warmkiln_service.models.weights import ChangedWeights, Weights


@dataclass(frozen=True)
class Patch:
    """What one LoRA does to one part. Two are equal if their contents and scales are."""

    digest: str
    scale: float
    name: str = field(compare=False)
    changes: Mapping[str, Change] = field(compare=False)


def unmergeable(base: Weights, patches: Sequence[Patch]) -> set[str]:
    """The layers that their file has packed. Packed again, they would lose a small change."""
    paths = {name.removesuffix(".weight") for patch in patches for name in patch.changes}
    return paths & base.packings.keys() - base.unrounded.keys()


def merge(base: Weights, patches: Sequence[Patch]) -> ChangedWeights:
    """Each tensor is merged when it is asked for, and an unmergeable one whenever it is widened."""
    scaled = defaultdict(list)
    for patch in patches:
        for name, change in patch.changes.items():
            scaled[name].append((patch.scale, change))
    changes = {name: partial(_merged, changes=each) for name, each in scaled.items()}
    paths = unmergeable(base, patches)
    meta_module = copied(base.meta_module) if paths else base.meta_module
    for path in paths:
        vars(meta_module.get_submodule(path))["change"] = changes.pop(f"{path}.weight")
    replaced: dict[str, Stored] = {}
    for path, source in base.unrounded.items():
        if merging := changes.pop(f"{path}.weight", None):
            wide = Stored(source.shape, torch.float32, partial(_read, source, merging))
            scales = base.packings[path].scales
            held = rounded_to_fp8(wide) if scales == FP8_SCALES else rounded_to_int8(wide)
            assert held.scales
            replaced |= {f"{path}.{VALUES}": held.values, f"{path}.{scales}": held.scales}
    return ChangedWeights(base, changes, meta_module, replaced)


def _read(source: Stored, merging: Callable[[Tensor], Tensor]) -> Tensor:
    return merging(source.read().float())


def _merged(weight: Tensor, changes: Sequence[tuple[float, Change]]) -> Tensor:
    """Each change is worked out from the base weight, so their order does not matter.

    The sum is in fp32, and is rounded once.
    """
    result = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    for scale, change in changes:
        change.add_to(result, weight, scale)
    return result.to(weight.dtype)
