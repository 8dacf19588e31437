"""The published VAEs, and the latent spaces that they make."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import diffusers

from warmkiln_service.models.formats.sections import Section
from warmkiln_service.pipeline.architectures import wan
from warmkiln_service.pipeline.architectures.base import (
    Architecture,
    Config,
    by_diffusers,
    from_makers_names,
    marked_by,
)

_KL_SPELLINGS = {
    r"^(en|de)coder\.((post_)?quant_conv\.)": r"\2",  # as FLUX.2's makers nest them
    # An old diffusers' names.
    r"(attentions\.0)\.(q(?=uery)|k(?=ey)|v(?=alue))[a-z]+\.": r"\1.to_\2.",
    r"(attentions\.0)\.proj_attn\.": r"\1.to_out.0.",
}
_QWEN_21_SPELLINGS = {
    r"^conv1\.": "quant_conv.",
    r"^conv2\.": "post_quant_conv.",
    r"coder\.conv1\.": "coder.conv_in.",
    r"\.head\.0\.": ".norm_out.",
    r"\.head\.2\.": ".conv_out.",
    r"\.middle\.0\.": ".mid_block.resnets.0.",
    r"\.middle\.1\.": ".mid_block.attentions.0.",
    r"\.middle\.2\.": ".mid_block.resnets.1.",
    r"(down|up)samples\.(\d)\.\w+\.\d\.(resample|time_conv)\.": r"\1_blocks.\2.\1sampler.\3.",
    r"(down|up)samples\.(\d)\.\w+\.(\d)\.": r"\1_blocks.\2.resnets.\3.",
    r"\.residual\.0\.": ".norm1.",
    r"\.residual\.2\.": ".conv1.",
    r"\.residual\.3\.": ".norm2.",
    r"\.residual\.6\.": ".conv2.",
    r"\.shortcut\.": ".conv_shortcut.",
}
_KL_MARK = r"decoder\.(mid\.attn_1\.norm|mid_block\.attentions\.0\.group_norm)\.weight"
_WAN_MARK = r"decoder\.(middle\.1|mid_block\.attentions\.0)\.to_qkv\.weight"
_NESTED_BLOCKS = r"encoder\.(downsamples\.0\.downsamples|down_blocks\.0\.resnets)\."


def _renamed_kl(section: Section) -> Section:
    section = section.respelled(_KL_SPELLINGS)
    if not (levels := range(section.count("decoder.up"))):
        return section
    config = {"down_block_types": levels, "up_block_types": levels}
    return by_diffusers(diffusers.AutoencoderKL, section, config)


def _kl_config(vae: Section) -> dict[str, Any]:
    levels = vae.count("encoder.down_blocks")
    return {
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "up_block_types": ["UpDecoderBlock2D"] * levels,
        "block_out_channels": [
            vae.rows(f"encoder.down_blocks.{at}.resnets.0.conv1") for at in range(levels)
        ],
        "layers_per_block": vae.count("encoder.down_blocks.0.resnets"),
        "latent_channels": vae.columns("decoder.conv_in"),
        "use_quant_conv": vae.has(r"quant_conv\."),
        "use_post_quant_conv": vae.has(r"post_quant_conv\."),
    }


def _flux2_config(vae: Section) -> Config:
    config = _kl_config(vae)
    levels = reversed(range(vae.count("decoder.up_blocks")))
    widths = [vae.rows(f"decoder.up_blocks.{at}.resnets.0.conv1") for at in levels]
    is_small = widths != config["block_out_channels"]
    return config | ({"decoder_block_out_channels": widths} if is_small else {})


def _takes_transparency(vae: Section) -> bool:
    first = (vae.tensors.get(f"encoder.{name}.weight") for name in ("conv1", "conv_in"))
    return any(each and each.stored.shape[1:2] == (4,) for each in first)


KL = Architecture(
    "VAE of the Stable Diffusion kind",
    diffusers.AutoencoderKL,
    marked_by(_KL_MARK),
    _kl_config,
    _renamed_kl,
)
FLUX2 = Architecture(
    "FLUX.2 VAE",
    diffusers.AutoencoderKLFlux2,
    marked_by(_KL_MARK, r"bn\.running_mean"),
    _flux2_config,
    _renamed_kl,
)
QWEN_IMAGE = Architecture(
    "VAE of the Wan 2.1 kind",
    diffusers.AutoencoderKLQwenImage,
    lambda vae: vae.has(_WAN_MARK) and not vae.has(_NESTED_BLOCKS),
    lambda vae: {"base_dim": vae.rows("encoder.conv_in"), "z_dim": vae.columns("decoder.conv_in")},
    from_makers_names(diffusers.AutoencoderKLWan, r"decoder\.middle\."),
)
QWEN_IMAGE_21 = Architecture(
    "Qwen-Image 2.1 VAE",
    diffusers.AutoencoderKLQwenImage21,
    lambda vae: vae.has(_WAN_MARK) and vae.has(_NESTED_BLOCKS) and _takes_transparency(vae),
    lambda vae: {
        "base_dim": vae.rows("encoder.conv_in"),
        "decoder_base_dim": vae.columns("decoder.conv_out"),
        "z_dim": vae.columns("decoder.conv_in"),
    },
    lambda vae: vae.respelled(_QWEN_21_SPELLINGS),
)
WAN_22 = Architecture(
    "Wan 2.2 VAE",
    diffusers.AutoencoderKLWan,
    marked_by(_WAN_MARK, _NESTED_BLOCKS),
    wan.vae_22_config,
    # With a `config`, this row stands for its class, which Wan 2.1's VAE has too.
    lambda vae: (QWEN_IMAGE_21 if vae.has(_NESTED_BLOCKS) else QWEN_IMAGE).rename(vae),
)
VAES = FLUX2, KL, QWEN_IMAGE, QWEN_IMAGE_21, WAN_22  # the first that matches is taken


@dataclass(frozen=True, eq=False)
class LatentSpace:
    """VAEs of equal shapes may make different ones, which only their names or metadata tell."""

    name: str
    architecture: Architecture
    channels: int
    usual_file: str
    words: str = ""  # that a plain name of its VAE has, as a regular expression
    scaling: Mapping[str, Any] = field(default_factory=dict)  # where the class has another


SD_LATENTS = LatentSpace(
    "Stable Diffusion 1.x and 2.x",
    KL,
    4,
    "vae-ft-mse-840000-ema-pruned",
    r"ft (mse|ema)|kl f 8|sd (v )?(1|15|2|21)|stable diffusion v [12]",
    {"scaling_factor": 0.18215},
)
SDXL_LATENTS = LatentSpace(
    "SDXL", KL, 4, "sdxl_vae", "sdxl|xl", {"scaling_factor": 0.13025, "sample_size": 1024}
)
SD3_LATENTS = LatentSpace(
    "SD3",
    KL,
    16,
    "sd3_vae",
    r"sd (3|35)|stable diffusion (v )?3",
    {"scaling_factor": 1.5305, "shift_factor": 0.0609, "sample_size": 1024},
)
FLUX_LATENTS = LatentSpace(
    "FLUX.1",
    KL,
    16,
    "ae",
    r"^ae$|(ultra)?flux|z ?image",
    {"scaling_factor": 0.3611, "shift_factor": 0.1159, "sample_size": 1024},
)
FLUX2_LATENTS = LatentSpace("FLUX.2", FLUX2, 32, "flux2-vae")
QWEN_IMAGE_LATENTS = LatentSpace("Qwen-Image", QWEN_IMAGE, 16, "qwen_image_vae", "qwen|krea")
QWEN_IMAGE_21_LATENTS = LatentSpace("Qwen-Image 2.1", QWEN_IMAGE_21, 64, "qwen_image_2.1_vae_bf16")
WAN_21_LATENTS = LatentSpace("Wan 2.1", QWEN_IMAGE, 16, "wan_2.1_vae", "wan")
WAN_22_LATENTS = LatentSpace("Wan 2.2's 5B", WAN_22, 48, "wan2.2_vae")
LATENT_SPACES = (
    SD_LATENTS,
    SDXL_LATENTS,
    SD3_LATENTS,
    FLUX_LATENTS,
    FLUX2_LATENTS,
    QWEN_IMAGE_LATENTS,
    WAN_21_LATENTS,
    WAN_22_LATENTS,
    QWEN_IMAGE_21_LATENTS,
)
