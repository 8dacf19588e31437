"""A pipeline's own tensors as a plan's weights. A copy is made only for a layout or a merge."""

import hashlib
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from warmkiln_service.acceleration.adapters import Adapters, merged
from warmkiln_service.config.recipe import Precision
from warmkiln_service.models.weights import Names, Weights

_SAMPLED_VALUES = 1024  # of each tensor


@dataclass(frozen=True)
class _Copy:
    tensor: Tensor
    names: Names
    stamp: Hashable
    storage: weakref.ref[torch.UntypedStorage]  # when that is freed, so is this


Copies = dict[Hashable, _Copy]


class LiveWeights(Weights):
    """For one call. With `copies`, what it lays out or merges is kept there for later calls."""

    def __init__(
        self, tensors: Mapping[str, Tensor], to_merge: Adapters, copies: Copies | None = None
    ) -> None:
        self._tensors = tensors
        self._adapters = {f"{path}.weight".lstrip("."): each for path, each in to_merge.items()}
        self._copies = copies
        if copies:
            self._drop_stale(copies)

    def stored(self, name: str, precision: Precision, device: torch.device | None = None) -> Tensor:
        return merged(self._tensors[name], self._adapters.get(name, ()))

    def laid_out(
        self, names: Names, precision: Precision, layout: str, transform: Callable[..., Tensor]
    ) -> Tensor:
        copies = self._copies
        key = names, layout
        if copies and (kept := copies.get(key)):
            return kept.tensor
        made = transform(*(self.stored(name, precision) for name in names))
        own = self._tensors[names[0]]
        if copies is not None and made.data_ptr() != own.data_ptr():
            storage = weakref.ref(own.untyped_storage(), lambda _: copies.pop(key, None))
            copies[key] = _Copy(made, names, self._stamps([names])[0], storage)
        return made

    def _drop_stale(self, copies: Copies) -> None:
        entries = list(copies.items())
        stamps = self._stamps([each.names for _, each in entries])
        for (key, each), stamp in zip(entries, stamps, strict=True):
            if stamp != each.stamp:
                copies.pop(key, None)

    def _stamps(self, groups: Sequence[Names]) -> list[Hashable]:
        """They are of the values: no version counter sees a write through `weight.data`."""
        adapters = [[each for n in names for each in self._adapters.get(n, ())] for names in groups]
        sources = [
            [*(self._tensors[n] for n in names), *(t for each in own for t in each.tensors)]
            for names, own in zip(groups, adapters, strict=True)
        ]
        sums = iter(_checksums([each for group in sources for each in group]))
        return [
            (*((each.device, next(sums)) for each in group), *(each.scale for each in own))
            for group, own in zip(sources, adapters, strict=True)
        ]


def _checksums(tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    """A GPU is waited for only once. The first word is for changes that cancel in the sum."""
    words = list(map(_words_of, tensors))
    device = words[0].device
    found = [value.to(device) for each in words for value in (each.sum(), each[0].long())]
    return list(map(tuple, torch.stack(found).view(-1, 2).tolist()))


def _words_of(tensor: Tensor) -> Tensor:
    """Its bits as whole numbers, in the order that they lie in memory."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    raw = tensor.detach().permute(order).reshape(-1).view(torch.uint8)
    is_aligned = raw.numel() % 8 == raw.storage_offset() % 8 == 0
    return raw.view(torch.int64) if is_aligned else raw


def sampled_digest(tensors: Mapping[str, Tensor]) -> str:
    """It says which weights a plan was checked with. Reading them all would take seconds."""
    digest = hashlib.sha256()
    for name, each in tensors.items():
        count = each.numel()
        places = torch.arange(0, count, max(1, count // _SAMPLED_VALUES), device=each.device)
        digest.update(name.encode())
        digest.update(each.detach().take(places).view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()
