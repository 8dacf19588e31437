"""The settings of the cache service, and of those who connect to one."""

import logging
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, SecretStr

from warmkiln import CacheClient, Tls
from warmkiln.credentials import read_tls, read_token, read_tokens
from warmkiln.errors import InvalidArgumentError, quoted
from warmkiln.manifests import MAX_SIGNATURES
from warmkiln.transport import CACHE_ADDRESS, TOKEN, TOKEN_RULE
from warmkiln_cache.access import Access
from warmkiln_cache.eviction import DEFAULT_MAX_ENTRIES, DEFAULT_MAX_SIZE, CacheLimits
from warmkiln_hosting import credentials
from warmkiln_hosting.addresses import is_loopback
from warmkiln_hosting.settings import Address, Count, File, Files, ServerSettings, Size, TlsSettings

log = logging.getLogger(__name__)

_BUCKET = re.compile(r"s3://[A-Za-z0-9][A-Za-z0-9._-]{1,254}(/(?!\.+(/|$))[A-Za-z0-9._=-]+)*/?")


def _valid_store(url: str) -> str:
    if len(url) > 512 or not _BUCKET.fullmatch(url):
        shown = "it" if "@" in url else quoted(url)  # it may hold a password
        raise ValueError(
            f"{shown} is not s3://BUCKET or s3://BUCKET/PREFIX, in letters, digits and ._=-"
        )
    return url


def _valid_token(token: SecretStr) -> SecretStr:
    if not TOKEN.fullmatch(token.get_secret_value()):
        raise ValueError(f"a token is {TOKEN_RULE}")
    return token


class CacheSettings(TlsSettings, ServerSettings, frozen=True):
    listen: Address = Field(default=CACHE_ADDRESS, description="HOST:PORT to listen on")
    store: Annotated[str, AfterValidator(_valid_store)] | None = Field(
        default=None, description="s3://BUCKET/PREFIX (default: the data directory)"
    )
    max_size: Size = Field(
        default_factory=lambda: DEFAULT_MAX_SIZE, description="the size limit (default: 20GiB)"
    )
    max_entries: Count = Field(default=DEFAULT_MAX_ENTRIES, description="the limit on entries")
    read_token_file: File = Field(default=None, description="tokens that may read, one a line")
    write_token_file: File = Field(default=None, description="tokens that may read and write")
    insecure: bool = Field(
        default=False, description="serve anyone, with no tokens or client certificates"
    )
    plaintext: bool = Field(
        default=False, description="take tokens from beyond loopback with no TLS, behind a mesh"
    )

    def limits(self) -> CacheLimits:
        return CacheLimits(self.max_size, self.max_entries)

    def access(self) -> Access:
        files = {"read": self.read_token_file, "write": self.write_token_file}
        readers, writers = (
            read_tokens(path, f"--{right}-token-file") if path else []
            for right, path in files.items()
        )
        if set(readers) & set(writers):
            raise InvalidArgumentError(
                "a token is in both --read-token-file and --write-token-file: keep it in one"
            )
        if not is_loopback(self.listen):
            self._check_exposure(bool(readers or writers))
        is_private = not (readers or writers or self.tls_client_ca or self.insecure)
        return Access(readers, writers, bool(self.tls_client_ca), is_private)

    def _check_exposure(self, has_tokens: bool) -> None:
        if has_tokens and not (self.tls_cert or self.plaintext):
            raise InvalidArgumentError(
                f"tokens would reach {self.listen} in the clear: give --tls-cert and --tls-key, "
                "or --plaintext if a mesh encrypts the traffic"
            )
        if has_tokens or self.tls_client_ca:
            return
        danger = f"whoever can reach {self.listen} can make every replica run their code"
        if not self.insecure:
            raise InvalidArgumentError(
                f"{danger}: give --write-token-file or --tls-client-ca, or else --insecure"
            )
        log.warning("%s", danger)


class ConnectionSettings(BaseModel, frozen=True):
    """No name here is a CacheSettings name after `cache_`: they share WARMKILN_CACHE_*."""

    cache_token: Annotated[SecretStr, AfterValidator(_valid_token)] | None = None  # never a flag
    cache_token_file: File = Field(default=None, description="holds the token for the cache")
    cache_tls: bool = Field(default=False, description="use TLS, which the next three imply")
    cache_ca: File = Field(default=None, description="the cache's CA (default: the public ones)")
    cache_client_cert: File = Field(default=None, description="a certificate for mutual TLS")
    cache_client_key: File = Field(default=None, description="its private key")
    signing_key: Files = Field(
        default_factory=tuple, description="sign what is published with this key; can be repeated"
    )
    trusted_keys: Files = Field(
        default_factory=tuple,
        description="use only entries signed by a public key in this file; can be repeated",
    )

    @property
    def rotating_files(self) -> tuple[Path | None, ...]:
        return self.cache_token_file, self.cache_ca, self.cache_client_cert, self.cache_client_key

    @property
    def has_cache_tls(self) -> bool:
        return any((self.cache_tls, self.cache_ca, self.cache_client_cert, self.cache_client_key))

    def connect(self, address: str, timeout: float, *, local: bool = False) -> CacheClient:
        """A local cache needs no token or TLS, but what it holds is signed and checked alike."""
        signing = credentials.read_signing_keys(self.signing_key, "--signing-key")
        trusted = credentials.read_trusted_keys(self.trusted_keys, "--trusted-keys")
        if len(signing) > MAX_SIGNATURES:
            raise InvalidArgumentError(f"--signing-key: give up to {MAX_SIGNATURES} keys")
        return CacheClient(
            address,
            timeout=timeout,
            wait_for_ready=local,  # it is away only while another process takes it over
            token=None if local else self._token(),
            tls=None if local else self._tls(),
            signing_keys=signing,
            # A signer trusts itself. So giving a key is never a way to run unsigned code.
            trusted_keys=[*trusted, *(key.public_key() for key in signing)],
        )

    def _token(self) -> str | None:
        if not self.cache_token_file:
            return self.cache_token.get_secret_value() if self.cache_token else None
        return read_token(self.cache_token_file, "--cache-token-file")

    def _tls(self) -> Tls | None:
        flags = "--cache-ca", "--cache-client-cert", "--cache-client-key"
        return (
            read_tls(self.cache_ca, self.cache_client_cert, self.cache_client_key, flags)
            if self.has_cache_tls
            else None
        )
