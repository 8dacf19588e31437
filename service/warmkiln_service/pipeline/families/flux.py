"""FLUX.1 dev and schnell, and Kontext, which edits."""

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
from warmkiln_service.pipeline.architectures.base import Architecture, Config, marked_by
from warmkiln_service.pipeline.components import autoencoders, encoders, transformers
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
    more=(autoencoders.VAE_ENCODER,),
    other_parts={"tokenizer": CLIPTokenizer, "tokenizer_2": T5Tokenizer},
    traits=_traits,
    misfit=channels_misfit(_PATCH**2),
    conditions=lambda context: with_negative(context, _embed),
    lora_names=_LORA_NAMES,
    needs_range=True,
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
    return stack_sizes(transformer) | {"pooled_projection_dim": pooled}


SCHEDULER = flow_scheduler(shift=3.0, use_dynamic_shifting=True)
DEV = PublishedModel(
    "FLUX.1",
    Architecture(
        "FLUX.1 transformer",
        diffusers.FluxTransformer2DModel,
        marked_by(r"single_(transformer_)?blocks\.", r"vector_in\.|time_text_embed\.text_embedder"),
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
    applies=lambda config: config["guidance_embeds"],
)
SCHNELL = replace(
    DEV,
    flavors=(Flavor("schnell", FLUX, flow_scheduler(shift=1.0)),),
    applies=lambda config: not config["guidance_embeds"],
)
