"""A request's life: it is admitted, gets its engines, waits for a thread, runs, and is encoded."""

import asyncio
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from warmkiln.errors import ResourceExhaustedError
from warmkiln_service.engines.keys import Need
from warmkiln_service.engines.records import Use
from warmkiln_service.memory.guest import Guest
from warmkiln_service.pipeline.clock import Clock
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.run import Facilities, Run
from warmkiln_service.pipeline.script import Progress
from warmkiln_service.serving.encoding import EncodedImage, Format, encode
from warmkiln_service.serving.events import Event, Notice, Preview, Queued, Report, Step
from warmkiln_service.serving.needs import Needs
from warmkiln_service.serving.runners import Runners
from warmkiln_service.serving.supply import MissPolicy, Supply


@dataclass(frozen=True)
class Order:
    job: Job
    miss_policy: MissPolicy
    image_format: Format
    warnings: tuple[str, ...]
    preview_every: int = 0
    parameters: Mapping[str, Any] | None = None  # to write into each PNG


@dataclass(frozen=True)
class Result:
    images: list[EncodedImage]
    uses: list[Use]
    warnings: list[str]


class Generator:
    def __init__(
        self,
        needs: Needs,
        supply: Supply,
        runners: Runners,
        facilities: Facilities,
        max_running: int,
        max_queued: int,
    ) -> None:
        self._needs = needs
        self._supply = supply
        self._runners = runners
        self._facilities = facilities
        self._threads = ThreadPoolExecutor(max_running, "request")  # first come, first served
        self._capacity = max_running + max_queued
        self._admitted = 0
        self._recent_seconds = 1.0

    async def generate(
        self, order: Order, needs: Sequence[Need], clock: Clock, report: Report
    ) -> Result:
        if self._admitted >= self._capacity:
            raise ResourceExhaustedError(
                f"the queue is full, with {self._admitted} requests: try again later",
                retry_after=self._recent_seconds,
            )
        report(Queued(self._admitted))
        self._admitted += 1
        try:
            return await self._serve(order, needs, clock, report)
        finally:
            self._admitted -= 1

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    async def _serve(
        self, order: Order, needs: Sequence[Need], clock: Clock, report: Report
    ) -> Result:
        job, loop = order.job, asyncio.get_running_loop()
        warnings = list(order.warnings)

        def note(event: Event) -> None:
            if isinstance(event, Notice):
                warnings.append(event.text)
            else:
                report(event)

        def on_step(at: Progress) -> None:
            loop.call_soon_threadsafe(report, Step(at.step, at.total, at.pass_name))
            is_due = order.preview_every and at.step % order.preview_every == 0
            if is_due and (pictures := run.previews(at)):
                images = [
                    encode(p, "jpeg", seed) for p, seed in zip(pictures, job.seeds, strict=True)
                ]
                loop.call_soon_threadsafe(report, Preview(at.step, images, at.pass_name))

        clock.enter("engine_fetch")
        selected = self._needs.selected(needs)
        supplied = await self._supply.for_request(selected, order.miss_policy, clock, note)
        guest = Guest(self._runners.residency, clock.reassign, warnings.append)
        run = Run(job, self._facilities, clock, threading.Event(), guest)

        def draw() -> tuple[list[EncodedImage], list[Use]]:
            try:
                runners, told = self._runners.for_run(run, needs, supplied)
                pictures = guest.serving(lambda: run.pictures(runners, on_step))
            finally:
                clock.enter("offload" if guest.has_to_move_out else "queue")
                guest.leave()
            clock.enter("image_encoding")
            # This is the request's own thread: the device is already free for the next request.
            images = [
                encode(each, order.image_format, seed, order.parameters)
                for each, seed in zip(pictures.images, job.seeds, strict=True)
            ]
            for index, caught in enumerate(pictures.caught or ()):
                images[index] = replace(images[index], blocked=caught)
                if caught:
                    warnings.append(f"image {index} is black: the model's safety checker caught it")
            clock.enter("queue")
            return images, told()

        clock.enter("queue")
        try:
            images, uses = await loop.run_in_executor(self._threads, draw)
        finally:
            run.cancelled.set()  # if the caller has left, the thread stops before its next step
        clock.stop()
        self._recent_seconds = max(0.1, clock.seconds["denoise"] + clock.seconds["decode"])
        return Result(images, uses, list(dict.fromkeys(warnings)))
