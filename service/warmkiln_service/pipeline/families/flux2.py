"""FLUX.2 dev and klein. Both edit from reference images."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import diffusers
from diffusers.pipelines.flux2.pipeline_flux2 import format_input

from warmkiln_service.models.add_ons.lora.aliases import Renamed
from warmkiln_service.pipeline.architectures import text_encoders, tokenizers, vaes
from warmkiln_service.pipeline.architectures.base import (
    Architecture,
    Config,
    from_makers_names,
    marked_by,
)
from warmkiln_service.pipeline.components import autoencoders
from warmkiln_service.pipeline.components.transformers import block_denoiser
from warmkiln_service.pipeline.families import flux, reference_sizes
from warmkiln_service.pipeline.families.base import (
    Defaults,
    Family,
    PassContext,
    Traits,
    channels_misfit,
)
from warmkiln_service.pipeline.families.published import Flavor, NeededEncoder, PublishedModel
from warmkiln_service.pipeline.prompts.chat import ChatPrompt, chat_tokens, tokens_in

_LATENT_SIDE, _PATCH, _TOKENS = 128, 2, 512
_MOST_REFERENCES = 10


def _dev_traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    scale = autoencoders.pixels_per_latent(parts["vae"].config)
    return Traits(
        Defaults(_LATENT_SIDE * scale, _LATENT_SIDE * scale, 4.0, 50),
        _PATCH * scale,
        ("text", "edit"),
        "embedded",
        references=_MOST_REFERENCES,
        enlarges_references=False,
    )


def _klein_traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    traits = replace(_dev_traits(parts, options), tasks=("text", "edit", "inpaint"))
    if options.get("distilled", options.get("is_distilled")):
        defaults = replace(traits.defaults, guidance_scale=1.0, steps=4)
        guidance: Any = "unused" if options.get("is_distilled") else "distilled"
        return replace(traits, defaults=defaults, guidance=guidance)
    return replace(traits, guidance="negative")


def _klein_conditions(context: PassContext) -> dict[str, Any]:
    """Its pipelines take a negative prompt only as embeddings."""
    prompt, negative = context.texts()
    embeds = context.encode_prompt(negative)[0] if negative else None
    return {"prompt": prompt, "negative_prompt_embeds": embeds}


def _dev_room(pipeline: Any) -> int:
    (empty,) = format_input([""], pipeline.system_message)
    text = pipeline.tokenizer.apply_chat_template(empty, tokenize=False)
    return _TOKENS - tokens_in(pipeline.tokenizer, text)


def _last_state(pipeline: Any) -> int:
    taken = inspect.signature(type(pipeline).encode_prompt).parameters
    return int(max(taken["text_encoder_out_layers"].default))


_MODULATIONS = "double_stream_modulation_img", "double_stream_modulation_txt"
_LORA_NAMES = (
    *flux.OUTER_NAMES,
    Renamed("time_in", "time_guidance_embed.timestep_embedder", flux.EMBEDDER_LAYERS),
    Renamed("guidance_in", "time_guidance_embed.guidance_embedder", flux.EMBEDDER_LAYERS),
    *(
        Renamed(each, each, {"lin": "linear"})
        for each in (*_MODULATIONS, "single_stream_modulation")
    ),
    Renamed(
        "double_blocks.*",
        "transformer_blocks.*",
        {
            **flux.DOUBLE_ATTENTION,
            "img_mlp.0": "ff.linear_in",
            "img_mlp.2": "ff.linear_out",
            "txt_mlp.0": "ff_context.linear_in",
            "txt_mlp.2": "ff_context.linear_out",
        },
    ),
    Renamed(
        "single_blocks.*",
        "single_transformer_blocks.*",
        {**flux.SINGLE_NORMS, "linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"},
    ),
)

FLUX2 = Family(
    name="flux2",
    classes=("Flux2Pipeline",),
    pipelines=dict.fromkeys(("text", "edit"), diffusers.Flux2Pipeline),
    denoiser=block_denoiser(diffusers.Flux2Transformer2DModel),
    decoder=replace(autoencoders.VAE_DECODER, kind=diffusers.AutoencoderKLFlux2),
    more=(replace(autoencoders.VAE_ENCODER, kind=diffusers.AutoencoderKLFlux2),),
    chat=ChatPrompt(_dev_room, _TOKENS, last_state=_last_state),
    traits=_dev_traits,
    misfit=channels_misfit(_PATCH**2),
    conditions=lambda context: {"prompt": context.texts()[0]},
    read_references=reference_sizes.for_flux2,
    lora_names=_LORA_NAMES,
    needs_range=True,
)
FLUX2_KLEIN = replace(
    FLUX2,
    name="flux2-klein",
    classes=("Flux2KleinPipeline", "Flux2KleinInpaintPipeline"),
    pipelines={
        "text": diffusers.Flux2KleinPipeline,
        "edit": diffusers.Flux2KleinPipeline,
        "inpaint": diffusers.Flux2KleinInpaintPipeline,
    },
    chat=ChatPrompt(
        lambda it: _TOKENS - chat_tokens(it.tokenizer, enable_thinking=False),
        _TOKENS,
        last_state=_last_state,
    ),
    traits=_klein_traits,
    conditions=_klein_conditions,
    adjust=reference_sizes.for_klein_inpainting,
    checkpoint_options=("is_distilled",),
)


def _encoder_width(config: Config) -> int:
    """It reads three layers of its encoder, side by side."""
    return int(config["joint_attention_dim"]) // 3


DEV = PublishedModel(
    "FLUX.2",
    Architecture(
        "FLUX.2 transformer",
        diffusers.Flux2Transformer2DModel,
        marked_by(r"double_stream_modulation_img\."),
        flux.stack_sizes,
        from_makers_names(diffusers.Flux2Transformer2DModel, r"double_blocks\."),
    ),
    (Flavor("dev", FLUX2, flux.SCHEDULER),),
    {
        "text_encoder": NeededEncoder(
            (text_encoders.MISTRAL,),
            tokenizers.MISTRAL,
            "mistral_3_small_flux2_bf16",
            _encoder_width,
            layers=30,
        )
    },
    vaes.FLUX2_LATENTS,
    applies=lambda config: config["guidance_embeds"],
)
KLEIN = replace(
    DEV,
    name="FLUX.2 klein",
    flavors=(
        Flavor(
            "distilled",
            FLUX2_KLEIN,
            flux.SCHEDULER,
            r"^(flux 2 )?klein( [49] b)?$|(?<!un )(?<!de )(?<!non )distilled",
            distilled=True,
            options={"is_distilled": True},
        ),
        Flavor("base", FLUX2_KLEIN, flux.SCHEDULER, "base", options={"is_distilled": False}),
    ),
    encoders={
        "text_encoder": NeededEncoder(
            (text_encoders.QWEN3,),
            tokenizers.QWEN3,
            "qwen_3_4b, or qwen_3_8b for the 9B",
            _encoder_width,
            layers=28,
        )
    },
    applies=lambda config: not config["guidance_embeds"],
)
