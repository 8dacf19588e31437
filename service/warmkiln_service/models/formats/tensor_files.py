"""Files of tensors: saying plainly what is wrong with one, and reading it without running code."""

import io
import json
import operator
import pickle
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import ParameterDict

from warmkiln.errors import FailedPreconditionError
from warmkiln_hosting.error_text import gist
from warmkiln_service.models.formats import accounting
from warmkiln_service.models.mapped import Stored, map_safetensors

ENDINGS = (".safetensors", ".sft", ".ckpt", ".pt", ".pth", ".bin")
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
MAX_NAME_LENGTH = 1024
METADATA = "__metadata__"
_ADAPTER_PIECE = re.compile(r"lora[._](down|up|A|B)|lora_linear_layer|hada_w|lokr_w")


@dataclass(frozen=True)
class TensorFile:
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def check(path: Path) -> dict[str, Any] | None:
    """Refuse a file that is not whole. Gives a safetensors file's header, and None for a pickle."""
    with path.open("rb") as file:
        return _header(file, str(path))


def read(path: Path) -> TensorFile:
    """The tensors are mapped from the file."""
    header = check(path)
    try:
        if header is not None:
            return TensorFile(safetensors.torch.load_file(path), header.get(METADATA) or {})
        return _unpickled(path, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        raise _unreadable(str(path), error) from error


def mapped(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """Its tensors, of which none is read yet, and its metadata."""
    if (header := check(path)) is None:
        return {name: Stored.of(each) for name, each in read(path).tensors.items()}, {}
    tensors = map_safetensors(path, header)
    metadata = header.get(METADATA)
    unread = sorted(header.keys() - tensors.keys() - {METADATA})
    accounting.refuse(path, "tensor", unread, "save it as fp16, bf16 or fp32")
    stated = metadata.items() if isinstance(metadata, dict) else ()
    return tensors, {key: value for key, value in stated if isinstance(value, str)}


def parse(data: bytes, label: str) -> TensorFile:
    header = _header(io.BytesIO(data), label)
    try:
        if header is not None:
            return TensorFile(safetensors.torch.load(data), header.get(METADATA) or {})
        return _unpickled(io.BytesIO(data), mmap=False)
    except Exception as error:
        raise _unreadable(label, error) from error


def byte_ranges(header: Mapping[str, Any]) -> list[tuple[int, int]]:
    """Of each tensor, from the end of the header."""
    offsets = (entry["data_offsets"] for name, entry in header.items() if name != METADATA)
    return [(operator.index(start), operator.index(end)) for start, end in offsets]


def refuse_lora(path: Path, names: Collection[str]) -> None:
    """A merge can leave some of a LoRA's tensors in a whole checkpoint."""
    if 2 * sum(1 for name in names if _ADAPTER_PIECE.search(name)) > len(names):
        raise FailedPreconditionError(
            f"{path} is a LoRA, not a model: give it as --lora NAME=FILE, beside its base model"
        )


def _header(file: BinaryIO, label: str) -> dict[str, Any] | None:
    def refusal(problem: str, fix: str = "download or copy it again") -> Exception:
        return FailedPreconditionError(f"{label} {problem}: {fix}")

    size = file.seek(0, io.SEEK_END)
    _ = file.seek(0)
    start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise refusal("is a Git LFS pointer, not weights", "run `git lfs pull` in the folder")
    if start.startswith(b"GGUF"):
        raise refusal("is a GGUF file", "give it as a model's source or text encoder")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise refusal("is a web page, not weights", "download the file itself")
    if size < 9:
        raise refusal("is truncated" if size else "is empty")
    if start.startswith(b"PK\x03\x04"):
        if not zipfile.is_zipfile(file):
            raise refusal("is truncated")
        return None
    if start[8:9] != b"{":
        if start.startswith(pickle.PROTO):
            return None
        raise refusal("is neither a safetensors nor a PyTorch file")
    length = int.from_bytes(start[:8], "little")
    if 8 + length > size:
        raise refusal("is truncated")
    file.seek(8)
    try:
        header: dict[str, Any] = json.loads(file.read(min(length, MAX_HEADER_BYTES)))
        whole = 8 + length + max((end for _, end in byte_ranges(header)), default=0)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise refusal("has a damaged header") from None
    if any(len(name) > MAX_NAME_LENGTH for name in header):
        raise refusal(f"has a tensor whose name is over {MAX_NAME_LENGTH} characters")
    if size < whole:
        raise refusal(f"is truncated, with {size} of its {whole} bytes")
    return header


class _TrainerState:
    """Stable Diffusion's own .ckpt files name a class of the trainer's. This does nothing."""


def _unpickled(source: Path | BinaryIO, mmap: bool) -> TensorFile:
    named = _TrainerState, "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint"
    with torch.serialization.safe_globals([named, ParameterDict]):
        held = torch.load(source, "cpu", weights_only=True, mmap=mmap)
    while "state_dict" in held:
        held = held["state_dict"]
    return TensorFile(dict(_tensors_in(held)), {})


def _tensors_in(held: Mapping[Any, Any], start: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in held.items():
        name = f"{start}{key}"[:MAX_NAME_LENGTH]
        if isinstance(value, ParameterDict):  # in the first textual inversions
            yield from _tensors_in(value._parameters, f"{name}.")
        elif isinstance(value, Mapping):
            yield from _tensors_in(value, f"{name}.")
        elif isinstance(value, Tensor) or (
            name.endswith("alpha") and isinstance(value, int | float)
        ):
            yield name, torch.as_tensor(value)


def _unreadable(label: str, error: Exception) -> FailedPreconditionError:
    if isinstance(error, pickle.UnpicklingError):
        return FailedPreconditionError(
            f"{label} is a pickle that holds more than tensors, and loading it could run code: "
            "use a .safetensors file"
        )
    cause = gist(error)
    return FailedPreconditionError(f"{label} is damaged ({cause}): download or copy it again")
