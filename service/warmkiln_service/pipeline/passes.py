"""A job as calls of diffusers' own pipelines. A run and a rehearsal differ only in their crew."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion import rescale_noise_cfg
from PIL import Image
from torch import Tensor

from warmkiln_service.backends.base import Tensors
from warmkiln_service.pipeline import schedulers
from warmkiln_service.pipeline.calls import Cast, Compute
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.families.base import Task
from warmkiln_service.pipeline.job import Job, Pass
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.pictures import Picture, pictures_in
from warmkiln_service.pipeline.prompts import Encoded
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.transfers import without_waiting
from warmkiln_service.pipeline.unmasked import keeping

PassName = Literal["prior", "base", "hires", "refiner"]


@dataclass(frozen=True)
class Progress:
    pass_name: PassName
    step: int
    total: int
    shape: Shape
    latents: Tensor | None  # None where they are not a picture yet


@dataclass(frozen=True)
class Crew:
    compute: Compute
    on_step: Callable[[Progress], None] | None = None  # None in a rehearsal, which has no pixels
    safety_checker: Any = None


@functools.cache
def arguments_of(pipeline: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipeline.__call__).parameters


def generators(job: Job) -> list[torch.Generator]:
    return [torch.Generator("cpu").manual_seed(seed) for seed in job.seeds]


def perform(job: Job, crew: Crew) -> list[Picture]:
    with without_waiting(job.model.device):
        return _pictures(job, crew, _last_output(job, crew))


def _pictures(job: Job, crew: Crew, output: Any) -> list[Picture]:
    if not crew.on_step:  # a rehearsal's tensors are empty
        return [Picture(np.zeros((1, 1, 3), np.uint8))] * len(job.seeds)
    return pictures_in(output)


def _last_output(job: Job, crew: Crew) -> Any:
    outline, first = job.outline, job.passes[0]
    scene = _Scene(job, crew, job.model, outline.shape, generators(job))
    conditions = job.model.family.conditions(scene)
    name: PassName = "base"
    task, images = outline.task, [first.image] * len(job.seeds)
    if outline.hires:
        small = scene.draw(name, task, first, image=images, is_last=False, **conditions)
        images = [
            Image.fromarray(each.pixels).resize(outline.hires, Image.Resampling.LANCZOS)
            for each in _pictures(job, crew, small)
        ]
        scene = replace(scene, shape=outline.shapes[-1], noise=generators(job))
        name, task = "hires", "inpaint" if first.mask else "image"
    last = job.passes[-1]
    if not outline.refiner:
        return scene.draw(name, task, last, image=images, **conditions)
    handed: dict[str, Any] = {"denoising_end": job.refiner_start, "output_type": "latent"}
    latents = scene.draw(name, task, last, image=images, **conditions, **handed).images
    scene = replace(scene, model=outline.refiner, shape=replace(scene.shape, deep_cache=False))
    taken = {"denoising_start": job.refiner_start, **outline.refiner.family.conditions(scene)}
    finish = Pass(last.steps, mask=last.mask, kept=last.kept)
    return scene.draw(
        "refiner", "inpaint" if last.mask else "image", finish, image=latents, **taken
    )


def _rescaling(unet: Callable[..., Any], scale: float, share: float) -> Callable[..., Any]:
    """Only some of diffusers' pipelines rescale. With both halves the same, all of them keep it."""

    def forward(*arguments: object, **keywords: object) -> tuple[Tensor]:
        negative, positive = unet(*arguments, **keywords)[0].chunk(2)
        guided = negative + scale * (positive - negative)
        return (torch.cat([rescale_noise_cfg(guided, positive, share)] * 2),)

    return forward


@dataclass(frozen=True)
class _Scene:
    """One model at one size."""

    job: Job
    crew: Crew
    model: Model
    shape: Shape
    noise: list[torch.Generator]

    @functools.cached_property
    def _cast(self) -> Cast:
        # A refiner works on the base model's latents, so that model's VAE decodes them.
        vae = self.job.outline.vae or self.job.model.held.get("vae")
        parts = {**self.model.held, **({"vae": vae} if vae else {})}
        config = vae and self.job.model.vae_config(vae)
        return Cast(self.model, parts, self.shape, self.crew.compute, config)

    def draw(
        self, name: PassName, task: Task, each: Pass, is_last: bool = True, **given: Any
    ) -> Any:
        job, shape = self.job, self.shape
        controlnets = job.outline.controlnets if each.controls else ()
        kind = self.model.pipeline_class(task, bool(controlnets))
        parts = self._cast.stand_ins(
            controlnets, job.deep_cache_interval if shape.deep_cache else 1
        )
        if each.kept and each.mask:
            decoder = vars(parts["vae"])
            decoder["decode"] = keeping(decoder["decode"], each.kept, each.mask, job.mask_blur)
        if job.guidance_rescale and shape.guided:
            unet = vars(parts["unet"])
            unet["forward"] = _rescaling(unet["forward"], job.guidance_scale, job.guidance_rescale)
        checker = {"safety_checker": self.crew.safety_checker if is_last else None}
        pipeline = self.model.pipeline_with(
            kind, job.scheduler, parts | checker, job.timestep_spacing
        )
        # Kandinsky's image-to-image pipeline would swap the two, and the image has the size.
        sized = task != "image" or not self.model.family.prior
        options = {
            "width": shape.width if sized else None,
            "height": shape.height if sized else None,
            "num_inference_steps": each.steps,
            "guidance_scale": job.guidance_scale,
            "strength": each.strength,
            "mask_image": each.mask,
            "generator": self.noise,
            "output_type": "pt",
            "callback_on_step_end": self._reporter(name),
            **given,
        }
        if controlnets:
            options["image" if task == "text" else "control_image"] = list(each.controls)
            options["controlnet_conditioning_scale"] = list(job.control_scales)
        taken = arguments_of(kind)
        output = pipeline(**{key: value for key, value in options.items() if key in taken})
        if kind in self.model.family.signed_pipelines:
            output.images = (output.images * 0.5 + 0.5).clamp(0, 1)
        return output

    def encoded(self, *, negative: bool = False) -> Encoded | None:
        if negative and not self.shape.guided:
            return None
        prompts = self.model.prompts

        def encode(component: Component, inputs: Tensors) -> Tensors:
            call = self._cast.call(component, prompt_tokens=inputs["input_ids"].shape[1])
            return self.crew.compute(call, inputs)

        # As in diffusers, the negative prompt skips no layer.
        text, skip = (
            (self.job.negative_prompt, 0) if negative else (self.job.prompt, self.job.clip_skip)
        )
        return prompts.encode(
            encode, text, self.shape.prompt_tokens, min(skip, prompts.most_skipped)
        )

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
        job, image = self.job, self.job.passes[0].image
        return {
            "prompt": job.prompt,
            "negative_prompt": job.negative_prompt,
            "width": self.shape.width,
            "height": self.shape.height,
            "guidance_scale": job.guidance_scale,
            "images": image and [image],
            "generator": self.noise,
        }

    def run_prior(self, **arguments: Any) -> Any:
        parts = self._cast.stand_ins((), 1) | self.model.prompts.tokenizers
        pipeline = self.model.pipeline_with(self.model.family.prior, schedulers.DEFAULT, parts)
        steps, report = self.job.prior_steps, self._reporter("prior")
        return pipeline(**arguments, num_inference_steps=steps, callback_on_step_end=report)

    def _reporter(self, name: PassName) -> Callable[..., Tensors] | None:
        def report(pipeline: Any, index: int, timestep: object, tensors: Tensors) -> Tensors:
            latents = None if name == "prior" else tensors["latents"]
            if self.crew.on_step:
                self.crew.on_step(
                    Progress(name, index + 1, pipeline.num_timesteps, self.shape, latents)
                )
            return tensors

        return report
