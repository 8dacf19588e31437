"""The models of `model_dir`. To be served, one is added to the settings' models."""

import copy
import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from warmkiln.errors import NotFoundError
from warmkiln_service.config import model_tree
from warmkiln_service.config.callers import Grant
from warmkiln_service.config.model_tree import ModelTree
from warmkiln_service.config.models import Entry, ModelSettings, in_full
from warmkiln_service.config.settings import Settings
from warmkiln_service.models.formats import folder, tensor_files
from warmkiln_service.models.sources.name_records import NameRecords
from warmkiln_service.models.sources.named_files import Kind, NamedFiles
from warmkiln_service.models.sources.spellings import ANCHOR, NamedFile, Shelf, as_text, by_ending

_KIND = Kind("model", "model_dir")
_ENDINGS = ".safetensors", ".sft", ".gguf", ".ckpt"
_VAE_ENDINGS = ".vae.safetensors", ".vae.pt", ".vae.ckpt"  # AUTOMATIC1111's, beside a checkpoint
_INDEXES = folder.INDEX_FILE, folder.MODULAR_INDEX_FILE
_DENOISERS = "unet", "transformer"


class NotOpenError(Exception):
    """A request names a checkpoint that its snapshot lacks."""


class Checkpoints:
    """Listing them reads no file. `named` are the operator's own models, whose names come first."""

    def __init__(
        self,
        root: Path | None,
        records: NameRecords | None = None,
        named: Mapping[str, Entry] | None = None,
    ) -> None:
        self._root = root and root.absolute()
        self._named = dict(named or {})
        self._shelves = _shelves(self._root) if self._root else []
        self._files = NamedFiles(_KIND, self._shelves, records)
        self._files.look()  # so that one that is opened at start is known if it goes
        # A model has one name for all callers, so these give it, whatever a caller sees.
        self._all_files = self._files
        self._all_named = self._named
        self._clock = itertools.count()
        self._used: dict[str, int] = {}

    @staticmethod
    def of(settings: Settings) -> "Checkpoints":
        return Checkpoints(settings.model_dir, NameRecords(settings.data_dir), settings.models)

    def granted(self, grant: Grant) -> "Checkpoints":
        view = copy.copy(self)
        view._files = self._files.granted(grant)
        view._named = {name: each for name, each in self._named.items() if name in grant}
        return view

    def has(self, name: str, anchored: str) -> bool:
        """Whether this is one of its files, under a name of its own."""
        return bool((file := self._files.at(anchored)) and name in file.own_names())

    def names(self) -> list[str]:
        return sorted((self._name_of(each, {}) for each in self._files.files()), key=str.casefold)

    def default(self) -> str | None:
        """The first in alphabetical order. A folder for whole checkpoints comes before the rest."""
        files = self._files.files()

        def place(file: NamedFile) -> tuple[object, ...]:
            is_apart = bool(self._shelves[0].prefix) and file.shelf.is_further
            path = file.shelf.prefix + file.stem
            ending = file.path.suffix.lower()
            rank = _ENDINGS.index(ending) if ending in _ENDINGS else len(_ENDINGS)
            return is_apart, files[file], path.casefold(), path, rank

        return self._name_of(min(files, key=place), {}) if files else None

    def find(self, name: str) -> tuple[str, Entry]:
        """The name to serve it under, and its settings."""
        file = self._files.find(name, others=self._named, is_request=False)
        own = self._name_of(file, {})
        path = file.path
        if file.inner.endswith("/"):
            return own, str(path)
        vaes = (path.with_name(path.stem + ending) for ending in _VAE_ENDINGS)
        return own, ModelSettings(source=str(path), vae=str(next(filter(Path.exists, vaes), "")))

    def requested(self, name: str, opened: Mapping[str, str]) -> str:
        """The name under which it is served, or would be. `opened` has each open one's file."""
        file = self._files.find(name, set(opened.values()), self._named)
        own = (each for each, its_file in opened.items() if its_file == file.anchored)
        return next(own, None) or self._name_of(file, opened)

    def file_of(self, entry: Entry) -> str:
        """Its anchored name. A name may come to mean another file, and this one cannot."""
        path = Path(in_full(entry).source)
        if not (self._root and path.is_relative_to(self._root)):
            return ""
        return as_text(f"{ANCHOR}{path.relative_to(self._root)}{'/' if path.is_dir() else ''}")

    def _name_of(self, file: NamedFile, opened: Collection[str]) -> str:
        """One that the operator has given to this same file, to change its settings, is free."""
        named = self._all_named
        taken = (
            name
            for name in file.own_names()
            if name in opened or (name in named and not _is_at(named[name], file))
        )
        return self._all_files.name_of(file, taken=set(taken))

    def note_use(self, name: str) -> None:
        self._used[name] = next(self._clock)

    def latest_first(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda each: -self._used.get(each, -1))


def _is_at(entry: Entry, file: NamedFile) -> bool:
    source = Path(in_full(entry).source).expanduser()
    return os.path.realpath(source) == os.path.realpath(file.path)


def _shelves(root: Path) -> list[Shelf]:
    if not (tree := ModelTree.at(root)):
        add_ons = (*model_tree.CONTROLNETS, *model_tree.UPSCALERS)
        return [Shelf(root, partial(_naming, apart=tuple(f"{each}/" for each in add_ons)))]

    def shelf(home: Path, names: Sequence[str], is_further: bool) -> Shelf:
        links = (n for n in names if n != home.name and (root / n).resolve() == home.resolve())
        return Shelf(home, _naming, f"{home.name}/", tuple(f"{n}/" for n in links), is_further)

    transformers = model_tree.TRANSFORMERS
    whole = model_tree.CHECKPOINTS
    further = [shelf(each, transformers, True) for each in tree.folders(transformers)]
    if own := tree.folders(whole[::-1]):  # AUTOMATIC1111's comes first
        return [shelf(own[0], whole, False), *further]
    apart = tuple(f"{each}/" for each in (*transformers, *model_tree.NO_MODELS))
    return [Shelf(root, partial(_naming, apart=apart)), *further]


def _naming(paths: Sequence[str], apart: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """A diffusers folder is one model, unless it only serves a file with its name."""
    paths = [each for each in paths if not each.startswith(apart)]
    homes = {home for home, _, last in (each.rpartition("/") for each in paths) if last in _INDEXES}
    homes.discard("")
    stems = set[str]()
    whole = set[str]()
    for path, stem in by_ending((*_ENDINGS, *tensor_files.ENDINGS))(paths):
        pieces = path.split("/")
        if homes.intersection("/".join(pieces[:end]) for end in range(1, len(pieces))):
            whole.update(["/".join(pieces[:-2])] if pieces[-2] in _DENOISERS else [])
        elif path.lower().endswith(_ENDINGS) and not path.lower().endswith(_VAE_ENDINGS):
            stems.add(stem)
            yield path, stem
    yield from ((f"{each}/", each) for each in homes if each in whole or each not in stems)


def default_model(settings: Settings) -> str:
    """Of settings that have no checkpoint added."""
    if not (name := next(iter(settings.models), None) or Checkpoints.of(settings).default()):
        raise NotFoundError(f"model_dir has no {', '.join(_ENDINGS)} file, and no model is named")
    return name


def with_checkpoints(
    settings: Settings, names: Iterable[str] = (), everything: bool = False
) -> Settings:
    """With those among its models that `names` or its warm-up list has, if the folder does."""
    checkpoints = Checkpoints.of(settings)
    models = dict(settings.models)
    warmed = (name or default_model(settings) for each in settings.warmup for name in each.models)
    for name in (*names, *warmed, *(checkpoints.names() if everything else ())):
        with suppress(NotFoundError):  # whoever asks for it is told
            if name not in settings.models:
                models.setdefault(*checkpoints.find(name))
    return settings.model_copy(update={"models": models}) if settings.model_dir else settings
