"""Bearer tokens are looked up by digest, so that the time of an answer says nothing about one."""

import hashlib
from typing import Any

from warmkiln.transport import TOKEN_HEADER


def digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def presented(context: Any) -> bytes | None:
    """The digest of a call's token. Another scheme gives one that no token has."""
    header = next((v for k, v in context.invocation_metadata() if k == TOKEN_HEADER), None)
    if header is None:
        return None
    scheme, _, token = header.partition(" ")
    return digest(token.strip()) if scheme.lower() == "bearer" else b""
