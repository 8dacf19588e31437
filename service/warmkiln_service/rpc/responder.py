"""From a request's message to its response, for a call or a job."""

from collections.abc import Callable
from dataclasses import dataclass

from warmkiln.context import origin
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.rpc import replies, visibility
from warmkiln_service.rpc.request_log import log_prompts, log_served
from warmkiln_service.rpc.requests.reader import parse_request
from warmkiln_service.serving.catalog.snapshot import ServingSnapshot
from warmkiln_service.serving.events import Event, Report
from warmkiln_service.serving.generation.decoding import Room
from warmkiln_service.serving.generation.generator import ParsedRequest
from warmkiln_service.serving.generation.usage import Usage
from warmkiln_service.serving.replica import Replica

Request = pb.GenerateRequest | pb.UpscaleRequest


@dataclass(frozen=True)
class Responder:
    replica: Replica

    async def respond(
        self,
        request: Request,
        usage: Usage,
        report: Report,
        preview_every: int = 0,
        checked: Callable[[ParsedRequest], ParsedRequest] = lambda parsed: parsed,
    ) -> pb.GenerateResponse:
        """`usage` names the caller, and is filled in even if this fails."""
        view: ServingSnapshot | None = None  # once the request has been read

        def parse(snapshot: ServingSnapshot, room: Room) -> ParsedRequest:
            nonlocal view
            view = snapshot.seen_by(usage.caller)
            parsed = checked(parse_request(view, request, preview_every, room))
            if snapshot.settings.log_prompts and isinstance(request, pb.GenerateRequest):
                log_prompts(request)
            return parsed

        def report_own(event: Event) -> None:
            (visibility.with_own_engines(view, report) if view else report)(event)

        result = await self.replica.generator.generate(parse, report_own, usage)
        assert view
        uses = [visibility.own_engine(view, each) for each in result.uses]
        job = result.job
        log_served(result, usage)
        self.replica.metrics.served(result, usage)
        return pb.GenerateResponse(
            images=map(replies.image, result.images),
            videos=map(replies.video, result.videos),
            engines=map(replies.engine_use, filter(None, uses)),
            timings=replies.timings(result.clock),
            warnings=result.warnings,
            request_id=origin().request_id,
            replica=self.replica.snapshots.current.settings.replica,
            model_hash=job.model.hash,
            lora_hashes={p.name: p.digest for each in job.patches.values() for p in each},
            skipped_steps=result.skipped_steps,
            usage=replies.usage(usage),
            **replies.readings(job),
        )
