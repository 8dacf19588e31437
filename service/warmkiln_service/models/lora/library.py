"""The LoRAs that the operator offers. A caller's name is looked up, and never made into a path."""

import hashlib
import itertools
import json
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from torch import Tensor

from warmkiln.errors import FailedPreconditionError, NotFoundError, quoted, suggestion
from warmkiln_service.models import folder, tensor_files
from warmkiln_service.models.snapshots import identity_of

MAX_FOLDER_FILES = 100_000
MAX_FILE_BYTES = 4 << 30
_KEPT_BYTES = 1 << 30
_PEFT_STEM = "adapter_model"
_FOLDER_STEMS = (_PEFT_STEM, "pytorch_lora_weights")  # trainers give every LoRA these names


@dataclass(frozen=True, eq=False)
class LoraFile:
    digest: str
    tensors: Mapping[str, Tensor]
    settings: Mapping[str, Any]  # PEFT's, which keeps alpha outside the tensors
    size: int


class LoraLibrary:
    """Files are read whole when first used, and again if they change: none stays mapped."""

    def __init__(self, named: Mapping[str, str], root: Path | None) -> None:
        self._named = {name: Path(path).expanduser() for name, path in named.items()}
        self._root = root
        self._listed: dict[str, list[Path]] = {}
        self._kept: LRUCache[tuple[object, ...], LoraFile] = LRUCache(
            _KEPT_BYTES, lambda file: min(file.size, _KEPT_BYTES)
        )
        self._lock = threading.Lock()

    def names(self) -> list[str]:
        self._list()
        return sorted({*self._named, *self._listed})

    def get(self, name: str) -> LoraFile:
        label = f"the LoRA {quoted(name)}"
        try:
            path = _file_in(self._path(name))
            config = path.with_name("adapter_config.json")
            files = [path, config] if path.stem == _PEFT_STEM and config.exists() else [path]
            key = tuple((each, *identity_of(each)) for each in files)
            with self._lock:
                found = self._kept.get(key)
            found = found or _read(label, *files)
        except OSError as error:
            raise FailedPreconditionError(
                f"{label} cannot be read ({error.strerror}): the operator must mend its file"
            ) from error
        with self._lock:
            self._kept[key] = found
        return found

    def problem_with(self, name: str) -> str:
        """For the operator, about a file that was named. Reads only its header."""
        try:
            tensor_files.check(_file_in(self._named[name]))
        except (OSError, FailedPreconditionError) as error:
            return f"LoRA {name}: {error}"
        return ""

    def _path(self, name: str) -> Path:
        if name in self._named:
            return self._named[name]
        paths = self._listed.get(name, [])
        if len(paths) != 1 or not paths[0].exists():
            paths = self._list().get(name, [])
        if not paths:
            known = sorted({*self._named, *self._listed})
            advice = suggestion(name, known) if known else "this server has none"
            raise NotFoundError(f"unknown LoRA {quoted(name)}; {advice}")
        if len(paths) > 1:
            whole = (
                each for each, its in self._listed.items() if len(its) == 1 and its[0] in paths
            )
            raise NotFoundError(f"several LoRAs are named {quoted(name)}: use {', '.join(whole)}")
        return paths[0]

    def _list(self) -> dict[str, list[Path]]:
        """By the path within the folder, and by the file's name alone."""
        whole: dict[str, Path] = {}
        for inner in sorted(self._files(), key=lambda p: tensor_files.ENDINGS.index(_ending(p))):
            is_whole_folder = inner.stem in _FOLDER_STEMS and inner.parent.name
            name = inner.parent if is_whole_folder else inner.with_suffix("")
            # A name that is not UTF-8 could not be sent.
            text = os.fsencode(name).decode(errors="replace")
            whole.setdefault(text, Path(self._root or "", inner))
        short: dict[str, list[Path]] = {}
        for text, path in whole.items():
            short.setdefault(text.rpartition("/")[2], []).append(path)
        self._listed = listed = short | {text: [path] for text, path in whole.items()}
        return listed

    def _files(self) -> Iterator[Path]:
        def walk(root: Path) -> Iterator[Path]:
            for parent, folders, files in os.walk(root):
                folders[:] = sorted(name for name in folders if not name.startswith("."))
                inside = Path(parent).relative_to(root)
                yield from (inside / name for name in sorted(files) if not name.startswith("."))

        for count, path in zip(itertools.count(1), walk(self._root) if self._root else ()):
            if count > MAX_FOLDER_FILES:
                raise FailedPreconditionError(
                    f"lora_dir has over {MAX_FOLDER_FILES} files: the operator must remove some"
                )
            if _ending(path) in tensor_files.ENDINGS:
                yield path


def _ending(path: Path) -> str:
    return path.suffix.lower()


def _file_in(path: Path) -> Path:
    inside = (path / (stem + end) for end in tensor_files.ENDINGS for stem in _FOLDER_STEMS)
    return next(filter(Path.exists, inside), path) if path.is_dir() else path


def _read(label: str, path: Path, config: Path | None = None) -> LoraFile:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise FailedPreconditionError(f"{label} is over 4 GiB: check that it is not a whole model")
    data = path.read_bytes()
    contents = tensor_files.parse(data, label)
    try:
        stated = contents.metadata.get("lora_adapter_metadata", "{}")
        settings = folder.read_json(config) if config else dict(json.loads(stated))
    except (ValueError, TypeError, FailedPreconditionError) as error:
        raise FailedPreconditionError(
            f"{label} has adapter settings that are not valid JSON: save it again"
        ) from error
    digest = hashlib.sha256(data)
    digest.update(json.dumps(settings, sort_keys=True).encode())
    return LoraFile(digest.hexdigest(), contents.tensors, settings, len(data))
