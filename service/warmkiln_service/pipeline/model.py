"""A loaded model: its parts, its hashes and its defaults. Requests share it and never change it."""

import copy
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln.manifests import key_digest
from warmkiln_service.models import folder
from warmkiln_service.models.parts import Part, load_part
from warmkiln_service.models.snapshots import Snapshots
from warmkiln_service.models.sources import Source, locate
from warmkiln_service.models.weights import Weights
from warmkiln_service.pipeline import schedulers
from warmkiln_service.pipeline.components import pixels_per_latent
from warmkiln_service.pipeline.families import FAMILIES, Family
from warmkiln_service.pipeline.prompts import PromptReader

_DEMO_GUIDANCE = 3.0  # the scale that suits the bundled model
_REMEMBERED_SCHEDULES = 2048
_PIPELINE_SIZE_MULTIPLE = 8  # diffusers insists on it, whatever the VAE


@dataclass(frozen=True)
class Defaults:
    width: int
    height: int
    guidance_scale: float
    steps: int = 20
    scheduler: str = schedulers.DEFAULT


class Model:
    def __init__(
        self,
        name: str,
        family: Family,
        parts: Mapping[str, Part],
        device: torch.device,
        guidance_scale: float,
        options: Mapping[str, bool],
    ) -> None:
        self.name = name
        self.family = family
        self.device = device
        self.part_hashes = {name: part.hash for name, part in parts.items()}
        self.hash = key_digest(self.part_hashes | {k: str(v) for k, v in options.items()})
        self.parts: dict[str, Any] = {
            name: part.value.to(device) if isinstance(part.value, nn.Module) else part.value
            for name, part in parts.items()
        }
        # A pipeline corrects the configs of old checkpoints as it is made. Let it do so once.
        given = dict.fromkeys(family.safety_parts) | self.parts
        self._pipeline = family.pipeline(**given, **family.fixed_options, **options)
        self._pipeline.set_progress_bar_config(disable=True)
        unet, vae = (self.parts[name].config for name in ("unet", "vae"))
        with_engines = {each.part for each in family.components}
        self.weights = {part: Weights(self.parts[part]) for part in with_engines}
        self.prompts = PromptReader(family.text_encoders, self.parts)
        self.size_multiple = math.lcm(_PIPELINE_SIZE_MULTIPLE, pixels_per_latent(vae))
        self.embeds_guidance = unet.time_cond_proj_dim is not None  # as LCM models do
        sides = unet.sample_size or 64
        height, width = (sides, sides) if isinstance(sides, int) else sides
        scale = pixels_per_latent(vae)
        self.defaults = Defaults(width * scale, height * scale, guidance_scale)
        self.can_schedule = functools.lru_cache(_REMEMBERED_SCHEDULES)(self._can_schedule)

    def _can_schedule(self, scheduler: str, steps: int) -> bool:
        try:
            schedulers.new_scheduler(scheduler, self.parts["scheduler"]).set_timesteps(steps)
        except (ValueError, NotImplementedError):
            return False
        return True

    def pipeline_with(self, parts: Mapping[str, Any]) -> Any:
        """A diffusers pipeline for one request. A copy takes microseconds; a new one, 6 ms."""
        pipeline = copy.copy(self._pipeline)
        vars(pipeline).update(parts)
        return pipeline


def locate_source(source: str, snapshots: Snapshots) -> Source:
    parts = [name for each in FAMILIES.values() for name in (*each.parts, *each.safety_parts)]
    return locate(source, snapshots.folder, [*parts, "scheduler"])


def family_of(found: Source) -> Family:
    pipeline = str(folder.read_json(found.folder / folder.INDEX_FILE).get("_class_name"))
    if pipeline not in FAMILIES:
        raise FailedPreconditionError(
            f"{found.folder} is a {quoted(pipeline)}, and warmkiln serves {', '.join(FAMILIES)}: "
            "use a Stable Diffusion 1.x, 2.x or XL text-to-image model"
        )
    return FAMILIES[pipeline]


def load_model(name: str, source: str, snapshots: Snapshots, device: torch.device) -> Model:
    found = locate_source(source, snapshots)
    family, index = family_of(found), folder.read_json(found.folder / folder.INDEX_FILE)
    kinds = {"scheduler": _scheduler_kind(found, index), **family.parts}
    if _named_class(index, next(iter(family.safety_parts), "")):
        kinds |= family.safety_parts
    parts = {part: load_part(found, part, kind, snapshots) for part, kind in kinds.items()}
    _check_fit(found, family, parts)
    guidance_scale = _DEMO_GUIDANCE if source == "demo" else family.guidance_scale
    options = {key: bool(index[key]) for key in family.checkpoint_options if key in index}
    return Model(name, family, parts, device, guidance_scale, options)


def _named_class(index: Mapping[str, Any], part: str) -> object:
    entry = index.get(part)
    return entry[-1] if isinstance(entry, list) and entry else None


def _scheduler_kind(found: Source, index: Mapping[str, Any]) -> Any:
    name = _named_class(index, "scheduler")
    kind = schedulers.scheduler_class(name)
    if kind is None:
        raise FailedPreconditionError(
            f"{found.folder / folder.INDEX_FILE} names the scheduler {quoted(str(name))}, which "
            "diffusers does not have: name one that it has, such as EulerDiscreteScheduler"
        )
    return kind


def _check_fit(found: Source, family: Family, parts: Mapping[str, Part]) -> None:
    """Parts from different models each load, and would then fail on every request."""
    unet, vae = (parts[name].value.config for name in ("unet", "vae"))
    texts = {name: parts[each.part].value.config for name, each in family.text_encoders.items()}
    if unet.in_channels != vae.latent_channels:
        raise FailedPreconditionError(
            f"the UNet in {found.folder} takes {unet.in_channels} channels and its VAE has "
            f"{vae.latent_channels}: use a text-to-image model, not an inpainting one"
        )
    width = unet.encoder_hid_dim or unet.cross_attention_dim
    if isinstance(width, int) and width != sum(text.hidden_size for text in texts.values()):
        raise folder.damaged(
            found.folder / "text_encoder", f"is not {width} wide, as the UNet needs"
        )
    # With no vocabulary file a tokenizer still loads, and knows only its special tokens.
    for name, text in texts.items():
        tokenizer = parts[name].value
        if not len(tokenizer.all_special_ids) + 1 < len(tokenizer) <= text.vocab_size:
            raise folder.damaged(found.folder / name, "has no vocabulary that fits the model")
