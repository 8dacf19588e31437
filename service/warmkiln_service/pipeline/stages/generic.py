"""Runs a pipeline whose calls we do not know, once for each seed."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from warmkiln.errors import InvalidArgumentError
from warmkiln_hosting.error_text import gist
from warmkiln_service.backends.base import Tensors
from warmkiln_service.models.parts import Part
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.clock import TimedStage
from warmkiln_service.pipeline.families.base import TRUE_CFG
from warmkiln_service.pipeline.images.pictures import Pixels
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

T = TypeVar("T")
# From a pipeline and its latents after a step: a picture of them.
Glimpse = Callable[[Any, Tensor], Pixels]
_DECODING_PARTS = "vae", "audio_vae", "vocoder"


def denoiser_calls(request_shape: RequestShape) -> list[Call]:
    model = request_shape.model
    shape = replace(request_shape.shape, prompt_tokens=0)
    return [Call(each, model.held[each.part], shape, model) for each in model.family.denoisers]


@dataclass(frozen=True)
class Draw:
    index: int

    def run(self, job: Job, hooks: Hooks, batch: Batch) -> Batch:
        def draw(modules: Mapping[str, Any]) -> Any:
            return call_pipeline(job, hooks, modules, self.index)[1]

        output = with_its_modules(job, hooks, draw)
        return replace(batch, pictures=[*batch.pictures, *pictures_of(output, 1, hooks)])


def with_its_modules(job: Job, hooks: Hooks, work: Callable[[Mapping[str, Any]], T]) -> T:
    """Gives `work` the model's modules by name.

    It runs on the request's thread, with each call of a module sent to the device by itself. For a
    pipeline that must run whole, it runs on the device's thread, and keeps that to its end.
    """
    if not job.model.family.eager_reason:
        return work(_remote_modules(job, hooks))
    placed = job.model.placed_modules.own
    names = [each.label.part for each in placed.values()]

    def whole(*modules: nn.Module) -> T:
        return work(dict(zip(names, modules, strict=True)))

    working = whole_pipeline_bytes(job.model, job.request_shape.shape)
    result: T = hooks.with_modules(list(placed), "denoise", whole, working)
    return result


def _remote_modules(job: Job, hooks: Hooks) -> dict[str, nn.Module]:
    model = job.model
    calls = {each.part: each for each in denoiser_calls(job.request_shape)}
    decoding = {model.held.get(each) for each in _DECODING_PARTS}
    denoiser: Part | None = None  # the last that ran

    def send(part: Part, path: str, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        nonlocal denoiser
        if (call := calls.get(part)) and (path, method) == ("", "forward"):
            if denoiser not in (None, part):  # the step cache holds the other expert's results
                hooks.on_stage()
            denoiser = part
            inputs = call.component.gather(*arguments, **keywords)
            return call.component.reply(hooks.compute(call, inputs))

        def work(module: nn.Module) -> Any:
            if path:
                precision = "fp32" if hooks.is_dry else model.placed_modules.own[part].precision
                module = as_if_fp32(module.get_submodule(path), hooks.device, DTYPES[precision])
            return getattr(module, method)(*arguments, **keywords)

        is_vae = part is model.held.get("vae")
        is_large = is_vae and (denoiser or model.traits.video)
        working = whole_pipeline_bytes(model, job.request_shape.shape) if is_large else 0
        stage: TimedStage = "decode" if part in decoding else "denoise"
        return hooks.with_modules([part], stage if denoiser else "text", work, working)

    return {
        placed.label.part: remote_module(part, hooks.device, partial(send, part))
        for part, placed in model.placed_modules.own.items()
    }


def call_pipeline(
    job: Job,
    hooks: Hooks,
    modules: Mapping[str, Any],
    index: int,
    more: Mapping[str, object] = MappingProxyType({}),
    glimpse: Glimpse | None = None,
) -> tuple[Any, Any]:
    """The pipeline, and its output for one of the job's seeds. `more` are further arguments."""
    model = job.model
    shape = job.request_shape.shape
    kind = model.pipeline_class(job.request_shape.task)
    taken = arguments_of(kind)
    argument = model.traits.guidance_argument

    steps = job.passes[0].steps
    noise = seeded_noise(job)[index]  # a fresh one, as it may be drawn again with less memory

    def on_step(step: int, preview: Callable[[], Pixels] | None = None) -> None:
        done = index * steps + min(step + 1, steps)
        hooks.on_step(Progress("base", done, steps * shape.batch_size, shape, None, preview, index))

    def at_step_end(pipeline: object, step: int, timestep: object, tensors: Tensors) -> Tensors:
        on_step(step, partial(glimpse, pipeline, tensors["latents"]) if glimpse else None)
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
        **more,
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
    return pipeline, output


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
