"""Serves a shape from a profile's engine, and builds an exact one if the shape keeps coming."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from cachetools import LRUCache

from warmkiln.errors import WarmkilnError
from warmkiln_service.engines import profiles
from warmkiln_service.engines.entries import EngineMiss, EngineUse
from warmkiln_service.engines.keys import EngineSpec
from warmkiln_service.engines.registry import Registry
from warmkiln_service.error_text import headline

log = logging.getLogger(__name__)

_COUNTED_SHAPES = 4096


class ProfileCover:
    def __init__(self, registry: Registry, exact_after_requests: int) -> None:
        self._registry = registry
        self._exact_after_requests = exact_after_requests
        self._requests: LRUCache[str, int] = LRUCache(_COUNTED_SHAPES)

    def serve(
        self,
        asked: EngineSpec,
        passes: Sequence[EngineSpec],
        missing: EngineMiss,
        build: Callable[[], object] | None,
    ) -> EngineUse | None:
        """None if no loaded profile covers it. `build` starts the exact engine's build."""
        kinds = set(map(_kind, asked.candidates))
        loaded = (each.spec for each in self._registry.entries() if each.engine)
        nearest = profiles.nearest((each for each in loaded if _kind(each) in kinds), asked, passes)
        if not (use := nearest and self._registry.loaded(nearest)):
            return None
        count = self._requests[asked.digest] = self._requests.get(asked.digest, 0) + 1
        if build and count >= self._exact_after_requests:
            try:
                build()
            except WarmkilnError as error:
                log.info("%s stays on a profile: %s", asked, headline(error))
        return replace(use, mismatch=missing.mismatch)


def _kind(spec: EngineSpec) -> tuple[str, ...]:
    """Two models may share a component's weights, and differ in these."""
    return tuple(spec.key[name] for name in ("backend", "precision", "quantization"))
