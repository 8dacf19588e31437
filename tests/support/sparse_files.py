"""Safetensors files of any size that take no room, as they hold only their headers."""

import json
import re
import struct

import torch

from tests.support.comfy_files import FORMS, as_tensor

_TYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.int64: "I64",
}
_IN_A_BLOCK = re.compile(r"(blocks|layers)\.\d+\..*\.weight$")


def write(tensors, path):
    """Meta tensors are holes."""
    header, end = {}, 0
    for name, each in sorted(tensors.items(), key=lambda pair: -pair[1].itemsize):
        start, end = end, end + each.nbytes
        header[name] = {"dtype": _TYPES[each.dtype], "shape": each.shape}
        header[name]["data_offsets"] = start, end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        begin = file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(begin + end)
        for name, each in tensors.items():
            if not each.is_meta:
                file.seek(begin + header[name]["data_offsets"][0])
                file.write(each.numpy().tobytes())


def in_format(tensors, file_name):
    """The sizes and types that meta tensors have in a download of that name."""
    stored = {}
    for name, each in tensors.items():
        is_wide = each.is_meta and each.is_floating_point()
        stored[name] = each.bfloat16() if is_wide else each
        if each.ndim != 2 or each.shape[1] % 256 or not _IN_A_BLOCK.search(name):
            continue
        layer = name.removesuffix("weight")
        if "int8_convrot" in file_name:
            stored[name], stored[f"{name}_scale"] = each.to(torch.int8), each[:, :1].float()
            stored[f"{layer}comfy_quant"] = as_tensor(FORMS["int8-convrot"].descriptor)
        elif "fp8" in file_name:
            stored[name] = each.to(torch.float8_e4m3fn)
            if "e4m3fn" not in file_name:
                stored[f"{name}_scale"] = each[0, 0].float()
    return stored
