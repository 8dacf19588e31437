"""One request's run of diffusers' own pipeline, with the heavy calls sent to the executor."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Executor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from PIL import Image
from torch import Tensor

from warmkiln.errors import FailedPreconditionError
from warmkiln_service.backends.base import Runner
from warmkiln_service.pipeline import schedulers
from warmkiln_service.pipeline.clock import Clock, Stage
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.previews import preview
from warmkiln_service.pipeline.stand_ins import stand_in

T = TypeVar("T")
StepListener = Callable[[int, int, Callable[[], list[Image.Image]]], None]


@dataclass(frozen=True)
class Pictures:
    images: list[Image.Image]
    blacked_out: list[int]  # the places of those that the safety checker caught


@dataclass(frozen=True)
class Run:
    job: Job
    runners: Mapping[str, Runner]  # by component
    executor: Executor
    clock: Clock
    cancelled: threading.Event
    on_step: StepListener  # gets the step, the total, and a way to make previews

    def pictures(self) -> Pictures:
        job, model = self.job, self.job.model
        self.clock.enter("text")
        parts = model.parts | {each.part: self._engine(each) for each in model.family.components}
        parts["text_encoder"] = self._eager("text_encoder", "text")
        if "safety_checker" in parts:
            parts["safety_checker"] = self._eager("safety_checker", "decode")
        pipeline = model.assemble(parts | {"scheduler": None})
        pipeline.scheduler = schedulers.new_scheduler(job.scheduler, model.parts["scheduler"])

        def embed(prompt: tuple[int, ...]) -> Tensor:
            return model.prompts.embed(parts["text_encoder"], prompt, job.shape.prompt_tokens)

        output = pipeline(
            prompt_embeds=embed(job.prompt),
            negative_prompt_embeds=embed(job.negative_prompt) if job.shape.guided else None,
            width=job.shape.width,
            height=job.shape.height,
            num_images_per_prompt=job.shape.batch_size,
            num_inference_steps=job.steps,
            guidance_scale=job.guidance_scale,
            generator=[torch.Generator("cpu").manual_seed(seed) for seed in job.seeds],
            callback_on_step_end=self._step_done,
        )
        verdicts = output.nsfw_content_detected or ()
        return Pictures(output.images, [at for at, caught in enumerate(verdicts) if caught])

    def _step_done(
        self, pipeline: Any, index: int, timestep: object, tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        def previews() -> list[Image.Image]:
            vae = self.job.model.parts["vae"]
            return self._submit("denoise", lambda: preview(vae, tensors["latents"]))

        self.on_step(index + 1, pipeline.num_timesteps, previews)
        return tensors

    def _engine(self, component: Component) -> torch.nn.Module:
        model, runner = self.job.model, self.runners[component.name]

        def compute(inputs: Mapping[str, Tensor]) -> Tensor:
            output = runner(inputs)
            # Or else the caller would get a black image and no word of why.
            if not output.isfinite().all():
                raise FailedPreconditionError(
                    f"the {component.name} of {model.name} gave NaN or infinity: "
                    "try another scheduler or guidance_scale, or check the model's weights"
                )
            return output

        def call(*arguments: object, **keywords: object) -> tuple[Tensor]:
            inputs = component.gather(*arguments, **keywords)
            return (self._submit(component.stage, lambda: compute(inputs)),)

        return stand_in(model.parts[component.part], model.device, component.method, call)

    def _eager(self, part: str, stage: Stage) -> torch.nn.Module:
        module = self.job.model.parts[part]

        def call(*arguments: object, **keywords: object) -> object:
            return self._submit(stage, lambda: module(*arguments, **keywords))

        return stand_in(module, self.job.model.device, "forward", call)

    def _submit(self, stage: Stage, work: Callable[[], T]) -> T:
        def take_turn() -> T:
            if self.cancelled.is_set():
                raise CancelledError
            self.clock.enter(stage)
            return work()

        self.clock.enter("queue")
        return self.executor.submit(take_turn).result()
