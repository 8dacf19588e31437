"""A stored file ends with its own SHA-256, so that damage shows."""

import hashlib

_DIGEST_BYTES = 32


def sealed(data: bytes) -> bytes:
    return data + hashlib.sha256(data).digest()


def unsealed(stored: bytes) -> bytes | None:
    data = stored[:-_DIGEST_BYTES]
    return data if hashlib.sha256(data).digest() == stored[-_DIGEST_BYTES:] else None
