"""Our own parsers, as fuzzing targets. Each takes any bytes, and raises only if it has a fault.

`scripts/fuzz.py` drives them by coverage, and test_parsers.py with seeded changes to the examples.
"""

import argparse
import asyncio
import io
import json
import math
import re
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from google.protobuf.message import DecodeError
from pydantic import TypeAdapter, ValidationError

from warmkiln.affinity import affinity_of
from warmkiln.cli import arguments, features, infotext, infotext_fields, request_files
from warmkiln.errors import FailedPreconditionError, InvalidArgumentError, WarmkilnError, to_status
from warmkiln.messages import message
from warmkiln.transport import INFERENCE_SERVICE
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_hosting.settings import Size
from warmkiln_service.config.memory import Amount
from warmkiln_service.config.settings import Settings
from warmkiln_service.config.warmup import Warmups
from warmkiln_service.gateway.server import application
from warmkiln_service.models import mapped
from warmkiln_service.models.formats import tensor_files
from warmkiln_service.models.quantized import packed_tensors
from warmkiln_service.models.quantized.descriptors import HEADER_KEY
from warmkiln_service.pipeline.prompts import syntax as prompt_syntax
from warmkiln_service.rpc import wire
from warmkiln_service.rpc.requests import loras

_VALUES = [TypeAdapter(each) for each in (Size, Amount, Warmups)]


def prompt_tags(data):
    prompt = data.decode(errors="replace")
    affinity_of(pb.GenerateRequest(prompt=prompt))
    with suppress(InvalidArgumentError):
        rest, requested_loras = loras.take_tags(prompt)
        assert "<lora:" not in rest.lower()
        assert (rest == prompt) != bool(requested_loras)
        assert all(each.name and not math.isnan(each.scale) for each in requested_loras)


def prompt_weights(data):
    prompt = data.decode(errors="replace")
    is_marked = prompt_syntax.has_marks(prompt)
    assert is_marked <= any(each in prompt for each in ("BREAK", "(", "[[", "\\"))
    escaped = re.sub(r"[()\[\]\\]", r"\\\g<0>", prompt.lower())
    assert prompt_syntax.parse(escaped) == (((prompt.lower(), 1),) if prompt.strip() else (),)
    with suppress(InvalidArgumentError):
        spans = [each for section in prompt_syntax.parse(prompt) for each in section]
        assert all(abs(each.weight) <= prompt_syntax.MAX_WEIGHT for each in spans)
        left = iter(prompt)  # nothing is made up, and nothing changes its order
        assert all(letter in left for each in spans for letter in each.text)


def sizes_and_warm_ups(data):
    text = data.decode(errors="surrogateescape")  # as a flag or a variable arrives
    for parse in (arguments.size, arguments.count, features._lora, features._hires):
        with suppress(argparse.ArgumentTypeError):
            parse(text)
    given = [text]
    with suppress(ValueError, RecursionError):
        given.append(json.loads(text))  # as tables of a config file arrive
    for value in given:
        if "image" in repr(value):  # it would be read as a path
            continue
        for adapter in _VALUES:
            with suppress(ValidationError):
                adapter.validate_python(value)


def files_of_requests(data):
    with suppress(InvalidArgumentError):
        for place, given in request_files._requests(data.decode(errors="replace"), ""):
            with suppress(InvalidArgumentError):
                fields = request_files.Entry(place, given, Path()).fields()
                if "image" not in repr(fields):  # it would be read as a path
                    message(pb.GenerateRequest, fields)


def parameter_blocks(data):
    text = data.decode(errors="replace")
    with suppress(InvalidArgumentError):
        block = infotext.parse(text)
        assert block.prompt in text and block.negative_prompt in text
        for family in ("stable-diffusion", "flux"):
            fields, _ = infotext_fields.fields_of(block, pb.Model(family=family), {}, 150)
            message(pb.GenerateRequest, fields)


def tensor_headers(data):
    """The first byte says whether the rest is a whole file, or a header that is given a length."""
    file = data[1:] if data[:1] == b"F" else len(data).to_bytes(8, "little") + data + bytes(64)
    with suppress(WarmkilnError):
        if (header := tensor_files._header(io.BytesIO(file), "it")) is None:
            return  # a pickle, which torch reads
        for start, shape, dtype in mapped.places_in(header).values():
            assert start >= 0 <= min(shape, default=0)
            assert start + math.prod(shape) * dtype.itemsize <= len(file)
            torch.empty(shape, dtype=dtype, device="meta")
        contents = tensor_files.parse(file, "it")
        assert all(isinstance(each, str) for each in contents.metadata.values())


def quantisation_descriptors(data):
    """The first byte chooses the tensors that it describes, and H puts it in the header."""
    name, tensors = _QUANTISED.get(data[:1], _QUANTISED[b"I"])
    metadata = {HEADER_KEY: data[1:].decode(errors="replace")} if data[:1] == b"H" else None
    own = {} if metadata else {name: torch.tensor(list(data[1:]), dtype=torch.uint8)}
    found = {f"a.{n}": mapped.Stored.of(each) for n, each in (tensors | own).items()}
    with suppress(FailedPreconditionError):
        (weight,) = packed_tensors.joined(found, "it", metadata).values()
        assert weight.read().shape == weight.shape
        saved = dict(packed_tensors.pieces("a.weight", weight))
        assert torch.equal(packed_tensors.joined(saved, "it")["a.weight"].read(), weight.read())


class _Upstream:
    """Takes the request as gRPC would, and has nothing to draw with."""

    async def ask(self, method, request, caller):
        return pb.ListModelsResponse()

    async def replies(self, method, request, caller):
        wire.check_request(f"/{INFERENCE_SERVICE}/{method}", request.SerializeToString())
        raise InvalidArgumentError("it was read")
        yield


_GATEWAY, _LOOP = application(_Upstream(), Settings()), asyncio.new_event_loop()
_PATHS = {
    b"E": "/v1/images/edits",
    b"C": "/console/Compile",
    b"S": "/console/GenerateStream",
}


def gateway_bodies(data):
    """The first byte chooses the route."""
    path, sent = _PATHS.get(data[:1], "/v1/images/generations"), []
    kind = b"multipart/form-data; boundary=b" if data[:1] == b"E" else b"application/json"
    headers = [(b"host", b"localhost"), (b"content-type", kind)]
    scope = {"type": "http", "method": "POST", "path": path, "headers": headers}
    messages = [{"type": "http.request", "body": data[1:]}]

    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    async def send(message):
        sent.append(message)

    _LOOP.run_until_complete(_GATEWAY(scope | {"query_string": b""}, receive, send))
    assert sent[0]["status"] == 400
    assert json.loads(sent[1]["body"])["error"]["message"]


def request_bytes(data):
    try:
        wire.check_request(f"/{INFERENCE_SERVICE}/Compile", data)
    except InvalidArgumentError as error:
        to_status(error)
        return
    with suppress(DecodeError):  # the server refuses that too
        request = pb.CompileRequest.FromString(data)
        size = request.ByteSize()
        request.DiscardUnknownFields()
        assert request.ByteSize() == size


def _form(**fields):
    start = '--b\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n'
    file = '; filename="a.png"'
    parts = (
        start.format(k, file * (k in ("image", "mask"))) + f"{v}\r\n" for k, v in fields.items()
    )
    return f"E{''.join(parts)}--b--\r\n".encode()


_OPTIONS = {"prompt": "a", "n": 2, "size": "64x64", "seed": 1, "hires": 1.5, "stream": True}
_OPTIONS |= {"model": "dall-e-3", "miss_policy": "wait", "refiner": "r", "guidance_scale": 7.5}
_EXAMPLE = {"prompt": "é", "loras": [{"name": "a", "scale": 1}], "hires": {"scale": 2}, "seed": 3}
_CONTROL = {"name": "a", "image": "data:image/png;base64,AAAA", "scale": 1}
_FILE = safetensors.torch.save({"a.weight": torch.ones(2, 2), "b": torch.ones(())}, {"k": "v"})
_CODES = torch.arange(64, dtype=torch.int8).view(2, 32)
_GROUP_SCALES = {"weight_s_rel": torch.full((2, 4), 60).byte(), "weight_s_channel": torch.ones(2)}
_NF4_SCALES = {"weight.absmax": torch.ones(2), "weight.quant_map": torch.ones(16)}
_QUANTISED = {
    b"I": ("comfy_quant", {"weight": _CODES, "weight_scale": torch.ones(2, 1)}),
    b"G": ("comfy_quant", {"weight": _CODES, **_GROUP_SCALES}),
    b"N": ("weight.quant_state.bitsandbytes__nf4", {"weight": _CODES.byte(), **_NF4_SCALES}),
}
EXAMPLES = {
    prompt_tags: [b"a <lora:ink:0.8> b <LORA: oil :1e-1:-.5>, <lyco:x> <lora:y>"],
    prompt_weights: [
        rb"a ((red:1.3) [big] \(x\)) BREAK (at 10:30), [[b]] (c: -.5e1 ) (d",
        b"[a|b] [a:b:0.5] AND (x:nan) (y:1.2.3)",
    ],
    sizes_and_warm_ups: [
        *(b"\x1e0", b"512x768", b"1.5GiB", b"70%", b"ink:0.5:1", b"photo:512x512@1+2+4,768x512"),
        json.dumps([{"sizes": ["8x8"], "guided": True, "requests": [_EXAMPLE]}]).encode(),
        b'{"profiles": {"min": {"width": 8}}, "components": "denoiser", "batch_sizes": 2}',
        rb'{"requests": {"hires": {"\udcff": 1}, "miss_policy": "\udcff", "vae": "\udcff"}}',
    ],
    files_of_requests: [
        json.dumps([_EXAMPLE, "a"], indent=1).encode(),
        b'a cat\n{"prompt": "b", "steps": "4", "miss_policy": "wait", "strength": 1}',
        b'prompt;seed;hires;loras;png_text\n"a; b";1;1,5;[{"name": "a"}];yes\n',
    ],
    parameter_blocks: [
        b"a\nNegative prompt: b\nSteps: 2, Sampler: Euler, CFG scale: 1, Seed: 3, Size: 8x8, "
        b'Clip skip: 2, VAE: a.pt, Hires upscale: 2, Denoising strength: 0.5, A: "b, c", D: [{}]'
    ],
    tensor_headers: [b"F" + _FILE, _FILE[8:-20].rstrip()],
    quantisation_descriptors: [
        b'I{"format": "int8_tensorwise", "params": {"convrot": true, "convrot_groupsize": 16}}',
        b'H{"format_version": "1.0", "layers": {"a": {"full_precision_matrix_mult": true}}}',
        b'G{"format": "asym_w4a8_int8", "group_size": 16, "convrot_groupsize": 4}',
        b'N{"quant_type": "nf4", "blocksize": 64, "dtype": "float16", "shape": [4, 32]}',
    ],
    gateway_bodies: [
        b"G" + json.dumps(_OPTIONS | {"skip_defaults": ["clip_skip"]}).encode(),
        _form(image="x", mask="y", mask_reading="white", skip_defaults="a,b", **_OPTIONS),
        b"G" + json.dumps(_EXAMPLE | {"hires": 2, "controls": [_CONTROL], "store": 1}).encode(),
        rb'G{"prompt": "", "loras": [{"name": "a", "\ud800": 1}]}',
        _form(**{"prompt": "a", "images[][image_url]": _CONTROL["image"], "loras[][name]": "b"}),
        b"S" + json.dumps({"request": _EXAMPLE, "previewEvery": 1}).encode(),
        b"C" + json.dumps({"requests": [_EXAMPLE], "shapes": [{"width": 8}]}).encode(),
    ],
    request_bytes: [
        pb.CompileRequest(requests=[_EXAMPLE], shapes=[{"width": 8}]).SerializeToString()
    ],
}
