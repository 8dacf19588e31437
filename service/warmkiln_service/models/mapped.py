"""Tensors that rest in files. One takes memory only while something holds it."""

import fcntl
import math
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmkiln.errors import ResourceExhaustedError
from warmkiln_hosting.files import DISK_FULL

FILE_TYPES: Mapping[str, torch.dtype] = MappingProxyType(
    {
        "F64": torch.float64,
        "F32": torch.float32,
        "F16": torch.float16,
        "BF16": torch.bfloat16,
        "F8_E4M3": torch.float8_e4m3fn,
        "F8_E5M2": torch.float8_e5m2,
        "F8_E8M0": torch.float8_e8m0fnu,
        "I64": torch.int64,
        "I32": torch.int32,
        "I16": torch.int16,
        "I8": torch.int8,
        "U8": torch.uint8,
        "BOOL": torch.bool,
    }
)
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # or a file larger than RAM is refused
_NEIGHBOURHOOD = 2 << 20  # touching a page can map this much around it
_SMALLEST_MAPPED = 64 << 10
_ALIGNMENT = 64


class MappedFile:
    """Nothing writes to the mapping, so any page can be dropped, and is read again if needed."""

    def __init__(self, file: IO[bytes]) -> None:
        with suppress(OSError):  # it lasts as long as the mapping, and tells `prune` of that
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        self._pages = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _NO_RESERVE)

    def stored(self, start: int, shape: Iterable[int], dtype: torch.dtype) -> "Stored":
        size = torch.Size(list(shape))
        return Stored(size, dtype, partial(self._read, start, size, dtype), self)

    def drop(self, start: int = 0, end: int = sys.maxsize - _NEIGHBOURHOOD) -> None:
        start -= start % _NEIGHBOURHOOD
        self._pages.madvise(mmap.MADV_DONTNEED, start, end + -end % _NEIGHBOURHOOD - start)

    def _read(self, start: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        end = start + shape.numel() * dtype.itemsize
        if start == end:
            return torch.empty(shape, dtype=dtype)
        window = memoryview(self._pages)[start:end]
        weakref.finalize(window, self.drop, start, end).atexit = False
        if end - start < _SMALLEST_MAPPED or start % dtype.itemsize:
            return torch.frombuffer(window, dtype=torch.uint8).clone().view(dtype).view(shape)
        np.frombuffer(window, np.uint8)[:: mmap.PAGESIZE].max()  # reads it in, without the GIL
        return torch.frombuffer(window, dtype=dtype).view(shape)


class Packed(NamedTuple):
    """Each of its tensors has the weight's rows."""

    kind: str  # one of `FORMATS`
    values: "Stored"
    scales: "Stored | None" = None  # for each row
    block_scales: "Stored | None" = None
    levels: "Stored | None" = None  # what the codes stand for
    group: int = 0  # the size of ConvRot's groups, if it has that
    full_precision: bool = False  # its file says that it must not be multiplied narrow

    @property
    def beside(self) -> tuple["Stored | None", ...]:
        return self.scales, self.block_scales, self.levels


@dataclass(frozen=True)
class Stored:
    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor]
    file: MappedFile | None = None
    packed: Packed | None = None  # what `read` widens

    @staticmethod
    def of(tensor: Tensor) -> "Stored":
        return Stored(tensor.shape, tensor.dtype, tensor.detach)

    @property
    def size(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


def map_safetensors(path: Path, header: Mapping[str, Any]) -> dict[str, Stored]:
    with path.open("rb") as file:
        data = 8 + int.from_bytes(file.read(8), "little")
        mapped = MappedFile(file)
    places = places_in(header).items()
    return {name: mapped.stored(data + at, sides, kind) for name, (at, sides, kind) in places}


def places_in(header: Mapping[str, Any]) -> dict[str, tuple[int, list[int], torch.dtype]]:
    """Each tensor's start, shape and type. Entries that make no sense are left out."""
    found = {}
    for name, entry in header.items():
        match entry:
            case {"dtype": str(kind), "shape": [*sides], "data_offsets": [int(start), int(end)]}:
                dtype = FILE_TYPES.get(kind)
                is_shape = all(type(each) is int for each in sides)
                if dtype and is_shape and 0 <= start == end - math.prod(sides) * dtype.itemsize:
                    found[name] = start, sides, dtype
    return found


def offload(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> dict[str, Stored]:
    """Into a file with no name: it goes when its process does, and no other can find it."""
    places = {}
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_ALIGNMENT))  # an empty file cannot be mapped
            for name, each in tensors:
                start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                file.write(each.contiguous().view(-1).view(torch.uint8).numpy().data)
                places[name] = start, each.shape, each.dtype
            file.flush()
            os.fsync(file)  # a page that is not on the disk yet cannot leave memory
            mapped = MappedFile(file)
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise ResourceExhaustedError(
            f"the offload folder {folder} is full: make room there, or set offload_dir"
        ) from error
    return {name: mapped.stored(*place) for name, place in places.items()}
