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

from warmkiln_service.models.add_ons.lora.changes import ByRows, Change, LowRank
from warmkiln_service.models.add_ons.lora.merging import Patch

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


class Term(NamedTuple):
    scale: float
    change: LowRank
    margins: tuple[int, int]  # the rows of its layer that it leaves alone, before and after

    @property
    def size(self) -> int:
        down = self.change.down
        up = self.change.up
        return down.nbytes + up.nbytes + sum(self.margins) * len(down) * up.itemsize


@dataclass(frozen=True)
class Split:
    """A request's LoRAs for one module."""

    low_rank: Mapping[str, Sequence[Term]]  # by path
    rest: tuple[Patch, ...]  # DoRA, convolutions and whole differences, which must be merged

    @property
    def size(self) -> int:
        return sum(term.size for each in self.low_rank.values() for term in each)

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
    layers = linear_layers(module)
    low_rank = defaultdict[str, list[Term]](list)
    rest = []
    ranks = defaultdict[str, int](int)
    for patch in patches:
        left = dict(patch.changes)
        for name, change in patch.changes.items():
            path = name.removesuffix(".weight")
            terms = _terms(patch.scale, change, layers[path].out_features) if path in layers else []
            ranks[path] += sum(len(each.change.down) for each in terms)
            if terms and ranks[path] <= MAX_RANK:
                low_rank[path] += terms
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


def _terms(scale: float, change: Change, rows: int) -> list[Term]:
    """Empty if any of it must be merged."""
    shares = change.shares if isinstance(change, ByRows) else {range(rows): change}
    terms = [
        Term(scale, each, (own.start, rows - own.stop))
        for own, each in shares.items()
        if isinstance(each, LowRank) and each.is_plain
    ]
    return terms if len(terms) == len(shares) else []


def _joined(terms: Sequence[Term], dtype: torch.dtype, device: torch.device) -> LayerFactors:
    def placed(tensor: Tensor) -> Tensor:
        waits_narrow = terms[0].change.down.dtype == tensor.dtype and tensor.itemsize == 2
        kind = tensor.dtype if waits_narrow and dtype == torch.float32 else dtype
        return tensor.flatten(1).to(device, kind).contiguous()

    def for_every_row(term: Term) -> Tensor:
        up = placed(term.change.up)
        return F.pad(up, (0, 0, *term.margins)) if any(term.margins) else up

    gains = [scale * each.factor for scale, each, _ in terms for _ in range(len(each.down))]
    downs = [placed(each.change.down) for each in terms]
    ups = list(map(for_every_row, terms))
    if padding := -len(gains) % RANK_MULTIPLE:
        downs.append(downs[0].new_zeros(padding, downs[0].shape[1]))
        ups.append(ups[0].new_zeros(len(ups[0]), padding))
    down, up = (torch.cat(downs), torch.cat(ups, 1)) if downs[1:] else (downs[0], ups[0])
    return LayerFactors(down, up, torch.tensor(gains + [0.0] * padding).to(device))
