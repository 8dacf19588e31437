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
from warmkiln_service.engines.entries import Notice
from warmkiln_service.engines.keys import Need
from warmkiln_service.engines.manager import MissPolicy
from warmkiln_service.pipeline.clock import Clock
from warmkiln_service.pipeline.fit import check_controlnet, check_vae, passes
from warmkiln_service.pipeline.model import Model
from warmkiln_service.rpc.checks import inside
from warmkiln_service.rpc.requests import read_order, reader_for
from warmkiln_service.serving.decoding import Room
from warmkiln_service.serving.events import Event, Report
from warmkiln_service.serving.replica import Replica
from warmkiln_service.serving.snapshot import Edition

log = logging.getLogger(__name__)

_TRIAL_STEPS, _TRIAL_MULTIPLES = 4, 8


@dataclass(frozen=True)
class Warmer:
    replica: Replica

    async def compile(
        self, edition: Edition, request: pb.CompileRequest, report: Report
    ) -> list[Need]:
        needs = await self.replica.decoder.run(partial(needs_of, edition, request))
        if request.dry_run:
            await edition.supply.dry_run(needs, report)
        else:
            await self._load(edition, needs, report)
        return needs

    async def before_traffic(self) -> None:
        with self.replica.editions.using() as edition:
            for index in range(len(edition.settings.warmup)):
                await self.warm_up(edition, index, _log_warning)

    async def warm_up(self, edition: Edition, index: int, report: Report) -> list[Need]:
        with inside(f"warmup[{index}]"):
            request = await asyncio.to_thread(edition.settings.warmup[index].request)
            return await self.compile(edition, request, report)

    async def prove(
        self, edition: Edition, kind: str, name: str, needs: Sequence[Need], report: Report
    ) -> None:
        await self._load(edition, needs, report)
        catalogue = edition.catalogue
        if kind == "model":
            for index, entry in enumerate(edition.settings.warmup):
                if (entry.model or catalogue.default_model) == name:
                    await self.warm_up(edition, index, report)
            await self._try(edition, catalogue.models.loaded[name])
            return
        part = catalogue.shelves[kind].loaded[name]
        for model in edition.models:
            if kind == "vae" and passes(check_vae, name, model.family, model.held, part):
                await self._try(edition, model, vae=name)
                return
            if kind == "controlnet" and passes(check_controlnet, model, name, part):
                await self._try(edition, model, controls=[{"name": name, "image": _grey()}])
                return

    async def prove_lora(self, edition: Edition, name: str, model: str) -> None:
        await self._try(edition, edition.catalogue.models.loaded[model], loras=[name])

    async def _load(self, edition: Edition, needs: Sequence[Need], report: Report) -> None:
        await edition.supply.compile(needs, report)
        await asyncio.to_thread(self.replica.runners.load_eager_parts, needs)

    async def _try(self, edition: Edition, model: Model, **fields: object) -> None:
        """A short request, which fails if any component gives NaN. It starts no build."""
        steps = min(_TRIAL_STEPS, edition.settings.max_steps)
        fields |= {"model": model.name, "prompt": "a picture", "seed": 0}
        if (task := model.traits.tasks[0]) != "text":
            mask = _grey() if task == "inpaint" else None
            fields |= {"init_image": _grey(), "mask_image": mask, "strength": 1}
        if model.family.prior:
            fields["prior_steps"] = steps

        async def draw(**more: object) -> None:
            request = message(pb.GenerateRequest, fields | more)
            order, needs = await self.replica.decoder.run(partial(read_order, edition, request, 0))
            order = replace(order, miss_policy=MissPolicy.TRIAL)
            await self.replica.generator.generate(
                edition, order, needs, Clock("queue"), lambda event: None
            )

        try:
            await draw(steps=steps, **_cheapest_shape(edition, model))
        except InvalidArgumentError:  # some pipelines take only their own size
            await draw(width=model.defaults.width, height=model.defaults.height)


def needs_of(edition: Edition, request: pb.CompileRequest, room: Room) -> list[Need]:
    wanted, needs = set(request.components), []
    for outline, profile in reader_for(edition, room).targets(request):
        encodes = "vae_encoder" in wanted or edition.selection.names_the_encoder(outline.model)
        if profile:
            needs += edition.needs.to_cover(outline, profile, encodes)
        else:
            needs += edition.needs.to_compile(outline, encodes)
    chosen = (need for need in needs if not wanted or need.call.component.name in wanted)
    return list({need.digest: need for need in chosen}.values())


def _cheapest_shape(edition: Edition, model: Model) -> dict[str, Any]:
    """One with an engine if there is any, so that eager PyTorch's weights are not loaded too."""
    engines, denoiser = edition.supply.engines, model.held[model.family.denoiser.part]
    records = engines.registry.records() if engines else []
    shapes = [
        r.need.call.shape for r in records if r.engine and r.need.call.part.hash == denoiser.hash
    ]
    if shape := min(shapes, key=lambda s: s.width * s.height * s.batch_size, default=None):
        sizes = {"width": shape.width, "height": shape.height, "batch_size": shape.batch_size}
        return sizes | {"guidance_scale": 2 if shape.guided else 1}
    side = _TRIAL_MULTIPLES * model.traits.size_multiple
    return {"width": min(side, model.defaults.width), "height": min(side, model.defaults.height)}


def _grey() -> Image.Image:
    return Image.new("RGB", (64, 64), "grey")


def _log_warning(event: Event) -> None:
    if isinstance(event, Notice):
        log.warning("warm-up: %s", event.text)
