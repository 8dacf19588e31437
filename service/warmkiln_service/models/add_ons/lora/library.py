"""The LoRAs that the operator offers. A caller's name is looked up, and never made into a path."""

import copy
import hashlib
import json
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from uuid import uuid4

from cachetools import LRUCache
from torch import Tensor

from warmkiln.errors import FailedPreconditionError, NotFoundError, quoted
from warmkiln_hosting.watched import identity_of
from warmkiln_service.config.callers import Grant
from warmkiln_service.models.add_ons.lora import control
from warmkiln_service.models.formats import folder, tensor_files
from warmkiln_service.models.sources.name_records import NameRecords
from warmkiln_service.models.sources.named_files import Kind, NamedFiles
from warmkiln_service.models.sources.spellings import Shelf, by_ending

MAX_FILE_BYTES = 4 << 30
_KEPT_BYTES, _PINNED_BYTES = 1 << 30, 20 << 30  # in memory, and on disk
_MAPPED_BYTES = 4 << 20  # what is counted for a file whose tensors stay on the disk
_KIND = Kind("LoRA", "lora_dir")
_PEFT_STEM = "adapter_model"
_FOLDER_STEMS = (_PEFT_STEM, "pytorch_lora_weights")  # trainers give every LoRA these names


@dataclass(frozen=True, eq=False)
class LoraFile:
    digest: str
    tensors: Mapping[str, Tensor]
    settings: Mapping[str, Any]  # PEFT's, which keeps alpha outside the tensors
    size: int
    is_mapped: bool = False


@dataclass(frozen=True)
class Lora:
    """What a name means."""

    key: str  # the operator's name for it, or its file's anchored name
    name: str  # as it was asked for
    bare: str  # with no folder or ending
    path: Path


@dataclass(eq=False)
class _Pin:
    """One version of a LoRA, in a copy that nobody else changes."""

    origin: object  # its files, as they were
    digest: str
    settings: Mapping[str, Any]
    size: int
    copy: Path
    models: set[str] = field(default_factory=set)  # that it has fitted


class LoraLibrary:
    """Once a LoRA has fitted a model, its file means those bytes until it is renewed."""

    def __init__(
        self, named: Mapping[str, str], root: Path | None, copies: Path, records: NameRecords
    ) -> None:
        self._named = {name: Path(path).expanduser() for name, path in named.items()}
        self._folder = NamedFiles(_KIND, [Shelf(root, _naming)] if root else [], records)
        self._copies = copies
        self._pins: LRUCache[str, _Pin] = LRUCache(_PINNED_BYTES, lambda pin: pin.size)  # by key
        self._kept: LRUCache[str, LoraFile] = LRUCache(
            _KEPT_BYTES,
            lambda file: _MAPPED_BYTES if file.is_mapped else min(file.size, _KEPT_BYTES),
        )
        self._lock = threading.Lock()

    def __contains__(self, key: object) -> bool:
        """Whether a version of it is in use."""
        with self._lock:
            return bool(isinstance(key, str) and (pin := self._pins.get(key)) and pin.models)

    def granted(self, grant: Grant) -> "LoraLibrary":
        """It shares the versions that are in use."""
        view = copy.copy(self)
        view._named = {name: path for name, path in self._named.items() if name in grant}
        view._folder = self._folder.granted(grant)
        return view

    def names(self) -> list[str]:
        held = filter(self._folder.at, self.in_use())
        return sorted({*self._named, *self._folder.names(), *map(self.name_of, held)})

    def find(self, name: str) -> Lora:
        if name in self._named:
            return Lora(name, name, name.rpartition("/")[2], self._named[name])
        file = self._folder.find(name, held=self, others=self._named)
        return Lora(file.anchored, name, file.bare, file.path)

    def name_of(self, key: str) -> str:
        """The plainest for a file that is in use."""
        with suppress(NotFoundError):
            if key not in self._named:
                return self._folder.name_of(self._folder.find(key, self), self, self._named)
        return key

    def successor_to(self, key: str, earlier: "LoraLibrary") -> Lora | None:
        """What has the place of one of its LoRAs. A file's does not depend on any other file."""
        if key in earlier._named and key not in self._named:
            return None
        try:
            return self.find(key)
        except NotFoundError:
            return None

    def get(self, lora: Lora) -> LoraFile:
        label = f"the LoRA {quoted(lora.name)}"
        with self._lock:
            pin = self._pins.get(lora.key)
        try:
            if not (pin and pin.models):
                pin = self._pin(lora, label)
            with self._lock:
                found = self._kept.get(pin.digest)
            if not found:
                if _digest(pin.copy.read_bytes(), pin.settings) != pin.digest:
                    self._forget(pin)  # its copy is damaged
                    return self.get(lora)
                found = _opened(pin)
        except OSError as error:
            raise FailedPreconditionError(
                f"{label} cannot be read and copied ({error.strerror}): the operator must mend "
                "its file, or make room in the data directory"
            ) from error
        with self._lock:
            self._kept[pin.digest] = found
        return found

    def fitted(self, lora: Lora, model: str) -> None:
        with self._lock:
            if pin := self._pins.get(lora.key):
                pin.models.add(model)

    def in_use(self) -> dict[str, tuple[str, list[str]]]:
        """By key: the digest of each that is pinned, and the models that it has fitted."""
        with self._lock:
            return {k: (p.digest, sorted(p.models)) for k, p in self._pins.items() if p.models}

    def is_outdated(self, lora: Lora) -> bool:
        with self._lock:
            pin = self._pins.get(lora.key)
        return bool(pin and not _is_on_disk(lora, pin))

    def inherit(self, lora: Lora, earlier: "LoraLibrary", only_if_unchanged: bool = False) -> bool:
        """Go on with the version that `earlier` has. False if that was not done."""
        with earlier._lock:
            pin = earlier._pins.get(lora.key)
            file = pin and earlier._kept.get(pin.digest)
        if not pin or (only_if_unchanged and not _is_on_disk(lora, pin)):
            return False
        with self._lock:
            self._pins[lora.key] = pin
            self._kept.update({pin.digest: file} if file else {})
        return True

    def _forget(self, pin: _Pin) -> None:
        with self._lock:
            for key in [key for key, each in self._pins.items() if each is pin]:
                del self._pins[key]

    def _pin(self, lora: Lora, label: str) -> _Pin:
        files = _files_of(lora)
        origin = _state(files)
        with self._lock:  # a file may have several paths
            pin = next((each for each in self._pins.values() if each.origin == origin), None)
        if not pin:
            data, file = _read(label, *files)
            if _state(files) != origin:
                raise FailedPreconditionError(f"{label} is being written: try again in a moment")
            pin = _Pin(origin, file.digest, file.settings, file.size, self._copies / uuid4().hex)
            weakref.finalize(pin, pin.copy.unlink, missing_ok=True)
            pin.copy.write_bytes(data)
            file = _opened(pin)
            with self._lock:
                self._kept[pin.digest] = self._kept.get(pin.digest, file)
        with self._lock:
            self._pins[lora.key] = pin
        return pin

    def problem_with(self, name: str) -> str:
        """For the operator, about a file that was named. Reads only its header."""
        try:
            path = _file_in(self._named[name])
            control.refuse(path, _sizes_in(tensor_files.check(path)))
        except (OSError, FailedPreconditionError) as error:
            return f"LoRA {name}: {error}"
        return ""


def _naming(paths: Sequence[str]) -> Iterator[tuple[str, str]]:
    for path, stem in by_ending(tensor_files.ENDINGS)(paths):
        home, _, last = stem.rpartition("/")
        yield path, home if home and last in _FOLDER_STEMS else stem


def _files_of(lora: Lora) -> list[Path]:
    path = _file_in(lora.path)
    config = path.with_name("adapter_config.json")
    return [path, config] if path.stem == _PEFT_STEM and config.exists() else [path]


def _is_on_disk(lora: Lora, pin: _Pin) -> bool:
    try:
        return _state(_files_of(lora)) == pin.origin
    except OSError:  # it is gone
        return False


def _opened(pin: _Pin) -> LoraFile:
    """Mapped, its pages are the system's to keep or drop, so that many LoRAs can stay open."""
    is_mapped = tensor_files.check(pin.copy) is not None
    tensors = tensor_files.read(pin.copy).tensors
    return LoraFile(pin.digest, tensors, pin.settings, pin.size, is_mapped)


def _state(files: list[Path]) -> object:
    return [(identity_of(each), each.resolve()) for each in files]


def _file_in(path: Path) -> Path:
    inside = (path / (stem + end) for end in tensor_files.ENDINGS for stem in _FOLDER_STEMS)
    return next(filter(Path.exists, inside), path) if path.is_dir() else path


def _read(label: str, path: Path, config: Path | None = None) -> tuple[bytes, LoraFile]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise FailedPreconditionError(f"{label} is over 4 GiB: check that it is not a whole model")
    header = None
    with suppress(FailedPreconditionError):  # `parse` says the same, without the path
        header = tensor_files.check(path)
    control.refuse(label, _sizes_in(header))
    data = path.read_bytes()
    contents = tensor_files.parse(data, label)
    control.refuse(label, {name: each.shape for name, each in contents.tensors.items()})  # a pickle
    try:
        stated = contents.metadata.get("lora_adapter_metadata", "{}")
        settings = folder.read_json(config) if config else dict(json.loads(stated))
    except (ValueError, TypeError, FailedPreconditionError) as error:
        raise FailedPreconditionError(
            f"{label} has adapter settings that are not valid JSON: save it again"
        ) from error
    return data, LoraFile(_digest(data, settings), contents.tensors, settings, len(data))


def _sizes_in(header: Mapping[str, Any] | None) -> dict[str, list[int]]:
    shapes = {
        name: each.get("shape") for name, each in (header or {}).items() if isinstance(each, dict)
    }
    return {name: each for name, each in shapes.items() if isinstance(each, list)}


def _digest(data: bytes, settings: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(data)
    digest.update(json.dumps(settings, sort_keys=True).encode())
    return digest.hexdigest()
