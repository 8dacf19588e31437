"""Server-sent events."""

import json
import time
from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import Response

from warmkiln.errors import WarmkilnError
from warmkiln_service.gateway.failures import described
from warmkiln_service.gateway.upstream import streamed


def server_event(kind: str, fields: dict[str, Any]) -> str:
    body = {"type": kind, "created_at": int(time.time()), **fields}
    return f"event: {kind}\ndata: {json.dumps(body)}\n\n"


async def event_stream(events: AsyncGenerator[str, None]) -> Response:
    return await streamed(events, _failed, "text/event-stream")


def _failed(error: WarmkilnError) -> str:
    return server_event("error", described(error))
