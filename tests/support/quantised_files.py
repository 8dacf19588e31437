"""Quantised files, with what their tensors mean by the formats' own definitions."""

import gguf
import numpy as np
import torch
from diffusers.loaders.single_file_utils import convert_flux2_transformer_checkpoint_to_diffusers
from safetensors.torch import save_file

from tests.support import bnb_files, comfy_files
from tests.support.makers_names import as_its_makers_save_it
from tests.support.zoo import seeded

FP8_FORMATS = "fp8", "fp8-e5m2", "scaled", "scaled-by-row"
GGUF_FORMATS = "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"
GGUF_FORMATS += "Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS"
ALL_FORMATS = *FP8_FORMATS, *GGUF_FORMATS, *comfy_files.FORMS, *bnb_files.FORMS
# The gguf package cannot make these, so their bytes are noise. Here is where their scales are, and
# the values that give weights of about one in size.
_K_SCALES = {
    "Q4_K": (0, [1 / 200, 1 / 27]),
    "Q5_K": (0, [1 / 400, 1 / 26]),
    "Q6_K": (208, [1 / 1400]),
    "Q2_K": (80, [1 / 14, 1 / 9]),
    "Q3_K": (108, [1 / 43]),
    "IQ4_NL": (0, [1 / 68]),
    "IQ4_XS": (0, [1 / 1250]),
}


def in_gguf(tensor, kind):
    """Its bytes, as an array."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    if kind not in _K_SCALES:
        return gguf.quantize(tensor.numpy(), gguf.GGMLQuantizationType[kind])
    blocks = torch.randint(256, (tensor.numel() // values, size), dtype=torch.uint8)
    at, scales = _K_SCALES[kind]
    blocks[:, at : at + 2 * len(scales)] = (
        (torch.tensor(scales) * tensor.std()).half().view(torch.uint8)
    )
    return blocks.view(len(tensor), -1).numpy()


def write(tensors, form, path, architecture="flux", name_for=lambda name: name):
    """Gives the tensors that the file means."""
    if form in FP8_FORMATS:
        return _write_fp8(tensors, form, path)
    if form in comfy_files.FORMS:
        return comfy_files.write(tensors, form, path)
    if form in bnb_files.FORMS:
        return bnb_files.write(tensors, form, path)
    writer, meant, kind = gguf.GGUFWriter(path, architecture), {}, gguf.GGMLQuantizationType[form]
    for name, each in tensors.items():
        if each.ndim == 2 and each.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
            data, own = in_gguf(each, form), kind
        else:
            own = gguf.GGMLQuantizationType["BF16" if each.ndim > 1 else "F32"]
            data = gguf.quantize(each.numpy(), own)
        writer.add_tensor(name_for(name), data, raw_dtype=own)
        meant[name] = torch.from_numpy(np.array(gguf.dequantize(data, own)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return meant


def write_denoiser(zoo, name, form, file):
    """For a klein: its settings, and its weights by diffusers' names."""
    with seeded():
        tensors = as_its_makers_save_it("klein", zoo.pipeline(name).transformer.state_dict())
        meant = write(tensors, form, file)
    model = {"source": str(file), "config": str(zoo.home / name)}
    return {"models": {name: model}}, convert_flux2_transformer_checkpoint_to_diffusers(meant)


def _write_fp8(tensors, form, path):
    stored, meant = {name: each.clone() for name, each in tensors.items()}, dict(tensors)
    dtype = torch.float8_e5m2 if form == "fp8-e5m2" else torch.float8_e4m3fn
    for name, each in ((n, t) for n, t in tensors.items() if t.ndim == 2 and n.endswith("weight")):
        largest = each.abs().amax(1, keepdim=True) if form == "scaled-by-row" else each.abs().max()
        scale = largest / 448 if form.startswith("scaled") else 1
        stored[name] = (each / scale).to(dtype)
        meant[name] = stored[name].float() * scale
        if form.startswith("scaled"):
            ending = "weight_scale" if form == "scaled-by-row" else "scale_weight"
            stored[name.removesuffix("weight") + ending] = scale
    save_file(stored, path)
    return meant
