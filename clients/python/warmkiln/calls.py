"""Requests from Python values, and results from streams: what the two clients share."""

import io
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from opentelemetry.trace import SpanKind, TracerProvider, get_tracer
from PIL import Image

from warmkiln import context
from warmkiln.affinity import affinity_of
from warmkiln.errors import DataLossError, InvalidArgumentError, typed_errors
from warmkiln.messages import ImageInput, message
from warmkiln.retries import RetryPolicy, check_retries
from warmkiln.transport import AFFINITY_HEADER, INFERENCE_SERVICE, SEEDS
from warmkiln.v1 import engine_pb2, inference_pb2
from warmkiln.videos import Video

Fields = Mapping[str, object]
GenerateListener = Callable[[inference_pb2.GenerateStreamResponse], object]
CompileListener = Callable[[inference_pb2.CompileResponse], object]
ReloadListener = Callable[[inference_pb2.ReloadResponse], object]
_ONLY_HEARD, _ONLY_KEPT = ("heartbeat", "preview", "step"), ("image_chunk", "video_chunk", "done")


class GenerateOptions(TypedDict, total=False):
    """The fields of GenerateRequest. One that is left out, or None, takes the model's default."""

    model: str | None
    negative_prompt: str | None
    model_hash: str | None
    width: int | None
    height: int | None
    batch_size: int | None
    steps: int | None
    guidance_scale: float | None
    seed: int | None
    scheduler: str | None
    miss_policy: Literal["eager", "wait", "fail"] | int | None
    image_format: Literal["png", "jpeg", "webp"] | int | None
    deep_cache_interval: int | None
    # A message can be given as a dict of its fields. A name, or hires' scale, can stand alone.
    loras: Sequence[str | Fields | inference_pb2.Lora] | None
    init_image: ImageInput | None
    mask_image: ImageInput | None
    reference_images: Sequence[ImageInput] | None
    strength: float | None
    controls: Sequence[Fields | inference_pb2.Control] | None
    hires: float | Fields | inference_pb2.Hires | None
    upscale: str | Fields | inference_pb2.Upscale | None
    refiner: str | Fields | inference_pb2.Refiner | None
    vae: str | None
    clip_skip: int | None
    prior_steps: int | None
    keep_unmasked: bool | None
    mask_blur: int | None
    mask_reading: Literal["white", "transparent"] | int | None
    png_text: bool | None
    timestep_spacing: str | None
    flow_shift: float | None
    guidance_rescale: float | None
    step_cache_threshold: float | None
    prompt_syntax: Literal["a1111", "literal"] | int | None
    image_prompts: Sequence[Fields | inference_pb2.ImagePrompt] | None
    skip_defaults: Sequence[str] | None
    frames: int | None
    fps: float | None
    last_image: ImageInput | None
    video_format: Literal["mp4", "lossless"] | int | None
    guidance_scale_2: float | None


class UpscaleOptions(TypedDict, total=False):
    """Beside the image and the upscaler's name: the rest of the UpscaleRequest."""

    scale: float | None
    miss_policy: Literal["eager", "wait", "fail"] | int | None
    image_format: Literal["png", "jpeg", "webp"] | int | None


class CompileOptions(TypedDict, total=False):
    """Beside the sizes and batch sizes: the rest of each Shape, and of the CompileRequest."""

    frames: int | Sequence[int] | None  # each size is compiled at each length
    guided: bool | None
    prompt_tokens: int | None
    deep_cache: bool | None
    model: str | None
    requests: Sequence[Fields | inference_pb2.GenerateRequest]
    profiles: Sequence[Fields | engine_pb2.Profile]
    kinds: Sequence[Fields | engine_pb2.RequestKind]
    components: Sequence[str]


@dataclass(frozen=True)
class Generation:
    """A GenerateResponse, with its images as Pillow images. It has images or videos, never both."""

    images: list[Image.Image]
    files: list[bytes]  # the images or the videos, as the server encoded them
    seeds: list[int]
    engines: list[engine_pb2.EngineUse]
    timings: inference_pb2.Timings
    warnings: list[str]
    request_id: str
    replica: str
    model_hash: str
    # For each file, whether the safety checker caught it; None if no checker ran.
    blocked: list[bool | None] = field(default_factory=list)
    lora_hashes: dict[str, str] = field(default_factory=dict)
    attempts: int = 1  # how often this client sent it
    skipped_steps: float = 0  # by the step cache
    prompt_syntax: str = "literal"  # or "a1111"
    negative_prompt_syntax: str = "literal"
    embedding_hashes: dict[str, str] = field(default_factory=dict)
    usage: inference_pb2.Usage = field(default_factory=inference_pb2.Usage)
    videos: list[Video] = field(default_factory=list)


def generate_request(
    prompt: str, preview_every: int, options: GenerateOptions
) -> inference_pb2.GenerateStreamRequest:
    request = message(inference_pb2.GenerateRequest, {"prompt": prompt, **options})
    if not request.HasField("seed"):  # chosen here, so that a retry draws the same picture
        request.seed = secrets.randbelow(SEEDS)
    fields = {"request": request, "preview_every": preview_every}
    return message(inference_pb2.GenerateStreamRequest, fields)


def upscale_request(
    image: ImageInput, name: str, options: UpscaleOptions
) -> inference_pb2.UpscaleStreamRequest:
    request = message(inference_pb2.UpscaleRequest, {"image": image, "name": name, **options})
    return inference_pb2.UpscaleStreamRequest(request=request)


def compile_request(
    sizes: Iterable[tuple[int, int]],
    batch_sizes: Iterable[int],
    options: CompileOptions,
    *,
    dry_run: bool = False,
) -> inference_pb2.CompileRequest:
    fields: dict[str, object] = {**options, "dry_run": dry_run}
    common = {name: fields.pop(name, None) for name in ("guided", "prompt_tokens", "deep_cache")}
    size_list = list(sizes)
    batch_list = list(batch_sizes)
    frames = fields.pop("frames", None) or []
    lengths = (
        list(frames) if isinstance(frames, Iterable) and not isinstance(frames, str) else [frames]
    )
    has_others = any(map(options.get, ("requests", "profiles", "kinds")))
    if size_list or batch_list or lengths or not has_others:
        fields["shapes"] = [
            message(
                engine_pb2.Shape,
                {"width": w, "height": h, "batch_size": batch, "frames": length, **common},
            )
            for w, h in size_list or [(0, 0)]
            for batch in batch_list or [0]
            for length in lengths or [0]
        ]
    return message(inference_pb2.CompileRequest, fields)


class ChannelFactory:
    """What each call of one client carries."""

    def __init__(
        self, address: str, token: str | None, provider: TracerProvider | None, retries: int
    ) -> None:
        check_retries(retries)
        self._address = address
        self._retries = retries
        self._token = context.token_headers(token)
        self._tracer = get_tracer("warmkiln", tracer_provider=provider)

    def retry_policy(self, method: str, timeout: float | None) -> RetryPolicy:
        # Through a mesh, a second Reload would reach another replica, and hide the first's fate.
        return RetryPolicy(0 if method == "Reload" else self._retries, timeout)

    @contextmanager
    def call(
        self, method: str, request: object, request_id: str | None = None
    ) -> Iterator[context.Headers]:
        """Gives the headers. Inside, there is a span, and gRPC's errors become ours."""
        if request_id and not (request_id.isascii() and request_id.isprintable()):
            raise InvalidArgumentError("request_id must be printable ASCII", field="request_id")
        with (
            context.working_for(context.Origin(request_id or "", self._tracer)),
            context.span(f"{INFERENCE_SERVICE}/{method}", SpanKind.CLIENT),
            typed_errors(self._address),
        ):
            affinity = affinity_of(request)
            routing = ((AFFINITY_HEADER, affinity),) if affinity else ()
            yield self._token + routing + context.onward_headers()


class Reply:
    """What the last attempt of a call received."""

    def __init__(self, listener: Callable[[Any], object] | None) -> None:
        self._listener = listener
        self._events: list[Any] = []
        self._attempts = 0

    def begin(self) -> None:
        self._events.clear()
        self._attempts += 1

    def take(self, event: Any) -> None:
        kind = _kind_of(event)
        if kind not in _ONLY_HEARD:
            self._events.append(event)
        if self._listener and kind not in _ONLY_KEPT:
            self._listener(event)

    def every(self, kind: str) -> list[Any]:
        return [getattr(event, kind) for event in self._events if _kind_of(event) == kind]

    def finished(self) -> tuple[inference_pb2.GenerateResponse, list[bytes]]:
        """The last event, and each image's or video's file."""
        if not self.every("done"):
            raise DataLossError("the stream ended before its last event: send the request again")
        done = self.every("done")[0]
        chunks = self.every("video_chunk" if done.videos else "image_chunk")
        return done, [
            b"".join(chunk.data for chunk in chunks if chunk.index == index)
            for index in range(len(done.videos or done.images))
        ]

    def generation(self) -> Generation:
        done, files = self.finished()
        made: Sequence[inference_pb2.Image | inference_pb2.Video] = done.videos or done.images
        return Generation(
            images=[Image.open(io.BytesIO(file)) for file in files] if done.images else [],
            videos=list(map(Video.of, done.videos, files)),
            files=files,
            seeds=[each.seed for each in made],
            engines=list(done.engines),
            timings=done.timings,
            warnings=list(done.warnings),
            request_id=done.request_id,
            replica=done.replica,
            model_hash=done.model_hash,
            lora_hashes=dict(done.lora_hashes),
            skipped_steps=done.skipped_steps,
            prompt_syntax=_syntax(done.prompt_syntax),
            negative_prompt_syntax=_syntax(done.negative_prompt_syntax),
            embedding_hashes=dict(done.embedding_hashes),
            blocked=[
                each.safety == inference_pb2.SAFETY_BLOCKED if each.safety else None
                for each in made
            ],
            attempts=self._attempts,
            usage=done.usage,
        )


def _syntax(number: int) -> str:
    return "a1111" if number == inference_pb2.PROMPT_SYNTAX_A1111 else "literal"


def _kind_of(event: Any) -> str | None:
    kind: str | None = event.WhichOneof("event")
    return kind
