"""What a request on jobs says outside its body: its query, its job's id and its key."""

import re
from collections.abc import Collection

from starlette.requests import Request

from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln_service.gateway.wording import KEY_HEADER

COUNT = re.compile(r"[0-9]{1,9}")
_KEY = re.compile(r"[ -~]{1,255}")


def read_query(caller: Request, known: Collection[str] = ()) -> dict[str, str]:
    for name in caller.query_params:
        if name not in known:
            hint = suggestion(name, known)
            raise InvalidArgumentError(f"unknown query parameter {quoted(name)}; {hint}")
        if caller.query_params.getlist(name)[1:]:
            raise InvalidArgumentError(f"{name} is given twice: give one", field=name)
    return {name: value for name, value in caller.query_params.items() if value}


def job_id(caller: Request, known: Collection[str] = ()) -> str:
    read_query(caller, known)
    return str(caller.path_params["id"])


def idempotency_key(caller: Request) -> str:
    given = caller.headers.getlist(KEY_HEADER)
    if given[1:] or not all(map(_KEY.fullmatch, given)):
        raise InvalidArgumentError(
            f"{KEY_HEADER} must be one header of 1 to 255 printable ASCII characters",
            field=KEY_HEADER,
        )
    return "".join(given)
