"""Layer-wise casting: the tensors that diffusers would cast are kept narrow."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType

import torch
from diffusers.hooks.layerwise_casting import DEFAULT_SKIP_MODULES_PATTERN
from torch import Tensor, nn

from warmkiln_service.config.memory import Storage
from warmkiln_service.models.mapped import Stored, offload
from warmkiln_service.models.weights import Weights

_TYPES: Mapping[Storage, torch.dtype] = MappingProxyType(
    {
        "fp8": torch.float8_e4m3fn,
        "fp8_e5m2": torch.float8_e5m2,
        "bf16": torch.bfloat16,
        "fp16": torch.float16,
    }
)
_CAST = nn.Linear, nn.Embedding, nn.modules.conv._ConvNd
_OWN_PATTERNS = "_keep_in_fp32_modules", "_skip_layerwise_casting_patterns"


def as_if_narrowed(weights: Weights, storage: Storage) -> Weights:
    """For sizes alone."""
    names = narrow_names(weights)
    narrow = {name: Stored(weights.sources[name].shape, _TYPES[storage], Tensor) for name in names}
    return Weights(weights.meta_module, {**weights.sources, **narrow}, weights.device)


def narrowed(weights: Weights, storage: Storage, offload_dir: Path) -> Weights:
    names = narrow_names(weights)
    dtype = _TYPES[storage]

    def rounded() -> Iterator[tuple[str, Tensor]]:
        for name, source in weights.sources.items():
            if name in names and source.dtype != dtype:
                yield name, source.read().to(dtype)

    sources = {**weights.sources, **offload(rounded(), offload_dir)}
    return Weights(weights.meta_module, sources, weights.device)


def narrow_names(weights: Weights) -> set[str]:
    """What its file has quantised is narrow already."""
    module = weights.meta_module
    own = (each for name in _OWN_PATTERNS for each in getattr(module, name, None) or ())
    skipped = re.compile("|".join([*DEFAULT_SKIP_MODULES_PATTERN, *own]))

    def walk(path: str, layer: nn.Module) -> Iterator[str]:
        if skipped.search(path):
            return
        if isinstance(layer, _CAST):
            yield from (name for name, _ in layer.named_parameters(path))
            return
        for name, child in layer.named_children():
            yield from walk(f"{path}.{name}".lstrip("."), child)

    held = weights.sources
    return {name for name in walk("", module) if name in held and not held[name].packed}
