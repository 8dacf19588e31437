"""The models of `model_dir`. To be served, one is added to the settings' models."""

import itertools
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from warmkiln.errors import NotFoundError
from warmkiln_service.config import model_tree
from warmkiln_service.config.model_tree import ModelTree
from warmkiln_service.config.models import Entry, ModelSettings
from warmkiln_service.config.settings import Settings
from warmkiln_service.models import folder
from warmkiln_service.models.named_files import NamedFiles, by_ending

_ENDINGS = ".safetensors", ".sft", ".gguf", ".ckpt"
_VAE_ENDINGS = ".vae.safetensors", ".vae.pt", ".vae.ckpt"  # AUTOMATIC1111's, beside a checkpoint
_INDEXES = folder.INDEX_FILE, folder.MODULAR_INDEX_FILE


class NotOpenError(Exception):
    """A request names a checkpoint that its snapshot lacks."""


class Checkpoints:
    """Listing them reads no file."""

    def __init__(self, root: Path | None) -> None:
        tree = ModelTree.at(root)
        self._transformers = tree.folders(model_tree.TRANSFORMERS) if tree else []
        # AUTOMATIC1111's comes first.
        own = tree.folders(model_tree.CHECKPOINTS)[::-1] if tree else []
        first = own[0] if own else root
        apart = (*model_tree.TRANSFORMERS, *model_tree.NO_MODELS) if tree and not own else ()
        further = {each: partial(_naming, each, ()) for each in self._transformers}
        naming = partial(_naming, first, apart)
        self._files = NamedFiles(first, "model_dir", "model", naming, further)
        self._clock = itertools.count()
        self._used: dict[str, int] = {}

    def names(self) -> list[str]:
        self._files.refresh()
        return sorted(self._files.whole, key=str.casefold)

    def default(self) -> str | None:
        """The first whole checkpoint, or else the first transformer."""

        def is_a_transformer(name: str) -> bool:
            return any(map(self._files.whole[name].is_relative_to, self._transformers))

        return min(self.names(), key=is_a_transformer, default=None)

    def find(self, name: str, others: Iterable[str] = ()) -> tuple[str, Entry]:
        """Its whole name, and its settings."""
        whole, path = self._files.find(name, list(others))
        if path.name in _INDEXES:
            return whole, str(path.parent.absolute())
        vaes = (path.with_name(path.stem + ending).absolute() for ending in _VAE_ENDINGS)
        vae = next(filter(Path.exists, vaes), "")
        return whole, ModelSettings(source=str(path.absolute()), vae=str(vae))

    def note_use(self, name: str) -> None:
        self._used[name] = next(self._clock)

    def latest_first(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda each: -self._used.get(each, -1))


def _naming(root: Path | None, apart: Collection[str], inner: Path) -> tuple[Path, int] | None:
    """A diffusers folder is one model, unless it holds the configs of a file with its name."""
    if len(inner.parts) > 1 and inner.parts[0] in apart:
        return None
    if inner.name in _INDEXES and inner.parent.name:
        return inner.parent, len(_ENDINGS)
    named = by_ending(_ENDINGS)(inner)
    if not (named and root) or inner.name.lower().endswith(_VAE_ENDINGS):
        return None
    homes = (root / each for each in inner.parents[:-1])
    return None if any((home / n).exists() for home in homes for n in _INDEXES) else named


def default_model(settings: Settings) -> str:
    """Of settings that have no checkpoint added."""
    if not (name := next(iter(settings.models), None) or Checkpoints(settings.model_dir).default()):
        raise NotFoundError(f"model_dir has no {', '.join(_ENDINGS)} file, and no model is named")
    return name


def with_checkpoints(
    settings: Settings, names: Iterable[str] = (), everything: bool = False
) -> Settings:
    """With those among its models that `names` or its warm-up list has, if the folder does."""
    checkpoints, models = Checkpoints(settings.model_dir), dict(settings.models)
    warmed = (name or default_model(settings) for each in settings.warmup for name in each.models)
    for name in (*names, *warmed, *(checkpoints.names() if everything else ())):
        with suppress(NotFoundError):  # whoever asks for it is told
            if name not in models:
                models.setdefault(*checkpoints.find(name))
    return settings.model_copy(update={"models": models}) if settings.model_dir else settings
