"""The add-ons of one kind in `model_dir`. A file is loaded when a request first names it."""

import copy
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from warmkiln.errors import FailedPreconditionError, NotFoundError, WarmkilnError
from warmkiln_hosting.error_text import without_folders
from warmkiln_hosting.watched import identity_of
from warmkiln_service.config.callers import Grant
from warmkiln_service.config.model_tree import ModelTree
from warmkiln_service.models.formats import tensor_files
from warmkiln_service.models.parts import Part
from warmkiln_service.models.sources.name_records import NameRecords
from warmkiln_service.models.sources.named_files import Kind, NamedFiles
from warmkiln_service.models.sources.spellings import NamedFile, Shelf, by_ending
from warmkiln_service.pipeline.loading.add_on_kinds import AddOnKind
from warmkiln_service.pipeline.loading.add_ons import AddOnLoader

log = logging.getLogger(__name__)

OpenLoader = Callable[[], AbstractContextManager[AddOnLoader]]
_FOLDERS_WEIGHTS = "diffusion_pytorch_model"


class AddOnFiles:
    """Any thread may call it. What it has loaded stays as it was until a reload."""

    def __init__(
        self, kind: AddOnKind, root: Path, records: NameRecords, open_loader: OpenLoader
    ) -> None:
        folders = ModelTree(root.absolute()).folders(kind.folders)
        shelves = [
            Shelf(each, _naming, f"{each.name}/", is_further=bool(at))
            for at, each in enumerate(folders)
        ]
        self._loaded: dict[str, Any] = {}  # by anchored name
        self._is_whole = True
        self._kind = kind
        self._files = NamedFiles(Kind(kind.noun, "model_dir"), shelves, records)
        self._open_loader = open_loader
        self._loading = threading.Lock()
        self._describing = threading.Lock()
        self._outlines: dict[str, tuple[list[int] | None, Part | None]] = {}

    def granted(self, grant: Grant) -> "AddOnFiles":
        """It shares what is loaded."""
        view = copy.copy(self)
        view._files = self._files.granted(grant)
        view._is_whole = False
        return view

    @property
    def loaded(self) -> list[Any]:
        held = self._loaded.copy()
        return [each for name, each in held.items() if self._is_whole or self._files.at(name)]

    def names(self) -> list[str]:
        return sorted(map(self._files.name_of, self._files.files()), key=str.casefold)

    def get(self, name: str, field: str, others: Iterable[str]) -> Any:
        """`others` are further names to suggest. A failure is not kept, as it may pass."""
        try:
            file = self._files.find(name, self._loaded, others)
        except NotFoundError as error:
            raise type(error)(str(error), field=field) from None
        if file.anchored not in self._loaded:
            with self._loading:
                if file.anchored not in self._loaded:
                    self._loaded[file.anchored] = self._load(file, field)
        return self._loaded[file.anchored]

    def outlines(self, read: Callable[[Path], Part]) -> dict[str, Part]:
        """By name, those that are served, each with a module that shows what it fits."""
        with self._describing:
            found = {self._files.name_of(e): self._outline(e, read) for e in self._files.files()}
        return {name: each for name, each in sorted(found.items()) if each}

    def _load(self, file: NamedFile, field: str) -> Any:
        name = self._files.name_of(file)
        try:
            with self._open_loader() as loader:
                return self._kind.load(loader, name, str(file.path))
        except (WarmkilnError, OSError) as error:
            log.error("%s %s: %s", self._kind.noun, name, error)
            problem = without_folders(str(error))
            raise FailedPreconditionError(
                f"the {self._kind.noun} {name} did not load: {problem}", field=field
            ) from None

    def _outline(self, file: NamedFile, read: Callable[[Path], Part]) -> Part | None:
        """None for one that is not served. A request that names it is told why."""
        if file.anchored in self._loaded:
            loaded: Part = self._loaded[file.anchored]
            return loaded
        identity = None
        try:
            identity = identity_of(file.path)
            if self._outlines.get(file.anchored, [None])[0] != identity:
                self._outlines[file.anchored] = identity, read(file.path)
        except Exception as error:  # noqa: BLE001 - one file must not hide the rest
            log.warning("%s is not offered: %s", file.anchored, error)
            self._outlines[file.anchored] = identity, None
        return self._outlines[file.anchored][1]


def _naming(paths: Sequence[str]) -> Iterator[tuple[str, str]]:
    """A folder that diffusers saved is one add-on, unless it only has the config of a file."""
    files = dict(by_ending(tensor_files.ENDINGS)(paths))
    configured = {
        each.removesuffix("config.json") for each in paths if each.endswith("/config.json")
    }
    homes = set[str]()
    for path, stem in files.items():
        home, slash, last = path.rpartition("/")
        if home + slash in configured and last.partition(".")[0] == _FOLDERS_WEIGHTS:
            homes.add(home)
        else:
            yield path, stem
    yield from ((f"{each}/", each) for each in homes)
