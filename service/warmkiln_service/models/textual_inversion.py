"""Embeddings: vectors that stand for a word, and where a prompt names them."""

import hashlib
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache
from torch import Tensor

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln_service.models import accounting, tensor_files
from warmkiln_service.models.named_files import NamedFiles, by_ending

MAX_FILE_BYTES, MAX_VECTORS = 16 << 20, 75
_KEPT = 1024
_PREFIX = "embedding:"
_START = re.compile(rf"{_PREFIX}(?=\S)|\w+", re.IGNORECASE)
_WORD, _UP_TO_A_GAP = re.compile(r"\w+"), re.compile(r"[^\s,]*")
_ENDING = re.compile(r"(\.(safetensors|pt|bin))?(?!\w)", re.IGNORECASE)
_ENCODERS = {"clip_l": "text_encoder", "clip_g": "text_encoder_2"}
# What a trainer notes beside the vectors.
_INERT = re.compile(r"^(string_to_token\.|step$|optimizer)")


@dataclass(frozen=True)
class Embedding:
    name: str
    digest: str
    vectors: Mapping[str, Tensor] = field(compare=False)  # by the encoder that they are for


class Mention(NamedTuple):
    name: str
    text: str  # as it is written
    is_explicit: bool


class EmbeddingLibrary:
    """A name means what was first read for it, until a reload makes a new library."""

    def __init__(self, root: Path | None) -> None:
        self._folder = NamedFiles(
            root, "embedding_dir", "embedding", by_ending(tensor_files.ENDINGS)
        )
        self._kept: LRUCache[Path, Embedding] = LRUCache(_KEPT)
        self._lock = threading.Lock()
        self._folder.refresh()
        # By their first word, with the longest first.
        self._starting = defaultdict[str, list[str]](list)
        for name in sorted(self._folder.listed, key=len, reverse=True):
            if word := _WORD.match(name):
                self._starting[word[0].lower()].append(name)

    def names(self) -> list[str]:
        return sorted(self._folder.listed)

    def split(self, text: str) -> Iterator[str | Mention]:
        """As in AUTOMATIC1111, a bare name may be in any letter case."""
        done = 0
        for start in (each for each in _START.finditer(text) if each.start() >= done):
            is_explicit = start[0].lower() == _PREFIX
            name, end = self._name_at(text, start.end() if is_explicit else start.start())
            if is_explicit and not name and (rest := _UP_TO_A_GAP.match(text, start.end())):
                name, end = rest[0].rstrip(".") or rest[0], rest.end()
            if name or is_explicit:
                yield text[done : start.start()]
                yield Mention(name, text[start.start() : end], is_explicit)
                done = end
        yield text[done:]

    def get(self, name: str) -> Embedding:
        whole, path = self._folder.find(name)
        with self._lock:
            found = self._kept.get(path)
        found = found or _read(whole, path)
        with self._lock:
            self._kept[path] = found
        return found

    def _name_at(self, text: str, at: int) -> tuple[str, int]:
        word = _WORD.match(text, at)
        for name in self._starting.get(word[0].lower(), ()) if word else ():
            is_there = text[at : at + len(name)].lower() == name.lower()
            if is_there and (ending := _ENDING.match(text, at + len(name))):
                return name, ending.end()
        return "", at


def _read(name: str, path: Path) -> Embedding:
    label = f"the embedding {quoted(name)}"
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FailedPreconditionError(f"{label} cannot be read ({error.strerror})") from error
    if len(data) > MAX_FILE_BYTES:
        raise FailedPreconditionError(f"{label} is over 16 MiB, so it is another kind of file")
    held = tensor_files.parse(data, label).tensors
    tensors = {key: each for key, each in held.items() if not _INERT.match(key)}
    if len(tensors) != 1 and tensors.keys() != _ENCODERS.keys():
        raise FailedPreconditionError(
            f"{label} has {len(tensors)} tensors ({accounting.listed(list(tensors))}): "
            "use a file with one, or with clip_l and clip_g"
        )
    vectors = {
        _ENCODERS.get(key, "text_encoder"): _rows(label, each) for key, each in tensors.items()
    }
    if len({len(each) for each in vectors.values()}) > 1:
        raise FailedPreconditionError(f"{label} has more vectors for one encoder than the other")
    return Embedding(name, hashlib.sha256(data).hexdigest(), vectors)


def _rows(label: str, tensor: Tensor) -> Tensor:
    rows = tensor.detach()[None] if tensor.ndim == 1 else tensor.detach()
    is_usable = rows.ndim == 2 and rows.is_floating_point() and 0 < len(rows) <= MAX_VECTORS
    if not (is_usable and rows.float().isfinite().all()):
        raise FailedPreconditionError(
            f"{label} must have 1 to {MAX_VECTORS} vectors of finite numbers: use an earlier save"
        )
    return rows.float()
