"""One request's run of diffusers' own pipeline, with the heavy calls sent to the executor."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from PIL import Image
from torch import Tensor, nn

from warmkiln.errors import FailedPreconditionError
from warmkiln_service.backends.base import Runner, Tensors
from warmkiln_service.pipeline import script
from warmkiln_service.pipeline.clock import Clock, Stage
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.device_thread import DeviceThread
from warmkiln_service.pipeline.embeddings import EmbeddingCache
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.previews import preview
from warmkiln_service.pipeline.stand_ins import stand_in

T = TypeVar("T")
StepListener = Callable[[int, int, Callable[[], list[Image.Image]]], None]


class NamedRunner(NamedTuple):
    name: str  # the same only if the results are
    run: Runner


@dataclass(frozen=True)
class Pictures:
    images: list[Image.Image]
    blacked_out: list[int]  # the places of those that the safety checker caught


@dataclass(frozen=True)
class Run:
    job: Job
    runners: Mapping[Component, NamedRunner]
    embeddings: EmbeddingCache
    executor: DeviceThread
    clock: Clock
    cancelled: threading.Event
    on_step: StepListener  # gets the step, the total, and a way to make previews

    def pictures(self) -> Pictures:
        checker = self.job.model.parts.get("safety_checker")
        others = {"safety_checker": self._on_executor(checker)} if checker else {}
        pipeline = script.prepare(self.job, self._compute, others)
        self.clock.enter("text")
        output = script.perform(
            pipeline, self.job, self._compute, callback_on_step_end=self._step_done
        )
        verdicts = output.get("nsfw_content_detected") or ()
        return Pictures(output.images, [at for at, caught in enumerate(verdicts) if caught])

    def _step_done(
        self, pipeline: Any, index: int, timestep: object, tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        def previews() -> list[Image.Image]:
            vae = self.job.model.parts["vae"]
            return self._submit("denoise", lambda: preview(vae, tensors["latents"]))

        self.on_step(index + 1, pipeline.num_timesteps, previews)
        return tensors

    def _compute(self, component: Component, inputs: Tensors) -> Tensors:
        model, runner = self.job.model, self.runners[component]

        def checked() -> Tensors:
            outputs = runner.run({name: each.to(model.device) for name, each in inputs.items()})
            # Or else the caller would get a black image and no word of why.
            if not outputs["output"].isfinite().all():
                raise FailedPreconditionError(
                    f"the {component.name} of {model.name} gave NaN or infinity: "
                    "try another scheduler or guidance_scale, or check the model's weights"
                )
            return outputs

        if component.stage == "text":
            return self.embeddings.get(runner.name, inputs, lambda: self._submit("text", checked))
        return self._submit(component.stage, checked)

    def _on_executor(self, module: nn.Module) -> nn.Module:
        def call(*arguments: object, **keywords: object) -> object:
            return self._submit("decode", lambda: module(*arguments, **keywords))

        return stand_in(module, self.job.model.device, "forward", call)

    def _submit(self, stage: Stage, work: Callable[[], T]) -> T:
        def take_turn() -> T:
            if self.cancelled.is_set():
                raise CancelledError
            self.clock.enter(stage)
            result = work()
            self.clock.enter("queue")
            return result

        self.clock.enter("queue")
        result = self.executor.call(take_turn)
        self.clock.enter(stage)
        return result
