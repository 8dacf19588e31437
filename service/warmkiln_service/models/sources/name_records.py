"""Which file each name has meant. It outlasts reloads and restarts, in the data directory."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln_hosting.files import FORMAT_FILE, claim_folder, write_atomically
from warmkiln_service.models.sources.spellings import NamedFile

log = logging.getLogger(__name__)

_FORMAT = "warmkiln-names", 1
_TAIL_BYTES = 64 << 10


@dataclass(frozen=True)
class Record:
    name: str  # for the operator who looks for it
    file: str  # its anchored name
    home: str
    real: str  # its path, with no links
    state: Sequence[int]  # what a move leaves as it was
    tail: str = ""  # the digest of its last bytes, because inodes are used again

    def allows(self, aliases: Sequence[NamedFile]) -> bool:
        """Whether the file with these paths is the same one, or took its place in its folder."""
        path = aliases[0].path
        if any(each.home == self.home for each in aliases) or os.path.realpath(path) == self.real:
            return True
        return bool(self.tail) and (_state(path), _tail(path)) == (self.state, self.tail)


class NameRecords:
    """One small file for each name that a request has used, so that processes can share them."""

    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir / "names"
        self._unsaved: dict[str, Record] = {}
        if (self._folder / FORMAT_FILE).exists():
            claim_folder(self._folder, *_FORMAT)

    def get(self, kind: str, name: str) -> Record | None:
        path = self._path(kind, name)
        try:
            return self._unsaved.get(path.name) or Record(**json.loads(path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, TypeError) as error:
            log.warning("%s cannot be read, and is passed over: %s", path, error)
            return None

    def note(self, kind: str, name: str, file: NamedFile, earlier: Record | None) -> None:
        record = Record(
            name, file.anchored, file.home, os.path.realpath(file.path), _state(file.path)
        )
        # A file that is gone is served from its copy. An earlier record knows more of it.
        if earlier and (not record.state or record == replace(earlier, tail="")):
            return
        record = replace(record, tail=_tail(file.path))
        path = self._path(kind, name)
        try:
            claim_folder(self._folder, *_FORMAT)
            write_atomically(path, json.dumps(asdict(record)).encode(), self._folder)
            self._unsaved.pop(path.name, None)
        except (OSError, FailedPreconditionError) as error:
            log.warning("what %s means is kept only until a reload: %s", quoted(name), error)
            self._unsaved[path.name] = record

    def _path(self, kind: str, name: str) -> Path:
        return self._folder / f"{kind}-{hashlib.sha256(name.encode()).hexdigest()}.json"


def _state(path: Path) -> list[int]:
    try:
        found = path.stat()
    except OSError:
        return []
    return [found.st_ino, found.st_size, found.st_mtime_ns]


def _tail(path: Path) -> str:
    """Empty for a folder."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            return hashlib.sha256(file.read(_TAIL_BYTES)).hexdigest()
    except OSError:
        return ""
