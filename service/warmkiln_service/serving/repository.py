"""All that a replica offers by name. One that does not load is reported; the rest are served."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from diffusers import AutoencoderKL, ControlNetModel

from warmkiln.errors import (
    FailedPreconditionError,
    NotFoundError,
    WarmkilnError,
    quoted,
    suggestion,
)
from warmkiln_service.backends.onnxruntime import OnnxRuntimeBackend
from warmkiln_service.backends.onnxruntime.providers import OnnxRuntimeOptions
from warmkiln_service.config.settings import Settings
from warmkiln_service.error_text import without_folders
from warmkiln_service.memory.limits import MemoryLimits
from warmkiln_service.models.hub import Hub
from warmkiln_service.models.lora.library import LoraLibrary
from warmkiln_service.models.parts import Part
from warmkiln_service.models.weight_store import open_weight_store
from warmkiln_service.pipeline.loading import Loader
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.precisions import PrecisionRule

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

    def add(self, name: str, load: Callable[[], T]) -> None:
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
    loras: LoraLibrary
    models: NamedEntries[Model] = field(default_factory=lambda: NamedEntries("model"))
    vaes: NamedEntries[Part] = field(default_factory=lambda: NamedEntries("VAE"))
    controlnets: NamedEntries[Part] = field(default_factory=lambda: NamedEntries("ControlNet"))

    @property
    def by_kind(self) -> dict[str, NamedEntries[Any]]:
        """By their kinds' names in the API."""
        return {"model": self.models, "vae": self.vaes, "controlnet": self.controlnets}

    def problems(self, named_loras: Iterable[str]) -> list[str]:
        """For the operator."""
        found = [each for named in self.by_kind.values() for each in named.problems]
        return [*found, *filter(None, map(self.loras.problem_with, named_loras))]

    @property
    def add_ons(self) -> list[Part]:
        return [*self.vaes.loaded.values(), *self.controlnets.loaded.values()]


def hub_for(settings: Settings) -> Hub:
    return Hub(settings.read_hub_token(), settings.offline)


def load_repository(
    settings: Settings,
    precisions: Mapping[str, PrecisionRule],
    device: torch.device,
    limits: MemoryLimits,
    copies: Path,
) -> ModelRepository:
    """`copies` is a private folder. What did not load is in the log."""
    loras = LoraLibrary(settings.loras, settings.lora_dir, copies)
    repository = ModelRepository(next(iter(settings.models)), loras)
    with open_weight_store(settings.data_dir) as weight_store:
        for_onnx = settings.backend_options.get(OnnxRuntimeBackend.name, {})
        options = OnnxRuntimeOptions.model_validate(for_onnx)
        loader = Loader(
            weight_store, device, hub_for(settings), options, limits, settings.offload_dir
        )

        def model(name: str) -> Model:
            chosen, vae = settings.of_model(name), None
            if chosen.vae in settings.vaes:
                vae = repository.vaes.get(chosen.vae, "vae")
            elif chosen.vae:
                vae = loader.add_on(chosen.vae, AutoencoderKL)
            return loader.model(name, chosen, vae, precisions[name])

        for named, sources, kind in (
            (repository.vaes, settings.vaes, AutoencoderKL),
            (repository.controlnets, settings.controlnets, ControlNetModel),
        ):
            for name, source in sources.items():
                named.add(name, partial(loader.add_on, source, kind))
        for name in settings.models:
            repository.models.add(name, partial(model, name))
    if repository.models.loaded:  # or else the caller's error says it
        for problem in repository.problems(settings.loras):
            log.error("%s", problem)
    return repository


def announce(model: Model) -> None:
    log.info("loaded the model %s (%s)", model.name, model.hash[:12])
    for warning in filter(None, [model.family.eager_reason, *model.placed_modules.warnings()]):
        log.warning("model %s: %s", model.name, warning)
