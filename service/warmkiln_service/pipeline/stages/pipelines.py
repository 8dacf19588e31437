"""diffusers' own pipelines for one model at one shape, with proxies for their heavy modules."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from warmkiln_service.backends.base import Tensors
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.components.language_models import LANGUAGE_MODEL
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.prompts.chat import encode_on_device
from warmkiln_service.pipeline.proxies.modules import proxy_module
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.stages.hooks import Hooks, PassName, Progress
from warmkiln_service.pipeline.stages.proxy_set import ProxySet


@functools.cache
def arguments_of(pipeline: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipeline.__call__).parameters


@dataclass(frozen=True)
class PipelineParts:
    job: Job
    hooks: Hooks
    model: Model
    shape: Shape

    @functools.cached_property
    def proxies(self) -> ProxySet:
        # A refiner works on the base model's latents, so that model's VAE decodes them.
        vae = self.job.request_shape.vae or self.job.model.held.get("vae")
        return ProxySet(
            model=self.model,
            parts={**self.model.held, "vae": vae} if vae else self.model.held,
            shape=self.shape,
            compute=self.hooks.compute,
            device=self.hooks.device,
            vae_config=self.job.model.vae_config(vae) if vae else None,
            has_references=bool(self.job.request_shape.references),
        )

    def compute(self, component: Component, part: Part, inputs: Tensors) -> Tensors:
        return self.hooks.compute(self.proxies.call(component, part), inputs)

    def give_language_model(self, pipeline: Any) -> None:
        encoder = self.model.held["text_encoder"]
        prompt = self.model.family.chat
        assert prompt

        def with_encoder(work: Callable[[Any], Any]) -> Any:
            outputs = self.compute(LANGUAGE_MODEL, encoder, LANGUAGE_MODEL.gather(work))
            return LANGUAGE_MODEL.reply(outputs)

        own = vars(pipeline)
        own["text_encoder"] = proxy_module(encoder.value, self.hooks.device)
        remembered = self.hooks.remembered
        own["encode_prompt"] = encode_on_device(pipeline, prompt, with_encoder, remembered)

    def step_callback(
        self, name: PassName, on_end: Callable[[], None] = lambda: None
    ) -> Callable[..., Tensors]:
        def report(pipeline: Any, index: int, timestep: object, tensors: Tensors) -> Tensors:
            on_end()
            latents = None if name == "prior" else tensors["latents"]
            at = Progress(name, index + 1, pipeline.num_timesteps, self.shape, latents)
            self.hooks.on_step(at)
            return tensors

        return report
