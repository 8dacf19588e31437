"""A request's life: it gets its engines, waits for a thread, runs, and is encoded."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from warmkiln.context import span
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.entries import EngineUse, Notice
from warmkiln_service.engines.keys import EngineSpec
from warmkiln_service.engines.manager import EngineManager, MissPolicy
from warmkiln_service.memory.request_memory import RequestMemory
from warmkiln_service.pipeline.clock import Clock
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.passes import Progress
from warmkiln_service.pipeline.pictures import Picture
from warmkiln_service.scheduling.scheduler import RequestState
from warmkiln_service.serving.admission import Admission
from warmkiln_service.serving.encoding import EncodedImage, Format, encode
from warmkiln_service.serving.events import Event, Preview, Report, Step
from warmkiln_service.serving.run import Run, SharedResources
from warmkiln_service.serving.runners import BatchEngineUses, Runners
from warmkiln_service.serving.snapshot import ServingSnapshot


@dataclass(frozen=True)
class ParsedRequest:
    job: Job
    miss_policy: MissPolicy
    image_format: Format
    warnings: tuple[str, ...]
    preview_every: int = 0
    parameters: Mapping[str, Any] | None = None  # to write into each PNG


@dataclass(frozen=True)
class Result:
    images: list[EncodedImage]
    uses: list[EngineUse]
    warnings: list[str]


class ImageGenerator:
    def __init__(
        self, engines: EngineManager, runners: Runners, shared: SharedResources, settings: Settings
    ) -> None:
        most = settings.max_running_requests
        self.admission = Admission(
            most + settings.max_queued_requests, "the queue is full, with {} requests"
        )
        self.running = 0
        self._engines, self._runners = engines, runners
        self._shared = shared
        self._batches = settings.batching
        # A pool's own queue would keep a cancelled request's images until its turn came.
        self._slots = asyncio.Semaphore(most)
        self._threads = ThreadPoolExecutor(most, "request")
        self._encoders = ThreadPoolExecutor(settings.max_batch_size, "encoder")

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._encoders.shutdown()

    async def generate(
        self,
        snapshot: ServingSnapshot,
        parsed: ParsedRequest,
        specs: Sequence[EngineSpec],
        clock: Clock,
        report: Report,
    ) -> Result:
        job, loop = parsed.job, asyncio.get_running_loop()
        warnings = list(parsed.warnings)

        def note(event: Event) -> None:
            if isinstance(event, Notice):
                warnings.append(event.text)
            else:
                report(event)

        def on_step(at: Progress) -> None:
            loop.call_soon_threadsafe(report, Step(at.step, at.total, at.pass_name))
            is_due = parsed.preview_every and at.step % parsed.preview_every == 0
            if is_due and (pictures := run.previews(at)):
                images = [
                    encode(p, "jpeg", seed) for p, seed in zip(pictures, job.seeds, strict=True)
                ]
                loop.call_soon_threadsafe(report, Preview(at.step, images, at.pass_name))

        clock.enter("engine_fetch")
        selected = snapshot.planner.selected(specs)
        with span("engines"):
            supplied = await self._engines.for_request(selected, parsed.miss_policy, clock, note)
        memory = RequestMemory(self._runners.residency, clock.reassign, warnings.append)
        run = Run(job, self._shared, RequestState(clock), memory, warnings.append)

        def draw(batch_engines: BatchEngineUses) -> tuple[list[EncodedImage], list[EngineUse]]:
            try:
                runners, told = self._runners.for_run(run, specs, supplied, batch_engines)
                pictures = memory.serving(lambda: run.pictures(runners, on_step))
            finally:
                clock.enter("offload" if memory.has_to_move_out else "queue")
                memory.leave()
            clock.enter("image_encoding")
            # The device is already free for the next request.
            side_by_side = self._encoders.map if len(pictures) > 1 else map
            images = list(side_by_side(partial(_encoded, parsed), pictures, job.seeds))
            for index, each in enumerate(images):
                if each.blocked:
                    warnings.append(f"image {index} is black: the model's safety checker caught it")
            clock.enter("queue")
            return images, told()

        clock.enter("queue")
        with span("queue"):
            await self._slots.acquire()
        self.running += 1
        batch_engines = {
            spec.digest: self._engines.batch_engines(spec, spec.call.part in job.patches)
            for spec in selected
            if self._batches
        }
        drawing = loop.run_in_executor(self._threads, copy_context().run, draw, batch_engines)
        drawing.add_done_callback(self._free_slot)
        try:
            with span("draw"):
                images, uses = await asyncio.shield(drawing)
        finally:
            run.state.cancelled.set()  # if the caller has left, its next step does not run
        clock.stop()
        self.admission.retry_after = max(0.1, clock.seconds["denoise"] + clock.seconds["decode"])
        return Result(images, uses, list(dict.fromkeys(warnings)))

    def _free_slot(self, drawing: asyncio.Future[Any]) -> None:
        self.running -= 1
        self._slots.release()
        if not drawing.cancelled():
            drawing.exception()  # if its caller has left, asyncio need not report it as lost


def _encoded(parsed: ParsedRequest, picture: Picture, seed: int) -> EncodedImage:
    image = encode(picture.pixels, parsed.image_format, seed, parsed.parameters)
    return replace(image, blocked=picture.caught)
