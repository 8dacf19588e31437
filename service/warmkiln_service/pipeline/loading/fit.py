"""Parts from different models each load, and would then fail on every request."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from diffusers import AutoencoderKL, AutoencoderKLQwenImage, AutoencoderKLWan

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln_service.models.architecture import architecture_of, without_weights
from warmkiln_service.models.formats import accounting
from warmkiln_service.models.parts import Part
from warmkiln_service.models.weights import Weights
from warmkiln_service.pipeline import schedulers
from warmkiln_service.pipeline.components.autoencoders import (
    is_tiny,
    latent_channels,
    pixels_per_latent,
)
from warmkiln_service.pipeline.components.image_attention import cross_attentions
from warmkiln_service.pipeline.families.base import PRIOR, Family
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.schedulers.names import advice

_SHARED_WITH_CONTROLNETS = (
    "block_out_channels",
    "layers_per_block",
    "cross_attention_dim",
    "addition_embed_type",
    "projection_class_embeddings_input_dim",
)


def check_parts(family: Family, parts: Mapping[str, Part]) -> None:
    values = {name: part.value for name, part in parts.items()}
    for name in values.keys() & {"scheduler", PRIOR + "scheduler"}:
        dropped = schedulers.not_honoured(schedulers.DEFAULT, values[name])
        fix = "name a scheduler that has them in model_index.json, or remove them"
        accounting.refuse(f"its {name}, a {type(values[name]).__name__},", "setting", dropped, fix)
    problems = [family.misfit(values)]
    encoders = {reader.tokenizer: reader.component.part for reader in family.readers}
    if family.chat:
        encoders = dict.fromkeys(("tokenizer", "processor"), "text_encoder")
    # With no vocabulary file a tokenizer still loads, and knows only its special tokens.
    for name in sorted(encoders.keys() & values.keys()):
        tokenizer = values[name].tokenizer if name == "processor" else values[name]
        most = values[encoders[name]].config.get_text_config().vocab_size
        if not len(tokenizer.added_tokens_decoder) + 1 < len(tokenizer) <= most:
            problems.append(f"its {name} has no vocabulary that fits the model")
    if problem := next(filter(None, problems), None):
        raise FailedPreconditionError(f"{problem}: check that all its parts are of one model")


def check_can_make_videos() -> None:
    if missing := [each for each in ("av", "ftfy") if not find_spec(each)]:
        raise FailedPreconditionError(
            f"it makes videos, and this server lacks {' and '.join(missing)}: "
            "install warmkiln[video]"
        )


def check_defaults(model: Model) -> None:
    """Or else callers would be told to mend fields that they did not send."""
    usual = model.defaults
    own = model.traits.defaults
    names = model.schedulers
    multiple = model.traits.size_multiple
    problem = ""
    if usual.scheduler not in names:
        problem = f"scheduler is {quoted(usual.scheduler)}; {advice(usual.scheduler, names)}"
    elif usual.timestep_spacing == "simple" and not model.can_space_simply(usual.scheduler):
        problem = f"timestep_spacing cannot be simple with the scheduler {usual.scheduler}"
    elif usual.flow_shift and not schedulers.shift_setting(model.parts["scheduler"]):
        problem = "flow_shift is only for a flow model: remove it"
    elif usual.clip_skip > model.prompts.most_skipped:
        problem = f"clip_skip can be at most {model.prompts.most_skipped}"
    elif any(side % multiple for side in {usual.width, usual.height} - {own.width, own.height}):
        problem = f"width and height must be multiples of {multiple}"
    if problem := problem or _video_problem(model):
        raise FailedPreconditionError(f"defaults.{problem}")


def _video_problem(model: Model) -> str:
    usual = model.defaults
    video = model.traits.video
    if usual.guidance_scale_2 is not None and not model.family.denoisers[1:]:
        return "guidance_scale_2 is only for a model with two experts: remove it"
    if not video:
        is_set = usual.frames or usual.fps
        return "frames and fps are only for a video model: remove them" if is_set else ""
    if (nearest := video.lengths.nearest(usual.frames)) != usual.frames:
        return f"frames is {usual.frames}, which it cannot make; the nearest is {nearest}"
    if video.has_fixed_fps and usual.fps != model.traits.defaults.fps:
        return f"fps must be {model.traits.defaults.fps:g}, which its sound is made for"
    return ""


def check_vae(name: str, family: Family, parts: Mapping[str, Part], vae: Part) -> None:
    kind = family.decoder.kind
    if family.decoder.part != "vae" or family.runtime:
        raise FailedPreconditionError(
            f"the VAE of a {family.name} model cannot be replaced: leave vae unset", field="vae"
        )
    if not (type(vae.value) is kind or (kind is AutoencoderKL and is_tiny(vae.value.config))):
        raise FailedPreconditionError(
            f"that VAE is a {type(vae.value).__name__}, and {name} needs a {kind.__name__}: "
            "use one of its family",
            field="vae",
        )
    if own := parts.get("vae"):
        ours, theirs = (
            f"{latent_channels(config)} channels for {pixels_per_latent(config)} pixels a side"
            for config in (own.value.config, vae.value.config)
        )
        if ours != theirs:
            raise FailedPreconditionError(
                f"that VAE has {theirs}, and {name} needs {ours}: use one of its family",
                field="vae",
            )


def as_video_vae(name: str, family: Family, vae: Part) -> Part:
    """A file of Wan 2.1's VAE is first taken for Qwen-Image's, which has the same tensors."""
    kind = family.parts["vae"]
    if kind is AutoencoderKLWan and type(vae.value) is AutoencoderKLQwenImage and vae.weights:
        module = without_weights(kind, architecture_of(vae.value))
        return Part(module, vae.hash, Weights(module, vae.weights.sources, vae.weights.device))
    if type(vae.value) is not kind:
        raise FailedPreconditionError(
            f"that VAE is a {type(vae.value).__name__}, and {name} needs a {kind.__name__}: "
            "use one of its family",
            field="vae",
        )
    return vae


def check_ip_adapter(model: Model, name: str, adapter: Part) -> None:
    if not model.family.takes_image_prompts:
        raise FailedPreconditionError(
            f"IP-Adapters do not work with a {model.family.name} model: leave image_prompts unset"
        )
    own = adapter.value.config
    layers = cross_attentions(model.parts["unet"])
    sizes = [(each.to_k.out_features, each.to_k.in_features) for each in layers]
    if sizes != [(width, own.token_width) for width in own.layer_widths]:
        raise FailedPreconditionError(
            f"the IP-Adapter {name} is for another architecture than that of {model.name}: "
            "use one that was trained for this family"
        )


def check_controlnet(model: Model, name: str, net: Part) -> None:
    family = model.family
    if not (family.controlled or family.steering):
        raise FailedPreconditionError(
            f"ControlNets do not work with a {family.name} model: leave controls unset"
        )
    config = net.value.config
    if not any(isinstance(net.value, each.kind) for each in family.controlnets):
        raise FailedPreconditionError(
            f"the ControlNet {name} is a {type(net.value).__name__}, for another family than "
            f"{family.name}, which {model.name} is of: use one that was trained for this family"
        )
    if config.get("conditioning_channels", 3) not in (1, 3):
        raise FailedPreconditionError(
            f"the ControlNet {name} reads {config.conditioning_channels} channels, and a picture "
            "has 1 or 3: use another"
        )
    if family.steering:
        shared = family.steering.shared(config, model.parts["transformer"].config)
    else:
        shared = _shared_with_a_unet(config, model)
    for key, (its, needed) in shared.items():
        if its != needed:
            raise FailedPreconditionError(
                f"the ControlNet {name} is for another architecture than that of {model.name} "
                f"(its {key} is {its}, not {needed}): use one that was trained for this family"
            )


def _shared_with_a_unet(net: Any, model: Model) -> Mapping[str, tuple[object, object]]:
    def plain(value: object) -> object:
        return list(value) if isinstance(value, tuple) else value

    unet = model.parts["unet"].config
    return {
        **{key: (plain(net[key]), plain(unet[key])) for key in _SHARED_WITH_CONTROLNETS},
        "scale": (1 << (len(net.conditioning_embedding_out_channels) - 1), model.latent_scale),
        "in_channels": (net.in_channels, model.parts["vae"].config.latent_channels),
    }
