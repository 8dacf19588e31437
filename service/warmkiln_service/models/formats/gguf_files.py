"""GGUF files of denoisers and text encoders. Their tensors stay mapped, and packed."""

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from warmkiln.errors import FailedPreconditionError
from warmkiln_hosting.error_text import gist
from warmkiln_service.models.formats import accounting
from warmkiln_service.models.mapped import FILE_TYPES, MappedFile, Stored
from warmkiln_service.models.quantized.gguf_types import GGUF_TYPES
from warmkiln_service.models.quantized.packed_tensors import in_gguf_type

ARCHITECTURE = "general.architecture"
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."  # of a tensor that was reshaped to fill its blocks
_ARRAY, _STRING = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING
_ARRAY_START, _LENGTH = struct.Struct("<IQ"), struct.Struct("<Q")
_MAX_STRINGS = 1 << 21  # in one list


@dataclass(frozen=True)
class GgufFile:
    tensors: Mapping[str, Stored]
    metadata: Mapping[str, str]  # all but its lists
    read_list: Callable[[str], list[Any]]  # empty if it has none of that name


class _Reader(gguf.GGUFReader):
    """It steps over lists. A tokenizer's would take the library many seconds."""

    def read_list(self, name: str) -> list[Any]:
        field = self.fields.get(name)
        if not field or field.types != [_ARRAY]:
            return []
        kind, count, start = self._list_at(field.offset + sum(p.nbytes for p in field.parts[:3]))
        if kind != _STRING:
            return list(self._get(start, self.gguf_scalar_to_np[kind], count).tolist())
        data = self.data.data
        return [str(data[a:b], "utf-8", "replace") for a, b in self._strings_at(start, count)]

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        """Past the end it would read nothing, as often as a damaged count says."""
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != _ARRAY or self.endianess != gguf.GGUFEndian.LITTLE:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count, end = self._list_at(orig_offs)
        if kind == _STRING:
            end = max((stop for _, stop in self._strings_at(end, count)), default=end)
        else:
            end += self._get(end, self.gguf_scalar_to_np[kind], count).nbytes
        return end - orig_offs, [], [], [_ARRAY]

    def _list_at(self, offset: int) -> tuple[gguf.GGUFValueType, int, int]:
        kind, count = _ARRAY_START.unpack_from(self.data.data, offset)
        return gguf.GGUFValueType(kind), count, offset + _ARRAY_START.size

    def _strings_at(self, offset: int, count: int) -> Iterator[tuple[int, int]]:
        if count > _MAX_STRINGS:
            raise ValueError(f"a list has over {_MAX_STRINGS} texts")
        data = self.data.data
        for _ in range(count):
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(data, offset)[0]
            yield start, offset


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def read(path: Path) -> GgufFile:
    try:
        reader = _Reader(path)
        fields = reader.fields.items()
        metadata = {name: str(each.contents()) for name, each in fields if each.types[0] != _ARRAY}
    except (EOFError, struct.error):
        raise FailedPreconditionError(f"{path} is truncated: download or copy it again") from None
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise FailedPreconditionError(
            f"{path} is a GGUF that the gguf package cannot read ({gist(error)}): if its "
            "quantisation is a new one, use another, such as Q8_0 or Q4_K_M"
        ) from error
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise FailedPreconditionError(f"{path} is big-endian: use the usual file")
    kinds = {each.tensor_type.name for each in reader.tensors} - {*GGUF_TYPES, *FILE_TYPES}
    fix = f"use a file whose types are among {', '.join(GGUF_TYPES)}"
    accounting.refuse(path, "quantisation type", sorted(kinds), fix)
    with path.open("rb") as file:
        mapped = MappedFile(file)
    tensors = {
        each.name: _stored(mapped, each, reader.read_list(_ORIGINAL_SHAPE + each.name))
        for each in reader.tensors
    }
    return GgufFile(tensors, metadata, reader.read_list)


def _stored(mapped: MappedFile, tensor: gguf.ReaderTensor, shape: list[int]) -> Stored:
    kind = tensor.tensor_type.name
    start = tensor.data_offset
    if kind in GGUF_TYPES:
        stored = in_gguf_type(kind, mapped.stored(start, tensor.data.shape, torch.uint8))
    else:
        stored = mapped.stored(start, tensor.shape.tolist()[::-1], FILE_TYPES[kind])
    if not shape:
        return stored
    return Stored(torch.Size(shape), stored.dtype, lambda: stored.read().reshape(shape))
