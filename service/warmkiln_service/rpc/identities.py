"""Who is calling. It imports no torch."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from warmkiln.errors import UnauthenticatedError
from warmkiln_hosting.tokens import presented
from warmkiln_service.config.callers import ANYONE, Caller
from warmkiln_service.config.settings import Settings
from warmkiln_service.config.tokens import Holder


class Identities:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tokens = settings.rights()
        has_tokens = settings.token_file or settings.callers
        self._certificates_suffice = bool(settings.tls_client_ca and not has_tokens)

    def prepare(self, read: Settings) -> Callable[[], None]:
        """Reads the tokens of a reload's callers, and gives the call that switches to them."""
        settings = self._settings.model_copy(update={"callers": read.callers})
        tokens = settings.rights() if self._settings.callers else self._tokens

        def switch() -> None:
            self._settings, self._tokens = settings, tokens

        return switch

    def weights(self) -> dict[str, float]:
        return self._settings.weights()

    def holder(self, context: Any) -> Holder:
        if not self._tokens:
            return Holder(ANYONE, frozenset(["generate", "compile", "reload"]))
        token = presented(context)
        if token is None and self._certificates_suffice:
            return Holder(ANYONE, frozenset(["generate"]))
        if token is None or not (holder := self._tokens.holder_of(token)):
            problem = "needs a token" if token is None else "does not know this token"
            raise UnauthenticatedError(
                f"the server {problem}: send `authorization: Bearer TOKEN`, or give --token-file"
            )
        return holder

    def caller(self, context: Any) -> Caller:
        return self.holder(context).caller if self._settings.callers else ANYONE

    def name(self, context: Any) -> str:
        """For logs and metrics."""
        with suppress(UnauthenticatedError):
            return self.caller(context).name
        return ""
