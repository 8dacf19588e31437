"""Files of tensors: saying plainly what is wrong with one, and reading it without running code."""

import io
import json
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from warmkiln.errors import FailedPreconditionError
from warmkiln_service.error_text import gist

ENDINGS = (".safetensors", ".sft", ".ckpt", ".pt", ".pth", ".bin")
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_LORA_MARKS = ("lora_down", "lora_A", "lora.down", "lora_linear_layer", "hada_w1", "lokr_w1")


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
            return TensorFile(safetensors.torch.load_file(path), header.get("__metadata__") or {})
        return _unpickled(path, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        raise _unreadable(str(path), error) from error


def parse(data: bytes, label: str) -> TensorFile:
    header = _header(io.BytesIO(data), label)
    try:
        if header is not None:
            return TensorFile(safetensors.torch.load(data), header.get("__metadata__") or {})
        return _unpickled(io.BytesIO(data), mmap=False)
    except Exception as error:
        raise _unreadable(label, error) from error


def refuse_lora(path: Path, names: Any) -> None:
    if any(mark in name for name in names for mark in _LORA_MARKS):
        raise FailedPreconditionError(
            f"{path} is a LoRA, not a model: give it as --lora NAME=FILE, beside its base model"
        )


def _header(file: BinaryIO, label: str) -> dict[str, Any] | None:
    def refusal(problem: str, fix: str = "download or copy it again") -> Exception:
        return FailedPreconditionError(f"{label} {problem}: {fix}")

    size, _, start = file.seek(0, io.SEEK_END), file.seek(0), file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise refusal("is a Git LFS pointer, not weights", "run `git lfs pull` in the folder")
    if start.startswith(b"GGUF"):
        raise refusal("is a GGUF file", "use a .safetensors one")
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
        ends = (entry["data_offsets"][1] for name, entry in header.items() if name[:2] != "__")
        whole = 8 + length + max(ends, default=0)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise refusal("has a damaged header") from None
    if size < whole:
        raise refusal(f"is truncated, with {size} of its {whole} bytes")
    return header


class _TrainerState:
    """Stable Diffusion's own .ckpt files name a class of the trainer's. This does nothing."""


def _unpickled(source: Path | BinaryIO, mmap: bool) -> TensorFile:
    named = _TrainerState, "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint"
    with torch.serialization.safe_globals([named]):
        held = torch.load(source, "cpu", weights_only=True, mmap=mmap)
    while "state_dict" in held:
        held = held["state_dict"]
    return TensorFile({str(k): v for k, v in held.items() if isinstance(v, Tensor)}, {})


def _unreadable(label: str, error: Exception) -> FailedPreconditionError:
    if isinstance(error, pickle.UnpicklingError):
        return FailedPreconditionError(
            f"{label} is a pickle that holds more than tensors, and loading it could run code: "
            "use a .safetensors file"
        )
    cause = gist(error)
    return FailedPreconditionError(f"{label} is damaged ({cause}): download or copy it again")
