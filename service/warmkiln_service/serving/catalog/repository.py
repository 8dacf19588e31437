"""All that a replica offers by name. One that does not load is reported; the rest are served."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from warmkiln.errors import (
    FailedPreconditionError,
    NotFoundError,
    WarmkilnError,
    quoted,
    suggestion,
)
from warmkiln_hosting.error_text import without_folders
from warmkiln_service.config.callers import Caller
from warmkiln_service.config.settings import Settings
from warmkiln_service.memory.limits import MemoryLimits
from warmkiln_service.models.add_ons.lora.library import LoraLibrary
from warmkiln_service.models.add_ons.textual_inversion import EmbeddingLibrary
from warmkiln_service.models.parts import Part
from warmkiln_service.models.shared_weights import SharedWeights
from warmkiln_service.models.sources.name_records import NameRecords
from warmkiln_service.models.sources.named_files import AmbiguousNameError
from warmkiln_service.models.sources.unused_weights import beyond
from warmkiln_service.models.sources.weight_store import open_weight_store
from warmkiln_service.pipeline.components.autoencoders import is_tiny
from warmkiln_service.pipeline.loading.add_on_kinds import ADD_ON_KINDS, VAE, AddOnKind
from warmkiln_service.pipeline.loading.add_ons import AddOnLoader
from warmkiln_service.pipeline.loading.loader import Loader
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.precisions import PrecisionRule
from warmkiln_service.pipeline.upscaler import UPSCALERS
from warmkiln_service.serving.catalog.add_on_files import AddOnFiles, OpenLoader
from warmkiln_service.serving.catalog.checkpoints import Checkpoints, NotOpenError, default_model

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class NamedEntries(Generic[T]):
    kind: str
    loaded: dict[str, T] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # for callers, so with no paths
    problems: list[str] = field(default_factory=list)  # for the operator

    def get(self, name: str, field: str) -> T:
        if name in self.failures:
            raise FailedPreconditionError(
                f"the {self.kind} {name} did not load: {self.failures[name]}", field=field
            )
        if name not in self.loaded:
            advice = suggestion(name, self.loaded) if self.loaded else "this server has none"
            raise NotFoundError(f"unknown {self.kind} {quoted(name)}; {advice}", field=field)
        return self.loaded[name]

    def only(self, is_kept: Callable[[str], bool]) -> "NamedEntries[T]":
        loaded = {name: each for name, each in self.loaded.items() if is_kept(name)}
        failures = {name: each for name, each in self.failures.items() if is_kept(name)}
        return NamedEntries(self.kind, loaded, failures)

    def add(self, name: str, load: Callable[[], T]) -> None:
        if name in self.loaded or name in self.failures:
            return
        try:
            self.loaded[name] = load()
        except (WarmkilnError, OSError) as error:
            problem = str(error)
        except Exception as error:  # files that are wrong in some new way must not stop the rest
            log.exception("could not load the %s %s", self.kind, name)
            problem = f"it failed with a {type(error).__name__}: see the server's log"
        else:
            return
        self.failures[name] = without_folders(problem)
        self.problems.append(f"{self.kind} {name}: {problem}")


@dataclass
class ModelRepository:
    default_model: str
    named: Collection[str]  # the models that the operator named. The rest are checkpoints.
    loras: LoraLibrary
    embeddings: EmbeddingLibrary
    checkpoints: Checkpoints
    default_file: str  # its anchored name, if the default model is a checkpoint
    models: NamedEntries[Model] = field(default_factory=lambda: NamedEntries("model"))
    add_ons: Mapping[AddOnKind, NamedEntries[Any]] = field(
        default_factory=lambda: {each: NamedEntries(each.noun) for each in ADD_ON_KINDS}
    )
    add_on_files: Mapping[AddOnKind, AddOnFiles] = field(default_factory=dict)
    whole: "ModelRepository | None" = None  # if this is one caller's part of it

    @staticmethod
    def empty(settings: Settings, copies: Path, open_loader: OpenLoader) -> "ModelRepository":
        """`settings` have no checkpoint added, and `copies` is a private folder."""
        records = NameRecords(settings.data_dir)
        checkpoints = Checkpoints.of(settings)
        default = default_model(settings)
        return ModelRepository(
            default_model=default,
            named=tuple(settings.models),
            loras=LoraLibrary(settings.loras, settings.lora_dir, copies, records),
            embeddings=EmbeddingLibrary(settings.embedding_dir, records),
            checkpoints=checkpoints,
            default_file=""
            if settings.models
            else checkpoints.file_of(checkpoints.find(default)[1]),
            add_on_files={
                kind: AddOnFiles(kind, settings.model_dir, records, open_loader)
                for kind in ADD_ON_KINDS
                if kind.folders and settings.model_dir
            },
        )

    def granted_to(self, caller: Caller) -> "ModelRepository":
        """As if there were nothing else. It shares all that is loaded, and it blocks."""
        models, add_ons = caller.grant("models"), caller.grant("add_ons")
        checkpoints = self.checkpoints.granted(models)

        def is_granted(name: str) -> bool:
            model = self.models.loaded.get(name)
            is_its_file = model and checkpoints.has(name, model.file)
            return bool(is_its_file or (name in self.named and name in models))

        named = tuple(filter(is_granted, self.named))
        is_usual = self.default_model in named
        default = self.default_model if is_usual else next(iter(named), "") or checkpoints.default()
        return ModelRepository(
            default_model=default or "",
            named=named,
            loras=self.loras.granted(caller.grant("loras")),
            embeddings=self.embeddings.granted(caller.grant("embeddings")),
            checkpoints=checkpoints,
            default_file=checkpoints.file_of(checkpoints.find(default)[1])
            if default and not named
            else "",
            models=self.models.only(is_granted),
            add_ons={kind: each.only(add_ons.__contains__) for kind, each in self.add_ons.items()},
            add_on_files={kind: each.granted(add_ons) for kind, each in self.add_on_files.items()},
            whole=self,
        )

    @property
    def by_kind(self) -> dict[str, NamedEntries[Any]]:
        """By their kinds' names in the API."""
        return {"model": self.models} | {kind.name: each for kind, each in self.add_ons.items()}

    @property
    def opened(self) -> list[str]:
        """The checkpoints among its models, with the one that was used last first."""
        return self.checkpoints.latest_first(self.models.loaded.keys() - self.named)

    def model(self, name: str) -> Model:
        """No name means the default. Raises NotOpenError for a checkpoint that it lacks."""
        if not (name or self.default_model):
            raise NotFoundError("this server has no model for you: ask its operator", field="model")
        try:
            own = self._own_name(name or self.default_model)
        except AmbiguousNameError:
            if name or not self.default_file:
                raise
            own = self._own_name(self.default_file)  # a file that came later shares its name
        if own not in self.named:
            self.checkpoints.note_use(own)
            if own not in self.models.loaded:
                raise NotOpenError(own)
        return self.models.get(own, "model")

    def _own_name(self, name: str) -> str:
        """The one under which the model is served."""
        if name in self.named:
            return name
        whole = self.whole or self
        opened = {n: each.file for n, each in whole.models.loaded.items() if n not in whole.named}
        try:
            return self.checkpoints.requested(name, opened)
        except NotFoundError as error:
            raise type(error)(str(error), field="model") from None

    def preview_vae(self, model: Model, name: str) -> Part | None:
        """One name may be set for all models, and serves those that it fits."""
        vaes = (self.whole or self).add_ons[VAE]  # it is the operator's choice, so needs no grant
        vae: Part | None = vaes.get(name, "preview_vae") if name else None
        if vae and not is_tiny(vae.value.config):
            raise FailedPreconditionError(f"its preview_vae, {name}, must be a tiny VAE")
        return vae if vae and VAE.fits(model, name, vae) else None

    def problems(self, named_loras: Iterable[str]) -> list[str]:
        """For the operator."""
        found = [each for named in self.by_kind.values() for each in named.problems]
        return [*found, *filter(None, map(self.loras.problem_with, named_loras))]

    def loaded(self, kind: AddOnKind) -> list[Any]:
        files = self.add_on_files.get(kind)
        return [*self.add_ons[kind].loaded.values(), *(files.loaded if files else ())]

    @property
    def add_on_parts(self) -> list[Part]:
        loaded = ((kind, each) for kind in self.add_ons for each in self.loaded(kind))
        return [part for kind, each in loaded for part in kind.parts(each)]

    def offered(self, kind: AddOnKind) -> dict[str, Any]:
        """By name, with enough of each to tell what it fits. It blocks."""
        named = self.add_ons[kind]
        found: Mapping[str, Any] = {}
        if files := self.add_on_files.get(kind):
            found = files.outlines(kind.outline) if kind.outline else dict.fromkeys(files.names())
        taken = {*named.loaded, *named.failures}
        return named.loaded | {name: each for name, each in found.items() if name not in taken}

    def model_names(self) -> set[str]:
        """Of all that it has loaded or could open. It blocks."""
        return {*self.models.loaded, *self.checkpoints.names()}

    def add_on_names(self, kind: AddOnKind) -> set[str]:
        """It blocks."""
        files = self.add_on_files.get(kind)
        return {*self.add_ons[kind].loaded, *(files.names() if files else ())}

    def find(self, kind: AddOnKind, name: str, field: str) -> Any:
        """The operator's names come before those of files. It blocks."""
        named = self.add_ons[kind]
        files = self.add_on_files.get(kind)
        if files and name not in (*named.loaded, *named.failures):
            return files.get(name, field, named.loaded)
        return named.get(name, field)

    def add_on(self, kind: AddOnKind, name: str, model: Model, field: str) -> Any:
        """For a request. Raises unless it is there, and fits."""
        loaded = self.find(kind, name, field)
        kind.check(model, name, loaded)
        return loaded


@contextmanager
def open_loader(
    settings: Settings,
    precisions: Mapping[str, PrecisionRule],
    device: torch.device,
    limits: MemoryLimits,
    shared: SharedWeights,
) -> Iterator[AddOnLoader]:
    """It holds the lock of the weight store."""
    with open_weight_store(settings.data_dir) as weight_store:
        loader = replace(Loader.of(settings, weight_store, device), limits=limits, shared=shared)
        of_upscalers = precisions.get(UPSCALERS, PrecisionRule())
        yield AddOnLoader(loader, settings.image_encoders, settings, of_upscalers)


def load_repository(
    settings: Settings,
    precisions: Mapping[str, PrecisionRule],
    device: torch.device,
    limits: MemoryLimits,
    repository: ModelRepository,
    shared: SharedWeights,
) -> ModelRepository:
    """Adds to it all that `settings` name and it has not tried. What did not load is in the log."""
    known = repository.problems(())
    with open_loader(settings, precisions, device, limits, shared) as add_ons:
        loader = add_ons.loader

        def model(name: str) -> Model:
            chosen = settings.of_model(name)
            vae = None
            if chosen.vae in settings.vaes:
                vae = repository.add_ons[VAE].get(chosen.vae, "vae")
            elif chosen.vae:
                vae = VAE.load(add_ons, chosen.vae, chosen.vae)
            made = loader.model(name, chosen, vae, precisions[name])
            made.file = repository.checkpoints.file_of(chosen)
            repository.preview_vae(made, chosen.preview_vae)
            return made

        for kind, named in repository.add_ons.items():
            for name, source in kind.sources(settings).items():
                named.add(name, partial(kind.load, add_ons, name, source))
        for name in settings.models:
            repository.models.add(name, partial(model, name))
        unused = loader.weight_store.unused(settings.model_dir)
        for each in beyond(settings.unused_weights_size, unused):
            log.info("removing the unused copy %s, for unused_weights_size", each.path.name[:12])
            each.remove()
    if repository.models.loaded or settings.model_dir:  # or else the caller's error says it
        for problem in (each for each in repository.problems(settings.loras) if each not in known):
            log.error("%s", problem)
    return repository


def announce(*models: Model) -> None:
    for model in models:
        log.info("loaded the model %s (%s)", model.name, model.hash[:12])
        if model.recognition:
            log.info("model %s is %s", model.name, model.recognition)
        for warning in filter(None, [model.family.eager_reason, *model.placed_modules.warnings()]):
            log.warning("model %s: %s", model.name, warning)
