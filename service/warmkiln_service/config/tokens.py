"""Whose each token is, and what it may do. Its files are read again when they change."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from warmkiln.credentials import read_tokens
from warmkiln.errors import InvalidArgumentError
from warmkiln_hosting.tokens import digest
from warmkiln_hosting.watched import Watched
from warmkiln_service.config.callers import ANYONE, Caller

log = logging.getLogger(__name__)

Right = Literal["generate", "compile", "reload"]
_Digests = Watched[frozenset[bytes]]


@dataclass(frozen=True)
class Holder:
    caller: Caller
    rights: frozenset[Right]


class Tokens:
    """Each file is watched apart, so that a damaged one keeps no other's old tokens alive."""

    def __init__(self, files: Mapping[Right, tuple[Path, str]], callers: Sequence[Caller]) -> None:
        """`files` has each right's file, and its flag."""
        self._by_right = {right: _watched(*each) for right, each in files.items()}
        self._by_caller = {
            each: _watched(each.settings.token_file, f"callers.{each.name}.token_file")
            for each in callers
            if each.settings
        }
        self._owners = self._index()
        for first, *others in self._owners.values():
            if others:
                raise InvalidArgumentError(_shared(first, others[0]))

    def holder_of(self, token: bytes) -> Holder | None:
        """`token` is a digest."""
        rights = {right for right, file in self._by_right.items() if token in file.current()}
        owners = self._owners_of(token)
        if len(owners) > 1:
            log.error("%s. It is refused until then", _shared(*owners[:2]))
            return None
        if owners or (rights and not self._by_caller):  # among callers, all work has an owner
            rights.add("generate")
        return Holder(owners[0] if owners else ANYONE, frozenset(rights)) if rights else None

    def _owners_of(self, token: bytes) -> list[Caller]:
        """A known token costs a look at its own file alone."""
        known = self._owners.get(token, [])
        if not (known and all(token in self._by_caller[each].current() for each in known)):
            self._owners = self._index()
        return self._owners.get(token, [])

    def _index(self) -> dict[bytes, list[Caller]]:
        owners = defaultdict[bytes, list[Caller]](list)
        for caller, file in self._by_caller.items():
            for token in file.current():
                owners[token].append(caller)
        return dict(owners)


def _watched(file: Path, flag: str) -> _Digests:
    return Watched([file], partial(_digests, file, flag))


def _digests(file: Path, flag: str) -> frozenset[bytes]:
    return frozenset(map(digest, read_tokens(file, flag)))


def _shared(one: Caller, other: Caller) -> str:
    return f"the callers {one.name} and {other.name} have the same token: give each its own"
