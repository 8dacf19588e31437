"""A job as calls of diffusers' own pipelines."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion import rescale_noise_cfg
from PIL import Image
from torch import Tensor

from warmkiln_service.backends.base import Tensors
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline import schedulers
from warmkiln_service.pipeline.calls import ProxySet
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.components.language_models import LANGUAGE_MODEL
from warmkiln_service.pipeline.families.base import Task
from warmkiln_service.pipeline.images import image_prompts
from warmkiln_service.pipeline.images.pictures import Picture, pictures_in
from warmkiln_service.pipeline.images.unmasked import keeping
from warmkiln_service.pipeline.job import Job, Pass
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.prompts.chat import encode_on_device
from warmkiln_service.pipeline.prompts.reader import Encoded, PromptReader
from warmkiln_service.pipeline.proxies.modules import proxy_module
from warmkiln_service.pipeline.proxies.transfers import without_waiting
from warmkiln_service.pipeline.schedulers.paired import Paired
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.stages.hooks import Hooks, PassName, Progress


@functools.cache
def arguments_of(pipeline: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipeline.__call__).parameters


def generators(job: Job) -> list[torch.Generator]:
    return [torch.Generator("cpu").manual_seed(seed) for seed in job.seeds]


def perform(job: Job, hooks: Hooks) -> list[Picture]:
    with without_waiting(hooks.device):
        return _pictures(job, hooks, _last_output(job, hooks))


def _pictures(job: Job, hooks: Hooks, output: Any) -> list[Picture]:
    if not hooks.on_step:  # a shape trace's tensors are empty
        return [Picture(np.zeros((1, 1, 3), np.uint8))] * len(job.seeds)
    return pictures_in(output)


def _last_output(job: Job, hooks: Hooks) -> Any:
    request_shape, first = job.request_shape, job.passes[0]
    context = _PassRunner(job, hooks, job.model, request_shape.shape, generators(job))
    conditions = job.model.family.conditions(context)
    name: PassName = "base"
    task, images = request_shape.task, first.image and [first.image] * len(job.seeds)
    if request_shape.hires:
        small = context.draw(name, task, first, image=images, is_last=False, **conditions)
        images = [
            Image.fromarray(each.pixels).resize(request_shape.hires, Image.Resampling.LANCZOS)
            for each in _pictures(job, hooks, small)
        ]
        context = replace(context, shape=request_shape.shapes[-1], noise=generators(job))
        name, task = "hires", "inpaint" if first.mask else "image"
    last = job.passes[-1]
    if not request_shape.refiner:
        return context.draw(name, task, last, image=images, **conditions)
    handed: dict[str, Any] = {"denoising_end": job.refiner_start, "output_type": "latent"}
    latents = context.draw(name, task, last, image=images, **conditions, **handed).images
    context = replace(
        context, model=request_shape.refiner, shape=replace(context.shape, deep_cache=False)
    )
    taken = {
        "denoising_start": job.refiner_start,
        **request_shape.refiner.family.conditions(context),
    }
    finish = Pass(last.steps, mask=last.mask, kept=last.kept)
    return context.draw(
        "refiner", "inpaint" if last.mask else "image", finish, image=latents, **taken
    )


def _rescaling(unet: Callable[..., Any], scale: float, share: float) -> Callable[..., Any]:
    """Only some of diffusers' pipelines rescale. With both halves the same, all of them keep it."""

    def forward(*arguments: object, **keywords: object) -> tuple[Tensor]:
        negative, positive = unet(*arguments, **keywords)[0].chunk(2)
        guided = negative + scale * (positive - negative)
        return (torch.cat([rescale_noise_cfg(guided, positive, share)] * 2),)

    return forward


def _count_whole_steps(pipeline: Any, steps: int) -> None:
    """A flow pipeline would take each of a step's two calls for a step, and skip too many."""
    if pipeline.scheduler.order > 1 and hasattr(pipeline, "get_timesteps"):
        own = pipeline.get_timesteps
        vars(pipeline)["get_timesteps"] = lambda calls, *others: own(steps, *others)


@dataclass(frozen=True)
class _PassRunner:
    """One model at one size."""

    job: Job
    hooks: Hooks
    model: Model
    shape: Shape
    noise: list[torch.Generator]

    @functools.cached_property
    def _proxies(self) -> ProxySet:
        # A refiner works on the base model's latents, so that model's VAE decodes them.
        vae = self.job.request_shape.vae or self.job.model.held.get("vae")
        parts = {**self.model.held, **({"vae": vae} if vae else {})}
        config = vae and self.job.model.vae_config(vae)
        has_references = bool(self.job.request_shape.references)
        how = self.hooks.compute, self.hooks.device, config, has_references
        return ProxySet(self.model, parts, self.shape, *how)

    def draw(
        self, name: PassName, task: Task, each: Pass, is_last: bool = True, **given: Any
    ) -> Any:
        job, shape = self.job, self.shape
        controlnets = job.request_shape.controlnets if each.controls else ()
        kind = self.model.pipeline_class(task, bool(controlnets))
        images = image_prompts.unet_inputs(
            job.image_prompts * (name != "refiner"), shape, self._run
        )
        interval = job.deep_cache_interval if shape.deep_cache else 1
        parts = self._proxies.modules(controlnets, interval, images)
        if each.kept and each.mask:
            decoder = vars(parts["vae"])
            decoder["decode"] = keeping(decoder["decode"], each.kept, each.mask, job.mask_blur)
        if job.guidance_rescale and shape.guided:
            unet = vars(parts["unet"])
            unet["forward"] = _rescaling(unet["forward"], job.guidance_scale, job.guidance_rescale)
        checker = {"safety_checker": self.hooks.safety_checker if is_last else None}
        pipeline = self.model.pipeline_with(kind, job.sampling, parts | checker, self.noise)
        # Kandinsky's image-to-image pipeline would swap the two, and the image has the size.
        sized = task != "image" or not self.model.family.prior
        options = {
            "width": shape.width if sized else None,
            "height": shape.height if sized else None,
            "num_inference_steps": each.steps,
            self.model.traits.guidance_argument: job.guidance_scale,
            "strength": each.strength,
            "mask_image": each.mask,
            "generator": self.noise,
            "output_type": "pt",
            "callback_on_step_end": self._reporter(name),
            **self.model.family.pass_arguments(task, shape),
            **given,
        }
        if each.references:
            several = self.model.traits.references > 1 and task == "edit"
            references = list(each.references) if several else each.references[0]
            options["image" if task == "edit" else "image_reference"] = references
            options |= self.model.family.read_references(pipeline, each.references, shape)
        if self.model.family.chat:  # it has one prompt, and one picture, for all the images
            options["num_images_per_prompt"] = shape.batch_size
            self._give_language_model(pipeline)
        if controlnets:
            options["image" if task == "text" else "control_image"] = list(each.controls)
            options["controlnet_conditioning_scale"] = list(job.control_scales)
        if self.model.traits.fixed_steps and job.sampling.schedule(self.model.parts["scheduler"]):
            options["sigmas"] = np.linspace(1, 1 / each.steps, each.steps)  # not the checkpoint's
        if task != "text" and schedulers.is_flow(self.model.parts["scheduler"]):
            _count_whole_steps(pipeline, each.steps)
        taken = arguments_of(kind)
        output = pipeline(**{key: value for key, value in options.items() if key in taken})
        if "denoising_end" in given and isinstance(pipeline.scheduler, Paired):
            output.images = pipeline.scheduler.at_a_whole_step(output.images)
        if kind in self.model.family.signed_pipelines:
            output.images = (output.images * 0.5 + 0.5).clamp(0, 1)
        return output

    def _run(self, component: Component, part: Part, inputs: Tensors) -> Tensors:
        return self.hooks.compute(self._proxies.call(component, part), inputs)

    def _give_language_model(self, pipeline: Any) -> None:
        hooks, encoder, own = self.hooks, self.model.held["text_encoder"], vars(pipeline)
        own["text_encoder"] = proxy_module(encoder.value, hooks.device)
        prompt = self.model.family.chat
        assert prompt

        def with_encoder(work: Callable[[Any], Any]) -> Any:
            return LANGUAGE_MODEL.reply(
                self._run(LANGUAGE_MODEL, encoder, LANGUAGE_MODEL.gather(work))
            )

        own["encode_prompt"] = encode_on_device(pipeline, prompt, with_encoder, hooks.remembered)

    def texts(self) -> tuple[str, str | None]:
        return self.job.prompt, self.job.negative_prompt if self.shape.guided else None

    def encode_prompt(self, text: str) -> Any:
        pipeline = self.model.pipeline_with(self.model.family.pipeline, self.job.sampling, {})
        self._give_language_model(pipeline)
        return pipeline.encode_prompt(prompt=text, device=self.hooks.device)

    def encoded(self, *, negative: bool = False) -> Encoded | None:
        if negative and not self.shape.guided:
            return None
        prompts = self.model.prompts
        assert isinstance(prompts, PromptReader), "only a family with readers asks"

        def encode(component: Component, inputs: Tensors) -> Tensors:
            call = self._proxies.call(component, prompt_tokens=inputs["input_ids"].shape[1])
            return self.hooks.compute(call, inputs)

        # diffusers skips no layer for the negative prompt, and so guides towards the skipping too.
        text, skip = self.job.prompts[negative], min(self.job.clip_skip, prompts.most_skipped)
        return prompts.encode(encode, text, self.shape.prompt_tokens, skip)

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
        parts = self._proxies.modules((), 1)
        pipeline = self.model.pipeline_with(self.model.family.prior, schedulers.Sampling(), parts)
        steps, report = self.job.prior_steps, self._reporter("prior")
        return pipeline(**arguments, num_inference_steps=steps, callback_on_step_end=report)

    def _reporter(self, name: PassName) -> Callable[..., Tensors] | None:
        def report(pipeline: Any, index: int, timestep: object, tensors: Tensors) -> Tensors:
            latents = None if name == "prior" else tensors["latents"]
            if self.hooks.on_step:
                self.hooks.on_step(
                    Progress(name, index + 1, pipeline.num_timesteps, self.shape, latents)
                )
            return tensors

        return report
