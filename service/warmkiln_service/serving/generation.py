"""A request's life: it is admitted, gets its engines, waits for a thread, runs, and is encoded."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from PIL import Image

from warmkiln.errors import ResourceExhaustedError
from warmkiln_service.engines.keys import Need
from warmkiln_service.engines.records import Outcome, Use
from warmkiln_service.engines.verification import eager_runner
from warmkiln_service.pipeline.clock import Clock
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.device_thread import DeviceThread
from warmkiln_service.pipeline.embeddings import EmbeddingCache
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.run import NamedRunner, Run
from warmkiln_service.serving.encoding import EncodedImage, Format, encode
from warmkiln_service.serving.events import Event, Notice, Preview, Queued, Report, Step
from warmkiln_service.serving.supply import MissPolicy, Supply


@dataclass(frozen=True)
class Order:
    job: Job
    miss_policy: MissPolicy
    image_format: Format
    warnings: tuple[str, ...]
    preview_every: int = 0


@dataclass(frozen=True)
class Result:
    images: list[EncodedImage]
    uses: list[Use]
    warnings: list[str]


class Generator:
    def __init__(
        self,
        supply: Supply,
        executor: DeviceThread,
        embeddings: EmbeddingCache,
        max_running: int,
        max_queued: int,
    ) -> None:
        self._supply = supply
        self._executor = executor
        self._embeddings = embeddings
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

        def on_step(step: int, total: int, previews: Callable[[], list[Image.Image]]) -> None:
            loop.call_soon_threadsafe(report, Step(step, total))
            if order.preview_every and step % order.preview_every == 0:
                images = _encode_all(previews(), "jpeg", job)
                loop.call_soon_threadsafe(report, Preview(step, images))

        clock.enter("engine_fetch")
        selected = self._supply.selected(needs)
        uses = await self._supply.for_request(selected, order.miss_policy, clock, note)
        runners = _runners(needs, uses)
        run = Run(job, runners, self._embeddings, self._executor, clock, threading.Event(), on_step)

        def draw() -> list[EncodedImage]:
            pictures = run.pictures()
            for index in pictures.blacked_out:
                warnings.append(f"image {index} is black: the model's safety checker caught it")
            clock.enter("image_encoding")
            # This is the request's own thread: the device is already free for the next request.
            images = _encode_all(pictures.images, order.image_format, job)
            clock.enter("queue")
            return images

        clock.enter("queue")
        try:
            images = await loop.run_in_executor(self._threads, draw)
        finally:
            run.cancelled.set()  # if the caller has left, the thread stops before its next step
        clock.stop()
        self._recent_seconds = max(0.1, clock.seconds["denoise"] + clock.seconds["decode"])
        return Result(images, uses, list(dict.fromkeys(warnings)))


def _runners(needs: Sequence[Need], uses: Sequence[Use]) -> dict[Component, NamedRunner]:
    engines = {use.need.digest: use.run for use in uses if use.outcome is not Outcome.EAGER}
    return {
        need.call.component: NamedRunner(need.digest, engines[need.digest])
        if need.digest in engines
        else NamedRunner(f"eager {need.digest}", eager_runner(need))
        for need in needs
    }


def _encode_all(images: list[Image.Image], image_format: Format, job: Job) -> list[EncodedImage]:
    return [encode(each, image_format, seed) for each, seed in zip(images, job.seeds, strict=True)]
