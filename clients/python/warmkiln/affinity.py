"""The `x-warmkiln-affinity` header, by which a mesh sends like requests to the same replicas."""

import hashlib
import re
from collections.abc import Iterable

from warmkiln.v1.engine_pb2 import Shape
from warmkiln.v1.inference_pb2 import (
    CompileRequest,
    GenerateRequest,
    GenerateStreamRequest,
    SubmitJobRequest,
)

_TAGGED_NAME = re.compile(r"<(?:lora|lyco):([^<>:]*)", re.IGNORECASE | re.ASCII)
_DIGITS = 16


def affinity_of(request: object) -> str | None:
    """A Compile for one shape has that shape's, so that it warms the replica that will get it."""
    match request:
        case GenerateStreamRequest() | SubmitJobRequest():
            return affinity_of(request.request)
        case GenerateRequest():
            return _digest(request.model, request, _lora_names(request))
        case CompileRequest(profiles=profiles, requests=examples, shapes=shapes):
            if profiles or len(examples) + len(shapes) != 1:
                return None
            if shapes:
                return _digest(request.model, shapes[0], ())
            (example,) = examples
            return _digest(example.model or request.model, example, _lora_names(example))
    return None


def _lora_names(request: GenerateRequest) -> list[str]:
    tagged = (name.strip(" ") for name in _TAGGED_NAME.findall(request.prompt))
    return [*(lora.name for lora in request.loras), *tagged]


def _digest(model: str, size: GenerateRequest | Shape, loras: Iterable[str]) -> str:
    lines = model, f"{size.width}x{size.height}x{size.batch_size or 1}", *sorted(set(loras))
    return hashlib.sha256("".join(f"{line}\n" for line in lines).encode()).hexdigest()[:_DIGITS]
