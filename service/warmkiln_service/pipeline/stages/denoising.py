"""The stage that runs a declared family's pipeline once: its denoising loop, and its decoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion import rescale_noise_cfg
from PIL import Image
from torch import Tensor

from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline import schedulers
from warmkiln_service.pipeline.controls.base import Control
from warmkiln_service.pipeline.families.base import Task
from warmkiln_service.pipeline.images import image_prompts
from warmkiln_service.pipeline.images.unmasked import keeping
from warmkiln_service.pipeline.job import Job, Pass
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.proxies.transfers import without_waiting
from warmkiln_service.pipeline.schedulers.paired import Paired
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.stages.base import Batch, pictures_of
from warmkiln_service.pipeline.stages.hooks import Hooks, PassName
from warmkiln_service.pipeline.stages.pipelines import PipelineParts, arguments_of
from warmkiln_service.pipeline.stages.proxy_set import ProxySet
from warmkiln_service.pipeline.stages.redrawing import start_from
from warmkiln_service.pipeline.stages.steering import Steerer


@dataclass(frozen=True)
class Denoise:
    name: PassName
    model: Model
    shape: Shape
    task: Task
    given: Pass
    is_last: bool = True  # only the last pictures go to a safety checker
    # Shares of the steps. With an end, it hands its latents to a pass that starts there.
    start: float | None = None
    end: float | None = None

    def run(self, job: Job, hooks: Hooks, batch: Batch) -> Batch:
        with without_waiting(hooks.device):
            output = self._output(PipelineParts(job, hooks, self.model, self.shape), batch)
            if self.end is not None:
                return replace(batch, start=output.images)
            return replace(batch, pictures=pictures_of(output, len(job.seeds), hooks))

    def _output(self, parts: PipelineParts, batch: Batch) -> Any:
        job = parts.job
        family = self.model.family
        nets = job.request_shape.controlnets if self.given.controls else ()
        steerer = Steerer(job, parts.proxies) if nets and family.steering else None
        of_a_unet = list(zip(nets, job.controls, strict=True)) if nets and not steerer else []
        kind = self.model.pipeline_class(self.task, bool(of_a_unet))
        proxies = replace(parts.proxies, compute=steerer.compute) if steerer else parts.proxies
        modules = self._modules(parts, proxies, of_a_unet)
        pipeline = self.model.pipeline_with(kind, job.sampling, modules, batch.noise)
        family.adjust(pipeline, self.task)
        options = self._options(parts, batch) | self._reference_options(pipeline)
        if batch.start is not None and self._starts_from_noise:
            start_from(pipeline, batch.start, self.given.strength)
        if family.chat:  # it has one prompt, and one picture, for all the images
            options["num_images_per_prompt"] = self.shape.batch_size
            parts.give_language_model(pipeline)
        if steerer:
            steerer.begin(pipeline, self.given.controls, batch.noise)
            options["callback_on_step_end"] = parts.step_callback(self.name, steerer.end_step)
        elif of_a_unet:
            options |= self._control_options(job.controls)
        if self.task != "text" and schedulers.is_flow(self.model.parts["scheduler"]):
            _count_whole_steps(pipeline, self.given.steps)

        taken = arguments_of(kind)
        output = pipeline(**{key: value for key, value in options.items() if key in taken})
        if nets:
            self._warn_of_unused_controls(parts, pipeline.num_timesteps)
        if self.end is not None and isinstance(pipeline.scheduler, Paired):
            output.images = pipeline.scheduler.at_a_whole_step(output.images)
        if kind in self.model.family.signed_pipelines:
            output.images = (output.images * 0.5 + 0.5).clamp(0, 1)
        return output

    @property
    def _starts_from_noise(self) -> bool:
        """Whether its pipeline does."""
        return self.task in ("text", "edit")

    def _control_options(self, controls: Sequence[Control]) -> dict[str, Any]:
        return {
            "image" if self.task == "text" else "control_image": list(self.given.controls),
            "controlnet_conditioning_scale": [each.scale for each in controls],
            "control_guidance_start": [each.start for each in controls],
            "control_guidance_end": [each.end for each in controls],
        }

    def _warn_of_unused_controls(self, parts: PipelineParts, steps: int) -> None:
        for index, each in enumerate(parts.job.controls):
            if not any(each.applies_at(step, steps) for step in range(steps)):
                parts.hooks.warn(
                    f"controls[{index}] had no effect on the {self.name} pass, because none of "
                    f"its {steps} steps lies wholly between start and end"
                )

    def _modules(
        self, parts: PipelineParts, proxies: ProxySet, controlnets: Sequence[tuple[Part, Control]]
    ) -> dict[str, Any]:
        job = parts.job
        given = self.given
        prompts = () if self.name == "refiner" else job.image_prompts
        images = image_prompts.unet_inputs(prompts, self.shape, parts.compute)
        interval = job.deep_cache_interval if self.shape.deep_cache else 1
        modules = proxies.modules(controlnets, interval, images)
        if given.kept and given.mask:
            vae = vars(modules["vae"])
            vae["decode"] = keeping(vae["decode"], given.kept, given.mask, job.mask_blur)
        if job.guidance_rescale and self.shape.guided:
            unet = vars(modules["unet"])
            unet["forward"] = _rescaling(unet["forward"], job.guidance_scale, job.guidance_rescale)
        return modules | {"safety_checker": parts.hooks.safety_checker if self.is_last else None}

    def _options(self, parts: PipelineParts, batch: Batch) -> dict[str, Any]:
        job = parts.job
        model = self.model
        steps = self.given.steps
        # Kandinsky's image-to-image pipeline would swap the two, and the image has the size.
        is_sized = self.task != "image" or not model.family.prior
        options = {
            "width": self.shape.width if is_sized else None,
            "height": self.shape.height if is_sized else None,
            "num_inference_steps": steps,
            model.traits.guidance_argument: job.guidance_scale,
            "strength": self.given.strength,
            "mask_image": self._mask(),
            "generator": batch.noise,
            "output_type": "pt",
            "callback_on_step_end": parts.step_callback(self.name),
            **model.family.pass_arguments(self.task, self.shape),
            "image": None if self._starts_from_noise else batch.start,
            **batch.conditions,
        }
        if self.start is not None:
            options["denoising_start"] = self.start
        if self.end is not None:
            options |= {"denoising_end": self.end, "output_type": "latent"}
        if model.traits.fixed_steps and job.sampling.schedule(model.parts["scheduler"]):
            options["sigmas"] = np.linspace(1, 1 / steps, steps)  # not the checkpoint's
        return options

    def _mask(self) -> Image.Image | None:
        """With no mask, a pipeline for inpainting redraws the whole picture."""
        if self.task == "inpaint" and not self.given.mask:
            return Image.new("RGB", (self.shape.width, self.shape.height), "white")
        return self.given.mask

    def _reference_options(self, pipeline: Any) -> dict[str, Any]:
        if not (references := self.given.references):
            return {}
        name = "image" if self.task == "edit" else "image_reference"
        takes_several = self.model.traits.references > 1 and self.task == "edit"
        return {
            name: list(references) if takes_several else references[0],
            **self.model.family.read_references(pipeline, references, self.shape),
        }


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
