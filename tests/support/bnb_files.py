"""Files in bitsandbytes' NF4 and FP4.

The library is not among the tests' needs: wherever it is installed diffusers imports it, and it
then asks the hub for a kernel. So "nf4" is written here, and the other forms skip without it.
"""

import pytest
import torch
from safetensors.torch import save_file
from scipy.stats import norm

from tests.support.comfy_files import as_tensor

_BY_THE_LIBRARY = {
    "bnb-nf4": {"quant_type": "nf4"},
    "bnb-nf4-double": {"quant_type": "nf4", "compress_statistics": True},
    "bnb-fp4": {"quant_type": "fp4", "blocksize": 128},
    "bnb-nf4-in-bf16": {"quant_type": "nf4", "quant_storage": torch.bfloat16},
}
FORMS = "nf4", "nf4-double", *_BY_THE_LIBRARY
_BLOCK, _NESTED_BLOCK = 64, 256


def quantised(tensors, form):
    """The tensors as they are stored, and as they are meant."""
    stored, meant = dict(tensors), dict(tensors)
    for name, each in tensors.items():
        if each.ndim == 2 and name.endswith(".weight") and each.numel() % _BLOCK == 0:
            make = _by_the_library if form in _BY_THE_LIBRARY else _by_definition
            stored[name], state, meant[name] = make(each.detach().float().contiguous(), form)
            stored |= {f"{name}.{ending}": tensor for ending, tensor in state.items()}
    return {name: each.detach().contiguous().clone() for name, each in stored.items()}, meant


def write(tensors, form, path):
    stored, meant = quantised(tensors, form)
    save_file(stored, path)
    return meant


def _by_the_library(weight, form):
    functional = pytest.importorskip("bitsandbytes").functional
    values, state = functional.quantize_4bit(weight, **_BY_THE_LIBRARY[form])
    return values, state.as_dict(packed=True), functional.dequantize_4bit(values, state)


def _nf4_levels():
    """QLoRA's quantiles of the normal distribution: seven below zero, and eight above."""
    below, above = (norm.ppf(torch.linspace(0.9677083, 0.5, n)[:-1]) for n in (8, 9))
    levels = torch.tensor(sorted([*-below, 0, *above]), dtype=torch.float32)
    return levels / levels.max()


def _nearest(blocks, levels):
    """Each value's code, and each block's scale."""
    scales = blocks.abs().amax(1).clamp(min=1e-12)
    return torch.bucketize(blocks / scales[:, None], (levels[1:] + levels[:-1]) / 2), scales


def _by_definition(weight, form):
    levels = _nf4_levels()
    codes, scales = _nearest(weight.view(-1, _BLOCK), levels)
    state = {"absmax": scales, "quant_map": levels}
    settings = {"quant_type": "nf4", "blocksize": _BLOCK, "dtype": "float32", "shape": weight.shape}
    if form == "nf4-double":
        count, offset, table = len(scales), scales.mean().item(), torch.linspace(-1, 1, 256) ** 3
        padded = torch.cat([scales - offset, torch.zeros(-count % _NESTED_BLOCK)])
        inner, outer = _nearest(padded.view(-1, _NESTED_BLOCK), table)
        scales = (table[inner] * outer[:, None]).flatten()[:count] + offset
        state["absmax"] = inner.flatten()[:count].byte()
        state |= {"nested_absmax": outer, "nested_quant_map": table}
        settings |= {"nested_blocksize": _NESTED_BLOCK, "nested_dtype": "float32"}
        settings["nested_offset"] = offset
    state["quant_state.bitsandbytes__nf4"] = as_tensor(settings)
    values = (codes[:, ::2] << 4 | codes[:, 1::2]).byte().view(-1, 1)
    return values, state, (levels[codes] * scales[:, None]).view(weight.shape)
