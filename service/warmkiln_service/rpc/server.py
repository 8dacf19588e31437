"""The inference service as a running server: alive at once, ready once warm, and then drained."""

import asyncio
import importlib
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from warmkiln.errors import FailedPreconditionError
from warmkiln.v1.inference_pb2_grpc import add_InferenceServiceServicer_to_server
from warmkiln_hosting.background import log_failure
from warmkiln_hosting.exporters import exporting
from warmkiln_hosting.server import Server
from warmkiln_service.config.jobs import NO_DATABASE
from warmkiln_service.config.settings import Settings
from warmkiln_service.rpc.auth import AuthServicer
from warmkiln_service.rpc.identities import Identities
from warmkiln_service.serving.generation.admission import Admission

if TYPE_CHECKING:
    from warmkiln_service.rpc.jobs.worker import JobWorker
    from warmkiln_service.serving.reloader import Reloader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    server: Server
    settings: Settings
    auth: AuthServicer
    requests: Admission
    reloader: "Reloader"
    worker: "JobWorker | None"

    async def drain(self) -> None:
        await self.server.set_ready(False)
        jobs = asyncio.gather(*([self.worker.drain()] if self.worker else []))
        log_failure(jobs, "the drain of jobs")
        log.info("draining, with %d requests under way", self.requests.count)
        await asyncio.sleep(self.settings.drain_delay_seconds)  # for load balancers to notice
        self.auth.closed_because = "draining"
        try:
            async with asyncio.timeout(self.settings.drain_seconds):
                await self.requests.until_empty()
                await jobs
        except TimeoutError:
            log.warning(
                "%d requests outlasted drain_seconds, and will fail unless they are jobs",
                self.requests.count,
            )


@asynccontextmanager
async def inference_service(
    server: Server,
    settings: Settings,
    reread: Callable[[], Settings] | None = None,
    on_imported: Callable[[], None] = lambda: None,
) -> AsyncIterator[Service]:
    """`reread` gives the settings for a reload."""
    identities = Identities(settings)
    server.telemetry.name_caller = identities.name
    auth = AuthServicer(settings, identities)
    add_InferenceServiceServicer_to_server(auth, server.grpc)
    async with AsyncExitStack() as stack:
        stack.enter_context(exporting(server, settings, "warmkiln"))
        if settings.http:
            await _open_gateway(stack, server, settings)
        await stack.enter_async_context(server.running())
        # It takes many seconds, during which probes must get answers.
        await asyncio.to_thread(importlib.import_module, "warmkiln_service.rpc.servicer")
        on_imported()

        from warmkiln_service.jobs.store import open_job_store
        from warmkiln_service.rpc.jobs.setup import open_worker
        from warmkiln_service.rpc.servicer import InferenceServicer
        from warmkiln_service.rpc.warmup.traffic import Traffic
        from warmkiln_service.rpc.warmup.warm_start import WarmStart
        from warmkiln_service.rpc.warmup.warmer import Warmer
        from warmkiln_service.serving.reloader import Reloader
        from warmkiln_service.serving.replica import open_replica

        jobs = worker = None
        if settings.jobs_database != NO_DATABASE:
            jobs = await stack.enter_async_context(open_job_store(settings))
        replica = await stack.enter_async_context(open_replica(settings, server.telemetry))
        warmer = Warmer(replica)
        reloader = Reloader(replica, warmer, reread or (lambda: settings), identities.prepare)
        stack.push_async_callback(reloader.close)
        stack.push_async_callback(server.stop)  # while the replica can still finish what it has
        if jobs:
            worker = await stack.enter_async_context(open_worker(replica, jobs, server.telemetry))
        auth.servicer = InferenceServicer(replica, reloader, identities, jobs)
        auth.closed_because = "warming up"
        stack.enter_context(server.needing(*replica.files))
        await warmer.before_traffic()
        await WarmStart(replica).run()
        stack.callback(asyncio.create_task(Traffic(replica).follow()).cancel)
        auth.closed_because = ""
        await server.set_ready(True)
        if worker:
            worker.start()
        yield Service(server, settings, auth, replica.generator.admission, reloader, worker)


async def _open_gateway(stack: AsyncExitStack, server: Server, settings: Settings) -> None:
    try:
        from warmkiln_service.gateway.server import gateway
    except ModuleNotFoundError as error:
        raise FailedPreconditionError(
            f"--http needs {error.name}: pip install 'warmkiln[http]'"
        ) from None
    channel = await stack.enter_async_context(server.private_channel())
    await stack.enter_async_context(gateway(channel, settings))
