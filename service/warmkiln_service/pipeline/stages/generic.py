"""The stages of a pipeline whose calls we do not know. Each draws one image."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase

from warmkiln.errors import InvalidArgumentError
from warmkiln_hosting.error_text import gist
from warmkiln_service.backends.base import Tensors
from warmkiln_service.models.parts import Part
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.clock import TimedStage
from warmkiln_service.pipeline.families.base import TRUE_CFG
from warmkiln_service.pipeline.job import Job, RequestShape
from warmkiln_service.pipeline.prompts.watching import (
    Tokenized,
    WatchedTokenizer,
    what_was_not_read,
)
from warmkiln_service.pipeline.proxies.modules import as_if_fp32
from warmkiln_service.pipeline.proxies.remote_modules import remote_module
from warmkiln_service.pipeline.schedulers.paired import Paired, ScheduleError
from warmkiln_service.pipeline.stages.base import Batch, pictures_of, seeded_noise
from warmkiln_service.pipeline.stages.hooks import Hooks, Progress
from warmkiln_service.pipeline.stages.pipelines import arguments_of
from warmkiln_service.pipeline.working_memory import whole_pipeline_bytes


def denoiser_call(request_shape: RequestShape) -> Call:
    model = request_shape.model
    denoiser = request_shape.model.family.denoiser
    shape = replace(request_shape.shape, prompt_tokens=0)
    return Call(denoiser, model.held[denoiser.part], shape, model)


@dataclass(frozen=True)
class DrawStepwise:
    """On the request's thread, with each call of a module sent to the device by itself."""

    index: int

    def run(self, job: Job, hooks: Hooks, batch: Batch) -> Batch:
        model = job.model
        call = denoiser_call(job.request_shape)
        stage: TimedStage = "text"

        def send(part: Part, path: str, method: str, /, *arguments: Any, **keywords: Any) -> Any:
            nonlocal stage
            if part is call.part and (path, method) == ("", "forward"):
                stage = "denoise"
                inputs = call.component.gather(*arguments, **keywords)
                return call.component.reply(hooks.compute(call, inputs))

            def work(module: nn.Module) -> Any:
                if path:
                    precision = "fp32" if hooks.is_dry else model.placed_modules.own[part].precision
                    module = as_if_fp32(module.get_submodule(path), hooks.device, DTYPES[precision])
                return getattr(module, method)(*arguments, **keywords)

            if stage == "denoise" and part is model.held.get("vae"):
                working = whole_pipeline_bytes(model, job.request_shape.shape)
                return hooks.with_modules([part], "decode", work, working)
            return hooks.with_modules([part], stage, work)

        modules = {
            placed.label.part: remote_module(part, hooks.device, partial(send, part))
            for part, placed in model.placed_modules.own.items()
        }
        output = _draw(job, hooks, modules, self.index)
        return replace(batch, pictures=[*batch.pictures, *pictures_of(output, 1, hooks)])


@dataclass(frozen=True)
class DrawWhole:
    """On the device's thread, which it keeps to its end."""

    index: int

    def run(self, job: Job, hooks: Hooks, batch: Batch) -> Batch:
        placed = job.model.placed_modules.own
        names = [each.label.part for each in placed.values()]

        def work(*modules: nn.Module) -> Any:
            return _draw(job, hooks, dict(zip(names, modules, strict=True)), self.index)

        working = whole_pipeline_bytes(job.model, job.request_shape.shape)
        output = hooks.with_modules(list(placed), "denoise", work, working)
        return replace(batch, pictures=[*batch.pictures, *pictures_of(output, 1, hooks)])


def _draw(job: Job, hooks: Hooks, modules: Mapping[str, nn.Module], index: int) -> Any:
    """The pipeline's output for one of the job's images."""
    model = job.model
    shape = job.request_shape.shape
    kind = job.model.family.pipeline
    taken = arguments_of(kind)
    argument = model.traits.guidance_argument

    steps = job.passes[0].steps
    noise = seeded_noise(job)[index]  # a fresh one, as it may be drawn again with less memory

    def on_step(step: int) -> None:
        done = index * steps + min(step + 1, steps)
        hooks.on_step(Progress("base", done, steps * shape.batch_size, shape, None))

    def at_step_end(pipeline: object, step: int, timestep: object, tensors: Tensors) -> Tensors:
        on_step(step)
        return tensors

    options: dict[str, object] = {
        "prompt": job.prompt,
        # With none, such a pipeline would leave guidance off. Their model cards send a space.
        "negative_prompt": job.negative_prompt or (" " if argument == TRUE_CFG else None),
        "width": shape.width,
        "height": shape.height,
        "num_inference_steps": steps,
        argument: job.guidance_scale,
        "callback_on_step_end": at_step_end,
    }
    if "callback_on_step_end" not in taken:
        options["callback"] = lambda step, *others: on_step(step)
    given = {key: each for key, each in options.items() if key in taken and each is not None}
    pipeline = model.pipeline_with(kind, job.sampling, modules, [noise])
    seen: list[Tokenized] = []
    for name, part in model.tokenizers.items():
        if isinstance(model.parts[name], PreTrainedTokenizerBase):
            vars(pipeline)[name] = WatchedTokenizer(part, seen, _most_tokens(kind, pipeline))
    try:
        output = pipeline(**given, generator=noise)
    except ValueError as error:
        if not _is_a_refusal(error):
            raise
        raise InvalidArgumentError(
            f"{model.name} refused the request: {gist(error, 300)}"
        ) from error
    if isinstance(pipeline.scheduler, Paired) and not pipeline.scheduler.has_stepped:
        hooks.warn(f"scheduler chose only the sigmas, because {model.name} takes its steps itself")
    for field, text in {"prompt": job.prompt, "negative_prompt": job.negative_prompt}.items():
        for warning in what_was_not_read(field, text, model.name, seen):
            hooks.warn(warning)
    return output


def _is_a_refusal(error: ValueError) -> bool:
    """diffusers refuses arguments with a ValueError. One from our own code is a fault."""
    _, *frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = [each.f_globals.get("__name__", "").partition(".")[0] for each in frames]
    is_ours = "warmkiln_service" in packages and packages[-1] != "diffusers"
    return isinstance(error, ScheduleError) or not is_ours


def _most_tokens(kind: Any, pipeline: Any) -> int:
    """For a pipeline that cuts the encoder's result, after the tokens of its template."""
    template = getattr(pipeline, "prompt_template_encode_start_idx", None)
    kept = arguments_of(kind).get("max_sequence_length")
    return int(template + kept.default) if template is not None and kept else 0
