"""Tokens, keys and certificates, from files as people save them. No error quotes a secret."""

import re
from collections.abc import Iterable
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding

from warmkiln.errors import InvalidArgumentError
from warmkiln.text_files import read_text
from warmkiln.transport import TOKEN, TOKEN_RULE, Tls

_PEM = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----.*?-----END \1-----", re.DOTALL)


def read_tokens(path: Path, flag: str) -> list[str]:
    """One on each line, so that an old and a new one can both be in use."""
    lines = enumerate((line.strip() for line in read_text(path, flag).split("\n")), 1)
    tokens = {number: line for number, line in lines if line and not line.startswith("#")}
    advice = "make one with `openssl rand -hex 32`"
    for number, token in tokens.items():
        if not TOKEN.fullmatch(token):
            raise bad_file(flag, path, f"has on line {number} no token of {TOKEN_RULE}: {advice}")
    if not tokens:
        raise bad_file(flag, path, f"holds no token: {advice}")
    return list(tokens.values())


def read_token(path: Path, flag: str) -> str:
    token, *others = read_tokens(path, flag)
    if others:
        raise bad_file(flag, path, "holds several tokens: keep one")
    return token


def read_tls(
    ca: Path | None, certificate: Path | None, key: Path | None, flags: tuple[str, str, str]
) -> Tls:
    """gRPC would only fail each handshake, and not say which file is wrong."""
    ca_flag, certificate_flag, key_flag = flags
    authorities = _encoded(_certificates(ca, ca_flag)) if ca else None
    if not certificate and not key:
        return Tls(authorities)
    if not certificate or not key:
        raise InvalidArgumentError(f"{certificate_flag} and {key_flag} go together: give both")
    chain = _certificates(certificate, certificate_flag)
    private = private_keys(key, key_flag)[0]
    if private.public_key() != chain[0].public_key():
        raise bad_file(key_flag, key, f"is not the key of the first certificate in {certificate}")
    return Tls(authorities, _encoded(chain), private_pem(private))


def private_pem(key: PrivateKeyTypes) -> bytes:
    form = serialization.PrivateFormat.PKCS8
    plain = serialization.NoEncryption()
    return key.private_bytes(Encoding.PEM, form, plain)


def private_keys(path: Path, flag: str) -> list[PrivateKeyTypes]:
    blocks = pem_blocks(path, flag, "PRIVATE KEY")
    try:
        return [serialization.load_pem_private_key(block, None) for block in blocks]
    except TypeError:
        raise bad_file(flag, path, "has a password: save it without one") from None
    except (ValueError, UnsupportedAlgorithm):
        raise bad_file(flag, path, "is damaged, or not in PKCS #8: see `openssl pkey`") from None


def _certificates(path: Path, flag: str) -> list[x509.Certificate]:
    blocks = pem_blocks(path, flag, "CERTIFICATE")
    try:
        return [x509.load_pem_x509_certificate(block) for block in blocks]
    except ValueError:
        raise bad_file(flag, path, "holds a damaged certificate: copy the file again") from None


def _encoded(certificates: Iterable[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(Encoding.PEM) for each in certificates)


def pem_blocks(path: Path, flag: str, kind: str) -> list[bytes]:
    text = "\n".join(line.strip() for line in read_text(path, flag).split("\n"))
    found = list(_PEM.finditer(text))
    if len(found) != text.count("-----BEGIN "):
        raise bad_file(flag, path, "is cut short: copy the file again")
    blocks = [match[0].encode() + b"\n" for match in found if match[1].endswith(kind)]
    if not blocks:
        instead = f", but a {found[0][1].lower()}" if found else ""
        raise bad_file(
            flag, path, f"holds no {kind.lower()} in PEM{instead}: give a file that does"
        )
    return blocks


def bad_file(flag: str, path: Path, problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{flag}: {path} {problem}")
