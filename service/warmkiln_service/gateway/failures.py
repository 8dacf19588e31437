"""Errors as OpenAI's API sends them."""

import math
from typing import Any

from grpc import StatusCode
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from warmkiln.errors import InvalidArgumentError, WarmkilnError

_REQUEST, _SERVER = "invalid_request_error", "server_error"
_KINDS = {
    StatusCode.INVALID_ARGUMENT: (400, _REQUEST),
    StatusCode.FAILED_PRECONDITION: (400, _REQUEST),  # OpenAI's clients would retry a 409
    StatusCode.UNAUTHENTICATED: (401, "authentication_error"),
    StatusCode.PERMISSION_DENIED: (403, "permission_error"),
    StatusCode.NOT_FOUND: (404, _REQUEST),
    StatusCode.ALREADY_EXISTS: (409, _REQUEST),
    StatusCode.RESOURCE_EXHAUSTED: (429, "rate_limit_error"),
    StatusCode.UNAVAILABLE: (503, _SERVER),
}


class BlockedError(InvalidArgumentError):
    reason = "CONTENT_POLICY_VIOLATION"


def described(error: WarmkilnError) -> dict[str, Any]:
    is_unknown_model = error.code == StatusCode.NOT_FOUND and error.field == "model"
    code = "model_not_found" if is_unknown_model else error.reason.lower()
    return _body(str(error), _KINDS.get(error.code, (500, _SERVER))[1], error.field or None, code)


def refusal(status: int, message: str, code: str) -> Response:
    return JSONResponse(_body(message, _REQUEST, None, code), status)


async def for_our_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, WarmkilnError)
    return response_for(error, described(error))


def response_for(error: WarmkilnError, body: dict[str, Any]) -> Response:
    response = JSONResponse(body, _KINDS.get(error.code, (500, _SERVER))[0])
    if error.retry_after is not None:
        response.headers["retry-after"] = str(math.ceil(error.retry_after))
    elif error.code in (StatusCode.RESOURCE_EXHAUSTED, StatusCode.ALREADY_EXISTS):
        response.headers["x-should-retry"] = "false"
    elif error.code == StatusCode.UNAUTHENTICATED:
        response.headers["www-authenticate"] = "Bearer"
    return response


async def for_starlettes_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    routes = (
        "use POST /v1/images/generations, POST /v1/images/edits, GET /v1/models, /v1/videos or "
        "/v1/jobs"
    )
    is_lost = error.status_code in (404, 405)
    message = f"{error.detail}: {routes}" if is_lost else error.detail
    response = refusal(error.status_code, message, "unknown_url" if is_lost else "invalid_body")
    response.headers.update(error.headers or {})
    return response


async def for_a_caller_who_left(request: Request, error: Exception) -> Response:
    return Response(status_code=499)


def _body(message: str, kind: str, parameter: str | None, code: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}
