"""The type that each tensor of a module has when the module runs at a precision."""

from collections.abc import Collection, Mapping
from types import MappingProxyType

import torch
from torch import Tensor, nn

from warmkiln_service.config.recipe import Precision

DTYPES: Mapping[Precision, torch.dtype] = MappingProxyType(
    {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
)


def working_dtypes(module: nn.Module, precision: Precision) -> dict[str, torch.dtype]:
    """As its library loads it. Buffers that no file holds, such as rotary tables, stay fp32."""
    kept = _kept_in_fp32(module, precision)
    saved = module.state_dict(keep_vars=True)

    def dtype(name: str, tensor: Tensor) -> torch.dtype:
        if not tensor.is_floating_point() or is_of_a_packed_layer(name):
            return tensor.dtype
        is_kept = name not in saved or any(f".{each}." in f".{name}." for each in kept)
        return torch.float32 if is_kept else DTYPES[precision]

    return {name: dtype(name, tensor) for name, tensor in named_tensors(module).items()}


def is_of_a_packed_layer(name: str) -> bool:
    return name.rpartition(".")[2].startswith("packed")


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _kept_in_fp32(module: nn.Module, precision: Precision) -> Collection[str]:
    usual = getattr(module, "_keep_in_fp32_modules", None) or ()
    if not hasattr(module, "config_class"):
        return usual
    # In transformers, that list is for fp16 alone.
    strict = getattr(module, "_keep_in_fp32_modules_strict", None) or ()
    return [*strict, *usual] if precision == "fp16" else strict
