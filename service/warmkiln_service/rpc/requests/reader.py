"""Request messages, checked and turned into plain values. Each error names a field and a fix."""

import secrets
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from warmkiln.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    quoted,
    suggestion,
)
from warmkiln.transport import REQUEST_ID_HEADER, SEEDS
from warmkiln.v1 import engine_pb2
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_hosting.telemetry import REQUEST_ID
from warmkiln_service.config.models import MAX_GUIDANCE_SCALE, MAX_MASK_BLUR
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.manager import MissPolicy
from warmkiln_service.engines.planning.engine_settings import EngineSettings
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.families.base import Defaults
from warmkiln_service.pipeline.job import Job, RequestShape
from warmkiln_service.pipeline.loading.add_on_kinds import UPSCALER, VAE
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.shape import Profile, Shape
from warmkiln_service.pipeline.step_caches import deep_cache, step_cache
from warmkiln_service.pipeline.upscaler import Upscaler
from warmkiln_service.rpc.requests import effects, loras, videos
from warmkiln_service.rpc.requests.checks import check_count, check_range, choice, inside
from warmkiln_service.rpc.requests.input_images import InputImages
from warmkiln_service.rpc.requests.kinds import example_of, kind_of
from warmkiln_service.rpc.requests.parameters import parameters_of
from warmkiln_service.rpc.requests.passes import PassReader
from warmkiln_service.rpc.requests.pasted_blocks import refuse_pasted_blocks
from warmkiln_service.rpc.requests.profiles import read_profile
from warmkiln_service.rpc.requests.prompts import PromptParser
from warmkiln_service.rpc.requests.shapes import Size, read_shape
from warmkiln_service.rpc.requests.steps import check_sampling, read_sampling
from warmkiln_service.rpc.requests.upscaling import upscaled_size, upscaling_job
from warmkiln_service.serving.catalog.repository import ModelRepository
from warmkiln_service.serving.catalog.snapshot import ServingSnapshot
from warmkiln_service.serving.generation.decoding import Room
from warmkiln_service.serving.generation.generator import ParsedRequest
from warmkiln_service.serving.output.encoding import Format
from warmkiln_service.serving.output.videos import VideoFormat

MAX_PROMPT_CHARACTERS = 32_768
_FEWEST_PRIOR_STEPS = 2
_FEWEST_HASH_DIGITS = 10  # as a PNG's text has
_MOST_LIGHTNING_STEPS = 8
# Fields that cannot be set to nothing, because that means unset.
_SKIPPED: Mapping[str, Any] = {
    "negative_prompt": "",
    "clip_skip": 0,
    "mask_blur": 0,
    "timestep_spacing": "",
    "flow_shift": None,
}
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
_VIDEO_FORMATS: Mapping[int, VideoFormat] = {
    pb.VIDEO_FORMAT_UNSPECIFIED: "mp4",
    pb.VIDEO_FORMAT_MP4: "mp4",
    pb.VIDEO_FORMAT_LOSSLESS: "lossless",
}


@dataclass(frozen=True)
class RequestReader:
    repository: ModelRepository
    limits: Settings
    engine_settings: EngineSettings
    room: Room

    def parsed(self, request: pb.GenerateRequest, preview_every: int = 0) -> ParsedRequest:
        model = self._model(request.model)
        warnings = list[str]()
        _check_hash(request.model_hash, model)
        check_range("preview_every", preview_every, 0, 2**31 - 1)
        policy = choice("miss_policy", request.miss_policy, _POLICIES)
        image_format = choice("image_format", request.image_format, _FORMATS)
        video_format = choice("video_format", request.video_format, _VIDEO_FORMATS)
        videos.refuse_for_the_other_medium(request, model)
        warnings += filter(None, [model.family.eager_reason])
        if preview_every and (reason := _why_no_previews(model)):
            warnings.append(f"preview_every had no effect, because {reason}")
            preview_every = 0
        _check_length("prompt", request.prompt)
        _check_length("negative_prompt", request.negative_prompt)
        refuse_pasted_blocks(request)
        prompt, tagged = loras.take_tags(request.prompt)
        check_count("loras", len(request.loras) + len(tagged), self.limits.max_loras)
        requested_loras = [*loras.from_field(request.loras), *tagged]
        is_partial = bool(self.engine_settings.models[model.name].partial_loras)
        applied = loras.applied_to(
            model, requested_loras, self.repository.loras, is_partial, warnings
        )
        with closing(InputImages(request, self.limits, self.room)) as images:
            reader = PassReader(request, model, self.repository, self.limits, images, warnings)
            job = self._job(request, prompt, reader, applied)
            job = replace(self._with_passes(job, reader), patches=applied.patches)
        if preview_every:
            name = self.engine_settings.models[model.name].preview_vae
            job = replace(job, preview_vae=self.repository.preview_vae(model, name))
        warnings += effects.warnings_for(request, job)
        has_text = request.png_text if request.HasField("png_text") else self.limits.png_text
        parameters = parameters_of(request, job, requested_loras) if has_text else None
        return ParsedRequest(
            job=job,
            kind=kind_of(request, job),
            miss_policy=policy,
            image_format=image_format,
            warnings=tuple(warnings),
            preview_every=preview_every,
            parameters=parameters,
            video_format=video_format,
        )

    def upscaling(self, request: pb.UpscaleRequest) -> ParsedRequest:
        policy = choice("miss_policy", request.miss_policy, _POLICIES)
        image_format = choice("image_format", request.image_format, _FORMATS)
        upscaler = self._upscaler(request.name, "name")
        return ParsedRequest(
            job=upscaling_job(request, upscaler, self.limits, self.room),
            kind=engine_pb2.RequestKind(task="upscale", upscaler=request.name),
            miss_policy=policy,
            image_format=image_format,
            warnings=(),
        )

    def targets(self, request: pb.CompileRequest) -> list[tuple[RequestShape, Profile | None]]:
        count = len(request.shapes) + len(request.requests)
        count += len(request.profiles) + len(request.kinds)
        if count > self.limits.max_compile_shapes:
            raise InvalidArgumentError(
                f"shapes, requests, profiles and kinds come to {count}: "
                f"send at most {self.limits.max_compile_shapes} in one call",
                field="shapes",
            )
        if request.model:
            self._model(request.model)
        targets: list[tuple[RequestShape, Profile | None]] = []
        for index, given in enumerate(request.shapes if count else [engine_pb2.Shape()]):
            model = self._model(request.model)
            with inside(f"shapes[{index}]"):
                shape = read_shape(model, given, self.limits)
            targets.append((RequestShape.usual(model, shape), None))
        for index, ranged in enumerate(request.profiles):
            model = self._model(request.model)
            with inside(f"profiles[{index}]"):
                profile = read_profile(model, ranged, self.limits)
            targets.append((RequestShape.usual(model, profile.opt), profile))
        for index, example in enumerate(request.requests):
            named = pb.GenerateRequest(model=request.model)
            named.MergeFrom(example)
            with inside(f"requests[{index}]"):
                job = self.parsed(named).job
            targets.append((replace(job.request_shape, has_loras=bool(job.patches)), None))
        for index, kind in enumerate(request.kinds):
            with inside(f"kinds[{index}]"):
                targets.append((self._shape_of(kind, request.model), None))
        used = (m for each, _ in targets for m in (each.model, each.refiner, *each.upscalers))
        models = filter(None, used)
        known = sorted(
            {name for model in models for name in self.engine_settings.components(model)}
        )
        for name in request.components:
            if name not in known:
                raise InvalidArgumentError(
                    f"components has {quoted(name)}, which this server's `components` setting does "
                    f"not select for an engine; {suggestion(name, known)}",
                    field="components",
                )
        return targets

    def _shape_of(self, kind: engine_pb2.RequestKind, usual_model: str) -> RequestShape:
        if kind.task == "upscale":
            return RequestShape.of_upscaler(self._upscaler(kind.upscaler, "upscaler"))
        model = self._model(kind.model or usual_model)
        shape = read_shape(model, kind.shape, self.limits)
        example = example_of(kind, model, self.repository, self.limits)
        return replace(
            self.parsed(example).job.request_shape,
            shape=shape,
            has_loras=kind.has_loras,
            has_negative=bool(kind.has_negative_prompt and model.family.prior),
        )

    def _model(self, name: str) -> Model:
        return self.repository.model(name)

    def _upscaler(self, name: str, field: str) -> Upscaler:
        upscaler: Upscaler = self.repository.find(UPSCALER, name, field)
        return upscaler

    def _job(
        self,
        request: pb.GenerateRequest,
        prompt: str,
        reader: PassReader,
        applied: loras.AppliedLoras,
    ) -> Job:
        """Its first pass, with no pictures yet."""
        model = reader.model
        limits = self.limits
        warnings = reader.warnings
        guidance = _guidance(request, model, warnings)
        guided = guidance > model.traits.guided_above and model.traits.runs_negative
        usual = _defaults_for(request, model, applied)
        is_read = effects.takes(model, "negative_prompt")
        loras.refuse_tags("negative_prompt", request.negative_prompt)
        negative = request.negative_prompt or usual.negative_prompt if guided and is_read else ""
        parser = PromptParser(
            model=model,
            syntax=request.prompt_syntax,
            library=self.repository.embeddings,
            most_tokens=limits.max_prompt_tokens,
            warnings=warnings,
            bundled=applied.embeddings,
        )
        parsed, tokens = parser.read(prompt, negative)
        interval = request.deep_cache_interval
        check_range("deep_cache_interval", interval, 0, deep_cache.MAX_INTERVAL)
        threshold = request.step_cache_threshold
        family = model.family
        check_range("step_cache_threshold", threshold, 0, step_cache.MAX_THRESHOLD)
        controls = reader.controls
        adapters = reader.ip_adapters
        (width, height) = reader.size
        size = engine_pb2.Shape(
            width=width,
            height=height,
            batch_size=request.batch_size,
            deep_cache=interval > 1,
            frames=request.frames,
        )
        shape = replace(read_shape(model, size, limits), guided=guided, prompt_tokens=tokens)
        videos.check_room_for_last_frame(request, shape)
        seed = request.seed if request.HasField("seed") else secrets.randbelow(SEEDS)
        check_range("seed", seed, 0, 2**64 - shape.batch_size)
        steps = request.steps or min(model.defaults.steps, limits.max_steps)
        check_range("steps", steps, 1, limits.max_steps)
        sampling = read_sampling(request, model, usual)
        if model.traits.fixed_steps and not sampling.schedule(model.parts["scheduler"]):
            steps = model.traits.defaults.steps
        check_sampling(model, sampling, steps)
        is_set = request.HasField("guidance_rescale")
        rescale = request.guidance_rescale if is_set else usual.guidance_rescale
        check_range("guidance_rescale", rescale, 0, 1)
        check_range("mask_blur", blur := request.mask_blur or usual.mask_blur, 0, MAX_MASK_BLUR)
        clip_skip = request.clip_skip or usual.clip_skip
        check_range("clip_skip", clip_skip, 0, model.prompts.most_skipped)
        prior_steps = request.prior_steps or min(model.defaults.prior_steps, limits.max_steps)
        bounds = (_FEWEST_PRIOR_STEPS, limits.max_steps) if model.family.prior else (0, 0)
        check_range("prior_steps", prior_steps, *bounds)
        request_shape = RequestShape(
            model,
            shape,
            reader.task,
            tuple(net for net, _ in controls),
            self._vae(model, request.vae),
            ip_adapters=adapters,
            references=len(request.reference_images),
            has_negative=bool(negative and model.family.prior),
        )
        can_skip_blocks = family.denoiser.blocks and not (family.eager_reason or controls)
        return Job(
            request_shape=request_shape,
            passes=(reader.first(steps),),
            guidance_scale=guidance,
            prompt=prompt,
            negative_prompt=negative,
            seed=seed,
            scheduler=sampling.scheduler,
            deep_cache_interval=interval,
            clip_skip=clip_skip,
            prior_steps=prior_steps,
            controls=tuple(each for _, each in controls),
            timestep_spacing=sampling.spacing,
            flow_shift=sampling.flow_shift,
            guidance_rescale=rescale if model.family.rescales_guidance else 0,
            mask_blur=blur,
            parsed=parsed,
            step_cache_threshold=threshold if can_skip_blocks else 0,
            fps=videos.read_fps(request, model),
            guidance_scale_2=videos.read_second_guidance(request, model),
        )

    def _with_passes(self, job: Job, reader: PassReader) -> Job:
        request_shape = job.request_shape
        passes = list(job.passes)
        start = 0.0
        if reader.request.HasField("hires"):
            first = request_shape.shape.width, request_shape.shape.height
            size, second = reader.hires(first, passes[0].steps, job.sampling)
            request_shape = replace(request_shape, hires=size)
            if name := reader.request.hires.upscaler:
                with inside("hires"):
                    between = self._upscaler(name, "upscaler")
                request_shape = replace(request_shape, hires_upscaler=between)
            passes = [*passes, second]
        if reader.request.HasField("refiner"):
            refiner, start = reader.refiner(passes[-1], job.sampling)
            request_shape = replace(request_shape, refiner=refiner)
        if reader.request.HasField("upscale"):
            upscaler, size = self._upscaling(reader.request, request_shape.shapes[-1])
            request_shape = replace(request_shape, upscaler=upscaler)
            job = replace(job, upscaled_size=size)
        filled = (
            reader.with_pictures(each, shape, each is passes[0], each is passes[-1])
            for each, shape in zip(passes, request_shape.shapes, strict=True)
        )
        job = replace(job, request_shape=request_shape, passes=tuple(filled), refiner_start=start)
        return replace(job, image_prompts=reader.image_prompts())

    def _upscaling(self, request: pb.GenerateRequest, last: Shape) -> tuple[Upscaler, Size]:
        given = request.upscale
        with inside("upscale"):
            upscaler = self._upscaler(given.name, "name")
            drawn = last.width, last.height
            size = upscaled_size(drawn, upscaler, given, request.image_format, self.limits)
        return upscaler, size

    def _vae(self, model: Model, name: str) -> Part | None:
        return self.repository.add_on(VAE, name, model, "vae") if name else None


def reader_for(snapshot: ServingSnapshot, room: Room) -> RequestReader:
    return RequestReader(snapshot.repository, snapshot.settings, snapshot.engine_settings, room)


def parse_request(
    snapshot: ServingSnapshot,
    request: pb.GenerateRequest | pb.UpscaleRequest,
    preview_every: int,
    room: Room,
) -> ParsedRequest:
    reader = reader_for(snapshot, room)
    if isinstance(request, pb.UpscaleRequest):
        parsed = reader.upscaling(request)
    else:
        parsed = reader.parsed(request, preview_every)
    return replace(parsed, requirements=snapshot.planner.of(parsed.job.request_shape))


def check_request_id(headers: Iterable[tuple[str, str]] | None) -> None:
    given = dict(headers or ()).get(REQUEST_ID_HEADER)
    if given and not REQUEST_ID.fullmatch(given):
        raise InvalidArgumentError(
            f"{REQUEST_ID_HEADER} must be at most 128 printable ASCII characters",
            field=REQUEST_ID_HEADER,
        )


def _check_hash(given: str, model: Model) -> None:
    if given and not (len(given) >= _FEWEST_HASH_DIGITS and model.hash.startswith(given.lower())):
        raise FailedPreconditionError(
            f"model_hash is {quoted(given)}, but {model.name} here has {model.hash}: "
            f"send at least the first {_FEWEST_HASH_DIGITS} digits of that, or leave it unset",
            field="model_hash",
        )


def _why_no_previews(model: Model) -> str:
    if "safety_checker" in model.parts:
        return f"the safety checker of {model.name} checks no previews, so none is sent"
    if model.family.runtime:
        return f"{model.name} is an ONNX pipeline, which gives no previews"
    return f"{model.name} gives no previews" if model.family.is_generic else ""


def _defaults_for(
    request: pb.GenerateRequest, model: Model, applied: loras.AppliedLoras
) -> Defaults:
    for name in request.skip_defaults:
        if name not in _SKIPPED:
            raise InvalidArgumentError(
                f"skip_defaults has {quoted(name)}; {suggestion(name, _SKIPPED)}",
                field="skip_defaults",
            )
    usual = model.defaults
    # The steps tell it from a LoRA that draws lightning.
    if applied.has_lightning and (request.steps or usual.steps) <= _MOST_LIGHTNING_STEPS:
        unset = {n: value for n, value in model.traits.lightning.items() if not getattr(usual, n)}
        usual = replace(usual, **unset)
    return replace(usual, **{name: _SKIPPED[name] for name in request.skip_defaults})


def _guidance(request: pb.GenerateRequest, model: Model, warnings: list[str]) -> float:
    if not request.HasField("guidance_scale"):
        return model.defaults.guidance_scale
    check_range("guidance_scale", request.guidance_scale, -MAX_GUIDANCE_SCALE, MAX_GUIDANCE_SCALE)
    if request.guidance_scale > model.traits.guided_above and model.traits.guidance == "distilled":
        warnings.append(
            f"guidance_scale was applied, but {model.name} is distilled to run without guidance: "
            "it doubles the work and may spoil the image"
        )
    return request.guidance_scale


def _check_length(field: str, text: str) -> None:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise InvalidArgumentError(
            f"{field} has {len(text)} characters: shorten it to {MAX_PROMPT_CHARACTERS}",
            field=field,
        )
