"""Files in ComfyUI's quantised formats. comfy-kitchen quantises them, and says what they mean."""

import json
import re
from typing import NamedTuple

import torch
from safetensors.torch import save_file


class Form(NamedTuple):
    layout: str  # comfy-kitchen's class
    descriptor: dict
    options: dict  # for its `quantize`
    multiple: int = 1  # of a weight's columns
    rows: int = 1  # and of its rows, so that it is not padded


def _int8_convrot(group):
    settings = {"convrot": True, "convrot_groupsize": group}
    descriptor = {"format": "int8_tensorwise", **settings}
    return Form("TensorWiseINT8Layout", descriptor, {"per_channel": True, **settings}, group)


def _grouped(name, **options):
    settings = {"group_size": 16, "convrot_groupsize": 256}
    return Form("AsymW4A8Int8Layout", {"format": name, **settings}, settings | options, 256)


_INT8, _W4A4 = {"format": "int8_tensorwise"}, {"format": "convrot_w4a4", "convrot_groupsize": 256}
FORMS = {
    "comfy-fp8": Form("TensorCoreFP8Layout", {"format": "float8_e4m3fn"}, {"scale": "recalculate"}),
    "int8": Form("TensorWiseINT8Layout", _INT8, {}),
    "int8-by-row": Form("TensorWiseINT8Layout", _INT8, {"per_channel": True}),
    "int8-convrot": _int8_convrot(256),
    "int8-convrot-16": _int8_convrot(16),
    "nvfp4": Form("TensorCoreNVFP4Layout", {"format": "nvfp4"}, {}, 16, 16),
    "mxfp8": Form("TensorCoreMXFP8Layout", {"format": "mxfp8"}, {}, 32, 32),
    "w4a4": Form("TensorCoreConvRotW4A4Layout", _W4A4, {}, 256),
    "w4a8": _grouped("asym_w4a8_int8"),
    "w4a8-uniform": _grouped("asym_w4a8_int8", codebook=False),
    "w6a8": _grouped("w6a8_int8", bits=6, codebook=False),
}


def as_tensor(descriptor):
    return torch.tensor(list(json.dumps(descriptor).encode()), dtype=torch.uint8)


def quantised(tensors, form, only="", **settings):
    """The tensors as they are stored, and as they are meant.

    Each matrix that the form fits is quantised, if its name has the pattern `only`. `settings` go
    into the descriptors. A narrow model needs "int8-convrot-16", as the usual groups are of 256.
    """
    from comfy_kitchen import tensor as layouts

    own = FORMS[form]
    layout, stored, meant = getattr(layouts, own.layout), {}, dict(tensors)
    for name, each in tensors.items():
        fits = each.ndim == 2 and not (each.shape[0] % own.rows or each.shape[1] % own.multiple)
        if not (fits and name.endswith(".weight") and re.search(only, name)):
            stored[name] = each
            continue
        values, scales = layout.quantize(each.detach().float().contiguous(), **own.options)
        stored |= {name + n: t for n, t in layout.state_dict_tensors(values, scales).items()}
        stored[name.removesuffix("weight") + "comfy_quant"] = as_tensor(own.descriptor | settings)
        meant[name] = layout.dequantize(values, scales)
    return {name: each.detach().contiguous().clone() for name, each in stored.items()}, meant


def write(tensors, form, path, metadata=None, only="", **settings):
    """Gives the tensors that the file means."""
    stored, meant = quantised(tensors, form, only, **settings)
    save_file(stored, path, metadata)
    return meant
