"""InferenceService's RPCs, for the calls that `auth` lets in."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import aclosing
from functools import partial
from importlib.metadata import version
from typing import Any

from warmkiln.context import origin
from warmkiln.v1 import inference_pb2 as pb
from warmkiln.v1.inference_pb2_grpc import InferenceServiceServicer
from warmkiln_service.rpc import replies
from warmkiln_service.rpc.request_log import log_prompts, log_served
from warmkiln_service.rpc.requests.reader import (
    MAX_PROMPT_CHARACTERS,
    check_request_id,
    parse_request,
)
from warmkiln_service.rpc.warmup.traffic import Traffic
from warmkiln_service.rpc.warmup.warmer import Warmer
from warmkiln_service.serving.catalog.snapshot import ServingSnapshot
from warmkiln_service.serving.events import Event, Heartbeat, Report
from warmkiln_service.serving.generation.decoding import Room
from warmkiln_service.serving.generation.generator import ParsedRequest
from warmkiln_service.serving.reloader import Reloader
from warmkiln_service.serving.replica import Replica

Request = pb.GenerateRequest | pb.UpscaleRequest
Work = Callable[[Report], Coroutine[Any, Any, object]]


class InferenceServicer(InferenceServiceServicer):
    def __init__(self, replica: Replica, reloader: Reloader) -> None:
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
                await Warmer(self._replica).compile(snapshot, request, report)

        async def with_its_models(report: Report) -> None:
            await self._replica.opener.serving(partial(prepare, report))

        async with aclosing(self._events_of(with_its_models)) as events:
            async for event in events:
                yield replies.compile_event(event)

    async def Reload(
        self, request: pb.ReloadRequest, context: Any
    ) -> AsyncIterator[pb.ReloadResponse]:
        async with aclosing(self._events_of(self._reloader.reload)) as events:
            async for event in events:
                yield replies.reload_event(event)

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Any
    ) -> pb.ListModelsResponse:
        snapshot = self._snapshots.current
        return await asyncio.to_thread(
            replies.models, snapshot.repository, snapshot.engine_settings
        )

    async def ListEngines(
        self, request: pb.ListEnginesRequest, context: Any
    ) -> pb.ListEnginesResponse:
        engines = self._replica.engines
        statuses = (
            replies.engine_status(each, engines.comparisons_won_by(each.spec))
            for each in engines.entries()
        )
        return pb.ListEnginesResponse(engines=statuses)

    async def ListShapes(
        self, request: pb.ListShapesRequest, context: Any
    ) -> pb.ListShapesResponse:
        return await Traffic(self._replica).listing()

    async def GetServerInfo(
        self, request: pb.GetServerInfoRequest, context: Any
    ) -> pb.GetServerInfoResponse:
        replica = self._replica
        snapshot = self._snapshots.current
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
            residents=residents,
        )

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
        headers = context.invocation_metadata()

        def parse(snapshot: ServingSnapshot, room: Room) -> ParsedRequest:
            check_request_id(headers)
            parsed = parse_request(snapshot, request, preview_every, room)
            if snapshot.settings.log_prompts and isinstance(request, pb.GenerateRequest):
                log_prompts(request)
            return parsed

        result = await self._replica.generator.generate(parse, report)
        job = result.job
        log_served(result)
        self._replica.metrics.served(result)
        return pb.GenerateResponse(
            images=map(replies.image, result.images),
            engines=map(replies.engine_use, result.uses),
            timings=replies.timings(result.clock),
            warnings=result.warnings,
            request_id=origin().request_id,
            replica=self._snapshots.current.settings.replica,
            model_hash=job.model.hash,
            lora_hashes={p.name: p.digest for each in job.patches.values() for p in each},
            skipped_steps=result.skipped_steps,
            **replies.readings(job),
        )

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
