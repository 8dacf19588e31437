"""LoRAs with no merged copy: a linear layer adds two thin products to its result."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warmkiln_service.models.lora.changes import LowRank
from warmkiln_service.models.lora.merging import Patch

RANK_MULTIPLE, MAX_RANK = 16, 1024  # of all a layer's LoRAs together


class LayerFactors(NamedTuple):
    down: Tensor
    up: Tensor
    gains: Tensor  # for each rank, in fp32. So a new scale copies neither of the others.

    @staticmethod
    def blank(layer: nn.Linear, rank: int, device: torch.device | str) -> "LayerFactors":
        zeros = partial(torch.zeros, dtype=layer.weight.dtype, device=device)
        gains = torch.zeros(rank, device=device)
        return LayerFactors(zeros(rank, layer.in_features), zeros(layer.out_features, rank), gains)

    def at(self, dtype: torch.dtype) -> "LayerFactors":
        return LayerFactors(self.down.to(dtype), self.up.to(dtype), self.gains)


Factors = Mapping[str, LayerFactors]  # by the layer's path


@dataclass(frozen=True)
class Split:
    """A request's LoRAs for one module."""

    low_rank: Mapping[str, Sequence[tuple[float, LowRank]]]  # by path, with their scales
    rest: tuple[Patch, ...]  # DoRA, convolutions and whole differences, which must be merged

    @property
    def size(self) -> int:
        changes = (change for each in self.low_rank.values() for _, change in each)
        return sum(change.down.nbytes + change.up.nbytes for change in changes)

    def factors(self, dtype: torch.dtype, device: torch.device) -> Factors:
        """On a CPU, one LoRA of a usual rank stays in its file."""
        return {path: _joined(each, dtype, device) for path, each in self.low_rank.items()}


def linear_layers(module: nn.Module) -> dict[str, nn.Linear]:
    """nn.MultiheadAttention has a subclass, which it never calls."""
    never_called = nn.modules.linear.NonDynamicallyQuantizableLinear
    return {
        path: each
        for path, each in module.named_modules()
        if isinstance(each, nn.Linear) and not isinstance(each, never_called)
    }


def split(patches: Sequence[Patch], module: nn.Module) -> Split:
    layers, low_rank, rest = linear_layers(module), defaultdict(list), []
    ranks = defaultdict[str, int](int)
    for patch in patches:
        left = dict(patch.changes)
        for name, change in patch.changes.items():
            if (path := name.removesuffix(".weight")) in layers and isinstance(change, LowRank):
                ranks[path] += len(change.down)
                if change.lengths is None and change.mid is None and ranks[path] <= MAX_RANK:
                    low_rank[path].append((patch.scale, change))
                    del left[name]
        rest += [replace(patch, digest=f"{patch.digest} rest", changes=left)] if left else []
    return Split(dict(low_rank), tuple(rest))


@contextmanager
def adding(module: nn.Module, factors: Factors) -> Iterator[None]:
    """Meanwhile, these layers add their factors. Only one call may be using the module."""
    with ExitStack() as hooks:
        for path, each in factors.items():
            layer = module.get_submodule(path)
            hooks.enter_context(layer.register_forward_hook(partial(_added, each)))
        yield


def _added(factors: LayerFactors, layer: nn.Module, given: tuple[Tensor], result: Tensor) -> Tensor:
    down, up, gains = factors.at(result.dtype)
    return result + F.linear((F.linear(given[0], down) * gains).to(up.dtype), up)


def _joined(
    changes: Sequence[tuple[float, LowRank]], dtype: torch.dtype, device: torch.device
) -> LayerFactors:
    def placed(tensor: Tensor) -> Tensor:
        waits_narrow = changes[0][1].down.dtype == tensor.dtype and tensor.itemsize == 2
        kind = tensor.dtype if waits_narrow and dtype == torch.float32 else dtype
        return tensor.flatten(1).to(device, kind).contiguous()

    gains = [scale * each.factor for scale, each in changes for _ in range(len(each.down))]
    downs, ups = ([placed(getattr(each, side)) for _, each in changes] for side in ("down", "up"))
    if padding := -len(gains) % RANK_MULTIPLE:
        downs.append(downs[0].new_zeros(padding, downs[0].shape[1]))
        ups.append(ups[0].new_zeros(len(ups[0]), padding))
    down, up = (torch.cat(downs), torch.cat(ups, 1)) if downs[1:] else (downs[0], ups[0])
    return LayerFactors(down, up, torch.tensor(gains + [0.0] * padding).to(device))
