"""Who may read and who may write."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from warmkiln.errors import PermissionDeniedError, UnauthenticatedError
from warmkiln_cache.hosting.tokens import digest, presented


class Right(IntEnum):
    NONE = 0
    READ = 1
    WRITE = 2


class Access:
    """With no tokens, whoever connects may write. With client certificates, they may all read."""

    def __init__(
        self,
        read_tokens: Iterable[str] = (),
        write_tokens: Iterable[str] = (),
        checks_certificates: bool = False,
    ) -> None:
        self._rights = {digest(token): Right.READ for token in read_tokens}
        self._rights |= {digest(token): Right.WRITE for token in write_tokens}
        self._without_token = Right.READ if checks_certificates else Right.NONE

    def require(self, needed: Right, context: Any) -> None:
        # Only the directory's owner can open its socket, and they can write the files anyway.
        if not self._rights or context.peer().startswith("unix:"):
            return
        token = presented(context)
        held = self._without_token if token is None else self._rights.get(token, Right.NONE)
        if held is Right.NONE:
            problem = "needs a token" if token is None else "does not know this token"
            raise UnauthenticatedError(f"the cache {problem}: give one with --cache-token-file")
        if held < needed:
            raise PermissionDeniedError("this needs a token that may write to the cache")
