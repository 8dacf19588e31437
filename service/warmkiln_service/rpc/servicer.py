"""InferenceService's RPCs."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Sequence
from contextlib import aclosing
from importlib.metadata import version
from typing import Any

from warmkiln.errors import UnavailableError
from warmkiln.v1 import inference_pb2 as pb
from warmkiln.v1.inference_pb2_grpc import InferenceServiceServicer
from warmkiln_service.engines.keys import Need
from warmkiln_service.pipeline.clock import Clock
from warmkiln_service.rpc import replies
from warmkiln_service.rpc.requests import MAX_PROMPT_CHARACTERS, RequestReader, request_id
from warmkiln_service.serving.events import Event, Report
from warmkiln_service.serving.generation import Order
from warmkiln_service.serving.replica import Replica

log = logging.getLogger(__name__)


class InferenceServicer(InferenceServiceServicer):
    def __init__(self) -> None:
        self.replica: Replica | None = None  # set once the models are loaded

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> pb.GenerateResponse:
        return await self._generate(request, 0, context, lambda event: None)

    async def GenerateStream(
        self, request: pb.GenerateStreamRequest, context: Any
    ) -> AsyncIterator[pb.GenerateStreamResponse]:
        done = pb.GenerateResponse()

        async def generate(report: Report) -> None:
            every = request.preview_every
            done.CopyFrom(await self._generate(request.request, every, context, report))

        async with aclosing(_events_of(generate)) as events:
            async for event in events:
                yield replies.generate_event(event)
        for message in replies.final_events(done):
            yield message

    async def Compile(
        self, request: pb.CompileRequest, context: Any
    ) -> AsyncIterator[pb.CompileResponse]:
        supply, runners = self._ready().supply, self._ready().runners
        needs = await asyncio.to_thread(self._needs, request)

        async def prepare(report: Report) -> None:
            if request.dry_run:
                await supply.dry_run(needs, report)
                return
            await supply.compile(needs, report)
            await asyncio.to_thread(runners.load_eager_parts, needs)

        async with aclosing(_events_of(prepare)) as events:
            async for event in events:
                yield replies.compile_event(event)

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Any
    ) -> pb.ListModelsResponse:
        replica = self._ready()
        return await asyncio.to_thread(replies.models, replica.catalogue, replica.selection)

    async def ListEngines(
        self, request: pb.ListEnginesRequest, context: Any
    ) -> pb.ListEnginesResponse:
        if not (engines := self._ready().supply.engines):
            return pb.ListEnginesResponse()
        statuses = (
            replies.engine_status(each, engines.contests.verdict_for(each.need))
            for each in engines.registry.records()
        )
        return pb.ListEnginesResponse(engines=statuses)

    async def GetServerInfo(
        self, request: pb.GetServerInfoRequest, context: Any
    ) -> pb.GetServerInfoResponse:
        replica = self._ready()
        memory, residents = await asyncio.to_thread(replies.memory, replica.runners.residency)
        return pb.GetServerInfoResponse(
            version=version("warmkiln"),
            replica=replica.settings.replica,
            hardware=replies.machine(replica.device, replica.threads),
            limits=replica.settings.limits() | {"max_prompt_characters": MAX_PROMPT_CHARACTERS},
            backends=await asyncio.to_thread(list, replies.backends(replica.backends)),
            backend=replica.backend,
            precision=replica.selection.precision,
            memory=memory,
            residents=residents,
        )

    async def _generate(
        self, request: pb.GenerateRequest, preview_every: int, context: Any, report: Report
    ) -> pb.GenerateResponse:
        replica, clock = self._ready(), Clock("queue")
        identifier = request_id(context.invocation_metadata())

        def read() -> tuple[Order, Sequence[Need]]:
            order = self._reader().order(request, preview_every)
            return order, replica.needs.of(order.job.outline)

        order, needs = await asyncio.to_thread(read)
        result = await replica.generator.generate(order, needs, clock, report)
        response = pb.GenerateResponse(
            images=map(replies.image, result.images),
            engines=map(replies.engine_use, result.uses),
            timings=replies.timings(clock),
            warnings=result.warnings,
            request_id=identifier,
            replica=replica.settings.replica,
            model_hash=order.job.model.hash,
        )
        outcomes = ", ".join(use.outcome.name for use in result.uses)
        log.info("request %r: %s in %.3f s", identifier, outcomes, response.timings.total_seconds)
        return response

    def _needs(self, request: pb.CompileRequest) -> list[Need]:
        replica, wanted, needs = self._ready(), set(request.components), []
        for outline, profile in self._reader().targets(request):
            encodes = "vae_encoder" in wanted or replica.selection.names_the_encoder(outline.model)
            if profile:
                needs += replica.needs.to_cover(outline, profile, encodes)
            else:
                needs += replica.needs.to_compile(outline, encodes)
        chosen = (need for need in needs if not wanted or need.call.component.name in wanted)
        return list({need.digest: need for need in chosen}.values())

    def _reader(self) -> RequestReader:
        replica = self._ready()
        return RequestReader(replica.catalogue, replica.settings, replica.selection)

    def _ready(self) -> Replica:
        if self.replica is None:
            raise UnavailableError("the server is loading its models: try again", retry_after=1)
        return self.replica


async def _events_of(work: Callable[[Report], Coroutine[Any, Any, None]]) -> AsyncGenerator[Event]:
    """Run `work` at its own pace, so that a slow reader never holds up the device."""
    queue: asyncio.Queue[Event | None] = asyncio.Queue()
    task = asyncio.create_task(work(queue.put_nowait))
    task.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while (event := await queue.get()) is not None:
            yield event
        await task
    finally:
        task.cancel()
