"""Who may call a replica. Importing this does not import torch."""

import logging
from typing import Literal

from pydantic import Field

from warmkiln.credentials import read_tokens
from warmkiln.errors import InvalidArgumentError
from warmkiln_hosting.addresses import is_loopback
from warmkiln_hosting.settings import File, TlsSettings
from warmkiln_hosting.tokens import digest
from warmkiln_hosting.watched import Watched

log = logging.getLogger(__name__)

Right = Literal["generate", "compile", "reload"]
Rights = dict[bytes, set[Right]]  # by a token's digest


class AccessSettings(TlsSettings, frozen=True):
    token_file: File = Field(default=None, description="tokens that may generate, one a line")
    compile_token_file: File = Field(default=None, description="tokens that may also Compile")
    reload_token_file: File = Field(default=None, description="tokens that may also Reload")
    plaintext: bool = Field(
        default=False, description="listen beyond loopback with no TLS, as behind a mesh's sidecar"
    )

    def rights(self) -> Watched[Rights] | None:
        """None if there are no tokens."""
        files = self.token_file, self.compile_token_file, self.reload_token_file
        return Watched(files, self._read_rights) if any(files) else None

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

    def _read_rights(self) -> Rights:
        sources: list[tuple[Right, File, str]] = [
            ("generate", self.token_file, "--token-file"),
            ("compile", self.compile_token_file, "--compile-token-file"),
            ("reload", self.reload_token_file, "--reload-token-file"),
        ]
        rights: Rights = {}
        for right, file, flag in sources:
            for token in read_tokens(file, flag) if file else ():
                rights.setdefault(digest(token), {"generate"}).add(right)
        return rights
