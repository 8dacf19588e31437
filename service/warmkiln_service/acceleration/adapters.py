"""PEFT's LoRA layers, read at each call: as a plan's factors, or merged into a weight."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warmkiln_service.acceleration.refusals import EagerError
from warmkiln_service.models.add_ons.lora.factors import MAX_RANK, RANK_MULTIPLE, LayerFactors

_KNOWN = "Linear", "Conv1d", "Conv2d", "Conv3d"
_REMEMBERED_GAINS = 1024


class Adapter(NamedTuple):
    name: str
    down: Tensor
    up: Tensor
    scale: float
    magnitude: Tensor | None  # a DoRA's

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.down, self.up, self.magnitude) if each is not None]


Adapters = Mapping[str, Sequence[Adapter]]  # by the layer's path


def is_lora_layer(layer: nn.Module) -> bool:
    kind = type(layer)
    return kind.__module__ == "peft.tuners.lora.layer" and kind.__name__ in _KNOWN


def unwrapped(layer: Any) -> nn.Module:
    return unwrapped(layer.base_layer) if is_lora_layer(layer) else layer


def adapters_in(layers: Mapping[str, Any], scale: float) -> Adapters:
    """Those that the layers' own `forward` would add to their weights' work."""
    found = {path: _active(layer, path, scale) for path, layer in layers.items()}
    return {path: each for path, each in found.items() if each}


def _active(layer: Any, path: str, scale: float) -> list[Adapter]:
    if layer.disable_adapters and layer.merged:
        raise EagerError("PEFT is about to unfuse a LoRA", is_quiet=True)
    if layer.disable_adapters or layer.merged:
        return []
    found = []
    for name in (each for each in layer.active_adapters if each in layer.lora_A):
        up, dropout = layer.lora_B[name], layer.lora_dropout[name]
        is_dora = name in layer.lora_magnitude_vector
        is_variant = name in layer.lora_variant and not is_dora
        if is_variant or up.bias is not None or getattr(layer.base_layer, "groups", 1) > 1:
            raise EagerError("a LoRA has a bias, or is of a kind that only PEFT can run", path)
        if dropout.training and getattr(dropout, "p", 0):
            raise EagerError("a LoRA has dropout, and is in training mode: call .eval()", path)
        magnitude = layer.lora_magnitude_vector[name].weight if is_dora else None
        gain = float(layer.scaling[name]) * scale
        found.append(Adapter(name, layer.lora_A[name].weight, up.weight, gain, magnitude))
    if len(found) > 1 and any(each.magnitude is not None for each in found):
        raise EagerError("a DoRA shares a layer with another LoRA", path)
    return found


def can_be_factors(adapters: Sequence[Adapter]) -> bool:
    is_plain = all(each.down.ndim == 2 and each.magnitude is None for each in adapters)
    return is_plain and sum(len(each.down) for each in adapters) <= MAX_RANK


def as_factors(adapters: Sequence[Adapter], weight: Tensor) -> LayerFactors:
    """With no adapter, they add nothing."""
    outputs, inputs = weight.shape
    gains = [each.scale for each in adapters for _ in range(len(each.down))]
    downs = [each.down.to(weight) for each in adapters]
    ups = [each.up.to(weight) for each in adapters]
    if padding := -len(gains) % RANK_MULTIPLE if gains else RANK_MULTIPLE:
        downs.append(weight.new_zeros(padding, inputs))
        ups.append(weight.new_zeros(outputs, padding))
    down, up = (torch.cat(downs), torch.cat(ups, 1)) if downs[1:] else (downs[0], ups[0])
    return LayerFactors(down, up, _gains((*gains, *[0.0] * padding), weight.device))


@lru_cache(_REMEMBERED_GAINS)
def _gains(values: tuple[float, ...], device: torch.device) -> Tensor:
    """A copy to a GPU would wait for it, in every layer."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def merged(weight: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    if not adapters:
        return weight
    rows = weight.flatten(1).to(torch.float32, copy=True)
    for each in adapters:
        rows.addmm_(each.up.flatten(1).to(rows), each.down.flatten(1).to(rows), alpha=each.scale)
        if each.magnitude is not None:
            rows = F.normalize(rows, dim=1) * each.magnitude.reshape(-1, 1).to(rows)
    return rows.to(weight.dtype).view(weight.shape)
