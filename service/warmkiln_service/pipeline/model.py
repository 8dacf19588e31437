"""A loaded model: its parts, its hashes and its defaults. Requests share it and never change it."""

import copy
import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict

from warmkiln.manifests import key_digest
from warmkiln_service.config.recipe import Precision
from warmkiln_service.memory.placed_modules import PlacedModule, PlacedModules, Role
from warmkiln_service.models.add_ons.lora.matching import Layers
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline import placing, schedulers
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.components.autoencoders import (
    LATENT_SCALING,
    is_tiny,
    pixels_per_latent,
)
from warmkiln_service.pipeline.families.base import PRIOR, Family, Task
from warmkiln_service.pipeline.families.generic import required
from warmkiln_service.pipeline.precisions import PrecisionRule
from warmkiln_service.pipeline.prompts.chat import ChatPromptReader
from warmkiln_service.pipeline.prompts.reader import PromptReader, shared_tokenizers
from warmkiln_service.pipeline.recognition import Recognition
from warmkiln_service.pipeline.schedulers import Sampling
from warmkiln_service.pipeline.schedulers.names import parts_of

_REMEMBERED_SCHEDULES = 2048
_USUAL_STEPS = 20


class Model:
    def __init__(
        self,
        name: str,
        family: Family,
        held: Mapping[str, Part],
        device: torch.device,
        options: Mapping[str, Any],
        placed_modules: PlacedModules,
        precisions: PrecisionRule,
        distilled: bool | None = None,
        latent_scaling: Mapping[str, Any] | None = None,
    ) -> None:
        """`options` are the pipeline's, from the checkpoint's index.

        `latent_scaling` is the checkpoint's own, if its VAE is replaced by one that has another.
        """
        self.name = name
        self.family = family
        self.device = device
        self.held = held
        self.options = options
        self.placed_modules = placed_modules
        self.precisions = precisions
        self.part_hashes = {name: part.hash for name, part in held.items()}
        self._latent_scaling = latent_scaling or {}
        settings = {**options, **self._latent_scaling}
        self.hash = key_digest(self.part_hashes | {k: str(v) for k, v in settings.items()})
        self.parts: dict[str, Any] = {name: part.value for name, part in held.items()}
        self.recognition: Recognition | None = None  # if it came with no configs
        self.file = ""  # its anchored name, if it is in model_dir
        # Each component's blocks, which every planner asks for.
        self.probed: dict[tuple[str, ...], Any] = {}
        self._read_its_pipeline(distilled)

    @property
    def settings_name(self) -> str:
        """Under which the operator's settings for its engines are."""
        return self.name

    def _read_its_pipeline(self, distilled: bool | None) -> None:
        family = self.family
        options = self.options
        self._template = functools.cache(self._new_template)
        # A pipeline corrects the configs of old checkpoints as it is made.
        self.parts["scheduler"] = self._template(family.pipeline).scheduler
        stated = {} if distilled is None else {"distilled": distilled}
        self.traits = family.traits(self.parts, {**options, **stated})
        self.defaults = self.traits.defaults
        readers = [
            replace(each, length=each.length and (self.traits.t5_tokens or each.length))
            for each in family.readers
        ]
        self.tokenizers = shared_tokenizers(self.parts)
        self.prompts: PromptReader | ChatPromptReader = (
            ChatPromptReader(family.chat, self.tokenizers, self._template(family.pipeline))
            if family.chat
            else PromptReader(readers, self.parts | self.tokenizers, self.traits.prompt_tokens)
        )
        self.timesteps = functools.lru_cache(_REMEMBERED_SCHEDULES)(self._timesteps)

    @functools.cached_property
    def latent_scale(self) -> int:
        """With a size in pixels, it gives the size of every tensor."""
        family = self.family
        return 0 if family.is_opaque else pixels_per_latent(self.parts[family.decoder.part].config)

    @functools.cached_property
    def schedulers(self) -> tuple[str, ...]:
        """Those that can sample it."""
        own = self.parts["scheduler"]
        if self.traits.is_flow_map:
            return tuple(n for n in schedulers.NAMES if parts_of(n)[0] in ("default", "euler"))
        if schedulers.is_flow(own) or (self.family.filming and schedulers.is_flow_unipc(own)):
            # Such a pipeline may count on one call of its denoiser in a step.
            is_opaque = self.family.is_opaque
            return tuple(
                n for n in schedulers.NAMES if not (is_opaque and schedulers.calls_twice(n))
            )

        def can_sample(name: str) -> bool:
            # To try each schedule too would add a second to every load.
            runs = self.timesteps(Sampling(schedulers.stand_in(name, own)), _USUAL_STEPS)
            return bool(runs) and not schedulers.not_honoured(name, own)

        return tuple(n for n in self.family.schedulers if n == schedulers.DEFAULT or can_sample(n))

    def can_space_simply(self, scheduler: str) -> bool:
        """Whether that scheduler of its own can follow the spacing `simple`."""
        sampling = Sampling(scheduler, schedulers.SIMPLE)
        if sampling.schedule(self.parts["scheduler"]) != schedulers.SIMPLE:
            return True  # its name's schedule comes first
        return "euler_simple" in self.schedulers and bool(self.timesteps(sampling, _USUAL_STEPS))

    def vae_config(self, vae: Part) -> Any:
        """The scale of the latents is what the denoiser was trained on, whichever VAE is used."""
        own = self.held[self.family.decoder.part].value.config
        if is_tiny(vae.value.config) or (is_tiny(own) and not self._latent_scaling):
            return vae.value.config
        scaling = self._latent_scaling or {key: own[key] for key in LATENT_SCALING if key in own}
        return FrozenDict({**vae.value.config, **scaling})

    @functools.cached_property
    def lora_parts(self) -> Mapping[str, Part]:
        """The denoiser, and the text encoders by their names."""
        encoders = {n: part for n, part in self.held.items() if n.startswith("text_encoder")}
        return {"denoiser": self.held[self.family.denoiser.part], **encoders}

    @functools.cached_property
    def layers(self) -> Layers:
        return Layers(self.name, self.lora_parts, self.family.lora_names)

    @functools.cached_property
    def uncompiled_modules(self) -> list[PlacedModule]:
        """Of the modules that are no component, such as the safety checker."""
        components = {each.part for each in self.family.components}
        return [
            each for each in self.placed_modules.own.values() if each.label.part not in components
        ]

    def precision_of(self, part: Part, component: Component) -> Precision:
        return placing.precision_of(part, self.family, component.name, self.precisions)

    def placed_module(
        self, part: Part, component: Component, precision: Precision | None = None
    ) -> PlacedModule:
        chosen = precision or self.precision_of(part, component)
        return self.placed_modules.of(part, Role((component.part, component.name), chosen))

    def pipeline_class(self, task: Task, controlled: bool = False) -> Any:
        return (self.family.controlled if controlled else self.family.pipelines)[task]

    def redrawing_task(self, first: Task) -> Task | None:
        """That of the hires pass after a first one. None if it cannot redraw a picture."""
        tasks = self.traits.tasks
        if "edit" in tasks and first != "inpaint":
            # An edit is made again from its references, or it would be made twice over.
            return "inpaint" if first == "text" and "inpaint" in tasks else first
        task: Task = "inpaint" if first == "inpaint" else "image"
        if task not in tasks:
            return None
        taken = inspect.signature(self.pipeline_class(task).__call__).parameters
        return task if "strength" in taken else None

    def pipeline_with(
        self,
        kind: Any,
        sampling: Sampling,
        parts: Mapping[str, Any],
        generators: Sequence[torch.Generator] = (),
    ) -> Any:
        """A diffusers pipeline for one request. A copy takes microseconds; a new one, 6 ms."""
        pipeline = copy.copy(self._template(kind))
        given = self._for(kind, {**self.tokenizers, **parts})
        own = {name: part for name, part in given.items() if name in vars(pipeline)}
        vars(pipeline).update(
            own, scheduler=schedulers.new_scheduler(sampling, pipeline.scheduler, generators)
        )
        return pipeline

    def _timesteps(self, sampling: Sampling, steps: int) -> tuple[tuple[float, ...], int] | None:
        """Those, and how many make a step. None if the scheduler cannot do so many steps."""
        try:
            made = schedulers.new_scheduler(sampling, self.parts["scheduler"])
            shifted = {"mu": 1.0} if made.config.get("use_dynamic_shifting") else {}
            made.set_timesteps(steps, **shifted)
        except (ValueError, NotImplementedError):
            return None
        return tuple(made.timesteps.tolist()), getattr(made, "order", 1)

    def _new_template(self, kind: Any) -> Any:
        given = self._for(kind, self.parts) | dict(self.family.fixed_options) | dict(self.options)
        # Each kind makes its own corrections.
        given["scheduler"] = copy.deepcopy(given["scheduler"])
        taken = inspect.signature(kind).parameters
        pipeline = kind(
            **dict.fromkeys(required(kind)) | {n: given[n] for n in taken if n in given}
        )
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def _for(self, kind: Any, parts: Mapping[str, Any]) -> dict[str, Any]:
        if kind is not self.family.prior:
            return dict(parts)
        return {n.removeprefix(PRIOR): part for n, part in parts.items() if n.startswith(PRIOR)}
