"""Request messages, checked and turned into plain values. Each error names a field and a fix."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from warmkiln.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    quoted,
    suggestion,
)
from warmkiln.transport import REQUEST_ID_HEADER, SEEDS
from warmkiln.v1 import engine_pb2
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_cache.hosting.telemetry import REQUEST_ID
from warmkiln_service.engines.keys import Need
from warmkiln_service.model_settings import MAX_GUIDANCE_SCALE
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline import deep_cache
from warmkiln_service.pipeline.fit import check_vae
from warmkiln_service.pipeline.job import Job, Outline
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.script import arguments_of
from warmkiln_service.pipeline.shape import Profile
from warmkiln_service.rpc import loras
from warmkiln_service.rpc.checks import check_count, check_range, choice, inside
from warmkiln_service.rpc.parameters import parameters_of
from warmkiln_service.rpc.passes import PassReader
from warmkiln_service.rpc.profiles import read_profile
from warmkiln_service.rpc.shapes import read_shape
from warmkiln_service.rpc.steps import check_scheduler
from warmkiln_service.serving.catalogue import Catalogue
from warmkiln_service.serving.edition import Edition
from warmkiln_service.serving.encoding import Format
from warmkiln_service.serving.generation import Order
from warmkiln_service.serving.selection import Selection
from warmkiln_service.serving.supply import MissPolicy
from warmkiln_service.settings import Settings

MAX_PROMPT_CHARACTERS = 32_768
_FEWEST_PRIOR_STEPS = 2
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
    catalogue: Catalogue
    limits: Settings
    selection: Selection

    def order(self, request: pb.GenerateRequest, preview_every: int = 0) -> Order:
        model, warnings = self._model(request.model), list[str]()
        if request.model_hash not in ("", model.hash):
            raise FailedPreconditionError(
                f"model_hash is {quoted(request.model_hash)}, but {model.name} here has "
                f"{model.hash}: send that, or leave model_hash unset",
                field="model_hash",
            )
        check_range("preview_every", preview_every, 0, 2**31 - 1)
        policy = choice("miss_policy", request.miss_policy, _POLICIES)
        image_format = choice("image_format", request.image_format, _FORMATS)
        if reason := model.family.eager_reason:
            warnings.append(reason + (", with no previews" if preview_every else ""))
        if preview_every and model.family.runtime:
            warnings.append(f"{model.name} is an ONNX pipeline, which gives no previews")
            preview_every = 0
        _check_length("prompt", request.prompt)
        prompt, tagged = loras.take_tags(request.prompt)
        wishes = [*loras.from_field(request.loras), *tagged]
        check_count("loras", len(wishes), self.limits.max_loras)
        reader = PassReader(request, model, self.catalogue, self.limits, warnings)
        job = self._with_passes(self._job(request, prompt, reader), reader)
        job = replace(job, patches=loras.patches_for(model, wishes, self.catalogue.loras, warnings))
        parameters = parameters_of(request, job, wishes) if self.limits.png_text else None
        return Order(job, policy, image_format, tuple(warnings), preview_every, parameters)

    def targets(self, request: pb.CompileRequest) -> list[tuple[Outline, Profile | None]]:
        count = len(request.shapes) + len(request.requests) + len(request.profiles)
        if count > self.limits.max_compile_shapes:
            raise InvalidArgumentError(
                f"shapes, requests and profiles come to {count}: "
                f"send at most {self.limits.max_compile_shapes} in one call",
                field="shapes",
            )
        if request.model:
            self._model(request.model)
        targets: list[tuple[Outline, Profile | None]] = []
        for index, given in enumerate(request.shapes if count else [engine_pb2.Shape()]):
            model = self._model(request.model)
            with inside(f"shapes[{index}]"):
                shape = read_shape(model, given, self.limits)
            targets.append((Outline(model, shape, model.traits.tasks[0]), None))
        for index, ranged in enumerate(request.profiles):
            model = self._model(request.model)
            with inside(f"profiles[{index}]"):
                profile = read_profile(model, ranged, self.limits)
            targets.append((Outline(model, profile.opt, model.traits.tasks[0]), profile))
        for index, example in enumerate(request.requests):
            named = pb.GenerateRequest(model=request.model)
            named.MergeFrom(example)
            with inside(f"requests[{index}]"):
                targets.append((self.order(named).job.outline, None))
        models = filter(None, (m for each, _ in targets for m in (each.model, each.refiner)))
        known = sorted({name for model in models for name in self.selection.components(model)})
        for name in request.components:
            if name not in known:
                raise InvalidArgumentError(
                    f"components has {quoted(name)}, which this server's `components` setting does "
                    f"not select for an engine; {suggestion(name, known)}",
                    field="components",
                )
        return targets

    def _model(self, name: str) -> Model:
        return self.catalogue.models.get(name or self.catalogue.default_model, "model")

    def _job(self, request: pb.GenerateRequest, prompt: str, reader: PassReader) -> Job:
        """Its first pass, with no pictures yet."""
        model, limits, warnings = reader.model, self.limits, reader.warnings
        guidance = _guidance(request, model, warnings)
        guided = guidance > 1 and model.traits.doubles_rows
        negative = _negative_prompt(request, model, guided, warnings)
        for field, text in (("prompt", prompt), ("negative_prompt", negative)):
            self._check_tokens(model, field, text, warnings)
        interval = request.deep_cache_interval
        check_range("deep_cache_interval", interval, 0, deep_cache.MAX_INTERVAL)
        controlnets, control_scales = reader.controlnets()
        (width, height), tokens = reader.size, model.prompts.padded_length(prompt, negative)
        size = engine_pb2.Shape(
            width=width, height=height, batch_size=request.batch_size, deep_cache=interval > 1
        )
        shape = replace(read_shape(model, size, limits), guided=guided, prompt_tokens=tokens)
        seed = request.seed if request.HasField("seed") else secrets.randbelow(SEEDS)
        check_range("seed", seed, 0, 2**64 - shape.batch_size)
        steps = request.steps or min(model.defaults.steps, limits.max_steps)
        check_range("steps", steps, 1, limits.max_steps)
        scheduler = request.scheduler or model.defaults.scheduler
        check_scheduler(model, scheduler, steps)
        clip_skip = request.clip_skip or model.defaults.clip_skip
        check_range("clip_skip", clip_skip, 0, model.prompts.most_skipped)
        prior_steps = request.prior_steps or min(model.defaults.prior_steps, limits.max_steps)
        bounds = (_FEWEST_PRIOR_STEPS, limits.max_steps) if model.family.prior else (0, 0)
        check_range("prior_steps", prior_steps, *bounds)
        outline = Outline(
            model,
            shape,
            reader.task,
            controlnets,
            self._vae(model, request.vae),
            has_negative=bool(negative and model.family.prior),
        )
        return Job(
            outline,
            (reader.first(steps),),
            guidance,
            prompt,
            negative,
            seed,
            scheduler,
            interval,
            clip_skip,
            prior_steps,
            control_scales,
        )

    def _with_passes(self, job: Job, reader: PassReader) -> Job:
        outline, passes, start = job.outline, list(job.passes), 0.0
        if reader.request.HasField("hires"):
            first = outline.shape.width, outline.shape.height
            size, second = reader.hires(first, passes[0].steps, job.scheduler)
            outline, passes = replace(outline, hires=size), [*passes, second]
        if reader.request.HasField("refiner"):
            refiner, start = reader.refiner(passes[-1], job.scheduler)
            outline = replace(outline, refiner=refiner)
        filled = (
            reader.with_pictures(each, (shape.width, shape.height), each is passes[0])
            for each, shape in zip(passes, outline.shapes, strict=True)
        )
        return replace(job, outline=outline, passes=tuple(filled), refiner_start=start)

    def _vae(self, model: Model, name: str) -> Part | None:
        vae = self.catalogue.vaes.get(name, "vae") if name else None
        if vae:
            check_vae(model.name, model.family, model.held, vae)
        return vae

    def _check_tokens(self, model: Model, field: str, text: str, warnings: list[str]) -> None:
        prompts = model.prompts
        warnings += (f"{field} is too long for {model.name}: {cut}" for cut in prompts.cuts(text))
        if prompts.is_fixed:
            return
        room = prompts.capacity(max(prompts.piece_length, self.limits.max_prompt_tokens))
        if prompts.count(text) > room:
            raise InvalidArgumentError(
                f"{field} has {prompts.count(text)} tokens: shorten it to {room}", field=field
            )


def reader_for(edition: Edition) -> RequestReader:
    return RequestReader(edition.catalogue, edition.settings, edition.selection)


def read_order(
    edition: Edition, request: pb.GenerateRequest, preview_every: int = 0
) -> tuple[Order, Sequence[Need]]:
    order = reader_for(edition).order(request, preview_every)
    return order, edition.needs.of(order.job.outline)


def check_request_id(headers: Iterable[tuple[str, str]] | None) -> None:
    given = dict(headers or ()).get(REQUEST_ID_HEADER)
    if given and not REQUEST_ID.fullmatch(given):
        raise InvalidArgumentError(
            f"{REQUEST_ID_HEADER} must be at most 128 printable ASCII characters",
            field=REQUEST_ID_HEADER,
        )


def _guidance(request: pb.GenerateRequest, model: Model, warnings: list[str]) -> float:
    if not request.HasField("guidance_scale"):
        return model.defaults.guidance_scale
    check_range("guidance_scale", request.guidance_scale, -MAX_GUIDANCE_SCALE, MAX_GUIDANCE_SCALE)
    if request.guidance_scale > 1 and model.traits.guidance == "unused":
        warnings.append(f"guidance_scale had no effect: {model.name} does not use guidance")
    if request.guidance_scale > 1 and model.traits.guidance == "distilled":
        warnings.append(
            f"guidance_scale was applied, but {model.name} is distilled to run without guidance: "
            "it doubles the work and may spoil the image"
        )
    return request.guidance_scale


def _negative_prompt(
    request: pb.GenerateRequest, model: Model, guided: bool, warnings: list[str]
) -> str:
    _check_length("negative_prompt", request.negative_prompt)
    family = model.family
    is_taken = not family.eager_reason or "negative_prompt" in arguments_of(family.pipeline)
    if guided and is_taken:
        if loras.TAG.search(request.negative_prompt):
            warnings.append(
                "a <lora:...> tag in negative_prompt is read as text: move it to prompt"
            )
        return request.negative_prompt or model.defaults.negative_prompt
    if request.negative_prompt:
        is_off = is_taken and model.traits.doubles_rows
        cause = "guidance is off" if is_off else f"{model.name} does not take one"
        warnings.append(f"negative_prompt had no effect, because {cause}")
    return ""


def _check_length(field: str, text: str) -> None:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise InvalidArgumentError(
            f"{field} has {len(text)} characters: shorten it to {MAX_PROMPT_CHARACTERS}",
            field=field,
        )
