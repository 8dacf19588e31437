"""What every HTTP request meets first: it must not be another site's, too large or too slow."""

import asyncio
import ipaddress
import re
from collections.abc import Collection

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmkiln.errors import quoted
from warmkiln_service.gateway.failures import refusal

BODY_SECONDS, _SLOWEST_BYTES_A_SECOND = 20.0, 16_000
_ALWAYS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data: blob:; media-src 'self' blob:; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


class OriginMiddleware:
    def __init__(self, app: ASGIApp, hosts: Collection[str], max_bytes: int) -> None:
        self._app = app
        self._max_bytes = max_bytes
        self._hosts = {"localhost", *(host.lower() for host in hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        received = 0
        has_more = True
        started = asyncio.get_running_loop().time()

        async def counted() -> Message:
            nonlocal received, has_more
            self._check_size(int(headers.get("content-length", 0)))
            deadline = started + BODY_SECONDS + received / _SLOWEST_BYTES_A_SECOND
            try:
                async with asyncio.timeout_at(deadline if has_more else None):
                    message = await receive()
            except TimeoutError:
                problem = "the request's body came too slowly: send it again"
                raise HTTPException(408, problem, {"connection": "close"}) from None
            received = received + len(message.get("body", b""))
            has_more = message.get("more_body", False)
            self._check_size(received)
            return message

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_ALWAYS)
            await send(message)

        objection = self._objection(headers, scope["method"])
        app = refusal(403, objection, "other_site") if objection else self._app
        await app(scope, counted, marked)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            limit = f"{self._max_bytes} bytes, the max_request_size"
            raise HTTPException(413, f"the request is over {limit}: send a smaller image")

    def _objection(self, headers: Headers, method: str) -> str:
        host = headers.get("host", "").lower()
        name = re.sub(r":[0-9]*$", "", host)
        # Another site can point its own name at this machine, and so share the console's origin.
        if name not in self._hosts and not _is_an_address(name):
            return f"this server is not known as {quoted(name)}: add that name to --http-hosts"
        if site := headers.get("sec-fetch-site"):
            is_a_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
            is_cross_site = site not in ("same-origin", "none") and not is_a_link
        else:  # browsers send that only to https and loopback
            is_cross_site = headers.get("origin") not in (None, f"http://{host}", f"https://{host}")
        return "another site's page may not use this server" if is_cross_site else ""


def _is_an_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True
