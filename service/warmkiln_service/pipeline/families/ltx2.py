"""LTX-2 and its later versions, which make a video and its sound together."""

from collections.abc import Mapping
from typing import Any

import diffusers
from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition
from diffusers.pipelines.ltx2.utils import DEFAULT_NEGATIVE_PROMPT, DISTILLED_SIGMA_VALUES

from warmkiln_service.models.add_ons.lora.aliases import Renamed
from warmkiln_service.pipeline.components.transformers import generic_denoiser
from warmkiln_service.pipeline.families.base import (
    VIDEO_TASKS,
    Defaults,
    Family,
    Traits,
    shifts_by_size,
)
from warmkiln_service.pipeline.families.generic_video import CHECKER_PARTS, TOKEN_TENSORS
from warmkiln_service.pipeline.videos.base import Filming, Shot, VideoTraits
from warmkiln_service.pipeline.videos.lengths import Lengths
from warmkiln_service.pipeline.videos.ltx2_vae import CHUNK_FRAMES, LTX2_DECODER

_WIDTH, _HEIGHT, _FRAMES, _FPS = 768, 512, 121, 24.0
_SIZE_MULTIPLE = 32  # its pipelines insist, whatever the VAE
_PERTURBED_BLOCK = 28  # the one whose attention a further call of each step leaves out
_MODULATION_TENSORS = 10  # after a given frame, each token has its own time
_VAE_TENSORS = 14  # of a chunk at the last level, with all that the other levels hold
_UNPERTURBED = {"stg_scale": 0.0, "audio_stg_scale": 0.0}
_UNGUIDED = {
    **_UNPERTURBED,
    **dict.fromkeys(("audio_guidance_scale", "modality_scale", "audio_modality_scale"), 1.0),
    **dict.fromkeys(("guidance_rescale", "audio_guidance_rescale"), 0.0),
}


def _traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    vae = parts["vae"]
    config = parts["transformer"].config
    is_distilled = bool(options.get("distilled"))
    usual: dict[str, Any] = {"guidance_scale": 3.0, "steps": 30, "guidance_rescale": 0.7}
    if is_distilled:  # its sigmas are meant as they stand
        shift = 1.0 if shifts_by_size(parts["scheduler"]) else None
        usual = {"guidance_scale": 1.0, "steps": len(DISTILLED_SIGMA_VALUES), "flow_shift": shift}
    step = vae.temporal_compression_ratio
    width = config.num_attention_heads * config.attention_head_dim
    last_channels = vae.decoder.conv_out.in_channels
    return Traits(
        Defaults(
            *(_WIDTH, _HEIGHT),
            negative_prompt=DEFAULT_NEGATIVE_PROMPT,
            frames=_FRAMES,
            fps=_FPS,
            **usual,
        ),
        max(_SIZE_MULTIPLE, vae.spatial_compression_ratio),
        tuple(VIDEO_TASKS.values()),
        "distilled" if is_distilled else "negative",
        prompt_tokens=1,
        fixed_steps=is_distilled,
        video=VideoTraits(
            lengths=Lengths(1 + max(step, 8), step),  # a shorter one may have no sound at all
            latent_side=vae.spatial_compression_ratio,
            token_side=vae.spatial_compression_ratio,
            values_a_token=2 * width * (TOKEN_TENSORS + _MODULATION_TENSORS),
            values_a_frame_pixel=(
                last_channels * 2 * CHUNK_FRAMES * _VAE_TENSORS // vae.config.patch_size**2
            ),
            has_sound=True,
        ),
    )


def _arguments(shot: Shot) -> dict[str, Any]:
    config = shot.parts["transformer"].config
    given = ((0, shot.first), (-1, shot.last))
    arguments = {
        "num_frames": shot.shape.frames,
        "frame_rate": shot.fps,
        "guidance_rescale": shot.guidance_rescale,
        "sigmas": DISTILLED_SIGMA_VALUES if shot.has_fixed_steps else None,
        "image": shot.first,
        "conditions": [LTX2VideoCondition(frame, at) for at, frame in given if frame],
    }
    if not shot.shape.guided:
        return arguments | _UNGUIDED
    # Where no block can be perturbed, that call would only repeat another.
    can_perturb = config.perturbed_attn and config.num_layers > _PERTURBED_BLOCK
    return arguments if can_perturb else arguments | _UNPERTURBED


def _misfit(parts: Mapping[str, Any]) -> str:
    vae = parts["vae"].config
    transformer = parts["transformer"].config
    noises = vae.decoder_inject_noise
    if vae.timestep_conditioning or (noises if isinstance(noises, bool) else any(noises)):
        return "its VAE has timestep_conditioning or decoder_inject_noise, which LTX-2's has not"
    if {vae.patch_size_t, transformer.patch_size, transformer.patch_size_t} != {1}:
        return "its patch_size or patch_size_t is not LTX-2's"
    if transformer.in_channels != vae.latent_channels:
        return (
            f"its transformer takes {transformer.in_channels} channels, and its VAE has "
            f"{vae.latent_channels}"
        )
    return ""


_KIND = diffusers.LTX2VideoTransformer3DModel
_DENOISER = generic_denoiser("transformer", _KIND, tuple(_KIND._repeated_blocks))
_TIME_EMBEDDERS = {
    "adaln_single": "time_embed",
    "audio_adaln_single": "audio_time_embed",
    "prompt_adaln_single": "prompt_adaln",
    "audio_prompt_adaln_single": "audio_prompt_adaln",
    "av_ca_video_scale_shift_adaln_single": "av_cross_attn_video_scale_shift",
    "av_ca_audio_scale_shift_adaln_single": "av_cross_attn_audio_scale_shift",
    "av_ca_a2v_gate_adaln_single": "av_cross_attn_video_a2v_gate",
    "av_ca_v2a_gate_adaln_single": "av_cross_attn_audio_v2a_gate",
}
_IN_AN_EMBEDDER = "linear", "emb.timestep_embedder.linear_1", "emb.timestep_embedder.linear_2"

LTX2 = Family(
    name="ltx2",
    classes=("LTX2Pipeline", "LTX2ImageToVideoPipeline", "LTX2ConditionPipeline"),
    pipelines={
        "video": diffusers.LTX2Pipeline,
        "video_from_first": diffusers.LTX2ImageToVideoPipeline,
        "video_from_last": diffusers.LTX2ConditionPipeline,
        "video_from_both": diffusers.LTX2ConditionPipeline,
    },
    denoiser=_DENOISER,
    decoder=_DENOISER,
    traits=_traits,
    conditions=lambda context: {},
    other_parts={
        "vae": diffusers.AutoencoderKLLTX2Video,
        "audio_vae": diffusers.AutoencoderKLLTX2Audio,
        **CHECKER_PARTS,
    },
    indexed_parts=("text_encoder", "tokenizer", "connectors", "vocoder"),
    optional=(tuple(CHECKER_PARTS),),
    lora_names=(
        Renamed("", "", {"patchify_proj": "proj_in", "audio_patchify_proj": "audio_proj_in"}),
        *(
            Renamed(theirs, ours, {each: each for each in _IN_AN_EMBEDDER})
            for theirs, ours in _TIME_EMBEDDERS.items()
        ),
    ),
    rescales_guidance=True,
    needs_range=True,
    misfit=_misfit,
    filming=Filming(_arguments, LTX2_DECODER),
)
