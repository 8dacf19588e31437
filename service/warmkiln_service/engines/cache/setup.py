"""Connects a replica to its cache: an embedded one, or the fleet's with a local copy."""

import uuid
from contextlib import AsyncExitStack, closing, suppress
from functools import partial

from warmkiln.errors import FailedPreconditionError, UntrustedEntryError
from warmkiln_cache.eviction import CacheLimits
from warmkiln_cache.server import CACHE_FOLDER, COPY_FOLDER, embedded_cache
from warmkiln_hosting.accounts import server_is_trusted, trusted_uids
from warmkiln_hosting.addresses import is_loopback, split_address
from warmkiln_hosting.telemetry import Telemetry
from warmkiln_hosting.watched import Watched
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.cache.client import EngineCache
from warmkiln_service.engines.cache.connection import CacheConnection
from warmkiln_service.engines.cache.demand import DemandClient
from warmkiln_service.engines.cache.leases import BuildLeases, LeaseSettings
from warmkiln_service.engines.cache.local_copy import LocalCopy
from warmkiln_service.system.scratch import Scratch


async def open_caches(
    settings: Settings, scratch: Scratch, telemetry: Telemetry, stack: AsyncExitStack
) -> tuple[EngineCache, BuildLeases, DemandClient]:
    async def embedded(folder: str) -> str:
        # Leases and failures from an earlier run would only make a lone replica wait for itself.
        limits = CacheLimits(settings.local_cache_size)
        opening = embedded_cache(settings.data_dir, limits, folder, True, telemetry)
        return await stack.enter_async_context(opening)

    def connection(address: str, name: str, consequence: str) -> CacheConnection:
        local = address != settings.cache
        connect = partial(settings.connect, address, settings.cache_timeout_seconds, local=local)
        clients = Watched(() if local else settings.rotating_files, connect)
        return stack.enter_context(closing(CacheConnection(clients, name, consequence)))

    check_owner = partial(_check_owner, settings, trusted_uids(settings.cache_account))
    builds = settings.build != "never"
    without_it = (
        "this replica builds for itself, and publishes when the cache is back"
        if builds
        else "this replica has only its own copy of plans until the cache is back"
    )
    main = connection(
        settings.cache or await embedded(CACHE_FOLDER), "the cache service", without_it
    )
    copy = None
    if settings.cache and settings.local_copy:
        address = await embedded(COPY_FOLDER)
        copy = LocalCopy(
            connection(address, "the local copy of plans", "a restart will need the cache")
        )
    holder = f"{settings.replica[:240]}/{uuid.uuid4().hex[:6]}"  # replicas may share a name
    leases = stack.enter_context(
        closing(
            BuildLeases(
                main,
                LeaseSettings(
                    holder,
                    builds,
                    settings.build_lease_seconds,
                    settings.build_wait_seconds,
                    settings.max_pending_builds,
                ),
            )
        )
    )
    demand = DemandClient(main, builds, settings.demand_report_seconds)
    stack.push_async_callback(demand.close)
    return (
        EngineCache(
            connection=main,
            copy=copy,
            scratch=scratch,
            holder=holder,
            writes=builds,
            check_owner=check_owner,
        ),
        leases,
        demand,
    )


def _check_owner(settings: Settings, uids: frozenset[int]) -> None:
    """Any account can listen on a loopback port. A certificate or a signature shows who it is."""
    if (
        not settings.cache
        or settings.has_cache_tls
        or settings.signing_key
        or settings.trusted_keys
    ):
        return
    with suppress(FailedPreconditionError):  # a name that does not resolve is not this machine's
        if is_loopback(settings.cache) and not server_is_trusted(
            split_address(settings.cache)[1], uids
        ):
            raise UntrustedEntryError(
                "the cached entry comes from another account of this machine (if that is the "
                "cache's, name it with --cache-account)"
            )
