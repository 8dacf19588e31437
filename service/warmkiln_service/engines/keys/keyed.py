"""All that finding, building and publishing an engine need to know of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import diffusers
import torch
from typing_extensions import TypeVar

from warmkiln.manifests import Key, key_digest

if TYPE_CHECKING:  # it imports every family's pipelines, which a script does not need
    from warmkiln_service.engines.keys.spec import EngineSpec

SCHEMA_VERSION = 1


class Keyed(ABC):
    plan_key: Key
    shared: tuple[tuple[Key, tuple[str, ...]], ...]  # files that are also cached by themselves
    sizes: Key  # if its plan serves any size: the call's values for the key's fields that are `any`

    @property
    @abstractmethod
    def model_hash(self) -> str: ...

    @property
    def eager_rewrites(self) -> Mapping[str, int]:
        """What was done to its weights for an engine, and shows in eager PyTorch too."""
        return {}

    @property
    def unnamed(self) -> str:
        """For what its lookup or build has to say, which other models' callers may read too."""
        return str(self)

    @property
    def backend(self) -> str:
        return self.plan_key["backend"]

    @property
    def takes_factors(self) -> bool:
        return "loras" in self.plan_key

    @cached_property
    def key(self) -> Key:
        return {**self.plan_key, "model_hash": self.model_hash}

    @cached_property
    def digest(self) -> str:
        return key_digest(self.key)

    @cached_property
    def plan_digest(self) -> str:
        return key_digest(self.plan_key)


SpecT = TypeVar("SpecT", bound=Keyed, default="EngineSpec")


def plan_key_of(key: Key) -> Key:
    """Of an engine's key, or of a plan's."""
    return {name: value for name, value in key.items() if name != "model_hash"}


def environment_fields(backend: str, fingerprint: Mapping[str, str]) -> Key:
    """The fields that are the same for every engine of this process."""
    return {
        "schema_version": str(SCHEMA_VERSION),
        "backend": backend,
        "torch_version": str(torch.__version__),
        "diffusers_version": diffusers.__version__,
        **fingerprint,
    }
