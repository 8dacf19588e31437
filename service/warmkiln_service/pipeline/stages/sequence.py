"""Which stages a job has, and the one loop that runs them, for real or dry."""

from collections.abc import Sequence
from dataclasses import replace

from warmkiln_service.pipeline.families.base import Task
from warmkiln_service.pipeline.images.pictures import Picture
from warmkiln_service.pipeline.job import Job, Pass
from warmkiln_service.pipeline.stages.base import Batch, Stage, seeded_noise
from warmkiln_service.pipeline.stages.conditioning import EncodePrompts
from warmkiln_service.pipeline.stages.denoising import Denoise
from warmkiln_service.pipeline.stages.enlarging import Enlarge
from warmkiln_service.pipeline.stages.filming import Film
from warmkiln_service.pipeline.stages.generic import Draw
from warmkiln_service.pipeline.stages.hooks import Hooks
from warmkiln_service.pipeline.stages.upscaling import TakeTheImage, Upscale


def perform(job: Job, hooks: Hooks) -> Sequence[Picture]:
    image = job.passes[0].image
    batch = Batch(seeded_noise(job), start=[image] * len(job.seeds) if image else None)
    for stage in stages_of(job):
        hooks.on_stage()
        batch = stage.run(job, hooks, batch)
    return batch.pictures


def stages_of(job: Job) -> list[Stage]:
    asked = job.request_shape
    upscaling = [Upscale(asked.upscaler, job.upscaled_size)] if asked.upscaler else []
    return [*_drawing(job), *upscaling]


def _drawing(job: Job) -> Sequence[Stage]:
    family = job.model.family
    if job.request_shape.task == "upscale":
        return [TakeTheImage()]
    if not family.is_opaque:
        return _passes(job)
    draw = Film if family.filming else Draw
    return [draw(index) for index in range(len(job.seeds))]


def _passes(job: Job) -> list[Stage]:
    """The base pass, then any hires pass, then any refiner."""
    asked = job.request_shape
    stages: list[Stage] = [EncodePrompts(job.model, asked.shape)]
    last = Denoise("base", job.model, asked.shape, asked.task, job.passes[0])
    if asked.hires:
        again = job.model.redrawing_task(asked.task)
        assert again, "the request was checked"
        stages.append(replace(last, is_last=False))
        stages += [Upscale(asked.hires_upscaler, asked.hires)] if asked.hires_upscaler else []
        stages.append(Enlarge(asked.hires))
        last = Denoise("hires", job.model, asked.shapes[-1], again, job.passes[-1])
    if asked.refiner:
        redraw: Task = "inpaint" if job.passes[0].mask else "image"
        shape = replace(last.shape, deep_cache=False)
        rest = Pass(last.given.steps, mask=last.given.mask, kept=last.given.kept)
        stages += [replace(last, end=job.refiner_start), EncodePrompts(asked.refiner, shape)]
        last = Denoise("refiner", asked.refiner, shape, redraw, rest, start=job.refiner_start)
    return [*stages, last]
