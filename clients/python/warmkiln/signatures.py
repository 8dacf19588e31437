"""Ed25519 signatures of manifests. A manifest holds its key, so a signature covers that too."""

import hashlib
from collections.abc import Sequence

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from warmkiln.errors import UntrustedEntryError
from warmkiln.v1.cache_pb2 import SealedManifest

# So that nothing else that the same key signs can pass for a manifest.
_CONTEXT = b"warmkiln manifest v1\0"


def fingerprint(public_key: bytes) -> str:
    """A key's short name, for people."""
    return hashlib.sha256(public_key).hexdigest()[:12]


def signed(sealed: SealedManifest, keys: Sequence[Ed25519PrivateKey]) -> SealedManifest:
    """A copy that has a signature by each key, after those of others."""
    result = SealedManifest(manifest=sealed.manifest, digest=sealed.digest)
    ours = {k.public_key().public_bytes_raw(): k.sign(_CONTEXT + sealed.manifest) for k in keys}
    result.signatures.extend(each for each in sealed.signatures if each.public_key not in ours)
    for public_key, signature in ours.items():
        result.signatures.add(public_key=public_key, signature=signature)
    return result


def check_signed(sealed: SealedManifest, trusted: Sequence[Ed25519PublicKey]) -> None:
    """One good signature by a trusted key is enough."""
    keys = {key.public_bytes_raw(): key for key in trusted}
    problem = "is not signed"
    if sealed.signatures:
        names = ", ".join(fingerprint(each.public_key) for each in sealed.signatures)
        problem = f"is signed by {names}, and by no trusted key"
    for each in sealed.signatures:
        if key := keys.get(each.public_key):
            try:
                return key.verify(each.signature, _CONTEXT + sealed.manifest)
            except InvalidSignature:
                problem = "has a signature that does not match it"
    raise UntrustedEntryError(f"the cached entry {problem}")
