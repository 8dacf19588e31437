"""FLUX.1 dev and schnell, Kontext, which edits, and Fill, which inpaints."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import diffusers
from torch import Tensor
from transformers import CLIPTokenizer, T5Tokenizer

from warmkiln_service.models.add_ons.lora.aliases import ADDED_QKV, QKV, Renamed, inside
from warmkiln_service.models.formats.sections import Section
from warmkiln_service.pipeline.architectures import clips, text_encoders, tokenizers, vaes
from warmkiln_service.pipeline.architectures.base import (
    Architecture,
    Config,
    ControlNetArchitecture,
    marked_by,
)
from warmkiln_service.pipeline.components import autoencoders, encoders, transformers
from warmkiln_service.pipeline.controls import transformers as steering
from warmkiln_service.pipeline.families import reference_sizes
from warmkiln_service.pipeline.families.base import (
    Defaults,
    Family,
    Traits,
    channels_misfit,
    with_negative,
)
from warmkiln_service.pipeline.families.makers_names import renamed_by
from warmkiln_service.pipeline.families.published import (
    Flavor,
    NeededEncoder,
    PublishedModel,
    flow_scheduler,
)
from warmkiln_service.pipeline.prompts.reader import Encoded, PromptEncoder

_T5_TOKENS, _SCHNELL_T5_TOKENS = 512, 256
_LATENT_SIDE, _PATCH = 128, 2
_KONTEXT_GUIDANCE = 2.5
_FILL_GUIDANCE, _FILL_STEPS, _FILL_CHANNELS = 30.0, 50, 384


def _traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    scale = autoencoders.pixels_per_latent(parts["vae"].config)
    side = _LATENT_SIDE * scale
    is_dev = parts["transformer"].config.guidance_embeds
    tokens = _T5_TOKENS if is_dev else _SCHNELL_T5_TOKENS
    return Traits(
        Defaults(side, side, 3.5, 28) if is_dev else Defaults(side, side, 0.0, 4),
        _PATCH * scale,
        ("text", "image", "inpaint"),
        "embedded" if is_dev else "unused",
        prompt_tokens=tokens,
        t5_tokens=tokens,
    )


def _kontext_traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    traits = _traits(parts, options)
    defaults = replace(traits.defaults, guidance_scale=_KONTEXT_GUIDANCE)
    return replace(traits, defaults=defaults, tasks=("text", "edit", "inpaint"), references=1)


def _fill_traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    traits = _traits(parts, options)
    defaults = replace(traits.defaults, guidance_scale=_FILL_GUIDANCE, steps=_FILL_STEPS)
    return replace(traits, defaults=defaults, tasks=("inpaint",))


def _fill_misfit(parts: Mapping[str, Any]) -> str:
    """A token has its latents, those of the masked picture, and each pixel of the mask."""
    vae = parts["vae"].config
    needed = _PATCH**2 * (2 * vae.latent_channels + autoencoders.pixels_per_latent(vae) ** 2)
    taken = parts["transformer"].config.in_channels
    return "" if taken == needed else f"its transformer takes {taken} channels, and not {needed}"


def _embed(encoded: Encoded) -> dict[str, Tensor]:
    return {
        "prompt_embeds": encoded["text_encoder_2"]["output"],
        "pooled_prompt_embeds": encoded["text_encoder"]["pooled"],
    }


# FLUX.2 has these too.
DOUBLE_ATTENTION: Mapping[str, Any] = {
    "img_attn.qkv": inside("attn", QKV),
    "txt_attn.qkv": inside("attn", ADDED_QKV),
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
}
SINGLE_NORMS = {"norm.query_norm": "attn.norm_q", "norm.key_norm": "attn.norm_k"}
EMBEDDER_LAYERS = {"in_layer": "linear_1", "out_layer": "linear_2"}
OUTER_NAMES = (
    Renamed("", "", {"img_in": "x_embedder", "txt_in": "context_embedder"}),
    Renamed("final_layer", "", {"linear": "proj_out"}),
    Renamed("final_layer", "", {"adaLN_modulation.1": "norm_out.linear"}, is_swapped=True),
)
_LORA_NAMES = (
    *OUTER_NAMES,
    Renamed("img_in", "", {"proj": "x_embedder"}),  # the Open Model Initiative's
    Renamed("time_in", "time_text_embed.timestep_embedder", EMBEDDER_LAYERS),
    Renamed("vector_in", "time_text_embed.text_embedder", EMBEDDER_LAYERS),
    Renamed("guidance_in", "time_text_embed.guidance_embedder", EMBEDDER_LAYERS),
    Renamed(
        "double_blocks.*",
        "transformer_blocks.*",
        {
            **DOUBLE_ATTENTION,
            "img_mlp.0": "ff.net.0.proj",
            "img_mlp.2": "ff.net.2",
            "txt_mlp.0": "ff_context.net.0.proj",
            "txt_mlp.2": "ff_context.net.2",
            "img_mod.lin": "norm1.linear",
            "txt_mod.lin": "norm1_context.linear",
            # XLabs numbers the two streams.
            "qkv1": DOUBLE_ATTENTION["img_attn.qkv"],
            "qkv2": DOUBLE_ATTENTION["txt_attn.qkv"],
            "proj1": "attn.to_out.0",
            "proj2": "attn.to_add_out",
        },
    ),
    Renamed(
        "single_blocks.*",
        "single_transformer_blocks.*",
        {
            **SINGLE_NORMS,
            "linear1": (*inside("attn", QKV), "proj_mlp"),
            "linear2": "proj_out",
            "modulation.lin": "norm.linear",
            "qkv": inside("attn", QKV),
            "proj": "proj_out",
        },
    ),
)

FLUX = Family(
    name="flux",
    classes=("FluxPipeline",),
    pipelines={
        "text": diffusers.FluxPipeline,
        "image": diffusers.FluxImg2ImgPipeline,
        "inpaint": diffusers.FluxInpaintPipeline,
    },
    readers=(
        PromptEncoder("tokenizer", encoders.FLUX_TEXT),
        PromptEncoder("tokenizer_2", encoders.FLUX_T5, _T5_TOKENS),
    ),
    denoiser=transformers.FLUX_DENOISER,
    decoder=autoencoders.VAE_DECODER,
    more=(transformers.FLUX_CONTROLNET, autoencoders.VAE_ENCODER),
    steering=steering.FLUX,
    other_parts={"tokenizer": CLIPTokenizer, "tokenizer_2": T5Tokenizer},
    traits=_traits,
    misfit=channels_misfit(_PATCH**2),
    conditions=lambda context: with_negative(context, _embed),
    lora_names=_LORA_NAMES,
    needs_range=True,
)
FLUX_FILL = replace(
    FLUX,
    name="flux-fill",
    classes=("FluxFillPipeline",),
    pipelines={"inpaint": diffusers.FluxFillPipeline},
    more=(autoencoders.VAE_ENCODER,),
    steering=None,
    traits=_fill_traits,
    misfit=_fill_misfit,
)
FLUX_KONTEXT = replace(
    FLUX,
    name="flux-kontext",
    classes=("FluxKontextPipeline",),
    pipelines={
        "text": diffusers.FluxKontextPipeline,
        "edit": diffusers.FluxKontextPipeline,
        "inpaint": diffusers.FluxKontextInpaintPipeline,
    },
    more=(autoencoders.VAE_ENCODER,),
    steering=None,
    traits=_kontext_traits,
    # Or else its pipelines would draw a megapixel, whatever size was asked for.
    pass_arguments=lambda task, shape: {
        "max_area": shape.width * shape.height,
        "_auto_resize": task == "edit",
    },
    read_references=reference_sizes.for_kontext,
)


def stack_sizes(transformer: Section) -> dict[str, Any]:
    """FLUX.2 has these too."""
    return {
        "num_layers": transformer.count("transformer_blocks"),
        "num_single_layers": transformer.count("single_transformer_blocks"),
        "num_attention_heads": transformer.rows("x_embedder") // 128,
        "joint_attention_dim": transformer.columns("context_embedder"),
        "guidance_embeds": transformer.has(r"\w+\.guidance_embedder\."),
    }


def _config(transformer: Section) -> Config:
    pooled = transformer.columns("time_text_embed.text_embedder.linear_1")
    config = stack_sizes(transformer) | {"pooled_projection_dim": pooled}
    if transformer.columns("x_embedder") == _FILL_CHANNELS:
        config |= {"in_channels": _FILL_CHANNELS, "out_channels": transformer.rows("proj_out")}
    return config


def _controlnet_config(net: Section) -> Config:
    config = dict(_config(net))
    if net.has(r"controlnet_mode_embedder\."):
        config["num_mode"] = net.rows("controlnet_mode_embedder")
    if net.has(r"input_hint_block\."):
        channels = net.rows("input_hint_block.conv_out")
        config |= {"conditioning_embedding_channels": channels, "patch_size": _PATCH}
    return config


# XLabs counts the activations among the layers that read the picture.
_XLABS_NAMES = {
    r"^pos_embed_input\.": "controlnet_x_embedder.",
    r"^input_hint_block\.0\.": "input_hint_block.conv_in.",
    r"^input_hint_block\.14\.": "input_hint_block.conv_out.",
    **{rf"^input_hint_block\.{2 * at + 2}\.": f"input_hint_block.blocks.{at}." for at in range(6)},
}
_EMBEDS_POOLED = r"vector_in\.|time_text_embed\.text_embedder"
CONTROLNET = ControlNetArchitecture(
    "FLUX.1 ControlNet",
    diffusers.FluxControlNetModel,
    marked_by(r"controlnet_blocks\.0\.", _EMBEDS_POOLED, r"x_embedder\.weight|img_in\."),
    _controlnet_config,
    lambda net: renamed_by(_LORA_NAMES, net).respelled(_XLABS_NAMES),
)


SCHEDULER = flow_scheduler(shift=3.0, use_dynamic_shifting=True)
DEV = PublishedModel(
    "FLUX.1",
    Architecture(
        "FLUX.1 transformer",
        diffusers.FluxTransformer2DModel,
        marked_by(r"single_(transformer_)?blocks\.", _EMBEDS_POOLED),
        _config,
        partial(renamed_by, _LORA_NAMES),  # diffusers' converter knows only one width
    ),
    (
        Flavor("dev", FLUX, SCHEDULER, "dev|krea"),
        Flavor("kontext", FLUX_KONTEXT, SCHEDULER, "kontext", refines=("dev",)),
    ),
    {
        "text_encoder": NeededEncoder(
            (clips.CLIP_L,), tokenizers.CLIP, "clip_l", lambda it: it["pooled_projection_dim"]
        ),
        "text_encoder_2": NeededEncoder(
            (text_encoders.T5,), tokenizers.T5, "t5xxl_fp16", lambda it: it["joint_attention_dim"]
        ),
    },
    vaes.FLUX_LATENTS,
    applies=lambda config: config["guidance_embeds"] and "in_channels" not in config,
)
FILL = replace(
    DEV,
    name="FLUX.1 Fill",
    flavors=(Flavor("fill", FLUX_FILL, SCHEDULER),),
    applies=lambda config: config["guidance_embeds"] and "in_channels" in config,
)
SCHNELL = replace(
    DEV,
    flavors=(Flavor("schnell", FLUX, flow_scheduler(shift=1.0)),),
    applies=lambda config: not config["guidance_embeds"],
)
