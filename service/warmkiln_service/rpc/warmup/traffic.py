"""Acts on the fleet's demand. What others report is checked as any caller's request is."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from cachetools import TTLCache

from warmkiln.errors import ResourceExhaustedError, WarmkilnError, quoted
from warmkiln.v1 import inference_pb2 as pb
from warmkiln.v1.cache_pb2 import Demand
from warmkiln.v1.engine_pb2 import RequestKind, Shape
from warmkiln_cache.demand_table import MAX_KINDS
from warmkiln_hosting.background import surviving
from warmkiln_hosting.error_text import headline
from warmkiln_service.engines.planning.requirements import Requirement
from warmkiln_service.rpc.visibility import own_kinds
from warmkiln_service.rpc.warmup.warmer import requirements_of
from warmkiln_service.serving.catalog.snapshot import ServingSnapshot
from warmkiln_service.serving.replica import Replica

log = logging.getLogger(__name__)

MOST_LISTED = 64
_MOST_FOLLOWED = 16  # at one look
_REMEMBERED_SECONDS = 600
_SLACK = 0.9  # a count has decayed a little by the time that it is read
_Seen = TTLCache[tuple[bytes, ...], None]


@dataclass(frozen=True)
class Traffic:
    replica: Replica

    async def follow(self) -> None:
        """Without end: builds what replicas that never build keep missing."""
        settings = self.replica.snapshots.current.settings
        # Or else what is wanted on other hardware would be looked at every time.
        seen: _Seen = TTLCache(MAX_KINDS, _REMEMBERED_SECONDS)
        while self.replica.engines.prefetcher and settings.cache and settings.build != "never":
            await asyncio.sleep(settings.demand_report_seconds)
            with surviving("following demand"):
                await self._build_wanted(_SLACK * settings.exact_after_requests, seen)

    async def _build_wanted(self, least_misses: float, seen: _Seen) -> None:
        prefetcher = self.replica.engines.prefetcher
        assert prefetcher
        wanted = await prefetcher.demand.of_the_fleet(wanted_only=True)
        kept = (e for e in wanted if e.unbuilt_misses >= least_misses and _identity(e) not in seen)
        for each in islice(kept, _MOST_FOLLOWED):
            seen[_identity(each)] = None  # first, so that one that fails holds up no other
            try:
                await prefetcher.build_wanted(
                    await self.requirements_for(each.kind), each.wanted_plans
                )
            except ResourceExhaustedError as error:
                log.info("other replicas' misses wait, as %s", error)
                seen.pop(_identity(each), None)
                await asyncio.sleep(error.retry_after or 0)
                break
            except WarmkilnError as error:
                log.warning("cannot build for other replicas: %s", headline(error))

    async def requirements_for(self, kind: RequestKind) -> list[Requirement]:
        """None for a kind that this replica would refuse."""

        async def read() -> list[Requirement]:
            with self.replica.snapshots.using() as snapshot:
                request = pb.CompileRequest(kinds=[kind])
                return await self.replica.decoder.run(partial(requirements_of, snapshot, request))

        try:
            return await self.replica.opener.serving(read) if kind.model or kind.upscaler else []
        except WarmkilnError as error:
            log.debug("passing over a kind of request for %s: %s", quoted(kind.model), error)
        except Exception:  # it is another's data, and must not stop a start
            log.exception("passing over a kind of request for %s", quoted(kind.model))
        return []

    async def listing(self, view: ServingSnapshot) -> pb.ListShapesResponse:
        if not (prefetcher := self.replica.engines.prefetcher):
            return pb.ListShapesResponse()
        kinds = [e.kind for e in await prefetcher.demand.of_the_fleet() if self._is_served(e.kind)]
        kinds = await asyncio.to_thread(own_kinds, view.repository, kinds)
        listed = pb.ListShapesResponse(demanded=kinds[:MOST_LISTED])
        models = view.models
        for name, digest in [(m.name, m.held[m.family.denoiser.part].hash) for m in models]:
            fields = {"component": "denoiser", "model_hash": digest}
            for key in await prefetcher.demand.cached_keys(fields, MOST_LISTED):
                with suppress(KeyError, ValueError):  # such as a profile's range
                    if (kind := RequestKind(model=name, shape=_sizes_in(key))) not in listed.cached:
                        listed.cached.append(kind)
        return listed

    def _is_served(self, kind: RequestKind) -> bool:
        snapshot = self.replica.snapshots.current
        is_open = kind.model in snapshot.repository.models.loaded
        return is_open or bool(kind.model and snapshot.settings.model_dir)


def _identity(demand: Demand) -> tuple[bytes, ...]:
    return demand.kind.SerializeToString(deterministic=True), *sorted(demand.wanted_plans)


def _sizes_in(key: Mapping[str, str]) -> Shape:
    return Shape(width=int(key["width"]), height=int(key["height"]), batch_size=int(key["batch"]))
