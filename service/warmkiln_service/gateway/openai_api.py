"""/v1/images/generations, /v1/images/edits and /v1/models."""

import asyncio
import base64
import io
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from google.protobuf.json_format import MessageToDict
from PIL import Image
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from warmkiln.calls import Reply
from warmkiln.errors import InvalidArgumentError, NotFoundError, WarmkilnError, quoted, suggestion
from warmkiln.transport import REQUEST_ID_HEADER
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.gateway.bodies import read_body
from warmkiln_service.gateway.events import event_stream, server_event
from warmkiln_service.gateway.failures import BlockedError
from warmkiln_service.gateway.models import Models
from warmkiln_service.gateway.requests import ImageRequest
from warmkiln_service.gateway.upstream import Upstream, while_connected
from warmkiln_service.gateway.wording import REFERENCES, Wording

# OpenAI's events must have these. No model here has levels of quality, or is paid by the token.
_QUALITY = "auto"
_USAGE = {
    "input_tokens": 0,
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
    "output_tokens": 0,
    "total_tokens": 0,
}


class OpenAiApi:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self.routes = [
            Route("/v1/images/generations", self._generate, methods=["POST"]),
            Route("/v1/images/edits", self._edit, methods=["POST"]),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._get_model),
        ]

    async def _models(self, caller: Request) -> dict[str, dict[str, object]]:
        usual = {"object": "model", "created": 0, "owned_by": "warmkiln"}
        names = (await Models.of(self._upstream, caller)).names
        return {name: {"id": name, **usual} for name in names}

    async def _list_models(self, caller: Request) -> Response:
        return JSONResponse({"object": "list", "data": [*(await self._models(caller)).values()]})

    async def _get_model(self, caller: Request) -> Response:
        models = await self._models(caller)
        name = caller.path_params["name"]
        if name not in models:
            hint = suggestion(name, models)
            raise NotFoundError(f"unknown model {quoted(name)}; {hint}", field="model")
        return JSONResponse(models[name])

    async def _generate(self, caller: Request) -> Response:
        image_request = ImageRequest.read(await read_body(caller), is_an_edit=False)
        return await self._draw(caller, image_request, "image_generation")

    async def _edit(self, caller: Request) -> Response:
        image_request = ImageRequest.read(await read_body(caller), is_an_edit=True)
        return await self._draw(caller, image_request, "image_edit")

    async def _events(
        self, caller: Request, asked: ImageRequest, model: pb.Model | None
    ) -> AsyncGenerator[pb.GenerateStreamResponse, None]:
        ways = asked.ways_to_edit(model)
        for redraws in ways:
            sent = asked.request(redraws=redraws)
            wording = Wording(asked, sent.request)
            try:
                async with aclosing(self._upstream.replies("GenerateStream", sent, caller)) as got:
                    async for event in got:
                        if event.done.warnings:
                            event.done.warnings[:] = map(wording.text, [*event.done.warnings])
                        yield event
                return
            except WarmkilnError as error:
                if error.field != REFERENCES or redraws == ways[-1]:
                    raise wording.error(error) from None

    async def _draw(self, caller: Request, image_request: ImageRequest, kind: str) -> Response:
        models = await Models.of(self._upstream, caller)
        choice = await models.for_images(image_request.model, for_a_job=False)
        image_request.model = choice.name
        warnings = image_request.warnings() + choice.warnings
        events = self._events(caller, image_request, choice.model)
        if image_request.stream:
            return await event_stream(_server_events(events, image_request, kind, warnings))

        async def respond() -> Response:
            reply = Reply(None)
            async with aclosing(events):
                async for event in events:
                    reply.take(event)
            images, shared = _results(reply, image_request, warnings)
            headers = {REQUEST_ID_HEADER: shared["warmkiln"]["request_id"]}
            body = {"created": int(time.time()), "data": images, **shared}
            return await asyncio.to_thread(JSONResponse, body, headers=headers)

        return await while_connected(caller, respond())


def _results(
    reply: Reply, image_request: ImageRequest, warnings: list[str]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Each image, and what is said of them all."""
    done, files = reply.finished()
    if done.videos:  # a reload has just changed what the name means
        raise InvalidArgumentError("the model makes videos: use POST /v1/videos", field="model")
    pairs = zip(done.images, files, strict=True)
    passed = [(image, file) for image, file in pairs if image.safety != pb.SAFETY_BLOCKED]
    if not passed:
        raise BlockedError("the model's safety checker caught every image: change the prompt")
    if caught := len(files) - len(passed):
        done.warnings.append(f"the safety checker caught {caught}, which are left out")
    facts = _facts(*passed[0])
    if image_request.background not in ("auto", facts["background"]):
        done.warnings.append("background has no effect on this model: a jpeg is always opaque")
    done.warnings.extend(warnings)
    images = []
    for image, file in passed:
        text = base64.b64encode(file).decode()
        # No replica keeps an image, as the next request may reach another.
        is_url = image_request.response_format == "url" and not image_request.stream
        held = {"url": f"data:{image.mime_type};base64,{text}"} if is_url else {"b64_json": text}
        images.append(held | {"seed": image.seed})
    account = MessageToDict(done, preserving_proto_field_name=True)
    del account["images"]
    return images, facts | {"warmkiln": account}


def _facts(image: pb.Image, file: bytes) -> dict[str, Any]:
    kind = image.mime_type.removeprefix("image/")
    background = "transparent" if Image.open(io.BytesIO(file)).has_transparency_data else "opaque"
    size = f"{image.width}x{image.height}"
    return {"size": size, "output_format": kind, "background": background}


async def _server_events(
    events: AsyncGenerator[pb.GenerateStreamResponse, None],
    image_request: ImageRequest,
    kind: str,
    warnings: list[str],
) -> AsyncGenerator[str, None]:
    reply = Reply(None)
    steps = 0
    shown = 0
    async with aclosing(events):
        async for event in events:
            reply.take(event)
            steps = event.step.total or steps
            due = (shown + 1) / (image_request.partial_images + 1) * steps
            if (
                event.preview.images
                and shown < image_request.partial_images
                and event.preview.step >= due
            ):
                image = event.preview.images[0]
                held = {"b64_json": base64.b64encode(image.data).decode()}
                fields = _facts(image, image.data) | held | {"partial_image_index": shown}
                fields["quality"] = _QUALITY
                yield server_event(f"{kind}.partial_image", fields)
                shown += 1
            elif event.WhichOneof("event") in ("queued", "compiling", "heartbeat"):
                yield ": waiting\n\n"
    images, shared = _results(reply, image_request, warnings)
    for each in images:
        yield server_event(
            f"{kind}.completed", each | shared | {"quality": _QUALITY, "usage": _USAGE}
        )
