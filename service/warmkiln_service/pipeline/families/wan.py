"""Wan 2.1, and Wan 2.2 with its two experts or as the 5B."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import diffusers
import transformers

from warmkiln_service.models.add_ons.lora.aliases import Renamed
from warmkiln_service.models.architecture import architecture_of
from warmkiln_service.pipeline.architectures import text_encoders, tokenizers, vaes, wan
from warmkiln_service.pipeline.architectures.base import Config
from warmkiln_service.pipeline.components.transformers import generic_denoiser
from warmkiln_service.pipeline.families.base import (
    SECOND_EXPERT,
    Defaults,
    Family,
    Task,
    Traits,
)
from warmkiln_service.pipeline.families.generic_video import CHECKER_PARTS, TOKEN_TENSORS
from warmkiln_service.pipeline.families.published import Flavor, NeededEncoder, PublishedModel
from warmkiln_service.pipeline.videos.base import Filming, Shot, VideoTraits
from warmkiln_service.pipeline.videos.lengths import Lengths
from warmkiln_service.pipeline.videos.wan_vae import WAN_DECODER

_SIZE_MULTIPLE = 16  # its pipelines insist, whatever the VAE
_MODULATION_TENSORS = 24  # in the 5B each token has its own time, partly in fp32
_VAE_TENSORS = 20  # of a chunk at the last level, with each convolution's last inputs
_CONDITION_VALUES = 3 * 4  # after a first frame, its pipeline encodes a whole blank video
_LIGHTNING_STEPS, _LIGHTNING_SHIFT = 4, 5.0
# As its makers' scripts have them.
_TEXT_21 = Defaults(832, 480, 5.0, 50, frames=81, fps=16.0)
_IMAGE_21 = replace(_TEXT_21, steps=40)
_TEXT_22 = Defaults(1280, 720, 4.0, 40, frames=81, fps=16.0, guidance_scale_2=3.0)
_IMAGE_22 = replace(_TEXT_22, guidance_scale=3.5, guidance_scale_2=None)
_SMALL_22 = Defaults(1280, 704, 5.0, 50, frames=121, fps=24.0)


def _kind(parts: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[Defaults, list[Task]]:
    config = parts["transformer"].config
    has_experts = SECOND_EXPERT in parts
    if options.get("expand_timesteps"):
        return _SMALL_22, ["video", "video_from_first"]
    if config.in_channels == parts["vae"].config.z_dim:
        return _TEXT_22 if has_experts else _TEXT_21, ["video"]
    if config.pos_embed_seq_len:  # CLIP's tokens of both frames have their places
        return replace(_TEXT_21, width=1280, height=720), ["video_from_both"]
    if config.image_dim:
        return _IMAGE_21, ["video_from_first"]
    return _IMAGE_22, ["video_from_first", "video_from_both"]


def _traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    usual, tasks = _kind(parts, options)
    if is_distilled := options.get("distilled"):
        usual = replace(
            usual,
            guidance_scale=1.0,
            guidance_scale_2=None,
            steps=_LIGHTNING_STEPS,
            flow_shift=_LIGHTNING_SHIFT,
        )
    config = parts["transformer"].config
    vae = parts["vae"].config
    step = vae.scale_factor_temporal
    token_side = vae.scale_factor_spatial * config.patch_size[-1]
    has_own_times = bool(options.get("expand_timesteps"))
    tensors = TOKEN_TENSORS + _MODULATION_TENSORS * has_own_times
    last_channels = (vae.decoder_base_dim or vae.base_dim) * vae.dim_mult[0]
    return Traits(
        usual,
        max(_SIZE_MULTIPLE, token_side),
        tuple(tasks),
        "distilled" if is_distilled else "negative",
        prompt_tokens=1,
        lightning={"flow_shift": _LIGHTNING_SHIFT},
        video=VideoTraits(
            lengths=Lengths(1, step, 1 + step * (config.rope_max_seq_len - 1)),
            latent_side=vae.scale_factor_spatial,
            token_side=token_side,
            values_a_token=config.num_attention_heads * config.attention_head_dim * tensors,
            values_a_frame_pixel=last_channels * step * _VAE_TENSORS // (vae.patch_size or 1) ** 2,
            values_a_video_pixel=0 if "video" in tasks else _CONDITION_VALUES,
        ),
    )


def _arguments(shot: Shot) -> dict[str, Any]:
    return {
        "num_frames": shot.shape.frames,
        "guidance_scale_2": shot.guidance_scale_2,
        "image": shot.first,
        "last_image": shot.last,
    }


def _misfit(parts: Mapping[str, Any]) -> str:
    config = parts["transformer"].config
    vae = parts["vae"].config
    # After a first frame it also takes that frame's latents, and a mask.
    if config.in_channels not in (vae.z_dim, 2 * vae.z_dim + vae.scale_factor_temporal):
        return f"its transformer takes {config.in_channels} channels, and its VAE has {vae.z_dim}"
    if config.image_dim and "image_encoder" not in parts:
        return "its transformer reads CLIP's view of the first frame, and it has no image_encoder"
    experts = (parts[each] for each in ("transformer", SECOND_EXPERT) if each in parts)
    if len({repr(sorted(architecture_of(each).items())) for each in experts}) > 1:
        return "its two experts have different architectures"
    return ""


_KIND = diffusers.WanTransformer3DModel
_FIRST, _SECOND = (
    generic_denoiser(part, _KIND, tuple(_KIND._repeated_blocks))
    for part in ("transformer", SECOND_EXPERT)
)
_IN_ATTENTION = {
    **{each: f"to_{each}" for each in "qkv"},
    **{each: each for each in ("norm_q", "norm_k")},
    "o": "to_out.0",
    "k_img": "add_k_proj",
    "v_img": "add_v_proj",
    "norm_k_img": "norm_added_k",
}
_IN_THE_EMBEDDER = {
    "time_embedding.0": "time_embedder.linear_1",
    "time_embedding.2": "time_embedder.linear_2",
    "time_projection.1": "time_proj",
    "text_embedding.0": "text_embedder.linear_1",
    "text_embedding.2": "text_embedder.linear_2",
    "img_emb.proj.0": "image_embedder.norm1",
    "img_emb.proj.1": "image_embedder.ff.net.0.proj",
    "img_emb.proj.3": "image_embedder.ff.net.2",
    "img_emb.proj.4": "image_embedder.norm2",
}
_IN_BLOCKS = {"ffn.0": "ffn.net.0.proj", "ffn.2": "ffn.net.2", "norm3": "norm2"}

WAN = Family(
    name="wan",
    classes=("WanPipeline", "WanImageToVideoPipeline"),
    pipelines={
        "video": diffusers.WanPipeline,
        "video_from_first": diffusers.WanImageToVideoPipeline,
        "video_from_both": diffusers.WanImageToVideoPipeline,
    },
    denoiser=_FIRST,
    decoder=_FIRST,
    traits=_traits,
    conditions=lambda context: {},
    other_parts={
        "vae": diffusers.AutoencoderKLWan,
        "text_encoder": transformers.UMT5EncoderModel,
        "tokenizer": transformers.T5Tokenizer,
        "image_encoder": transformers.CLIPVisionModel,
        "image_processor": transformers.CLIPImageProcessorPil,
        **CHECKER_PARTS,
    },
    optional=(("image_encoder", "image_processor"), tuple(CHECKER_PARTS)),
    checkpoint_options=("expand_timesteps",),
    lora_names=(
        Renamed("blocks.*.self_attn", "blocks.*.attn1", _IN_ATTENTION),
        Renamed("blocks.*.cross_attn", "blocks.*.attn2", _IN_ATTENTION),
        Renamed("blocks.*", "blocks.*", _IN_BLOCKS),
        Renamed("", "condition_embedder", _IN_THE_EMBEDDER),
        Renamed("", "", {"head.head": "proj_out"}),
    ),
    needs_range=True,
    misfit=_misfit,
    filming=Filming(_arguments, WAN_DECODER),
)
WAN_EXPERTS = replace(
    WAN,
    name="wan-experts",
    more=(_SECOND,),
    checkpoint_options=("expand_timesteps", "boundary_ratio"),
)


def _unipc(shift: float) -> Config:
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
    return {"_class_name": "UniPCMultistepScheduler", **flow}


def _with_experts(shift: float, boundary: float) -> Flavor:
    words = "wan (2 2|22)|(high|low) ?noise"
    return Flavor("2.2", WAN_EXPERTS, _unipc(shift), words, options={"boundary_ratio": boundary})


_SMALLEST_HEADS = 12  # the 1.3B's. Wan 2.2 has no model of that size.
_VERSION_21 = Flavor("2.1", WAN, _unipc(5.0), "wan (2 1|21)")
FROM_TEXT = PublishedModel(
    "Wan",
    wan.TRANSFORMER,
    (_VERSION_21, _with_experts(12.0, 0.875)),
    {
        "text_encoder": NeededEncoder(
            (text_encoders.UMT5,),
            tokenizers.UMT5,
            "umt5_xxl_fp8_e4m3fn_scaled",
            lambda config: config["text_dim"],
        )
    },
    vaes.WAN_21_LATENTS,
    lambda it: it["in_channels"] == 16 and it["num_attention_heads"] != _SMALLEST_HEADS,
    distilled_words="lightning|lightx 2 v|rapid",
)
SMALLEST = replace(FROM_TEXT, flavors=(_VERSION_21,), applies=lambda it: it["in_channels"] == 16)
FROM_BOTH_FRAMES = replace(
    FROM_TEXT,
    flavors=(replace(_VERSION_21, scheduler=_unipc(16.0)),),
    applies=lambda config: "pos_embed_seq_len" in config,
)
FROM_A_FRAME = replace(
    FROM_TEXT,
    flavors=(replace(_VERSION_21, scheduler=_unipc(3.0)),),  # its makers' for 480p
    applies=lambda config: "image_dim" in config,
)
FIVE_BILLION = replace(
    FROM_TEXT,
    flavors=(Flavor("5b", WAN, _unipc(5.0), options={"expand_timesteps": True}),),
    latents=vaes.WAN_22_LATENTS,
    applies=lambda config: config["in_channels"] == vaes.WAN_22_LATENTS.channels,
)
# The first that applies is taken.
FROM_A_FRAME_22 = replace(FROM_TEXT, flavors=(_with_experts(5.0, 0.9),), applies=lambda it: True)
