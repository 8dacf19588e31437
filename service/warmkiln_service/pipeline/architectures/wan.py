"""Wan's transformers, the VAE of its 5B, and the CLIP that looks at a first frame."""

import math
from typing import Any

import diffusers
import transformers

from warmkiln_service.models.formats.sections import Section
from warmkiln_service.pipeline.architectures.base import (
    Architecture,
    Config,
    from_makers_names,
    marked_by,
)

_HEAD_WIDTH, _PATCH_VALUES, _CLIP_HEADS = 128, 4, 16
_EMBEDDER = "condition_embedder.image_embedder"
# The scale of each channel of the 5B's latents, which is in its makers' code and in no file.
# fmt: off
_MEANS = (
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542,
    0.2813, 0.0891, 0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109,
    0.2665, -0.2108, -0.2158, 0.2502, -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899,
    -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723, -0.2839, -0.2083, -0.0520, 0.3748,
    0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
)
_DEVIATIONS = (
    0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344,
    0.5894, 1.0901, 0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804,
    0.5833, 1.4146, 0.8986, 0.5659, 0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999,
    0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944, 0.5726, 1.2042, 0.5458, 1.6887,
    0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
)
# fmt: on
SCALING_22 = {"latents_mean": list(_MEANS), "latents_std": list(_DEVIATIONS)}
_from_makers = from_makers_names(diffusers.WanTransformer3DModel, r"head\.modulation")


def _transformer_config(transformer: Section) -> Config:
    width = transformer.rows("patch_embedding")
    config: dict[str, Any] = {
        "num_layers": transformer.count("blocks"),
        "num_attention_heads": width // _HEAD_WIDTH,
        "ffn_dim": transformer.rows("blocks.0.ffn.net.0.proj"),
        "in_channels": transformer.columns("patch_embedding"),
        "out_channels": transformer.rows("proj_out") // _PATCH_VALUES,
        "text_dim": transformer.columns("condition_embedder.text_embedder.linear_1"),
    }
    if transformer.has(_EMBEDDER):
        config |= {"image_dim": transformer.rows(f"{_EMBEDDER}.norm1"), "added_kv_proj_dim": width}
    if transformer.has(rf"{_EMBEDDER}\.pos_embed"):
        config["pos_embed_seq_len"] = transformer.shape(f"{_EMBEDDER}.pos_embed")[-2]
    return config


def vae_22_config(vae: Section) -> Config:
    return {
        "base_dim": vae.rows("encoder.conv_in"),
        "decoder_base_dim": vae.columns("decoder.conv_out"),
        "z_dim": vae.columns("decoder.conv_in"),
        **dict.fromkeys(("in_channels", "out_channels"), 3 * _PATCH_VALUES),
        "is_residual": True,
        "patch_size": 2,
        "scale_factor_spatial": 16,
        **SCALING_22,
    }


def _clip_config(clip: Section) -> Config:
    patch = clip.shape("embeddings.patch_embedding.weight")[-1]
    return {
        "hidden_size": clip.rows("embeddings.patch_embedding"),
        "intermediate_size": clip.rows("encoder.layers.0.mlp.fc1"),
        "num_hidden_layers": clip.count("encoder.layers"),
        "num_attention_heads": _CLIP_HEADS,
        "patch_size": patch,
        "image_size": patch * math.isqrt(clip.rows("embeddings.position_embedding")),
        "hidden_act": "gelu",
    }


TRANSFORMER = Architecture(
    "Wan transformer",
    diffusers.WanTransformer3DModel,
    marked_by(r"head\.modulation|condition_embedder\.time_proj\.", r"patch_embedding\."),
    _transformer_config,
    lambda it: _from_makers(it).respelled({r"^img_emb\.emb_pos": f"{_EMBEDDER}.pos_embed"}),
    inert=r"blocks\.\d+\.attn2\.norm_added_q\.",  # an older diffusers saved it
)
CLIP_VISION = Architecture(
    "CLIP image encoder",
    transformers.CLIPVisionModel,
    marked_by(r"(vision_model\.)?embeddings\.class_embedding"),
    _clip_config,
    lambda clip: clip.respelled({r"^vision_model\.": ""}),
    inert=r"visual_projection\.",
)
