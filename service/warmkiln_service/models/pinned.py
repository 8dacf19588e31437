"""Pinned copies of weights, which a GPU reads while the host goes on."""

import mmap
import weakref

import torch
from torch import Tensor

_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


def pinned_copy(tensor: Tensor, device: torch.device) -> Tensor:
    """torch's own pinned memory is rounded up to a power of two, and is never given back."""
    if device.type != "cuda" or not tensor.nbytes:
        return tensor.pin_memory()
    pages = mmap.mmap(-1, tensor.nbytes, mmap.MAP_PRIVATE)
    window = memoryview(pages)
    copy = torch.frombuffer(window, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
    address = copy.data_ptr()
    size = tensor.nbytes
    with torch.cuda.device(device):  # or else the first GPU would get a context too
        if status := int(torch.cuda.cudart().cudaHostRegister(address, size, _FOR_EVERY_GPU)):
            raise MemoryError(f"weights could not be pinned: {torch.cuda.CudaError(status)}")
    weakref.finalize(window, _unpin, address, device, pages).atexit = False
    return copy


def _unpin(address: int, device: torch.device, pages: mmap.mmap) -> None:
    """It is given `pages` so that they stay until this is done."""
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)
