"""Krea 2, and its Turbo."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import diffusers
import torch.nn.functional as F
from torch import Tensor

from warmkiln_service.backends.base import Tensors
from warmkiln_service.models.add_ons.lora.aliases import Renamed
from warmkiln_service.models.formats.sections import Section
from warmkiln_service.pipeline.architectures import text_encoders, tokenizers, vaes
from warmkiln_service.pipeline.architectures.base import (
    Architecture,
    Config,
    from_makers_names,
    marked_by,
)
from warmkiln_service.pipeline.components import autoencoders
from warmkiln_service.pipeline.components.transformers import block_denoiser
from warmkiln_service.pipeline.families.base import (
    Defaults,
    Family,
    Traits,
    as_texts,
    shifts_by_size,
)
from warmkiln_service.pipeline.families.published import (
    Flavor,
    NeededEncoder,
    PublishedModel,
    flow_scheduler,
)
from warmkiln_service.pipeline.prompts.chat import ChatPrompt, tokens_in

_SIDE, _TOKENS, _HEAD_WIDTH = 1024, 512, 128
_TURBO_SHIFT = math.exp(1.15)


def _traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    is_turbo = options.get("distilled", options.get("is_distilled"))
    usual = Defaults(_SIDE, _SIDE, 0.0, 8) if is_turbo else Defaults(_SIDE, _SIDE, 4.5, 28)
    # Its pipeline fixes the shift only if the index says that it is distilled.
    if is_turbo and not options.get("is_distilled") and shifts_by_size(parts["scheduler"]):
        usual = replace(usual, flow_shift=_TURBO_SHIFT)
    return Traits(
        usual,
        options.get("patch_size", 2) * autoencoders.pixels_per_latent(parts["vae"].config),
        ("text",),
        "distilled" if is_turbo else "negative",
        guided_above=0,
        cfg_offset=1,
    )


def _room(pipeline: Any) -> int:
    """It drops the template's start, and adds its end after it cuts."""
    start = tokens_in(pipeline.tokenizer, pipeline.prompt_template_encode_prefix)
    dropped: int = pipeline.prompt_template_encode_start_idx
    return _TOKENS + dropped - start - int(pipeline.prompt_template_encode_num_suffix_tokens)


def _without_padding(encoded: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
    """No token attends to it, so this is exact. With no mask, attention takes a faster kernel."""
    embeddings, is_text = encoded
    return embeddings[:, is_text[0]], None


def _inputs(*, position_ids: Tensor, **given: Any) -> Tensors:
    """Its pipeline has one list of positions for both prompts. A prompt's are all zeros."""
    text, image = (given[name].shape[1] for name in ("encoder_hidden_states", "hidden_states"))
    return _PLAIN.gather(position_ids=F.pad(position_ids[-image:], (0, 0, text, 0)), **given)


_PLAIN = block_denoiser(diffusers.Krea2Transformer2DModel)
_IN_BLOCKS = {
    **{f"attn.w{each}": f"attn.to_{each}" for each in "qkv"},
    **{f"mlp.{each}": f"ff.{each}" for each in ("gate", "up", "down")},
    "attn.wo": "attn.to_out.0",
    "attn.gate": "attn.to_gate",
    "attn.qknorm.qnorm": "attn.norm_q",
    "attn.qknorm.knorm": "attn.norm_k",
    "prenorm": "norm1",
    "postnorm": "norm2",
}
_OUTSIDE_BLOCKS = {
    "first": "img_in",
    "last.linear": "final_layer.linear",
    "last.norm": "final_layer.norm",
    "tmlp.0": "time_embed.linear_1",
    "tmlp.2": "time_embed.linear_2",
    "tproj.1": "time_mod_proj",
    "txtmlp.0": "txt_in.norm",
    "txtmlp.0.scale": "txt_in.norm",
    "txtmlp.1": "txt_in.linear_1",
    "txtmlp.3": "txt_in.linear_2",
    "txtfusion.projector": "text_fusion.projector",
}

KREA2 = Family(
    name="krea2",
    classes=("Krea2Pipeline",),
    pipelines={"text": diffusers.Krea2Pipeline},
    denoiser=replace(_PLAIN, gather=_inputs),
    decoder=replace(autoencoders.VAE_DECODER, kind=diffusers.AutoencoderKLQwenImage),
    chat=ChatPrompt(
        _room, finish=_without_padding, last_state=lambda it: max(it.text_encoder_select_layers)
    ),
    traits=_traits,
    conditions=as_texts,
    checkpoint_options=("text_encoder_select_layers", "is_distilled", "patch_size"),
    lora_names=(
        Renamed("", "", _OUTSIDE_BLOCKS),
        Renamed("blocks.*", "transformer_blocks.*", _IN_BLOCKS),
        Renamed("txtfusion.layerwise_blocks.*", "text_fusion.layerwise_blocks.*", _IN_BLOCKS),
        Renamed("txtfusion.refiner_blocks.*", "text_fusion.refiner_blocks.*", _IN_BLOCKS),
    ),
    needs_range=True,
)


def _config(transformer: Section) -> Config:
    block = "transformer_blocks.0"
    text = "text_fusion.layerwise_blocks.0"
    return {
        "num_layers": transformer.count("transformer_blocks"),
        "num_attention_heads": transformer.rows(f"{block}.attn.to_q") // _HEAD_WIDTH,
        "num_key_value_heads": transformer.rows(f"{block}.attn.to_k") // _HEAD_WIDTH,
        "intermediate_size": transformer.rows(f"{block}.ff.up"),
        "text_hidden_dim": transformer.columns(f"{text}.attn.to_q"),
        "text_num_attention_heads": transformer.rows(f"{text}.attn.to_q") // _HEAD_WIDTH,
        "text_num_key_value_heads": transformer.rows(f"{text}.attn.to_k") // _HEAD_WIDTH,
        "text_intermediate_size": transformer.rows(f"{text}.ff.up"),
        "num_layerwise_text_blocks": transformer.count("text_fusion.layerwise_blocks"),
        "num_refiner_text_blocks": transformer.count("text_fusion.refiner_blocks"),
    }


_SCHEDULER = flow_scheduler(use_dynamic_shifting=True, max_image_seq_len=6400)
_OPTIONS = {"text_encoder_select_layers": list(range(2, 36, 3)), "patch_size": 2}

PUBLISHED = PublishedModel(
    "Krea 2",
    Architecture(
        "Krea 2 transformer",
        diffusers.Krea2Transformer2DModel,
        marked_by(r"(txtfusion|text_fusion)\.projector\."),
        _config,
        from_makers_names(diffusers.Krea2Transformer2DModel, r"txtfusion\."),
        inert=r"last\.(up|down)\.weight",  # its makers never read them
    ),
    (
        Flavor(
            "turbo",
            KREA2,
            _SCHEDULER,
            "turbo",
            distilled=True,
            options=_OPTIONS | {"is_distilled": True},
        ),
        Flavor("raw", KREA2, _SCHEDULER, "raw|base", options=_OPTIONS | {"is_distilled": False}),
    ),
    {
        "text_encoder": NeededEncoder(
            (text_encoders.QWEN3_VL, text_encoders.QWEN3_VL_TEXT),
            tokenizers.QWEN3_VL,
            "qwen3vl_4b_fp8_scaled",
            lambda config: config["text_hidden_dim"],
            layers=36,
        )
    },
    vaes.QWEN_IMAGE_LATENTS,
)
