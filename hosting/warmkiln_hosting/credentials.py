"""The keys that sign entries, from files as people save them. No error quotes a secret."""

from collections.abc import Iterable
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding

from warmkiln.credentials import bad_file, pem_blocks, private_keys
from warmkiln.credentials import private_pem as private_pem

_KEYGEN = "make one with `warmkiln cache keygen`"


def read_signing_keys(paths: Iterable[Path], flag: str) -> list[Ed25519PrivateKey]:
    keys = []
    for path in paths:
        for key in private_keys(path, flag):
            if not isinstance(key, Ed25519PrivateKey):
                raise bad_file(flag, path, f"holds a key that is not Ed25519: {_KEYGEN}")
            keys.append(key)
    return keys


def read_trusted_keys(paths: Iterable[Path], flag: str) -> list[Ed25519PublicKey]:
    keys = []
    for path in paths:
        for block in pem_blocks(path, flag, "PUBLIC KEY"):
            try:
                key = serialization.load_pem_public_key(block)
            except (ValueError, UnsupportedAlgorithm):
                raise bad_file(flag, path, "holds a damaged key: copy the file again") from None
            if not isinstance(key, Ed25519PublicKey):
                raise bad_file(flag, path, f"holds a key that is not Ed25519: {_KEYGEN}")
            keys.append(key)
    return keys


def public_pem(key: Ed25519PublicKey) -> bytes:
    return key.public_bytes(Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
