"""Embeddings: vectors that stand for a word."""

import copy
import hashlib
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from cachetools import LRUCache
from torch import Tensor

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln_service.config.callers import Grant
from warmkiln_service.models.add_ons.mentions import NameIndex
from warmkiln_service.models.formats import accounting, tensor_files
from warmkiln_service.models.sources.name_records import NameRecords
from warmkiln_service.models.sources.named_files import Kind, NamedFiles
from warmkiln_service.models.sources.spellings import Shelf, by_ending

MAX_FILE_BYTES, MAX_VECTORS = 16 << 20, 75
_KEPT = 1024
_KIND = Kind("embedding", "embedding_dir", in_any_case=True)
_MENTIONABLE = re.compile(r"(\./)?\w")  # any other name needs `embedding:` before it
_ENCODERS = {"clip_l": "text_encoder", "clip_g": "text_encoder_2"}
# These replace what an encoder gives, and not what it reads.
_OUTPUTS = "emb_params_out", "clip_l_out", "clip_g_out", "t5_out"
# What a trainer notes beside the vectors.
_INERT = re.compile(r"^(string_to_token\.|step$|optimizer)")


@dataclass(frozen=True)
class Embedding:
    name: str
    digest: str
    vectors: Mapping[str, Tensor] = field(compare=False)  # by the encoder that they are for


class EmbeddingLibrary:
    """A file is served as it was first read, until a reload makes a new library."""

    def __init__(self, root: Path | None, records: NameRecords | None = None) -> None:
        shelves = [Shelf(root, by_ending(tensor_files.ENDINGS))] if root else []
        self._folder = NamedFiles(_KIND, shelves, records)
        self._kept: LRUCache[str, Embedding] = LRUCache(_KEPT)  # by their anchored names
        self._lock = threading.Lock()
        self._index = -1, NameIndex(())
        self._folder.files()  # a folder that is too large is refused now

    def granted(self, grant: Grant) -> "EmbeddingLibrary":
        view = copy.copy(self)
        view._folder = self._folder.granted(grant)
        view._index = -1, NameIndex(())
        return view

    def names(self) -> list[str]:
        return sorted(self._folder.names())

    def index(self) -> NameIndex:
        if (version := self._folder.look()) != self._index[0]:
            names = {name for each in self._folder.ever_listed() for _, name in each.spellings()}
            self._index = version, NameIndex(filter(_MENTIONABLE.match, names))
        return self._index[1]

    def get(self, name: str) -> Embedding:
        file = self._folder.find(name, self._kept)
        own_name = self._folder.name_of(file, self._kept)
        with self._lock:
            found = self._kept.get(file.anchored)
        found = found or _read(own_name, file.path)
        with self._lock:
            self._kept[file.anchored] = found
        return replace(found, name=own_name)


def bundled(name: str, tensors: Mapping[str, Tensor]) -> Embedding:
    """One that came in a LoRA's file."""
    vectors = _vectors(f"the embedding {quoted(name)}", tensors)
    digest = hashlib.sha256()
    for encoder in sorted(vectors):
        digest.update(vectors[encoder].numpy().tobytes())
    return Embedding(name, digest.hexdigest(), vectors)


def _read(name: str, path: Path) -> Embedding:
    label = f"the embedding {quoted(name)}"
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FailedPreconditionError(f"{label} cannot be read ({error.strerror})") from error
    if len(data) > MAX_FILE_BYTES:
        raise FailedPreconditionError(f"{label} is over 16 MiB, so it is another kind of file")
    vectors = _vectors(label, tensor_files.parse(data, label).tensors)
    return Embedding(name, hashlib.sha256(data).hexdigest(), vectors)


def _vectors(label: str, held: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = {key: each for key, each in held.items() if not _INERT.match(key)}
    if outputs := [key for key in tensors if key in _OUTPUTS]:
        raise FailedPreconditionError(
            f"{label} is one of OneTrainer's output embeddings ({accounting.listed(outputs)}), "
            "which are not served: leave it out, or train it as an ordinary embedding"
        )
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
    return vectors


def _rows(label: str, tensor: Tensor) -> Tensor:
    rows = tensor.detach()[None] if tensor.ndim == 1 else tensor.detach()
    is_usable = rows.ndim == 2 and rows.is_floating_point() and 0 < len(rows) <= MAX_VECTORS
    if not (is_usable and rows.float().isfinite().all()):
        raise FailedPreconditionError(
            f"{label} must have 1 to {MAX_VECTORS} vectors of finite numbers: use an earlier save"
        )
    return rows.float()
