"""A job as a call of diffusers' own pipeline. A run and a rehearsal differ only in `compute`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from warmkiln_service.backends.base import MEMO, Tensors
from warmkiln_service.pipeline import deep_cache, schedulers
from warmkiln_service.pipeline.components import (
    LASTING_INPUTS,
    UNET_DENOISER,
    UNET_SHALLOW_STEP,
    VAE_DECODER,
    Component,
)
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.prompts import token_count
from warmkiln_service.pipeline.stand_ins import stand_in

Compute = Callable[[Component, Tensors], Tensors]


class _Denoiser:
    """Holds all that lasts from one step to the next, so that requests share none of it."""

    def __init__(self, compute: Compute, deep_cache_interval: int) -> None:
        self._compute = compute
        self._interval = deep_cache_interval
        self._calls = 0
        self._features: Tensors = {}
        self._memos: dict[str, Tensor] = {}
        self._lasting: Tensors = {}

    def __call__(self, *arguments: object, **keywords: object) -> tuple[Tensor]:
        inputs = UNET_DENOISER.gather(*arguments, **keywords)
        if any(inputs[name] is not tensor for name, tensor in self._lasting.items()):
            self._memos = {}
        self._lasting = {name: inputs[name] for name in LASTING_INPUTS}
        if deep_cache.is_shallow(self._calls, self._interval):
            outputs = self._compute(UNET_SHALLOW_STEP, {**inputs, **self._features, **self._memos})
        else:
            outputs = self._compute(UNET_DENOISER, {**inputs, **self._memos})
            if self._interval > 1:
                self._features = {deep_cache.FEATURES: outputs[deep_cache.FEATURES]}
        self._calls += 1
        self._memos |= {name: each for name, each in outputs.items() if name.startswith(MEMO)}
        return (outputs["output"],)


def prepare(job: Job, compute: Compute, other_parts: Mapping[str, Any]) -> Any:
    """A pipeline for this job alone, with stand-ins for its heavy modules."""
    model = job.model

    def decode(*arguments: object, **keywords: object) -> tuple[Tensor]:
        return (compute(VAE_DECODER, VAE_DECODER.gather(*arguments, **keywords))["output"],)

    def double(component: Component, call: Callable[..., object]) -> tuple[str, nn.Module]:
        module = model.parts[component.part]
        return component.part, stand_in(module, model.device, component.method, call)

    doubles = [
        double(UNET_DENOISER, _Denoiser(compute, job.deep_cache_interval)),
        double(VAE_DECODER, decode),
        *(double(each, each.gather) for each in model.family.text_encoders.values()),
    ]
    scheduler = schedulers.new_scheduler(job.scheduler, model.parts["scheduler"])
    return model.pipeline_with({**dict(doubles), **other_parts, "scheduler": scheduler})


def perform(pipeline: Any, job: Job, compute: Compute, **options: Any) -> Any:
    shape, prompts = job.shape, job.model.prompts
    embeddings = prompts.embed(compute, job.prompt, shape.prompt_tokens)
    if shape.guided:
        if pipeline.config.get("force_zeros_for_empty_prompt") and not token_count(
            job.negative_prompt
        ):
            negative = {name: torch.zeros_like(each) for name, each in embeddings.items()}
        else:
            negative = prompts.embed(compute, job.negative_prompt, shape.prompt_tokens)
        embeddings |= {f"negative_{name}": each for name, each in negative.items()}
    return pipeline(
        **embeddings,
        width=shape.width,
        height=shape.height,
        num_images_per_prompt=shape.batch_size,
        num_inference_steps=job.steps,
        guidance_scale=job.guidance_scale,
        generator=[torch.Generator("cpu").manual_seed(seed) for seed in job.seeds],
        **options,
    )
