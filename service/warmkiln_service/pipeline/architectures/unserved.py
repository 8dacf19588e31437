"""Published modules that have no row in a family's table, so that a refusal can name them."""

from collections.abc import Callable
from typing import NamedTuple

from warmkiln_service.models.formats.sections import Section
from warmkiln_service.pipeline.architectures.base import marked_by

_OTHER_MODEL = "use a model of one of the families that are served"
_WITH_CONFIG = "set the model's `config` to its diffusers folder or hub id"
_AS_A_FOLDER = "give its diffusers folder or hub id as the source"
_NO_CONTROL = "use a ControlNet for SD, SDXL, FLUX.1, Qwen-Image or Z-Image that diffusers has"
_NO_FAMILY = "no family that is served from single files reads it"


class Unserved(NamedTuple):
    name: str
    matches: Callable[[Section], bool]
    fix: str


def _takes(channels: int, mark: str, *layers: str) -> Callable[[Section], bool]:
    """For a model that is another one with a wider first layer."""

    def matches(section: Section) -> bool:
        names = layers or ("img_in", "x_embedder", "input_blocks.0.0", "conv_in")
        first = (section.tensors.get(f"{name}.weight") for name in names)
        is_so_wide = any(each and each.stored.shape[1:2] == (channels,) for each in first)
        return is_so_wide and section.has(mark)

    return matches


def _is_a_wider_wan(section: Section) -> bool:
    first, last = (
        section.tensors.get(f"{each}.weight") for each in ("patch_embedding", "head.head")
    )
    if not (first and last):
        return False
    sizes = *first.stored.shape[1:2], *last.stored.shape[:1]
    return sizes not in ((16, 64), (36, 64), (48, 192))


_FLUX = r"vector_in\.|time_text_embed\.text_embedder\."
_UNET = r"(output|up)_blocks\.0\."
# These are tried before the families' rows, as some have all the tensors that mark one of those.
UNSERVED = (
    Unserved("DiffSynth's patch for Qwen-Image", marked_by(r".*\.y_rms\."), _NO_CONTROL),
    Unserved("a Fun ControlNet for Qwen-Image", marked_by(r"control_blocks\."), _NO_CONTROL),
    Unserved("a ControlNet for SD3", marked_by(r"pos_embed_input\.proj\."), _NO_CONTROL),
    Unserved(
        "an inpainting ControlNet for FLUX",
        _takes(68, _FLUX, "controlnet_x_embedder"),
        "inpaint with FLUX.1 Fill",
    ),
    Unserved("FLUX.1 Canny or Depth", _takes(128, _FLUX), _OTHER_MODEL),
    Unserved("Chroma Radiance", marked_by(r"nerf_blocks\."), _OTHER_MODEL),
    Unserved("Chroma", marked_by(r"distilled_guidance_layer\."), _WITH_CONFIG),
    Unserved("Ovis-Image", marked_by(r"double_blocks\.0\.img_mlp\.gate_proj\."), _AS_A_FOLDER),
    Unserved("Mage-Flow", _takes(128, r"txt_norm\."), _AS_A_FOLDER),
    Unserved("Qwen-Image Layered", marked_by(r".*\.addition_t_embedding\."), _OTHER_MODEL),
    Unserved("InstructPix2Pix or CosXL Edit", _takes(8, _UNET), _OTHER_MODEL),
    Unserved("Stable Diffusion's upscaler", _takes(7, _UNET), _OTHER_MODEL),
    Unserved("Stable Diffusion 2 Depth", _takes(5, _UNET), _OTHER_MODEL),
    Unserved("Stable Cascade", marked_by(r"clf\.1\.weight"), _WITH_CONFIG),
    Unserved(
        "Lumina 2",
        lambda it: it.has(r"cap_embedder\.1\.") and not it.has("cap_pad_token"),
        _WITH_CONFIG,
    ),
    Unserved("HiDream", marked_by(r"caption_projection\.0\.linear\."), _WITH_CONFIG),
    Unserved("AuraFlow", marked_by(r"double_layers\.0\.attn\.w1q\."), _WITH_CONFIG),
    Unserved("ERNIE-Image", marked_by(r"layers\.0\.mlp\.linear_fc2\."), _WITH_CONFIG),
    Unserved("Ideogram 4", marked_by(r"embed_image_indicator\."), _AS_A_FOLDER),
    Unserved("PixArt", marked_by(r"t_block\.1\."), _AS_A_FOLDER),
    Unserved("Anima", marked_by(r"(net\.)?llm_adapter\."), _AS_A_FOLDER),
    Unserved("Wan VACE", marked_by(r"vace_blocks\."), _OTHER_MODEL),
    Unserved("Wan Animate or S2V", marked_by(r"face_adapter\.|audio_injector\."), _OTHER_MODEL),
    Unserved("a Wan that takes a control video", _is_a_wider_wan, _OTHER_MODEL),
    Unserved("LTX, a video model", marked_by(r"patchify_proj\."), _AS_A_FOLDER),
    Unserved("MiniMax-H3, a video model", marked_by(r"video_patch_proj\."), _AS_A_FOLDER),
    Unserved(
        "HunyuanVideo or HunyuanImage",
        marked_by(r"txt_in\.individual_token_refiner\."),
        _OTHER_MODEL,
    ),
    Unserved(
        "Gemma, a text encoder",
        marked_by(r".*\.0\.(pre_feedforward_layernorm|post_ffw_norm)\."),
        _NO_FAMILY,
    ),
    Unserved("Qwen3.5, a text encoder", marked_by(r".*\.0\.linear_attn\."), _NO_FAMILY),
    Unserved("the vision tower of a GGUF", marked_by(r"v\.blk\.0\."), _NO_FAMILY),
)
