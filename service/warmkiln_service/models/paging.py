"""Lets torch's copy of a CPU's weights leave memory. Whatever uses one next reads it back."""

import ctypes
import mmap
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil
import torch
from torch import Tensor

_MADV_PAGEOUT = 21
_ALIGNMENT = 64


def mapped_copies(tensors: Mapping[str, Tensor], folder: Path) -> dict[str, Tensor]:
    """Of those that no file holds, such as an fp16 checkpoint's once they are widened."""
    if sys.platform != "linux":
        return {}
    files = (each for each in psutil.Process().memory_maps(False) if each.path.startswith("/"))
    spans = [range(*(int(end, 16) for end in each.addr.split("-"))) for each in files]
    loose = {
        name: each
        for name, each in tensors.items()
        if each.is_cpu and each.numel() and not any(each.data_ptr() in span for span in spans)
    }
    if not loose:
        return {}
    with tempfile.TemporaryFile(dir=folder) as file:
        offsets = {}
        for name, each in loose.items():
            offsets[name] = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            file.write(each.contiguous().numpy().data)
        file.flush()
        os.fdatasync(file)  # a page that is not on the disk yet cannot go
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def in_file(like: Tensor, offset: int) -> Tensor:
        flat = torch.frombuffer(pages, dtype=like.dtype, count=like.numel(), offset=offset)
        return flat.view(like.shape)

    return {name: in_file(each, offsets[name]) for name, each in loose.items()}


def page_out(tensors: Iterable[Tensor]) -> None:
    if sys.platform != "linux":
        return
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for each in tensors:
        if each.is_cpu:  # it is only advice, which a kernel before 5.4 does not take
            start = each.data_ptr() - each.data_ptr() % mmap.PAGESIZE
            advise(start, each.data_ptr() + each.nbytes - start, _MADV_PAGEOUT)
