"""Gets engines ready for Compile and the warm-up list, and tries new versions for a reload."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from PIL import Image

from warmkiln.errors import InvalidArgumentError
from warmkiln.messages import message
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.config.callers import ANYONE
from warmkiln_service.engines.entries import Notice
from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.engines.manager import MissPolicy
from warmkiln_service.engines.planning.requirements import Requirement, distinct
from warmkiln_service.models.sources.named_files import AmbiguousNameError
from warmkiln_service.pipeline.families.base import given_frames
from warmkiln_service.pipeline.loading.add_on_kinds import ADD_ON_KINDS
from warmkiln_service.pipeline.model import Model
from warmkiln_service.rpc.requests.checks import inside
from warmkiln_service.rpc.requests.reader import parse_request, reader_for
from warmkiln_service.serving.catalog.checkpoints import NotOpenError
from warmkiln_service.serving.catalog.snapshot import ServingSnapshot
from warmkiln_service.serving.events import Event, Report
from warmkiln_service.serving.generation.decoding import Room
from warmkiln_service.serving.generation.generator import ParsedRequest
from warmkiln_service.serving.generation.usage import Usage
from warmkiln_service.serving.replica import Replica

log = logging.getLogger(__name__)

_TRIAL_STEPS, _TRIAL_MULTIPLES = 4, 8


@dataclass(frozen=True)
class Warmer:
    replica: Replica

    async def compile(
        self, snapshot: ServingSnapshot, request: pb.CompileRequest, report: Report
    ) -> None:
        requirements = await self.replica.decoder.run(partial(requirements_of, snapshot, request))
        if request.dry_run:
            await self.replica.engines.dry_run(requirements, report)
        else:
            await self._load(requirements, report)

    async def before_traffic(self) -> None:
        with self.replica.snapshots.using() as snapshot:
            for index in range(len(snapshot.settings.warmup)):
                await self.warm_up(snapshot, index, _log_warning)

    async def warm_up(self, snapshot: ServingSnapshot, index: int, report: Report) -> None:
        with inside(f"warmup[{index}]"):
            request = await asyncio.to_thread(snapshot.settings.warmup[index].request)
            try:
                await self.compile(snapshot, request, report)
            except AmbiguousNameError as error:  # someone's new file must not stop a replica
                report(Notice(f"warmup[{index}] was left out: {error}"))
            except NotOpenError as lacking:  # all that the list names have been tried
                snapshot.repository.models.get(str(lacking), "model")
                raise

    async def validate(
        self,
        snapshot: ServingSnapshot,
        kind: str,
        name: str,
        requirements: Sequence[Requirement],
        report: Report,
    ) -> None:
        await self._load(requirements, report)
        repository = snapshot.repository
        if kind == "model":
            for index, entry in enumerate(snapshot.settings.warmup):
                if (entry.model or repository.default_model) == name:
                    await self.warm_up(snapshot, index, report)
            await self._try(snapshot, repository.models.loaded[name])
            return
        (add_on,) = (each for each in ADD_ON_KINDS if each.name == kind)
        loaded = repository.add_ons[add_on].loaded[name]
        for model in snapshot.models:
            if add_on.fits(model, name, loaded):
                await self._try(snapshot, model, **add_on.example(name, loaded, _grey()))
                return

    async def validate_lora(self, snapshot: ServingSnapshot, name: str, model: str) -> None:
        await self._try(snapshot, snapshot.repository.models.loaded[model], loras=[name])

    async def _load(self, requirements: Sequence[Requirement], report: Report) -> None:
        await self.replica.engines.compile(requirements, report)
        await asyncio.to_thread(self.replica.runners.load_eager_parts, requirements)

    async def _try(self, snapshot: ServingSnapshot, model: Model, **fields: object) -> None:
        """A short request, which fails if any component gives NaN. It starts no build."""
        steps = min(_TRIAL_STEPS, snapshot.settings.max_steps)
        fields |= {"model": model.name, "prompt": "a picture", "seed": 0}
        if (task := model.traits.tasks[0]) == "edit":
            fields["reference_images"] = [_grey()]
        elif video := model.traits.video:
            has_first, has_last = given_frames(task)
            fields["frames"] = video.lengths.nearest(video.lengths.least + video.lengths.step)
            fields["init_image"] = _grey() if has_first else None
            fields["last_image"] = _grey() if has_last else None
        elif task != "text":
            mask = _grey() if task == "inpaint" else None
            fields |= {"init_image": _grey(), "mask_image": mask, "strength": 1}
        if model.family.prior:
            fields["prior_steps"] = steps

        async def draw(**more: object) -> None:
            request = message(pb.GenerateRequest, fields | more)

            def parse(snapshot: ServingSnapshot, room: Room) -> ParsedRequest:
                parsed = parse_request(snapshot, request, 0, room)
                return replace(parsed, miss_policy=MissPolicy.TRIAL)

            usage = Usage(ANYONE)
            await self.replica.generator.generate(parse, lambda event: None, usage, snapshot)

        try:
            await draw(steps=steps, **_cheapest_shape(self.replica.engines.loaded(), model))
        except InvalidArgumentError:  # some pipelines take only their own size
            await draw(width=model.defaults.width, height=model.defaults.height)


def requirements_of(
    snapshot: ServingSnapshot, request: pb.CompileRequest, room: Room
) -> list[Requirement]:
    wanted = set(request.components)
    requirements = []
    for request_shape, profile in reader_for(snapshot, room).targets(request):
        is_named = snapshot.engine_settings.names_the_encoder(request_shape.model)
        encodes = is_named or "vae_encoder" in wanted
        if profile:
            requirements += snapshot.planner.to_cover(request_shape, profile, encodes)
        else:
            requirements += snapshot.planner.to_compile(request_shape, encodes)
    return distinct(e for e in requirements if not wanted or e.call.component.name in wanted)


def _cheapest_shape(loaded: Sequence[EngineSpec], model: Model) -> dict[str, Any]:
    """One with an engine if there is any, so that eager PyTorch's weights are not loaded too."""
    denoiser = model.held[model.family.denoiser.part]
    shapes = [each.call.shape for each in loaded if each.call.part.hash == denoiser.hash]
    shapes = [each for each in shapes if not each.frames]  # a video's engine takes any size
    if shape := min(shapes, key=lambda s: s.width * s.height * s.batch_size, default=None):
        sizes = {"width": shape.width, "height": shape.height, "batch_size": shape.batch_size}
        return sizes | {"guidance_scale": model.traits.guided_above + bool(shape.guided)}
    side = _TRIAL_MULTIPLES * model.traits.size_multiple
    return {"width": min(side, model.defaults.width), "height": min(side, model.defaults.height)}


def _grey() -> Image.Image:
    return Image.new("RGB", (64, 64), "grey")


def _log_warning(event: Event) -> None:
    if isinstance(event, Notice):
        log.warning("warm-up: %s", event.text)
