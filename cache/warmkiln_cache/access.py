"""Who may read and who may write."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from warmkiln.errors import PermissionDeniedError, UnauthenticatedError
from warmkiln_hosting.accounts import caller_is_trusted
from warmkiln_hosting.tokens import digest, presented


class Right(IntEnum):
    NONE = 0
    READ = 1
    WRITE = 2


class Access:
    """With client certificates, whoever connects may read, and with no tokens write too."""

    def __init__(
        self,
        read_tokens: Iterable[str] = (),
        write_tokens: Iterable[str] = (),
        checks_certificates: bool = False,
        is_private: bool = False,
    ) -> None:
        """If it `is_private`, only this account may write, or make a sensitive call."""
        self.port = 0  # once the server listens
        self._is_private = is_private
        self._rights = {digest(token): Right.READ for token in read_tokens}
        self._rights |= {digest(token): Right.WRITE for token in write_tokens}
        self._without_token = Right.READ if checks_certificates else Right.NONE

    def require(self, needed: Right, context: Any, *, is_sensitive: bool = False) -> None:
        # Only the directory's owner can open its socket, and they can write the files anyway.
        if (peer := context.peer()).startswith("unix:"):
            return
        is_guarded = needed is Right.WRITE or is_sensitive
        if self._is_private and is_guarded and not caller_is_trusted(peer, self.port):
            raise PermissionDeniedError(
                "a cache with no tokens serves only its own account, because a plan is code: "
                "start it with --write-token-file, and give --cache-token-file"
            )
        if not self._rights:
            return
        token = presented(context)
        held = self._without_token if token is None else self._rights.get(token, Right.NONE)
        if held is Right.NONE:
            problem = "needs a token" if token is None else "does not know this token"
            raise UnauthenticatedError(f"the cache {problem}: give one with --cache-token-file")
        if held < needed:
            raise PermissionDeniedError("this needs a token that may write to the cache")
