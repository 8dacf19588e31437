"""Requests from Python values, and results from streams: what the two clients share."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict, TypeVar

from google.protobuf.message import Message
from PIL import Image

from warmkiln.errors import DataLossError, InvalidArgumentError, quoted, suggestion
from warmkiln.transport import REQUEST_ID_HEADER
from warmkiln.v1 import engine_pb2, inference_pb2

MessageT = TypeVar("MessageT", bound=Message)
GenerateListener = Callable[[inference_pb2.GenerateStreamResponse], object]
CompileListener = Callable[[inference_pb2.CompileResponse], object]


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


class CompileOptions(TypedDict, total=False):
    """Beside the sizes and batch sizes: the rest of each Shape, and of the CompileRequest."""

    guided: bool | None
    prompt_tokens: int | None
    deep_cache: bool | None
    model: str | None
    requests: Sequence[inference_pb2.GenerateRequest]
    components: Sequence[str]


@dataclass(frozen=True)
class Generation:
    """A GenerateResponse, with its images as Pillow images."""

    images: list[Image.Image]
    files: list[bytes]  # the images as the server encoded them
    seeds: list[int]
    engines: list[engine_pb2.EngineUse]
    timings: inference_pb2.Timings
    warnings: list[str]
    request_id: str
    replica: str
    model_hash: str


def generate_request(
    prompt: str, preview_every: int, options: GenerateOptions
) -> inference_pb2.GenerateStreamRequest:
    request = _message(inference_pb2.GenerateRequest, {"prompt": prompt, **options})
    fields = {"request": request, "preview_every": preview_every}
    return _message(inference_pb2.GenerateStreamRequest, fields)


def compile_request(
    sizes: Iterable[tuple[int, int]],
    batch_sizes: Iterable[int],
    options: CompileOptions,
    *,
    dry_run: bool = False,
) -> inference_pb2.CompileRequest:
    fields: dict[str, object] = {**options, "dry_run": dry_run}
    common = {name: fields.pop(name, None) for name in ("guided", "prompt_tokens", "deep_cache")}
    size_list, batch_list = list(sizes), list(batch_sizes)
    if size_list or batch_list or not options.get("requests"):
        fields["shapes"] = [
            _message(engine_pb2.Shape, {"width": w, "height": h, "batch_size": batch, **common})
            for w, h in size_list or [(0, 0)]
            for batch in batch_list or [0]
        ]
    return _message(inference_pb2.CompileRequest, fields)


def headers(request_id: str | None) -> tuple[tuple[str, str], ...]:
    if not request_id:
        return ()
    if not (request_id.isascii() and request_id.isprintable()):
        raise InvalidArgumentError("request_id must be printable ASCII", field="request_id")
    return ((REQUEST_ID_HEADER, request_id),)


def _message(kind: type[MessageT], fields: Mapping[str, object]) -> MessageT:
    """Set one field at a time, because protobuf's own errors do not say which was wrong."""
    message, known = kind(), kind.DESCRIPTOR.fields_by_name
    for name, value in fields.items():
        if name not in known:
            raise InvalidArgumentError(
                f"unknown field {quoted(name)}; {suggestion(name, known)}", field=name
            )
        if isinstance(value, str) and (enum := known[name].enum_type):
            prefix = f"{name.upper()}_"
            labels = {v.name.removeprefix(prefix).lower(): v.number for v in enum.values[1:]}
            label = value.upper().removeprefix(prefix).lower()
            if label not in labels:
                raise InvalidArgumentError(
                    f"unknown {name} {quoted(value)}; {suggestion(value, labels)}", field=name
                )
            value = labels[label]
        try:
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"{name} cannot be {quoted(str(value))}: {error}", field=name
            ) from None
    return message


class Assembler:
    """Puts a stream's chunks back together."""

    def __init__(self, listener: GenerateListener | None) -> None:
        self._listener = listener
        self._files: defaultdict[int, bytearray] = defaultdict(bytearray)
        self._done: inference_pb2.GenerateResponse | None = None

    def take(self, event: inference_pb2.GenerateStreamResponse) -> None:
        if event.HasField("image_chunk"):
            self._files[event.image_chunk.index] += event.image_chunk.data
        elif event.HasField("done"):
            self._done = event.done
        elif self._listener:
            self._listener(event)

    def result(self) -> Generation:
        done = self._done
        if done is None:
            raise DataLossError("the stream ended before its last event: send the request again")
        files = [bytes(self._files[index]) for index in range(len(done.images))]
        return Generation(
            images=[Image.open(io.BytesIO(file)) for file in files],
            files=files,
            seeds=[image.seed for image in done.images],
            engines=list(done.engines),
            timings=done.timings,
            warnings=list(done.warnings),
            request_id=done.request_id,
            replica=done.replica,
            model_hash=done.model_hash,
        )
