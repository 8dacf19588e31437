"""The stage that turns a job's prompts into a pipeline's arguments, as its family declares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from warmkiln_service.backends.base import Tensors
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.prompts.reader import Encoded, PromptReader
from warmkiln_service.pipeline.proxies.transfers import without_waiting
from warmkiln_service.pipeline.schedulers import Sampling
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.stages.base import Batch
from warmkiln_service.pipeline.stages.hooks import Hooks
from warmkiln_service.pipeline.stages.pipelines import PipelineParts


@dataclass(frozen=True)
class EncodePrompts:
    """A family with a prior runs that here too."""

    model: Model
    shape: Shape

    def run(self, job: Job, hooks: Hooks, batch: Batch) -> Batch:
        context = _PromptContext(job, hooks, self.model, self.shape, batch.noise)
        with without_waiting(hooks.device):
            return replace(batch, conditions=self.model.family.conditions(context))


@dataclass(frozen=True)
class _PromptContext(PipelineParts):
    """The `PassContext` that a family is given."""

    noise: Sequence[torch.Generator]

    def texts(self) -> tuple[str, str | None]:
        return self.job.prompt, self.job.negative_prompt if self.shape.guided else None

    def encode_prompt(self, text: str) -> Any:
        pipeline = self.model.pipeline_with(self.model.family.pipeline, self.job.sampling, {})
        self.give_language_model(pipeline)
        return pipeline.encode_prompt(prompt=text, device=self.hooks.device)

    def encoded(self, *, negative: bool = False) -> Encoded | None:
        if negative and not self.shape.guided:
            return None
        reader = self.model.prompts
        assert isinstance(reader, PromptReader), "only a family with readers asks"

        def encode(component: Component, inputs: Tensors) -> Tensors:
            call = self.proxies.call(component, prompt_tokens=inputs["input_ids"].shape[1])
            return self.hooks.compute(call, inputs)

        prompt, negative_prompt = self.job.prompts
        text = negative_prompt if negative else prompt
        # diffusers skips no layer for the negative prompt, and so guides towards the skipping too.
        skip = min(self.job.clip_skip, reader.most_skipped)
        return reader.encode(encode, text, self.shape.prompt_tokens, skip)

    def config(self, part: str) -> Any:
        return self.model.parts[part].config

    def zeroes_the_negative(self) -> bool:
        usual = "force_zeros_for_empty_prompt" in self.model.family.checkpoint_options
        zeroes = self.model.options.get("force_zeros_for_empty_prompt", usual)
        return bool(
            zeroes and self.shape.guided and not self.model.prompts.count(self.job.negative_prompt)
        )

    def for_each_image(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: torch.cat([each] * self.shape.batch_size) for name, each in tensors.items()}

    def prior_arguments(self) -> dict[str, Any]:
        image = self.job.passes[0].image
        return {
            "prompt": self.job.prompt,
            "negative_prompt": self.job.negative_prompt,
            "width": self.shape.width,
            "height": self.shape.height,
            "guidance_scale": self.job.guidance_scale,
            "images": [image] if image else None,
            "generator": self.noise,
        }

    def run_prior(self, **arguments: Any) -> Any:
        modules = self.proxies.modules(controlnets=(), interval=1)
        pipeline = self.model.pipeline_with(self.model.family.prior, Sampling(), modules)
        return pipeline(
            **arguments,
            num_inference_steps=self.job.prior_steps,
            callback_on_step_end=self.step_callback("prior"),
        )
