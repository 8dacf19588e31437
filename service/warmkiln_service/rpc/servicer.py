"""InferenceService's RPCs, for the calls that `auth` lets in."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import aclosing
from functools import partial
from importlib.metadata import version
from typing import Any

from warmkiln.errors import FailedPreconditionError, WarmkilnError
from warmkiln.v1 import inference_pb2 as pb
from warmkiln.v1.inference_pb2_grpc import InferenceServiceServicer
from warmkiln_service.jobs.store import JobStore
from warmkiln_service.rpc import replies, visibility
from warmkiln_service.rpc.identities import Identities
from warmkiln_service.rpc.jobs.calls import JobCalls
from warmkiln_service.rpc.requests.reader import MAX_PROMPT_CHARACTERS, check_request_id
from warmkiln_service.rpc.responder import Request, Responder
from warmkiln_service.rpc.warmup.traffic import Traffic
from warmkiln_service.rpc.warmup.warmer import Warmer
from warmkiln_service.serving.catalog.snapshot import ServingSnapshot
from warmkiln_service.serving.events import Event, Heartbeat, Report
from warmkiln_service.serving.generation.usage import Usage
from warmkiln_service.serving.reloader import Reloader
from warmkiln_service.serving.replica import Replica

Work = Callable[[Report], Coroutine[Any, Any, object]]


class InferenceServicer(InferenceServiceServicer):
    def __init__(
        self, replica: Replica, reloader: Reloader, identities: Identities, jobs: JobStore | None
    ) -> None:
        self._job_store = jobs
        self._identities = identities
        self._replica = replica
        self._snapshots = replica.snapshots
        self._reloader = reloader

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> pb.GenerateResponse:
        return await self._generate(request, 0, context, lambda event: None)

    def GenerateStream(
        self, request: pb.GenerateStreamRequest, context: Any
    ) -> AsyncIterator[pb.GenerateStreamResponse]:
        return self._streamed(request.request, request.preview_every, context)

    async def Upscale(self, request: pb.UpscaleRequest, context: Any) -> pb.GenerateResponse:
        return await self._generate(request, 0, context, lambda event: None)

    def UpscaleStream(
        self, request: pb.UpscaleStreamRequest, context: Any
    ) -> AsyncIterator[pb.GenerateStreamResponse]:
        return self._streamed(request.request, 0, context)

    async def Compile(
        self, request: pb.CompileRequest, context: Any
    ) -> AsyncIterator[pb.CompileResponse]:
        async def prepare(report: Report) -> None:
            with self._snapshots.using() as snapshot:
                view = await self._view(context, snapshot)
                own = visibility.with_own_engines(view, report)
                await Warmer(self._replica).compile(view, request, own)

        async def with_its_models(report: Report) -> None:
            await self._replica.opener.serving(partial(prepare, report))

        async with aclosing(self._events_of(with_its_models)) as events:
            async for event in events:
                yield replies.compile_event(event)

    async def Reload(
        self, request: pb.ReloadRequest, context: Any
    ) -> AsyncIterator[pb.ReloadResponse]:
        is_named = self._identities.caller(context).name
        reload = self._reload_in_silence if is_named else self._reloader.reload
        async with aclosing(self._events_of(reload)) as events:
            async for event in events:
                yield replies.reload_event(event)

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Any
    ) -> pb.ListModelsResponse:
        view = await self._view(context)
        return await asyncio.to_thread(replies.models, view.repository, view.engine_settings)

    async def ListEngines(
        self, request: pb.ListEnginesRequest, context: Any
    ) -> pb.ListEnginesResponse:
        engines = self._replica.engines
        view = await self._view(context)
        entries = (visibility.own_engine(view, each) for each in engines.entries())
        statuses = (
            replies.engine_status(each, engines.comparisons_won_by(each.spec))
            for each in filter(None, entries)
        )
        return pb.ListEnginesResponse(engines=statuses)

    async def ListShapes(
        self, request: pb.ListShapesRequest, context: Any
    ) -> pb.ListShapesResponse:
        return await Traffic(self._replica).listing(await self._view(context))

    async def GetServerInfo(
        self, request: pb.GetServerInfoRequest, context: Any
    ) -> pb.GetServerInfoResponse:
        replica = self._replica
        snapshot = await self._view(context)
        memory, residents = await asyncio.to_thread(replies.memory, replica.machine.residency)
        return pb.GetServerInfoResponse(
            version=version("warmkiln"),
            replica=snapshot.settings.replica,
            hardware=replies.machine(replica.machine.device, replica.machine.threads),
            limits=snapshot.settings.limits() | {"max_prompt_characters": MAX_PROMPT_CHARACTERS},
            backends=await asyncio.to_thread(list, replies.backends(replica.machine.backends)),
            backend=replica.backend,
            precision=snapshot.precision(replica.engines.loaded()),
            memory=memory,
            residents=() if snapshot.repository.whole else residents,  # they have everyone's names
        )

    async def SubmitJob(self, request: pb.SubmitJobRequest, context: Any) -> pb.Job:
        check_request_id(context.invocation_metadata())
        return await self._jobs(context).submit(request)

    async def GetJob(self, request: pb.GetJobRequest, context: Any) -> pb.Job:
        return await self._jobs(context).get(request.id, request.omit_data)

    def WatchJob(self, request: pb.WatchJobRequest, context: Any) -> AsyncIterator[pb.Job]:
        return self._jobs(context).watch(request.id, request.omit_data)

    async def DownloadJob(
        self, request: pb.DownloadJobRequest, context: Any
    ) -> AsyncIterator[pb.GenerateStreamResponse]:
        for message in replies.final_events(await self._jobs(context).result(request.id)):
            yield message

    async def CancelJob(self, request: pb.CancelJobRequest, context: Any) -> pb.Job:
        return await self._jobs(context).cancel(request.id)

    async def ListJobs(self, request: pb.ListJobsRequest, context: Any) -> pb.ListJobsResponse:
        return await self._jobs(context).page(request)

    def _jobs(self, context: Any) -> JobCalls:
        if not self._job_store:
            raise FailedPreconditionError(
                "this server takes no jobs: call Generate, or have its operator set jobs_database"
            )
        return JobCalls(self._replica, self._job_store, self._identities.caller(context))

    async def _streamed(
        self, request: Request, preview_every: int, context: Any
    ) -> AsyncIterator[pb.GenerateStreamResponse]:
        done = pb.GenerateResponse()

        async def generate(report: Report) -> None:
            done.CopyFrom(await self._generate(request, preview_every, context, report))

        async with aclosing(self._events_of(generate)) as events:
            async for event in events:
                yield replies.generate_event(event)
        for message in replies.final_events(done):
            yield message

    async def _generate(
        self, request: Request, preview_every: int, context: Any, report: Report
    ) -> pb.GenerateResponse:
        check_request_id(context.invocation_metadata())
        usage = Usage(self._identities.caller(context))
        return await Responder(self._replica).respond(request, usage, report, preview_every)

    async def _view(self, context: Any, snapshot: ServingSnapshot | None = None) -> ServingSnapshot:
        snapshot = snapshot or self._snapshots.current
        return await asyncio.to_thread(snapshot.seen_by, self._identities.caller(context))

    async def _reload_in_silence(self, report: Report) -> None:
        """For a named caller: what a reload has to say is about everyone's names."""
        try:
            await self._reloader.reload(lambda event: None)
        except WarmkilnError:
            raise FailedPreconditionError(
                "the reload failed, wholly or in part: see the server's log"
            ) from None

    async def _events_of(self, work: Work) -> AsyncGenerator[Event]:
        """Run `work` at its own pace, so that a slow reader never holds up the device."""
        queue: asyncio.Queue[Event | None] = asyncio.Queue()
        silence = self._snapshots.current.settings.heartbeat_seconds
        loop = asyncio.get_running_loop()
        task = asyncio.create_task(work(queue.put_nowait))
        task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while True:
                heartbeat = loop.call_later(silence, queue.put_nowait, Heartbeat())
                try:
                    event = await queue.get()
                finally:
                    heartbeat.cancel()
                if event is None:
                    break
                yield event
            await task
        finally:
            if not task.cancel() and not task.cancelled():
                task.exception()  # if the caller has left, asyncio need not report it as lost
