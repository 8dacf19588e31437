"""A loaded model: its parts, its hashes and its defaults. Requests share it and never change it."""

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
_PIPELINE_SIZE_MULTIPLE = 8  # diffusers insists on it, whatever the VAE


@dataclass(frozen=True)
class Defaults:
    width: int
    height: int
    steps: int = 20
    guidance_scale: float = 7.5
    scheduler: str = schedulers.DEFAULT


class Model:
    def __init__(
        self,
        name: str,
        family: Family,
        parts: Mapping[str, Part],
        device: torch.device,
        guidance_scale: float = Defaults.guidance_scale,
    ) -> None:
        self.name = name
        self.family = family
        self.device = device
        self.part_hashes = {name: part.hash for name, part in parts.items()}
        self.hash = key_digest(self.part_hashes)
        self.parts: dict[str, Any] = {
            name: part.value.to(device) if isinstance(part.value, nn.Module) else part.value
            for name, part in parts.items()
        }
        # A pipeline corrects the configs of old checkpoints as it is made. Let it do so once.
        self.assemble(self.parts)
        unet, vae, text = (self.parts[name].config for name in ("unet", "vae", "text_encoder"))
        self.weights = {each.part: Weights(self.parts[each.part]) for each in family.components}
        self.prompts = PromptReader(self.parts["tokenizer"], text)
        self.size_multiple = math.lcm(_PIPELINE_SIZE_MULTIPLE, pixels_per_latent(vae))
        self.embeds_guidance = unet.time_cond_proj_dim is not None  # as LCM models do
        sides = unet.sample_size or 64
        height, width = (sides, sides) if isinstance(sides, int) else sides
        scale = pixels_per_latent(vae)
        self.defaults = Defaults(width * scale, height * scale, guidance_scale=guidance_scale)

    def assemble(self, parts: Mapping[str, Any]) -> Any:
        """The family's diffusers pipeline, from these parts and no others."""
        absent = dict.fromkeys([*self.family.parts, *self.family.safety_parts, "scheduler"])
        pipeline = self.family.pipeline(**absent | dict(parts), requires_safety_checker=False)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline


def locate_source(source: str, snapshots: Snapshots) -> Source:
    parts = [name for each in FAMILIES.values() for name in (*each.parts, *each.safety_parts)]
    return locate(source, snapshots.folder, [*parts, "scheduler"])


def load_model(name: str, source: str, snapshots: Snapshots, device: torch.device) -> Model:
    found = locate_source(source, snapshots)
    index = folder.read_json(found.folder / folder.INDEX_FILE)
    family = FAMILIES.get(pipeline := str(index.get("_class_name")))
    if family is None:
        raise FailedPreconditionError(
            f"{source} is a {quoted(pipeline)}, and warmkiln serves {', '.join(FAMILIES)}: "
            "use a Stable Diffusion 1.x or 2.x text-to-image model"
        )
    kinds = {"scheduler": _scheduler_kind(found, index), **family.parts}
    if _named_class(index, next(iter(family.safety_parts))):
        kinds |= family.safety_parts
    parts = {part: load_part(found, part, kind, snapshots) for part, kind in kinds.items()}
    _check_fit(found, parts)
    guidance_scale = _DEMO_GUIDANCE if source == "demo" else Defaults.guidance_scale
    return Model(name, family, parts, device, guidance_scale)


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


def _check_fit(found: Source, parts: Mapping[str, Part]) -> None:
    """Parts from different models each load, and would then fail on every request."""
    unet, vae, text = (parts[name].value.config for name in ("unet", "vae", "text_encoder"))
    tokenizer = parts["tokenizer"].value
    if unet.in_channels != vae.latent_channels:
        raise FailedPreconditionError(
            f"the UNet in {found.folder} takes {unet.in_channels} channels and its VAE has "
            f"{vae.latent_channels}: use a text-to-image model, not an inpainting one"
        )
    width = unet.encoder_hid_dim or unet.cross_attention_dim
    if isinstance(width, int) and width != text.hidden_size:
        raise folder.damaged(
            found.folder / "text_encoder", f"is not {width} wide, as the UNet needs"
        )
    # With no vocabulary file a tokenizer still loads, and knows only its special tokens.
    if not len(tokenizer.all_special_ids) + 1 < len(tokenizer) <= text.vocab_size:
        raise folder.damaged(found.folder / "tokenizer", "has no vocabulary that fits the model")
