"""The one rule for names in an operator's folder: a name means one file, or is refused."""

import bisect
import copy
import os
import threading
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from warmkiln.errors import FailedPreconditionError, NotFoundError, quoted, suggestion
from warmkiln_service.config.callers import Grant
from warmkiln_service.models.sources.folder_scan import FolderScan
from warmkiln_service.models.sources.listing import MAX_FOLDER_FILES, Listing
from warmkiln_service.models.sources.name_records import NameRecords, Record
from warmkiln_service.models.sources.spellings import ANCHOR, NamedFile, Shelf, as_text, plain

_LONGEST_NAME = 4096
_MOST_CANDIDATES, _MOST_COMPARED = 8, 500  # for one message
_Rank = tuple[tuple[int, int], bool]


class AmbiguousNameError(NotFoundError):
    """A name that may have been right until another file came."""


@dataclass(frozen=True)
class Kind:
    noun: str
    setting: str
    in_any_case: bool = False


@dataclass(frozen=True)
class _Meaning:
    candidates: Sequence[NamedFile]  # one path for each file
    key: str  # of its record
    record: Record | None
    has_moved: bool = False  # its one candidate is not what it has meant

    @property
    def file(self) -> NamedFile | None:
        return self.candidates[0] if len(self.candidates) == 1 and not self.has_moved else None


class NamedFiles:
    """`held` has the anchored names of files whose copies are served, even if the files go."""

    def __init__(self, kind: Kind, shelves: Sequence[Shelf], records: NameRecords | None) -> None:
        self._kind = kind
        self._listing = Listing(shelves)
        self._records = records
        self._lock = threading.RLock()
        self._names: tuple[int, dict[str, NamedFile]] = -1, {}
        self._stems: tuple[int, list[str]] = -1, []
        self._grant: Grant | None = None

    def granted(self, grant: Grant) -> "NamedFiles":
        """The same folder, as if it had no other files."""
        view = copy.copy(self)
        view._grant = grant
        view._names, view._stems = (-1, {}), (-1, [])
        return view

    def at(self, anchored: str) -> NamedFile | None:
        """It may have gone since."""
        with self._lock:
            return next((e for e in self._spelt_like(anchored) if e.anchored == anchored), None)

    def find(
        self,
        name: str,
        held: Container[str] = (),
        others: Iterable[str] = (),
        is_request: bool = True,
    ) -> NamedFile:
        """A request's name is bound to its file's folder. `others` are further names to suggest."""
        with self._lock:
            self._listing.update()
            if not (meaning := self._meaning(name, held)).candidates:
                self._update()
                meaning = self._meaning(name, held)
            if not meaning.file:
                raise self._refusal(name, meaning, others)
            if is_request and self._records and not name.startswith(ANCHOR):
                self._records.note(self._kind.noun, meaning.key, meaning.file, meaning.record)
            return meaning.file

    def name_of(
        self, file: NamedFile, held: Container[str] = (), taken: Container[str] = ()
    ) -> str:
        """The plainest that has its folder in it and means it now."""
        with self._lock:
            free = (each for each in file.own_names() if each not in taken)
            return next((each for each in free if self._means(each, file, held)), file.anchored)

    def names(self) -> dict[str, NamedFile]:
        """For each file the name that has its folder in it, and its bare one if that means it."""
        with self._lock:
            self._update()
            if self._names[0] != self._listing.version:
                present = self._seen(self._listing.present)
                names = {self.name_of(each): each for each in present}
                for bare in {each.bare for each in present} - names.keys():
                    if file := self._meaning(bare, ()).file:
                        names[bare] = file
                self._names = self._listing.version, names
            return self._names[1]

    def files(self) -> dict[NamedFile, bool]:
        """Each with whether its path is a further one, through a link to a folder."""
        with self._lock:
            self._update()
            present = self._listing.present
            return {each: present[each] for each in self._seen(present)}

    def look(self) -> int:
        """Brings the listing up to date, and gives a number that changes when that does."""
        with self._lock:
            self._listing.update()
            return self._listing.version

    def ever_listed(self) -> list[NamedFile]:
        with self._lock:
            return self._seen(self._listing.known)

    def _seen(self, files: Iterable[NamedFile]) -> list[NamedFile]:
        """A pattern is for a file's path. Its bare name says nothing of whose it is."""
        if not (grant := self._grant):
            return list(files)
        return [each for each in files if any(name in grant for name in each.own_names())]

    def _spelt_like(self, name: str) -> list[NamedFile]:
        return self._seen(self._listing.spelt_like(name))

    def _update(self) -> None:
        self._listing.update(thoroughly=True)
        if self._listing.is_cut:
            raise FailedPreconditionError(
                f"{self._kind.setting} has over {MAX_FOLDER_FILES} files: "
                "the operator must remove some"
            )

    def _means(self, name: str, file: NamedFile, held: Container[str]) -> bool:
        """Most files have no rival, and that shows without asking the disk about them."""
        if len(self._spelt_like(name)) == 1 and not self._record(self._key(name, [file])):
            return True
        return self._meaning(name, held).file == file

    def _meaning(self, name: str, held: Container[str]) -> _Meaning:
        for ranked in self._ranked(name[:_LONGEST_NAME]):
            key = self._key(name, ranked)
            record = None if name.startswith(ANCHOR) else self._record(key)
            meant = record.file if record else ""
            copies = [each for each in ranked if each.anchored in held and not self._is_there(each)]
            if own := [each for each in copies if each.anchored == meant]:
                return _Meaning(own, key, record)
            if files := self._by_real_path(ranked, meant) or [[each] for each in copies]:
                has_moved = bool(record and len(files) == 1 and not record.allows(files[0]))
                return _Meaning([aliases[0] for aliases in files], key, record, has_moved)
        return _Meaning((), "", None)

    def _ranked(self, name: str) -> Iterator[list[NamedFile]]:
        """The files that have this spelling, in groups of one rank, with the closest first."""
        ranks = defaultdict[_Rank, list[NamedFile]](list)
        folded = self._folded(name)
        for file in set(self._spelt_like(name)):
            own = (rank for rank, each in file.spellings() if self._folded(each) == folded)
            if rank := min(own, default=None):
                ranks[rank, not _is_full_name(name, file)].append(file)
        return (ranks[each] for each in sorted(ranks))

    def _by_real_path(self, files: Iterable[NamedFile], meant: str) -> list[list[NamedFile]]:
        """Links to one file are no rivals. Its first path is the one in use, or has no link."""
        found = defaultdict[str, list[NamedFile]](list)
        for file in filter(self._is_there, sorted(files, key=lambda each: each.inner)):
            found[os.path.realpath(file.path)].append(file)
            if len(found) > _MOST_CANDIDATES:
                break
        for real, aliases in found.items():
            aliases.sort(key=lambda each: (each.anchored != meant, not _is_at(each, real)))
        return list(found.values())

    def _is_there(self, file: NamedFile) -> bool:
        return file in self._listing.present and os.access(file.path, os.F_OK)

    def _folded(self, name: str) -> str:
        return plain(name).lower() if self._kind.in_any_case else plain(name)

    def _key(self, name: str, files: Iterable[NamedFile]) -> str:
        """Spellings share a record, but folders that differ only in letter case do not."""
        is_exact = "/" in name and any(_is_full_name(name, each) for each in files)
        key = name if is_exact else self._folded(name)
        return f"{self._grant.caller}\n{key}" if self._grant else key  # each caller has its own

    def _record(self, key: str) -> Record | None:
        return self._records.get(self._kind.noun, key) if self._records else None

    def _refusal(self, name: str, meaning: _Meaning, others: Iterable[str]) -> NotFoundError:
        noun = self._kind.noun
        candidates = meaning.candidates
        if not candidates:
            known = sorted({*others, *self._stems_near(name)})
            advice = suggestion(name, known) if known else "this server has none"
            return NotFoundError(f"unknown {noun} {quoted(name)}; {advice}")
        names = [self.name_of(each) for each in candidates[:_MOST_CANDIDATES]]
        if meaning.record and meaning.has_moved:
            was = meaning.record.file
            names[:0] = [self.name_of(each) for each in self._meaning(was, ()).candidates]
            return AmbiguousNameError(
                f"the {noun} name {quoted(name)} has meant {was.removeprefix(ANCHOR)}, and would "
                f"now mean a file in another folder: use {' or '.join(names)}"
            )
        names += ["another's full name"] if candidates[_MOST_CANDIDATES:] else []
        return AmbiguousNameError(
            f"several {noun}s are named {quoted(name)}: use {' or '.join(names)}"
        )

    def _stems_near(self, name: str) -> list[str]:
        """To compare it with every name of a large folder would take seconds."""
        if self._stems[0] != self._listing.version:
            both = ((as_text(e.stem), e.bare) for e in self._seen(self._listing.present))
            self._stems = self._listing.version, sorted({n for pair in both for n in pair})
        stems = self._stems[1]
        start = min(bisect.bisect(stems, name) - _MOST_COMPARED // 2, len(stems) - _MOST_COMPARED)
        return stems[max(0, start) :][:_MOST_COMPARED]


def _is_full_name(name: str, file: NamedFile) -> bool:
    """To the letter."""
    return name in (as_text(file.inner), as_text(file.shelf.prefix + file.inner), file.anchored)


def _is_at(file: NamedFile, real: str) -> bool:
    return Path(os.path.realpath(file.shelf.folder), file.inner) == Path(real)


def walk(root: Path) -> Iterator[Path]:
    """The paths of its files. Links are followed, and each folder is read once."""
    return map(Path, FolderScan(root).files)
