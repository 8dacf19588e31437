"""Kandinsky 2.2 and Stable Cascade: a prior reads the prompt, and a decoder draws its result."""

from collections.abc import Mapping
from typing import Any

import diffusers
from torch import Tensor
from transformers import CLIPImageProcessorPil, CLIPTokenizer

from warmkiln_service.pipeline.components import autoencoders, encoders, priors, unets
from warmkiln_service.pipeline.families.base import (
    Defaults,
    Family,
    PassContext,
    Traits,
    with_negative,
)
from warmkiln_service.pipeline.prompts.reader import Encoded, PromptEncoder

_CASCADE_SIZE_MULTIPLE = 128  # at other sizes, its two stages round to another one


def _kandinsky_traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    scale = autoencoders.pixels_per_latent(parts["movq"].config)
    side = (parts["unet"].config.sample_size or 64) * scale
    return Traits(
        Defaults(side, side, 4.0, 50, prior_steps=25),
        scale * scale,  # diffusers rounds any other size up to this
        ("text", "image"),
        prompt_tokens=parts["prior_tokenizer"].model_max_length,
    )


def _kandinsky_conditions(context: PassContext) -> Mapping[str, Any]:
    given = context.prior_arguments()
    result = context.run_prior(
        prompt=given["prompt"],
        negative_prompt=given["negative_prompt"] or None,
        num_images_per_prompt=len(given["generator"]),
        # It draws for the negative prompt too, in a second half of the rows.
        generator=given["generator"] * (2 if given["negative_prompt"] else 1),
    )
    return dict(result)


def _cascade_traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    defaults = Defaults(1024, 1024, 4.0, 10, prior_steps=20)
    sees = "prior_image_encoder" in parts
    return Traits(defaults, _CASCADE_SIZE_MULTIPLE, ("text", "image") if sees else ("text",))


def _cascade_embed(encoded: Encoded) -> dict[str, Tensor]:
    text = encoded["text_encoder"]
    return {"prompt_embeds": text["output"], "prompt_embeds_pooled": text["pooled"].unsqueeze(1)}


def _cascade_conditions(context: PassContext) -> Mapping[str, Any]:
    given = context.prior_arguments()
    embeds = with_negative(context, _cascade_embed)
    names = "width", "height", "guidance_scale", "images", "generator"
    result = context.run_prior(**embeds, **{name: given[name] for name in names})
    return {**embeds, "image_embeddings": result.image_embeddings, "guidance_scale": 0.0}


KANDINSKY = Family(
    name="kandinsky-2.2",
    classes=("KandinskyV22Pipeline", "KandinskyV22CombinedPipeline"),
    pipelines={
        "text": diffusers.KandinskyV22Pipeline,
        "image": diffusers.KandinskyV22Img2ImgPipeline,
    },
    prior=diffusers.KandinskyV22PriorPipeline,
    readers=(PromptEncoder("prior_tokenizer", encoders.KANDINSKY_TEXT),),
    denoiser=unets.KANDINSKY_DENOISER,
    decoder=autoencoders.MOVQ_DECODER,
    more=(priors.KANDINSKY_PRIOR, encoders.IMAGE_ENCODER, autoencoders.MOVQ_ENCODER),
    other_parts={"prior_tokenizer": CLIPTokenizer},
    traits=_kandinsky_traits,
    conditions=_kandinsky_conditions,
    signed_pipelines=(diffusers.KandinskyV22Pipeline,),
    takes_loras=False,
)
STABLE_CASCADE = Family(
    name="stable-cascade",
    classes=("StableCascadeDecoderPipeline", "StableCascadeCombinedPipeline"),
    # An image is a prompt to the prior, so the decoder is the same.
    pipelines=dict.fromkeys(("text", "image"), diffusers.StableCascadeDecoderPipeline),
    prior=diffusers.StableCascadePriorPipeline,
    readers=(PromptEncoder("prior_tokenizer", encoders.CASCADE_TEXT, layer=0, masked=True),),
    denoiser=priors.CASCADE_DENOISER,
    decoder=autoencoders.VQGAN_DECODER,
    more=(priors.CASCADE_PRIOR, encoders.IMAGE_ENCODER),
    other_parts={
        "prior_tokenizer": CLIPTokenizer,
        "prior_feature_extractor": CLIPImageProcessorPil,
    },
    optional=(("prior_image_encoder", "prior_feature_extractor"),),
    traits=_cascade_traits,
    conditions=_cascade_conditions,
    needs_range=True,
    takes_loras=False,
)
