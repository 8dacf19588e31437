"""Releases the pins that other versions of warmkiln, or of its libraries, left in the cache."""

from collections.abc import Sequence
from contextlib import suppress

from warmkiln import CacheClient
from warmkiln.errors import NotFoundError
from warmkiln.manifests import Key
from warmkiln_service.engines.keys.code_digests import PlanCode


def unpin_old(cache: CacheClient, ours: Sequence[Key]) -> list[str]:
    """Only for the hardware of `ours`: another kind of node may not have been upgraded yet."""
    code = PlanCode()
    unpinned = []
    for entry in list(cache.entries(pinned_only=True)):
        key = dict(entry.manifest.key.fields)
        alike = [each for each in ours if "code" in each and _place(each) == _place(key)]
        if alike and "code" in key and not _is_current(key, alike, code):
            with suppress(NotFoundError):  # it was removed meanwhile
                cache.pin(entry.key_digest, False)
                unpinned.append(entry.key_digest)
    return unpinned


def _place(key: Key) -> tuple[str | None, ...]:
    # The result of timing two precisions names its backend as its candidates.
    return key.get("hardware"), key.get("candidates") or key.get("backend")


def _is_current(key: Key, ours: Sequence[Key], code: PlanCode) -> bool:
    versions = {(name, each[name]) for each in ours for name in each if name.endswith("_version")}
    if any((name, key[name]) not in versions for name, _ in versions if name in key):
        return False
    return key["code"] == ours[0]["code"] if "candidates" in key else code.could_make(key)
