"""Request messages, checked and turned into plain values. Each error names a field and a fix."""

import math
import re
import secrets
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from warmkiln.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    WarmkilnError,
    quoted,
    suggestion,
)
from warmkiln.transport import REQUEST_ID_HEADER
from warmkiln.v1 import engine_pb2
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.pipeline import deep_cache, schedulers
from warmkiln_service.pipeline.job import Job, Shape
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.prompts import Tokens, token_count
from warmkiln_service.serving.encoding import Format
from warmkiln_service.serving.generation import Order
from warmkiln_service.serving.selection import Selection
from warmkiln_service.serving.supply import MissPolicy
from warmkiln_service.settings import Settings

T = TypeVar("T")

MAX_PROMPT_CHARACTERS = 32_768
MAX_GUIDANCE_SCALE = 100
_REQUEST_ID = re.compile(r"[ -~]{1,128}")
_POLICIES: Mapping[int, MissPolicy] = {
    pb.MISS_POLICY_UNSPECIFIED: MissPolicy.EAGER,
    pb.MISS_POLICY_EAGER: MissPolicy.EAGER,
    pb.MISS_POLICY_WAIT: MissPolicy.WAIT,
    pb.MISS_POLICY_FAIL: MissPolicy.FAIL,
}
_FORMATS: Mapping[int, Format] = {
    pb.IMAGE_FORMAT_UNSPECIFIED: "png",
    pb.IMAGE_FORMAT_PNG: "png",
    pb.IMAGE_FORMAT_JPEG: "jpeg",
    pb.IMAGE_FORMAT_WEBP: "webp",
}


@dataclass(frozen=True)
class RequestReader:
    models: Mapping[str, Model]
    limits: Settings
    selection: Selection

    def order(self, request: pb.GenerateRequest, preview_every: int = 0) -> Order:
        model = self._model(request.model)
        if request.model_hash not in ("", model.hash):
            raise FailedPreconditionError(
                f"model_hash is {quoted(request.model_hash)}, but {model.name} here has "
                f"{model.hash}: send that, or leave model_hash unset",
                field="model_hash",
            )
        _check_range("preview_every", preview_every, 0, 2**31 - 1)
        guidance = model.defaults.guidance_scale
        if request.HasField("guidance_scale"):
            guidance = request.guidance_scale
            _check_range("guidance_scale", guidance, -MAX_GUIDANCE_SCALE, MAX_GUIDANCE_SCALE)
        guided = guidance > 1 and not model.embeds_guidance
        prompt = self._tokens(model, "prompt", request.prompt)
        negative = self._tokens(model, "negative_prompt", request.negative_prompt if guided else "")
        interval = request.deep_cache_interval
        _check_range("deep_cache_interval", interval, 0, deep_cache.MAX_INTERVAL)
        size = engine_pb2.Shape(
            width=request.width,
            height=request.height,
            batch_size=request.batch_size,
            deep_cache=interval > 1,
        )
        tokens = model.prompts.padded_length(prompt, negative)
        shape = replace(self._shape(model, size), guided=guided, prompt_tokens=tokens)
        # Below 2^53 a seed survives JSON and JavaScript.
        seed = request.seed if request.HasField("seed") else secrets.randbelow(2**53 - 2**32)
        _check_range("seed", seed, 0, 2**64 - shape.batch_size)
        steps = request.steps or min(model.defaults.steps, self.limits.max_steps)
        _check_range("steps", steps, 1, self.limits.max_steps)
        scheduler = request.scheduler or model.defaults.scheduler
        _check_scheduler(model, scheduler, steps)
        warnings = []
        if request.negative_prompt and not guided:
            warnings.append("negative_prompt had no effect, because guidance is off")
        return Order(
            Job(model, shape, prompt, negative, steps, guidance, seed, scheduler, interval),
            _choice("miss_policy", request.miss_policy, _POLICIES),
            _choice("image_format", request.image_format, _FORMATS),
            tuple(warnings),
            preview_every,
        )

    def targets(self, request: pb.CompileRequest) -> list[tuple[Model, Shape]]:
        model, count = self._model(request.model), len(request.shapes) + len(request.requests)
        if count > self.limits.max_compile_shapes:
            raise InvalidArgumentError(
                f"shapes and requests come to {count}: "
                f"send at most {self.limits.max_compile_shapes} in one call",
                field="shapes",
            )
        targets = []
        for index, shape in enumerate(request.shapes if count else [engine_pb2.Shape()]):
            with _inside(f"shapes[{index}]"):
                targets.append((model, self._shape(model, shape)))
        for index, example in enumerate(request.requests):
            named = pb.GenerateRequest(model=model.name)
            named.MergeFrom(example)
            with _inside(f"requests[{index}]"):
                job = self.order(named).job
            targets.append((job.model, job.shape))
        known = sorted({name for model, _ in targets for name in self.selection.components(model)})
        for name in request.components:
            if name not in known:
                raise InvalidArgumentError(
                    f"components has {quoted(name)}, which this server's `components` setting does "
                    f"not select for an engine; {suggestion(name, known)}",
                    field="components",
                )
        return targets

    def _model(self, name: str) -> Model:
        if not name:
            return next(iter(self.models.values()))
        if name not in self.models:
            raise NotFoundError(
                f"unknown model {quoted(name)}; {suggestion(name, self.models)}", field="model"
            )
        return self.models[name]

    def _shape(self, model: Model, given: engine_pb2.Shape) -> Shape:
        limits, multiple, piece = self.limits, model.size_multiple, model.prompts.piece_length
        width, height = given.width or model.defaults.width, given.height or model.defaults.height
        _check_multiple("width", width, multiple, limits.max_side)
        _check_multiple("height", height, multiple, limits.max_side)
        if width * height > limits.max_pixels:
            shrink = math.sqrt(limits.max_pixels / (width * height))
            fit = (max(1, int(side * shrink / multiple)) * multiple for side in (width, height))
            raise InvalidArgumentError(
                f"width x height is {width}x{height}, over the limit of {limits.max_pixels} "
                f"pixels; the nearest valid size is {'x'.join(map(str, fit))}",
                field="width" if width >= height else "height",
            )
        batch_size, tokens = given.batch_size or 1, given.prompt_tokens or piece
        _check_range("batch_size", batch_size, 1, limits.max_batch_size)
        _check_multiple("prompt_tokens", tokens, piece, max(piece, limits.max_prompt_tokens))
        guided = given.guided if given.HasField("guided") else model.defaults.guidance_scale > 1
        if given.deep_cache and not deep_cache.suits(model.parts["unet"].config):
            raise InvalidArgumentError(
                f"DeepCache cannot be used with the kind of UNet that {model.name} has: "
                "leave deep_cache_interval unset",
                field="deep_cache_interval",
            )
        guided = guided and not model.embeds_guidance
        return Shape(width, height, batch_size, guided, tokens, given.deep_cache)

    def _tokens(self, model: Model, field: str, text: str) -> Tokens:
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise InvalidArgumentError(
                f"{field} has {len(text)} characters: shorten it to {MAX_PROMPT_CHARACTERS}",
                field=field,
            )
        tokens = model.prompts.tokenize(text)
        room = model.prompts.capacity(
            max(model.prompts.piece_length, self.limits.max_prompt_tokens)
        )
        if token_count(tokens) > room:
            raise InvalidArgumentError(
                f"{field} has {token_count(tokens)} tokens: shorten it to {room}", field=field
            )
        return tokens


def request_id(headers: Iterable[tuple[str, str]] | None) -> str:
    given = dict(headers or ()).get(REQUEST_ID_HEADER)
    if given and not _REQUEST_ID.fullmatch(given):
        raise InvalidArgumentError(
            f"{REQUEST_ID_HEADER} must be at most 128 printable ASCII characters",
            field=REQUEST_ID_HEADER,
        )
    return given or uuid.uuid4().hex


def _check_range(field: str, value: float, low: int, high: int) -> None:
    if not low <= value <= high:
        nearest = "" if math.isnan(value) else f"; the nearest is {low if value < low else high}"
        raise InvalidArgumentError(
            f"{field} is {value}, and must be from {low} to {high}{nearest}", field=field
        )


def _check_multiple(field: str, value: int, multiple: int, limit: int) -> None:
    highest = limit // multiple * multiple
    nearest = min(max((value + multiple // 2) // multiple * multiple, multiple), highest)
    if value != nearest:
        raise InvalidArgumentError(
            f"{field} is {value}, and must be a multiple of {multiple} from {multiple} to "
            f"{highest}; the nearest is {nearest}",
            field=field,
        )


def _check_scheduler(model: Model, name: str, steps: int) -> None:
    if name not in schedulers.NAMES:
        raise InvalidArgumentError(
            f"unknown scheduler {quoted(name)}; {suggestion(name, schedulers.NAMES)}",
            field="scheduler",
        )

    works = partial(model.can_schedule, name)
    if works(steps):
        return
    # A scheduler has a fewest or a most steps, and does not say which.
    others = sorted(range(1, steps + 10), key=lambda count: abs(count - steps))
    if nearest := next(filter(works, others), None):
        raise InvalidArgumentError(
            f"steps is {steps}, which the scheduler {name} cannot do; the nearest is {nearest}",
            field="steps",
        )
    raise InvalidArgumentError(
        f"the scheduler {name} cannot use the noise schedule of {model.name}: leave it unset",
        field="scheduler",
    )


def _choice(field: str, number: int, choices: Mapping[int, T]) -> T:
    if number not in choices:
        raise InvalidArgumentError(
            f"{field} is {number}, and this server knows 0 to {max(choices)}", field=field
        )
    return choices[number]


@contextmanager
def _inside(path: str) -> Iterator[None]:
    try:
        yield
    except WarmkilnError as error:
        raise type(error)(f"{path}: {error}", field=f"{path}.{error.field}") from None
