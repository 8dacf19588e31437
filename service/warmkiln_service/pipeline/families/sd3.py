"""Stable Diffusion 3 and 3.5."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import CLIPTokenizer, T5Tokenizer

from warmkiln_service.models.add_ons.lora.aliases import ADDED_QKV, QKV, Renamed, inside
from warmkiln_service.models.formats.sections import Section
from warmkiln_service.pipeline.architectures import clips, text_encoders, tokenizers, vaes
from warmkiln_service.pipeline.architectures.base import (
    Architecture,
    Config,
    from_makers_names,
    marked_by,
)
from warmkiln_service.pipeline.components import autoencoders, encoders, transformers
from warmkiln_service.pipeline.families.base import (
    Defaults,
    Family,
    PassContext,
    Traits,
    channels_misfit,
    with_negative,
)
from warmkiln_service.pipeline.families.published import (
    Flavor,
    NeededEncoder,
    PublishedModel,
    flow_scheduler,
)
from warmkiln_service.pipeline.prompts.reader import Encoded, PromptEncoder

_SD3_T5_TOKENS = 256
_MEDIUM_GUIDANCE, _LARGE_GUIDANCE = 5.0, 4.5  # its makers', where diffusers has 7


def _sd3_traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    config = parts["transformer"].config
    scale = autoencoders.pixels_per_latent(parts["vae"].config)
    side = config.sample_size * scale
    patch = config.patch_size * scale
    is_turbo = options.get("distilled")
    guidance = _LARGE_GUIDANCE if _is_large(config) else _MEDIUM_GUIDANCE
    return Traits(
        Defaults(side, side, 0.0, 4) if is_turbo else Defaults(side, side, guidance, 28),
        patch,
        ("text", "image", "inpaint"),
        "distilled" if is_turbo else "negative",
        prompt_tokens=parts["tokenizer"].model_max_length + _SD3_T5_TOKENS,
        longest_side=(config.pos_embed_max_size or 0) * patch,
    )


def _sd3_conditions(context: PassContext) -> Mapping[str, Any]:
    width = context.config("transformer").joint_attention_dim

    def embed(encoded: Encoded) -> dict[str, Tensor]:
        clips = encoded["text_encoder"], encoded["text_encoder_2"]
        short = torch.cat([each["output"] for each in clips], -1)
        t5 = encoded.get("text_encoder_3") or {"output": short.new_zeros(1, _SD3_T5_TOKENS, width)}
        tokens = torch.cat([F.pad(short, (0, width - short.shape[-1])), t5["output"]], 1)
        pooled = torch.cat([each["pooled"] for each in clips], -1)
        return {"prompt_embeds": tokens, "pooled_prompt_embeds": pooled}

    return with_negative(context, embed)


def _image_attention(path: str) -> Renamed:
    layers = {"qkv": QKV, "proj": "to_out.0", "ln_q": "norm_q", "ln_k": "norm_k"}
    return Renamed(f"joint_blocks.*.x_block.{path}", f"{_BLOCK}.{path}", layers)


_BLOCK, _CONTEXT = "transformer_blocks.*", "joint_blocks.*.context_block"
_MODULATION = "adaLN_modulation.1"
_EMBEDDER_LAYERS = {"mlp.0": "linear_1", "mlp.2": "linear_2"}
_LORA_NAMES = (
    Renamed("x_embedder", "pos_embed", {"proj": "proj"}),
    Renamed("t_embedder", "time_text_embed.timestep_embedder", _EMBEDDER_LAYERS),
    Renamed("y_embedder", "time_text_embed.text_embedder", _EMBEDDER_LAYERS),
    Renamed("final_layer", "", {"linear": "proj_out"}),
    Renamed("final_layer", "", {_MODULATION: "norm_out.linear"}, is_swapped=True),
    _image_attention("attn"),
    _image_attention("attn2"),
    Renamed(
        "joint_blocks.*.x_block",
        _BLOCK,
        {"mlp.fc1": "ff.net.0.proj", "mlp.fc2": "ff.net.2", _MODULATION: "norm1.linear"},
    ),
    Renamed(
        _CONTEXT,
        _BLOCK,
        {
            "attn.qkv": inside("attn", ADDED_QKV),
            "attn.proj": "attn.to_add_out",
            "attn.ln_q": "attn.norm_added_q",
            "attn.ln_k": "attn.norm_added_k",
            "mlp.fc1": "ff_context.net.0.proj",
            "mlp.fc2": "ff_context.net.2",
            _MODULATION: "norm1_context.linear",
        },
    ),
    # The last block only shifts and scales the prompt, as the final layer does the image.
    Renamed(
        _CONTEXT,
        _BLOCK,
        {_MODULATION: "norm1_context.linear"},
        is_swapped=True,
        where="context_pre_only",
    ),
)

SD3 = Family(
    name="stable-diffusion-3",
    classes=("StableDiffusion3Pipeline",),
    pipelines={
        "text": diffusers.StableDiffusion3Pipeline,
        "image": diffusers.StableDiffusion3Img2ImgPipeline,
        "inpaint": diffusers.StableDiffusion3InpaintPipeline,
    },
    readers=(
        PromptEncoder("tokenizer", encoders.SD3_TEXT, layer=1),
        PromptEncoder("tokenizer_2", encoders.SDXL_TEXT_2, layer=1),
        PromptEncoder("tokenizer_3", encoders.SD3_T5, _SD3_T5_TOKENS),
    ),
    denoiser=transformers.SD3_DENOISER,
    decoder=autoencoders.VAE_DECODER,
    more=(autoencoders.VAE_ENCODER,),
    other_parts={
        "tokenizer": CLIPTokenizer,
        "tokenizer_2": CLIPTokenizer,
        "tokenizer_3": T5Tokenizer,
    },
    optional=(("text_encoder_3", "tokenizer_3"),),
    traits=_sd3_traits,
    misfit=channels_misfit(1),
    conditions=_sd3_conditions,
    lora_names=_LORA_NAMES,
    needs_range=True,
)


def _config(transformer: Section) -> Config:
    blocks = transformer.count("transformer_blocks")
    width = transformer.rows("context_embedder")
    dual = [at for at in range(blocks) if transformer.has(rf"transformer_blocks\.{at}\.attn2\.")]
    return {
        "num_layers": blocks,
        "num_attention_heads": width // 64,
        "caption_projection_dim": width,
        "joint_attention_dim": transformer.columns("context_embedder"),
        "pooled_projection_dim": transformer.columns("time_text_embed.text_embedder.linear_1"),
        "pos_embed_max_size": math.isqrt(transformer.shape("pos_embed.pos_embed")[-2]),
        "dual_attention_layers": dual,
        "qk_norm": "rms_norm" if transformer.has(r".*\.norm_q\.") else None,
    }


def _is_large(config: Config) -> bool:
    return bool(config["qk_norm"] and not config["dual_attention_layers"])


_SCHEDULER = flow_scheduler(shift=3.0)

LARGE = PublishedModel(
    "SD3.5 Large",
    Architecture(
        "SD3 transformer",
        diffusers.SD3Transformer2DModel,
        marked_by(r"joint_blocks\.|pos_embed\.pos_embed", r"context_embedder\."),
        _config,
        from_makers_names(diffusers.SD3Transformer2DModel, r"joint_blocks\."),
    ),
    (
        Flavor("base", SD3, _SCHEDULER, r"^(sd|stable diffusion) (3 5|35) large$|base"),
        Flavor("turbo", SD3, _SCHEDULER, "turbo", refines=("base",), distilled=True),
    ),
    {
        "text_encoder": NeededEncoder((clips.CLIP_L,), tokenizers.CLIP, "clip_l"),
        "text_encoder_2": NeededEncoder((clips.CLIP_G,), tokenizers.OPEN_CLIP, "clip_g"),
        "text_encoder_3": NeededEncoder(
            (text_encoders.T5,),
            tokenizers.T5,
            "t5xxl_fp16",
            lambda it: it["joint_attention_dim"],
            is_optional=True,  # it was trained to draw without it too
        ),
    },
    vaes.SD3_LATENTS,
    applies=_is_large,
)
MEDIUM = replace(
    LARGE, name="SD3 Medium", applies=lambda config: not _is_large(config), usual_flavor="base"
)
