"""One image of a pipeline whose calls we do not know, and what became of the request's prompts."""

import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Generator, nn
from transformers import PreTrainedTokenizerBase

from warmkiln.errors import InvalidArgumentError
from warmkiln_hosting.error_text import gist
from warmkiln_service.backends.base import Tensors
from warmkiln_service.models.parts import Part
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.pipeline.calls import Call
from warmkiln_service.pipeline.clock import Stage
from warmkiln_service.pipeline.families.base import TRUE_CFG
from warmkiln_service.pipeline.job import Job, RequestShape
from warmkiln_service.pipeline.proxies.modules import as_if_fp32
from warmkiln_service.pipeline.proxies.remote_modules import remote_module
from warmkiln_service.pipeline.schedulers.paired import Paired, ScheduleError
from warmkiln_service.pipeline.stages.hooks import Hooks
from warmkiln_service.pipeline.stages.passes import arguments_of, generators

_WORD = re.compile(r"[a-z0-9]+")


class _WatchedTokenizer:
    """Notes each text that it is given, and how many tokens that has before any is cut."""

    def __init__(self, tokenizer: Any, seen: list[tuple[str, int, int]], most: int) -> None:
        self._tokenizer, self._seen, self._most = tokenizer, seen, most

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        texts = arguments[0] if arguments else keywords["text"]
        limit = keywords.get("truncation") and keywords.get("max_length")
        special = keywords.get("add_special_tokens", True)
        for text in [texts] if isinstance(texts, str) else texts:
            count = len(self._tokenizer(text, add_special_tokens=special, verbose=False).input_ids)
            self._seen.append(
                (text.lower(), count, min(filter(None, (limit, self._most, count)), default=0))
            )
        return self._tokenizer(*arguments, **keywords)


def denoiser_call(request_shape: RequestShape) -> Call:
    model, denoiser = request_shape.model, request_shape.model.family.denoiser
    shape = replace(request_shape.shape, prompt_tokens=0)
    return Call(denoiser, model.held[denoiser.part], shape, model)


def draw_stepwise(
    job: Job, hooks: Hooks, index: int, on_step: Callable[[int], None], warn: Callable[[str], None]
) -> Any:
    """On the request's thread, with each call of a module sent to the device by itself."""
    call = denoiser_call(job.request_shape)
    stage: Stage = "text"

    def send(part: Part, path: str, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        nonlocal stage
        if part is call.part and (path, method) == ("", "forward"):
            stage, inputs = "denoise", call.component.gather(*arguments, **keywords)
            return call.component.reply(hooks.compute(call, inputs))

        def work(module: nn.Module) -> Any:
            inner = as_if_fp32(module.get_submodule(path), hooks.device, dtype) if path else module
            return getattr(inner, method)(*arguments, **keywords)

        dtype = DTYPES[job.model.placed_modules.own[part].precision if hooks.on_step else "fp32"]
        is_last = stage == "denoise" and part is job.model.held.get("vae")
        return hooks.with_module(part, "decode" if is_last else stage, work)

    modules = {
        placed.label.part: remote_module(part, hooks.device, partial(send, part))
        for part, placed in job.model.placed_modules.own.items()
    }
    return draw(job, modules, generators(job)[index], on_step, warn)


def draw(
    job: Job,
    modules: Mapping[str, nn.Module],
    noise: Generator,
    on_step: Callable[[int], None],
    warn: Callable[[str], None],
) -> Any:
    """The pipeline's output. With real modules, call it on the device thread."""
    model, shape, kind = job.model, job.request_shape.shape, job.model.family.pipeline
    taken, argument = arguments_of(kind), model.traits.guidance_argument

    def at_step_end(pipeline: object, step: int, timestep: object, tensors: Tensors) -> Tensors:
        on_step(step)
        return tensors

    options: dict[str, object] = {
        "prompt": job.prompt,
        # With none, such a pipeline would leave guidance off. Their model cards send a space.
        "negative_prompt": job.negative_prompt or (" " if argument == TRUE_CFG else None),
        "width": shape.width,
        "height": shape.height,
        "num_inference_steps": job.passes[0].steps,
        argument: job.guidance_scale,
        "callback_on_step_end": at_step_end,
    }
    if "callback_on_step_end" not in taken:
        options["callback"] = lambda step, *others: on_step(step)
    given = {key: each for key, each in options.items() if key in taken and each is not None}
    pipeline = model.pipeline_with(kind, job.sampling, modules, [noise])
    seen: list[tuple[str, int, int]] = []
    for name, part in model.tokenizers.items():
        if isinstance(model.parts[name], PreTrainedTokenizerBase):
            vars(pipeline)[name] = _WatchedTokenizer(part, seen, _most_tokens(kind, pipeline))
    try:
        output = pipeline(**given, generator=noise)
    except ValueError as error:
        if not _is_a_refusal(error):
            raise
        raise InvalidArgumentError(
            f"{model.name} refused the request: {gist(error, 300)}"
        ) from error
    if isinstance(pipeline.scheduler, Paired) and not pipeline.scheduler.has_stepped:
        warn(f"scheduler chose only the sigmas, because {model.name} takes its steps itself")
    for warning in _what_was_not_read(job, seen):
        warn(warning)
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


def _what_was_not_read(job: Job, seen: list[tuple[str, int, int]]) -> Iterator[str]:
    for field, text in {"prompt": job.prompt, "negative_prompt": job.negative_prompt}.items():
        # A pipeline may clean a text, or put it into a template.
        words = set(_WORD.findall(text.lower()))
        own = [each for each in seen if 2 * len(words & {*_WORD.findall(each[0])}) >= len(words)]
        if text and seen and not own and field == "negative_prompt":
            yield f"negative_prompt had no effect, because {job.model.name} did not read it"
        for _, count, read in own if text else ():
            if read < count:
                yield (
                    f"{field} is too long for {job.model.name}: "
                    f"it reads only the first {read} of its {count} tokens"
                )
