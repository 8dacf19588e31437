"""Stable Diffusion pipelines that are ONNX already, as Optimum or diffusers exported them.

Each module is an empty one of the real class, for its config, with `graphs` that do the work.
"""

from dataclasses import replace
from typing import Any

import torch

from warmkiln.errors import FailedPreconditionError
from warmkiln_service.backends.base import Tensors
from warmkiln_service.pipeline.components import autoencoders, encoders, unets
from warmkiln_service.pipeline.families.base import Family
from warmkiln_service.pipeline.families.stable_diffusion import (
    STABLE_DIFFUSION,
    STABLE_DIFFUSION_XL,
)
from warmkiln_service.pipeline.prompts.reader import PromptEncoder

_NO_VARIANCE = -30.0  # the lowest logarithm of one that diffusers takes


def _first(outputs: Tensors) -> Tensors:
    return {"output": next(iter(outputs.values()))}


def _one_layer(encoder: Any, inputs: Tensors) -> Tensors:
    outputs = encoder.graphs[""](inputs)
    wanted = f"hidden_states.{int(inputs['layer'])}"
    if wanted not in outputs:
        raise FailedPreconditionError(
            f"the text encoder's graph has no output {wanted}: export it with its hidden states"
        )
    pooled = {"pooled": outputs["text_embeds"]} if "text_embeds" in outputs else {}
    return {"output": outputs[wanted], **pooled}


def _decode(vae: Any, inputs: Tensors) -> Tensors:
    return _first(vae.graphs["_decoder"]({"latent_sample": inputs["sample"]}))


def _encode(vae: Any, inputs: Tensors) -> Tensors:
    if "_encoder" not in vae.graphs:
        raise FailedPreconditionError("this ONNX model has no vae_encoder, so it takes no image")
    latents = _first(vae.graphs["_encoder"](inputs))["output"]
    if latents.shape[1] == vae.config.latent_channels:  # an older graph draws the sample itself
        latents = torch.cat([latents, torch.full_like(latents, _NO_VARIANCE)], 1)
    return {"output": latents}


def _whole(module: Any, inputs: Tensors) -> Tensors:
    return _first(module.graphs[""](inputs))


def _from_graphs(family: Family, readers: tuple[PromptEncoder, ...]) -> Family:
    return replace(
        family,
        name=f"{family.name}-onnx",
        readers=tuple(replace(each, takes_vectors=False) for each in readers),
        denoiser=replace(unets.UNET_DENOISER, run=_whole),
        decoder=replace(autoencoders.VAE_DECODER, run=_decode),
        more=(replace(autoencoders.VAE_ENCODER, run=_encode),),
        controlled={},
        takes_loras=False,
        takes_image_prompts=False,
        runtime="onnxruntime",
    )


ONNX_SD = _from_graphs(
    STABLE_DIFFUSION, (PromptEncoder("tokenizer", replace(encoders.CLIP_TEXT, run=_whole)),)
)
ONNX_SDXL = _from_graphs(
    STABLE_DIFFUSION_XL,
    tuple(
        replace(each, component=replace(each.component, run=_one_layer))
        for each in STABLE_DIFFUSION_XL.readers
    ),
)
