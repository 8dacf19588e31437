"""All that a replica offers by name. One that does not load is reported; the rest are served."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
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
from warmkiln_service.memory.limits import Limits
from warmkiln_service.models.hub import Hub
from warmkiln_service.models.lora.library import LoraLibrary
from warmkiln_service.models.parts import Part
from warmkiln_service.models.snapshots import open_snapshots
from warmkiln_service.pipeline.loading import Loader
from warmkiln_service.pipeline.model import Model
from warmkiln_service.settings import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")
_PATH_START = re.compile(r"(?<![\w.:/])/")


@dataclass
class Shelf(Generic[T]):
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

    def add(self, name: str, load: Callable[[], T]) -> str:
        """What went wrong, for the operator, or nothing."""
        try:
            self.loaded[name] = load()
        except (WarmkilnError, OSError) as error:
            problem = str(error)
        except Exception as error:  # files that are wrong in some new way must not stop the rest
            log.exception("could not load the %s %s", self.kind, name)
            problem = f"it failed with a {type(error).__name__}: see the server's log"
        else:
            return ""
        self.failures[name] = without_folders(problem)
        self.problems.append(f"{self.kind} {name}: {problem}")
        return self.problems[-1]


@dataclass
class Catalogue:
    default_model: str
    loras: LoraLibrary
    models: Shelf[Model] = field(default_factory=lambda: Shelf("model"))
    vaes: Shelf[Part] = field(default_factory=lambda: Shelf("VAE"))
    controlnets: Shelf[Part] = field(default_factory=lambda: Shelf("ControlNet"))

    @property
    def shelves(self) -> dict[str, Shelf[Any]]:
        """By their kinds' names in the API."""
        return {"model": self.models, "vae": self.vaes, "controlnet": self.controlnets}

    @property
    def add_ons(self) -> list[Part]:
        return [*self.vaes.loaded.values(), *self.controlnets.loaded.values()]


def hub_for(settings: Settings) -> Hub:
    return Hub(settings.read_hub_token(), settings.offline)


def load_catalogue(
    settings: Settings, device: torch.device, limits: Limits, copies: Path
) -> Catalogue:
    """`copies` is a private folder. What did not load is in the log."""
    loras = LoraLibrary(settings.loras, settings.lora_dir, copies)
    catalogue, problems = Catalogue(next(iter(settings.models)), loras), []
    with open_snapshots(settings.data_dir) as snapshots:
        for_onnx = settings.backend_options.get(OnnxRuntimeBackend.name, {})
        options = OnnxRuntimeOptions.model_validate(for_onnx)
        loader = Loader(snapshots, device, hub_for(settings), options, limits, settings.offload_dir)

        def model(name: str) -> Model:
            chosen = settings.of_model(name)
            if chosen.vae in settings.vaes:
                return loader.model(name, chosen, catalogue.vaes.get(chosen.vae, "vae"))
            return loader.model(
                name, chosen, loader.add_on(chosen.vae, AutoencoderKL) if chosen.vae else None
            )

        for shelf, sources, kind in (
            (catalogue.vaes, settings.vaes, AutoencoderKL),
            (catalogue.controlnets, settings.controlnets, ControlNetModel),
        ):
            problems += [shelf.add(n, partial(loader.add_on, s, kind)) for n, s in sources.items()]
        problems += [catalogue.models.add(n, partial(model, n)) for n in settings.models]
    for problem in filter(None, [*problems, *map(loras.problem_with, settings.loras)]):
        log.error("%s", problem)
    return catalogue


def announce(model: Model) -> None:
    log.info("loaded the model %s (%s)", model.name, model.hash[:12])
    for warning in filter(None, [model.family.eager_reason, *model.berths.warnings()]):
        log.warning("model %s: %s", model.name, warning)


def without_folders(message: str) -> str:
    """A folder's name may hold spaces, so the disk is asked where each path's last name starts."""
    for start in reversed([found.start() for found in _PATH_START.finditer(message)]):
        rest = message[start:]
        ends = [found.end() for found in re.finditer("/", rest)]
        real = [end for end in ends[1:] if _is_folder(rest[:end])]
        unbroken = len(rest.partition(" ")[0].rpartition("/")[0]) + 1
        keep = max([*real, unbroken])
        # A part's folder says which file is meant.
        inner = [end for end in ends if end < keep][-1:] if _is_part(rest[:keep]) else []
        message = message[:start] + rest[(inner or [keep])[0] :]
    return message


def _is_folder(text: str) -> bool:
    with suppress(OSError, ValueError):  # too long to be a path
        return Path(text).is_dir()
    return False


def _is_part(text: str) -> bool:
    return Path(text).parent.joinpath("model_index.json").exists()
