"""GGUF files of denoisers and text encoders. Their tensors stay mapped, and packed."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import nn

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln_service.error_text import gist
from warmkiln_service.models import accounting
from warmkiln_service.models.gguf_types import GGUF_TYPES
from warmkiln_service.models.mapped import FILE_TYPES, MappedFile, Stored
from warmkiln_service.models.packed_tensors import in_gguf_type

_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."  # of a tensor that was reshaped to fill its blocks
# By transformers' name. Other language models have their rows or their norms changed.
_ENCODERS = {"t5": ("t5encoder", "t5"), "qwen3": ("qwen3",)}


@dataclass(frozen=True)
class GgufFile:
    architecture: str
    tensors: Mapping[str, Stored]

    @property
    def is_language_model(self) -> bool:
        return "token_embd.weight" in self.tensors


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        """Past the end it would read nothing, as often as a damaged count says."""
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def read(path: Path, label: object) -> GgufFile:
    try:
        reader = _Reader(path)
        fields = {
            name: each.contents()
            for name, each in reader.fields.items()
            if name.startswith(("general.architecture", _ORIGINAL_SHAPE))
        }
    except EOFError:
        raise FailedPreconditionError(f"{label} is truncated: download or copy it again") from None
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise FailedPreconditionError(
            f"{label} is damaged, or has a type that is newer than the gguf package "
            f"({gist(error)}): download it again, or use another quantisation of it"
        ) from error
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise FailedPreconditionError(f"{label} is big-endian: use the usual file")
    kinds = {each.tensor_type.name for each in reader.tensors} - {*GGUF_TYPES, *FILE_TYPES}
    fix = f"use a file whose types are among {', '.join(GGUF_TYPES)}"
    accounting.refuse(label, "quantisation type", sorted(kinds), fix)
    with path.open("rb") as file:
        mapped = MappedFile(file)
    tensors = {
        each.name: _stored(mapped, each, fields.get(_ORIGINAL_SHAPE + each.name))
        for each in reader.tensors
    }
    return GgufFile(str(fields.get("general.architecture", "")), tensors)


def encoder_tensors(module: nn.Module, path: Path, label: object) -> dict[str, Stored]:
    """By the module's own names."""
    file, config = read(path, label), module.config
    known = _ENCODERS.get(getattr(config, "model_type", ""), ())
    if file.architecture not in known:
        fix = f"use one of a {known[0]}" if known else "use a .safetensors file, which may be fp8"
        raise FailedPreconditionError(
            f"{label} is a GGUF of a {quoted(file.architecture)}, and does not load as a "
            f"{type(module).__name__}: {fix}"
        )
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == known[0])
    names = gguf.get_tensor_name_map(architecture, getattr(config, "num_hidden_layers", 0))
    ours = {"output.weight": "lm_head.weight"}
    for name in module.state_dict():
        spellings = (names.get_name(each, (".weight", ".bias")) for each in (f"model.{name}", name))
        ours.setdefault(next(filter(None, spellings), name), name)
    return {ours.get(name, name): each for name, each in file.tensors.items()}


def _stored(mapped: MappedFile, tensor: gguf.ReaderTensor, shape: list[int] | None) -> Stored:
    kind, start = tensor.tensor_type.name, tensor.data_offset
    if kind in GGUF_TYPES:
        stored = in_gguf_type(kind, mapped.stored(start, tensor.data.shape, torch.uint8))
    else:
        stored = mapped.stored(start, tensor.shape.tolist()[::-1], FILE_TYPES[kind])
    if not shape:
        return stored
    return Stored(torch.Size(shape), stored.dtype, lambda: stored.read().reshape(shape))
