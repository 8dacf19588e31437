"""The console's files, and the calls that it makes: JSON in, and a line of JSON for each reply."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path
from typing import Any

from google.protobuf import json_format
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from warmkiln.errors import InvalidArgumentError, WarmkilnError, quoted
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.gateway.failures import described, response_for
from warmkiln_service.gateway.upstream import Upstream, streamed

_PAGE = Path(__file__).with_name("page")
_MEDIA = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_CALLS = {
    "GenerateStream": pb.GenerateStreamRequest,
    "UpscaleStream": pb.UpscaleStreamRequest,
    "Compile": pb.CompileRequest,
    "ListModels": pb.ListModelsRequest,
    "ListEngines": pb.ListEnginesRequest,
    "ListShapes": pb.ListShapesRequest,
    "GetServerInfo": pb.GetServerInfoRequest,
}


def console_routes(upstream: Upstream) -> list[BaseRoute]:
    async def call(caller: Request) -> Response:
        if (method := caller.path_params["method"]) not in _CALLS:
            raise HTTPException(404)
        try:
            sent = json_format.Parse(await caller.body(), _CALLS[method]())
        except (json_format.ParseError, ValueError) as error:
            raise InvalidArgumentError(f"bad JSON: {quoted(str(error), 200)}") from None

        async def lines() -> AsyncGenerator[str, None]:
            async with aclosing(upstream.replies(method, sent, caller)) as replies:
                async for reply in replies:
                    yield json_format.MessageToJson(reply, indent=None) + "\n"

        try:
            return await streamed(lines(), _failed, "application/x-ndjson")
        except WarmkilnError as error:
            return response_for(error, _with_its_field(error))

    files = (file for file in _PAGE.iterdir() if file.suffix in _MEDIA)
    return [Route("/console/{method}", call, methods=["POST"]), *map(_route_to, files)]


def _route_to(file: Path) -> Route:
    content = file.read_bytes()

    async def send(caller: Request) -> Response:
        return Response(content, media_type=_MEDIA[file.suffix])

    return Route("/" + file.name.removesuffix("index.html"), send)


def _failed(error: WarmkilnError) -> str:
    return json.dumps(_with_its_field(error)) + "\n"


def _with_its_field(error: WarmkilnError) -> dict[str, Any]:
    """By the field's own name, so that the page can mark it."""
    return {"error": described(error)["error"] | {"field": error.field}}
