"""Qwen-Image, its two generations of Edit, and Qwen-Image 2.1."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import diffusers

from warmkiln_service.models.add_ons.lora.aliases import Renamed
from warmkiln_service.models.formats.sections import Section
from warmkiln_service.pipeline.architectures import text_encoders, tokenizers, vaes
from warmkiln_service.pipeline.architectures.base import (
    Architecture,
    Config,
    ControlNetArchitecture,
    from_makers_names,
    marked_by,
)
from warmkiln_service.pipeline.components import autoencoders, transformers
from warmkiln_service.pipeline.components.transformers import block_denoiser
from warmkiln_service.pipeline.controls import transformers as steering
from warmkiln_service.pipeline.families import reference_sizes
from warmkiln_service.pipeline.families.base import (
    TRUE_CFG,
    Defaults,
    Family,
    Task,
    Traits,
    as_texts,
    channels_misfit,
    shifts_by_size,
)
from warmkiln_service.pipeline.families.published import (
    Flavor,
    NeededEncoder,
    PublishedModel,
    flow_scheduler,
)
from warmkiln_service.pipeline.prompts.chat import ChatPrompt, tokens_in

_SIDE, _PATCH, _TOKENS = 1024, 2, 512
_LIGHTNING_STEPS, _LIGHTNING_SHIFT = 8, 3.0
_MLP = "transformer_blocks.*.img_mlp"


def _traits(
    usual: Defaults,
    tasks: tuple[Task, ...],
    references: int,
    parts: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Traits:
    is_distilled = options.get("distilled")
    sigmas = options.get("sample_sigmas")
    if is_distilled:
        usual = replace(usual, guidance_scale=1.0, steps=_LIGHTNING_STEPS)
    has_base_schedule = not sigmas and shifts_by_size(parts["scheduler"])
    if is_distilled and has_base_schedule:
        usual = replace(usual, flow_shift=_LIGHTNING_SHIFT)
    return Traits(
        replace(usual, steps=len(sigmas)) if sigmas else usual,
        _PATCH * autoencoders.pixels_per_latent(parts["vae"].config),
        tasks,
        "distilled" if is_distilled else "negative",
        guidance_argument=TRUE_CFG,
        references=references,
        lightning={"flow_shift": _LIGHTNING_SHIFT} if has_base_schedule else {},
        fixed_steps=bool(sigmas),
    )


def _room(pipeline: Any) -> int:
    """It drops the template's start before it cuts."""
    around = tokens_in(pipeline.tokenizer, pipeline.prompt_template_encode.format(""))
    return _TOKENS - around + int(pipeline.prompt_template_encode_start_idx)


_VAE_ENCODER = replace(autoencoders.VAE_ENCODER, kind=diffusers.AutoencoderKLQwenImage)
QWEN_IMAGE = Family(
    name="qwen-image",
    classes=("QwenImagePipeline", "QwenImageImg2ImgPipeline", "QwenImageInpaintPipeline"),
    pipelines={
        "text": diffusers.QwenImagePipeline,
        "image": diffusers.QwenImageImg2ImgPipeline,
        "inpaint": diffusers.QwenImageInpaintPipeline,
    },
    denoiser=transformers.QWEN_IMAGE_DENOISER,
    decoder=replace(autoencoders.VAE_DECODER, kind=diffusers.AutoencoderKLQwenImage),
    more=(transformers.QWEN_IMAGE_CONTROLNET, _VAE_ENCODER),
    steering=steering.QWEN_IMAGE,
    chat=ChatPrompt(_room),
    traits=partial(_traits, Defaults(_SIDE, _SIDE, 4.0, 50), ("text", "image", "inpaint"), 0),
    misfit=channels_misfit(_PATCH**2),
    # With no negative prompt its pipelines leave guidance off. The model cards send a space.
    conditions=partial(as_texts, no_negative=" "),
    needs_range=True,
    overflows_fp16=True,
)
QWEN_IMAGE_EDIT = replace(
    QWEN_IMAGE,
    name="qwen-image-edit",
    classes=("QwenImageEditPipeline", "QwenImageEditInpaintPipeline"),
    pipelines={
        "edit": diffusers.QwenImageEditPipeline,
        "inpaint": diffusers.QwenImageEditInpaintPipeline,
    },
    more=(_VAE_ENCODER,),
    steering=None,
    chat=ChatPrompt(None),
    traits=partial(_traits, Defaults(_SIDE, _SIDE, 4.0, 50), ("edit", "inpaint"), 1),
    read_references=reference_sizes.for_qwen_edit,
)
QWEN_IMAGE_EDIT_PLUS = replace(
    QWEN_IMAGE_EDIT,
    name="qwen-image-edit-plus",
    classes=("QwenImageEditPlusPipeline",),
    pipelines={"edit": diffusers.QwenImageEditPlusPipeline},
    traits=partial(_traits, Defaults(_SIDE, _SIDE, 4.0, 40), ("edit",), 10),
)
QWEN_IMAGE_21 = replace(
    QWEN_IMAGE_EDIT,
    name="qwen-image-2.1",
    classes=("QwenImage21Pipeline",),
    pipelines=dict.fromkeys(("text", "edit"), diffusers.QwenImage21Pipeline),
    denoiser=block_denoiser(diffusers.QwenImage21Transformer2DModel),
    decoder=replace(autoencoders.VAE_DECODER, kind=diffusers.AutoencoderKLQwenImage21),
    more=(replace(autoencoders.VAE_ENCODER, kind=diffusers.AutoencoderKLQwenImage21),),
    traits=partial(_traits, Defaults(_SIDE, _SIDE, 1.0, 40), ("text", "edit"), 10),
    read_references=reference_sizes.for_qwen_21,
    misfit=channels_misfit(1),
    overflows_fp16=False,
    checkpoint_options=("sample_sigmas",),
    lora_names=(Renamed(_MLP, _MLP, {"gate_up": ("gate_layer", "proj")}),),
)


def _config(text_width: str, text_layer: str, transformer: Section) -> Config:
    return {
        "num_layers": transformer.count("transformer_blocks"),
        "num_attention_heads": transformer.rows("img_in") // 128,
        text_width: transformer.columns(text_layer),
    }


def _controlnet_config(net: Section) -> Config:
    extra = net.columns("controlnet_x_embedder") - net.columns("img_in")
    return {**_config("joint_attention_dim", "txt_in", net), "extra_condition_channels": extra}


CONTROLNET = ControlNetArchitecture(
    "Qwen-Image ControlNet",
    diffusers.QwenImageControlNetModel,
    marked_by(r"controlnet_x_embedder\.", r"transformer_blocks\.0\.img_mod\."),
    _controlnet_config,
)
_SCHEDULER = flow_scheduler(
    use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02
)
_ZERO_TIME, _ZERO_TIME_MARKER = {"zero_cond_t": True}, "__index_timestep_zero__"
_TURBO_SIGMAS = [1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568]

PUBLISHED = PublishedModel(
    "Qwen-Image",
    Architecture(
        "Qwen-Image transformer",
        diffusers.QwenImageTransformer2DModel,
        marked_by(r"txt_norm\.weight", r"transformer_blocks\.0\.img_mod\."),
        partial(_config, "joint_attention_dim", "txt_in"),
        markers={_ZERO_TIME_MARKER: _ZERO_TIME},
    ),
    (
        Flavor("base", QWEN_IMAGE, _SCHEDULER, r"^qwen image( lightning\b.*)?$|2512"),
        Flavor("edit", QWEN_IMAGE_EDIT, _SCHEDULER, r"^qwen image edit$"),
        Flavor("edit-2509", QWEN_IMAGE_EDIT_PLUS, _SCHEDULER, "2509", refines=("edit",)),
        Flavor(
            "edit-2511",
            QWEN_IMAGE_EDIT_PLUS,
            _SCHEDULER,
            "2511",
            marker=_ZERO_TIME_MARKER,
            refines=("edit",),
            denoiser=_ZERO_TIME,
        ),
    ),
    {
        "text_encoder": NeededEncoder(
            (text_encoders.QWEN25_VL, text_encoders.QWEN25_VL_TEXT),
            tokenizers.QWEN25_VL,
            "qwen_2.5_vl_7b_fp8_scaled",
            lambda config: config["joint_attention_dim"],
        )
    },
    vaes.QWEN_IMAGE_LATENTS,
    distilled_words="lightning|rapid",
)
PUBLISHED_21 = PublishedModel(
    "Qwen-Image 2.1",
    Architecture(
        "Qwen-Image 2.1 transformer",
        diffusers.QwenImage21Transformer2DModel,
        marked_by(r"txt_in\.text_norm\.", r"modulation\.1\."),
        partial(_config, "context_in_dim", "txt_in.in_layer"),
        from_makers_names(diffusers.QwenImage21Transformer2DModel, r".*\.gate_up\."),
    ),
    (
        Flavor("base", QWEN_IMAGE_21, _SCHEDULER, r"^qwen image (2 1|21)$|base"),
        Flavor(
            "turbo",
            QWEN_IMAGE_21,
            flow_scheduler(max_shift=0.9, max_image_seq_len=8192),
            "turbo",
            distilled=True,
            options={"sample_sigmas": _TURBO_SIGMAS},
        ),
    ),
    {
        "text_encoder": NeededEncoder(
            (text_encoders.QWEN3_VL,),
            tokenizers.QWEN3_VL,
            "qwen3vl_8b_int8_convrot",
            lambda config: config["context_in_dim"],
        )
    },
    vaes.QWEN_IMAGE_21_LATENTS,
)
