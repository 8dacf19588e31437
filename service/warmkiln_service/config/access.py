"""Who may call a replica. Importing this does not import torch."""

import logging

from pydantic import Field

from warmkiln.errors import InvalidArgumentError
from warmkiln_hosting.addresses import is_loopback
from warmkiln_hosting.settings import File, TlsSettings
from warmkiln_service.config.callers import ANYONE, Caller, CallerTables
from warmkiln_service.config.tokens import Right, Tokens

log = logging.getLogger(__name__)


class AccessSettings(TlsSettings, frozen=True):
    token_file: File = Field(default=None, description="tokens that may generate, one a line")
    compile_token_file: File = Field(default=None, description="tokens that may also Compile")
    reload_token_file: File = Field(default=None, description="tokens that may also Reload")
    callers: CallerTables = Field(default_factory=dict)
    plaintext: bool = Field(
        default=False, description="listen beyond loopback with no TLS, as behind a mesh's sidecar"
    )

    def rights(self) -> Tokens | None:
        """None if there are no tokens."""
        if self.callers and self.token_file:
            raise InvalidArgumentError(
                "token_file would let its tokens use every caller's models: "
                "move them to the token_file of a [callers.NAME]",
                field="token_file",
            )
        sources: list[tuple[Right, File, str]] = [
            ("generate", self.token_file, "--token-file"),
            ("compile", self.compile_token_file, "--compile-token-file"),
            ("reload", self.reload_token_file, "--reload-token-file"),
        ]
        files = {right: (file, flag) for right, file, flag in sources if file}
        callers = [Caller(*each) for each in self.callers.items()]
        return Tokens(files, callers) if files or callers else None

    def caller(self, name: str) -> Caller | None:
        """None if this server does not know it."""
        if name in self.callers:
            return Caller(name, self.callers[name])
        return None if name or self.callers else ANYONE

    def weights(self) -> dict[str, float]:
        return {name: each.weight for name, each in self.callers.items()}

    def check_exposure(self, address: str, flag: str = "--listen") -> None:
        if self.plaintext and self.tls_cert:
            raise InvalidArgumentError("--plaintext and --tls-cert contradict: leave one out")
        if is_loopback(address, flag):
            return
        if not (self.tls_cert or self.plaintext):
            raise InvalidArgumentError(
                f"prompts and tokens would cross the network to {address} in the clear: give "
                "--tls-cert and --tls-key, or --plaintext if a mesh's sidecar encrypts them"
            )
        if not (self.tls_client_ca or self.rights()):
            log.warning("anyone who can reach %s can use it: there is no --token-file", address)
