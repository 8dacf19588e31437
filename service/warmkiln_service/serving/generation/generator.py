"""A request's life: it is admitted and parsed, gets its engines and a thread, and is drawn."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from warmkiln.context import span
from warmkiln.errors import ResourceExhaustedError
from warmkiln.v1.engine_pb2 import RequestKind
from warmkiln_hosting.background import log_failure
from warmkiln_service.config.callers import Caller
from warmkiln_service.engines.entries import EngineUse, Notice
from warmkiln_service.engines.manager import Assignment, EngineManager, MissPolicy
from warmkiln_service.engines.planning.requirements import Requirement
from warmkiln_service.memory.request_memory import RequestMemory
from warmkiln_service.pipeline.clock import Clock
from warmkiln_service.pipeline.images.pictures import Picture
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.stages.hooks import Progress
from warmkiln_service.pipeline.step_caches.step_cache import StepCache
from warmkiln_service.pipeline.videos.clips import Clip, Frames
from warmkiln_service.scheduling.scheduler import RequestState
from warmkiln_service.serving.catalog.opener import CheckpointOpener
from warmkiln_service.serving.catalog.snapshot import ServingSnapshot
from warmkiln_service.serving.catalog.snapshot_manager import SnapshotManager
from warmkiln_service.serving.events import Event, Preview, Queued, Report, Step
from warmkiln_service.serving.generation.admission import Admission
from warmkiln_service.serving.generation.decoding import RequestDecoder, Room
from warmkiln_service.serving.generation.journal import Journal
from warmkiln_service.serving.generation.run import Run, SharedResources
from warmkiln_service.serving.generation.runners import RequestEngines, Runners, what_ran
from warmkiln_service.serving.generation.slots import Slots
from warmkiln_service.serving.generation.usage import HourlyUse, Outcome, Usage
from warmkiln_service.serving.loras.options import LoraOptions
from warmkiln_service.serving.output.encoding import EncodedImage, Format, encode
from warmkiln_service.serving.output.videos import EncodedVideo, VideoFormat, encode_video


@dataclass(frozen=True)
class ParsedRequest:
    job: Job
    kind: RequestKind
    miss_policy: MissPolicy
    image_format: Format
    warnings: tuple[str, ...]
    preview_every: int = 0
    parameters: Mapping[str, Any] | None = None  # to write into each PNG
    requirements: Sequence[Requirement] = ()
    video_format: VideoFormat = "mp4"
    journal: Journal | None = None


Parse = Callable[[ServingSnapshot, Room], ParsedRequest]
_Drawn = tuple[list[EncodedImage], list[EncodedVideo], list[EngineUse]]


@dataclass(frozen=True)
class Result:
    job: Job
    images: list[EncodedImage]
    uses: list[EngineUse]
    warnings: list[str]
    clock: Clock
    skipped_steps: float = 0
    videos: Sequence[EncodedVideo] = ()


class ImageGenerator:
    def __init__(
        self,
        snapshots: SnapshotManager,
        opener: CheckpointOpener,
        decoder: RequestDecoder,
        engines: EngineManager,
        runners: Runners,
        shared: SharedResources,
        on_used: Callable[[Usage, Outcome], None],
    ) -> None:
        """`on_used` is told of each request that has had the device, when it has left it."""
        settings = snapshots.current.settings
        most = settings.max_running_requests
        self.admission = Admission(
            most + settings.max_queued_requests,
            "the queue is full, with {} requests",
            self._weights,
            decoder.on_idle,
        )
        # A pool's own queue would keep a cancelled request's images until its turn came.
        self.slots = Slots(most, self._weights, shared.step_scheduler.times)
        self._hourly_use = HourlyUse()
        self._on_used = on_used
        self._snapshots = snapshots
        self._opener = opener
        self._decoder = decoder
        self._engines = engines
        self._runners = runners
        self._shared = shared
        self._lora_options = LoraOptions(runners.merged)
        self._batches = settings.batching
        self._largest_batch = settings.max_batch_size
        self._threads = ThreadPoolExecutor(most, "request")
        self._encoders = ThreadPoolExecutor(settings.max_batch_size, "encoder")

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._encoders.shutdown()

    async def generate(
        self, parse: Parse, report: Report, usage: Usage, trial_of: ServingSnapshot | None = None
    ) -> Result:
        """A request's life. A reload's trial names its snapshot, and is never refused."""
        clock = Clock("queue")
        serve = partial(self._serve, parse, report, usage, clock)
        if trial_of:
            return await serve(0, trial_of)
        # Before images are decoded or a checkpoint is opened, so that a refusal costs nothing.
        if refusal := self._over_its_limits(usage.caller):
            raise refusal
        with self.admission.admit(usage.caller) as ahead:
            return await self._opener.serving(partial(serve, ahead, None), clock)

    def would_admit(self, caller: Caller) -> bool:
        return self.admission.has_room_for(caller) and not self._over_its_limits(caller)

    def _over_its_limits(self, caller: Caller) -> ResourceExhaustedError | None:
        most = caller.settings and caller.settings.max_requests
        if most and self.admission.held[caller.name] >= most:
            return ResourceExhaustedError(
                f"{caller.name} has its max_requests of {most} open on this replica: "
                "try again later",
                retry_after=self.admission.retry_after,
            )
        return self._hourly_use.refusal(caller)

    def _weights(self) -> Mapping[str, float]:
        return self._snapshots.current.settings.weights()

    async def _serve(
        self,
        parse: Parse,
        report: Report,
        usage: Usage,
        clock: Clock,
        ahead: int,
        trial_of: ServingSnapshot | None,
    ) -> Result:
        with self._snapshots.using(trial_of) as snapshot:
            with span("read"):
                request = await self._decoder.run(partial(parse, snapshot))
            report(Queued(ahead))
            warnings = list(request.warnings)
            run = self._new_run(request, RequestState(clock, usage.caller), warnings.append)
            with span("engines"):
                assignments = await self._get_engines(request, run, report)
            with span("queue"):
                await self._take_slot(usage.caller)
            with span("draw"):
                images, videos, ran = await self._draw_in_slot(
                    request, assignments, run, report, usage
                )
        clock.stop()
        on_the_device = (clock.seconds.get(each, 0) for each in ("denoise", "decode", "upscale"))
        self.admission.retry_after = max(0.1, sum(on_the_device))
        return Result(
            job=request.job,
            images=images,
            videos=videos,
            uses=ran,
            warnings=list(dict.fromkeys(warnings)),
            clock=clock,
            skipped_steps=run.skipped_steps,
        )

    async def _take_slot(self, caller: Caller) -> None:
        await self.slots.acquire(caller.name)
        if refusal := self._hourly_use.refusal(caller):  # its earlier ones have used the rest
            self.slots.release(caller.name)
            raise refusal

    def _new_run(
        self, request: ParsedRequest, state: RequestState, warn: Callable[[str], None]
    ) -> Run:
        memory = RequestMemory(self._runners.residency, state.clock.reassign, warn)
        return Run(
            job=request.job,
            shared=self._shared,
            state=state,
            memory=memory,
            warn=warn,
            step_cache=StepCache(request.job.step_cache_threshold),
            journal=request.journal,
        )

    async def _get_engines(
        self, request: ParsedRequest, run: Run, report: Report
    ) -> list[Assignment]:
        def note(event: Event) -> None:
            if isinstance(event, Notice):
                run.warn(event.text)
            else:
                report(event)

        clock = run.state.clock
        clock.enter("engine_fetch")
        loras = self._lora_options.for_request(request.requirements, request.job.patches)
        assignments = await self._engines.for_request(
            request.kind, request.requirements, loras, request.miss_policy, clock, note
        )
        clock.enter("queue")
        return assignments

    def _with_batch_engines(self, job: Job, assignments: Sequence[Assignment]) -> RequestEngines:
        batch_engines = {}
        for each in assignments if self._batches else ():
            call = each.spec.call
            has_loras = call.part in job.patches
            batch_engines[call] = self._engines.batch_engines(each, has_loras, self._largest_batch)
        return RequestEngines(assignments, batch_engines)

    async def _draw_in_slot(
        self,
        request: ParsedRequest,
        assignments: Sequence[Assignment],
        run: Run,
        report: Report,
        usage: Usage,
    ) -> _Drawn:
        """The slot is freed when the request's thread ends, which may be after its caller left."""
        usage.model = request.job.model.name
        usage.on_the_device = asyncio.Event()
        loop = asyncio.get_running_loop()
        engines = self._with_batch_engines(request.job, assignments)

        def on_step(at: Progress) -> None:
            for event in _step_events(request, run, at):
                loop.call_soon_threadsafe(report, event)

        work = partial(self._draw, request, engines, run, on_step, usage)
        drawing = loop.run_in_executor(self._threads, copy_context().run, work)
        drawing.add_done_callback(partial(self._free_slot, run.state, usage))
        try:
            return await asyncio.shield(drawing)
        except asyncio.CancelledError:
            log_failure(drawing, "a request whose caller had left")
            raise
        finally:
            run.state.cancelled.set()  # if the caller has left, its next step does not run

    def _draw(
        self,
        request: ParsedRequest,
        engines: RequestEngines,
        run: Run,
        on_step: Callable[[Progress], None],
        usage: Usage,
    ) -> _Drawn:
        """On the request's own thread."""
        clock = run.state.clock
        memory = run.memory
        videos = list[EncodedVideo]()

        def on_clip(clip: Clip) -> None:
            timed = replace(clip, chunks=_timed(clip.chunks, clock))
            videos.append(made := encode_video(timed, request.video_format))
            usage.output_pixels += made.width * made.height * made.frames  # a later one may fail
            if clip.caught:
                cause = "the model's safety checker caught a frame of it"
                run.warn(f"video {len(videos) - 1} is black: {cause}")

        try:
            runners = self._runners.for_run(run, engines)
            named = {call: each.named for call, each in runners.items()}
            pictures = memory.guarded(partial(run.pictures, named, on_step, on_clip))
        finally:
            clock.enter("offload" if memory.has_to_move_out else "queue")
            memory.release()
        clock.enter("image_encoding")  # the device is already free for the next request
        side_by_side = self._encoders.map if len(pictures) > 1 else map
        images = list(side_by_side(partial(_encoded, request), pictures, request.job.seeds))
        usage.output_pixels += sum(each.width * each.height for each in images)
        for index, each in enumerate(images):
            if each.blocked:
                run.warn(f"image {index} is black: the model's safety checker caught it")
        clock.enter("queue")
        return images, videos, what_ran(run, runners)

    def _free_slot(self, state: RequestState, usage: Usage, drawing: asyncio.Future[Any]) -> None:
        usage.device_seconds = state.device_seconds
        self._hourly_use.add(usage.caller, usage.device_seconds)
        self.slots.release(usage.caller.name)
        has_failed = drawing.cancelled() or drawing.exception()
        outcome: Outcome = "failed" if has_failed else "served"
        self._on_used(usage, "cancelled" if state.cancelled.is_set() else outcome)
        assert usage.on_the_device
        usage.on_the_device.set()


def _step_events(request: ParsedRequest, run: Run, at: Progress) -> Iterator[Event]:
    yield Step(at.step, at.total, at.pass_name)
    is_due = request.preview_every and at.step % request.preview_every == 0
    if is_due and (pictures := run.previews(at)):
        seeded = zip(pictures, request.job.seeds[at.index :], strict=False)
        yield Preview(at.step, [encode(each, "jpeg", seed) for each, seed in seeded], at.pass_name)


def _timed(chunks: Iterable[Frames], clock: Clock) -> Iterator[Frames]:
    """The VAE and the encoder take turns."""
    for each in chunks:
        clock.enter("image_encoding")
        yield each


def _encoded(request: ParsedRequest, picture: Picture, seed: int) -> EncodedImage:
    cfg_scale = request.job.model.traits.as_cfg_scale(request.job.guidance_scale)
    image = encode(picture.pixels, request.image_format, seed, request.parameters, cfg_scale)
    return replace(image, blocked=picture.caught)
