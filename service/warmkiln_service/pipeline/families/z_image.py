"""Z-Image, and its Turbo."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import diffusers
import torch
from torch import Tensor

from warmkiln_service.backends.base import Tensors
from warmkiln_service.models.add_ons.lora.aliases import QKV, Renamed
from warmkiln_service.models.formats.sections import Section
from warmkiln_service.pipeline.architectures import text_encoders, tokenizers, vaes
from warmkiln_service.pipeline.architectures.base import (
    Architecture,
    Config,
    ControlNetArchitecture,
    from_makers_names,
    marked_by,
)
from warmkiln_service.pipeline.components import SECTION, autoencoders, hints, z_image_control
from warmkiln_service.pipeline.components.transformers import block_denoiser, controlnet_for
from warmkiln_service.pipeline.components.z_image import ZImageTransformer2DModel
from warmkiln_service.pipeline.components.z_image_control import ZImageControlNetModel
from warmkiln_service.pipeline.controls import transformers as steering
from warmkiln_service.pipeline.families.base import (
    Defaults,
    Family,
    Traits,
    as_texts,
    channels_misfit,
)
from warmkiln_service.pipeline.families.published import (
    Flavor,
    NeededEncoder,
    PublishedModel,
    flow_scheduler,
)
from warmkiln_service.pipeline.prompts.chat import ChatPrompt, chat_tokens

_SIDE, _PATCH, _TOKENS = 1024, 2, 512
_LAYERS, _REFINERS, _LATENT_CHANNELS = 30, 2, 16  # as published
_TURBO_SHIFT, _BASE_SHIFT = 3.0, 6.0  # nothing else tells the two apart


def _traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    shift = parts["scheduler"].config.get("shift")
    is_turbo = options.get("distilled", shift == _TURBO_SHIFT)
    usual = Defaults(_SIDE, _SIDE, 0.0, 8) if is_turbo else Defaults(_SIDE, _SIDE, 5.0, 50)
    if is_turbo and shift == _BASE_SHIFT:
        usual = replace(usual, flow_shift=_TURBO_SHIFT)
    multiple = _PATCH * autoencoders.pixels_per_latent(parts["vae"].config)
    return Traits(
        usual,
        multiple,
        ("text", "image", "inpaint"),
        "distilled" if is_turbo else "negative",
        longest_side=min(parts["transformer"].config.axes_lens[1:]) * multiple,
        cfg_offset=1,
    )


def _inputs(x: list[Tensor], t: Tensor, cap_feats: list[Tensor], **options: object) -> Any:
    return {"x": x, "t": t, "cap_feats": cap_feats}


def _forward(transformer: Any, inputs: Tensors) -> Tensors:
    if SECTION in inputs:
        return z_image_control.run_section(transformer, inputs)
    arguments = hints.as_arguments(inputs)
    arguments |= {name: list(inputs[name]) for name in ("x", "cap_feats")}
    return {"output": torch.stack(transformer(**arguments, return_dict=False)[0])}


def _blank(config: Any, inputs: Tensors) -> Tensors:
    if SECTION in inputs:
        return z_image_control.blank_section(config, inputs)
    return {"output": torch.zeros_like(inputs["x"])}


# Together, two prompts would need a mask, and so other plans and a slower kind of attention.
_DENOISER = replace(
    block_denoiser(ZImageTransformer2DModel),
    gather=_inputs,
    run=_forward,
    blank=_blank,
    splits_guidance=True,
)
_CONTROLNET = controlnet_for(
    _DENOISER,
    ZImageControlNetModel,
    run=z_image_control.run_control,
    blank=z_image_control.blank_section,
    blocks=(*_DENOISER.blocks, z_image_control.ZImageControlBlock.__name__),
)
_ATTENTION = {"qkv": QKV, "out": "to_out.0", "q_norm": "norm_q", "k_norm": "norm_k"}

Z_IMAGE = Family(
    name="z-image",
    classes=("ZImagePipeline", "ZImageImg2ImgPipeline", "ZImageInpaintPipeline"),
    pipelines={
        "text": diffusers.ZImagePipeline,
        "image": diffusers.ZImageImg2ImgPipeline,
        "inpaint": diffusers.ZImageInpaintPipeline,
    },
    denoiser=_DENOISER,
    decoder=autoencoders.VAE_DECODER,
    more=(_CONTROLNET, autoencoders.VAE_ENCODER),
    steering=steering.Z_IMAGE,
    chat=ChatPrompt(
        lambda it: _TOKENS - chat_tokens(it.tokenizer, enable_thinking=True),
        last_state=lambda it: -2,
    ),
    traits=_traits,
    misfit=channels_misfit(1),
    conditions=as_texts,
    # Its makers' guidance is off at 1, which is what people send. Its pipelines' is only at 0.
    pass_arguments=lambda task, shape: {} if shape.guided else {"guidance_scale": 0.0},
    lora_names=(
        *(
            Renamed(f"{stack}.*.attention", f"{stack}.*.attention", _ATTENTION)
            for stack in ("layers", "noise_refiner", "context_refiner")
        ),
        Renamed("", "", {"x_embedder": "all_x_embedder.2-1"}),
        Renamed(
            "final_layer", "all_final_layer.2-1", {n: n for n in ("linear", "adaLN_modulation.1")}
        ),
    ),
    needs_range=True,
)


def _config(transformer: Section) -> Config:
    width = transformer.rows("cap_embedder.1")
    return {
        "dim": width,
        "n_heads": width // 128,
        "n_kv_heads": width // 128,
        "n_layers": transformer.count("layers"),
        "n_refiner_layers": transformer.count("noise_refiner"),
        "cap_feat_dim": transformer.columns("cap_embedder.1"),
        "axes_lens": [1536, 512, 512],
    }


def _controlnet_config(refining_stack: str | None, net: Section) -> Config:
    """Its hints are spread evenly over the published transformer's layers."""
    embedder = "control_all_x_embedder.2-1"
    width = net.rows(embedder)
    count = net.count("control_layers")
    refiners = net.count("control_noise_refiner") or _REFINERS
    return {
        "control_layers_places": list(range(0, _LAYERS, _LAYERS // count)),
        "control_refiner_layers_places": list(range(refiners)) if refining_stack else None,
        "control_in_dim": net.columns(embedder) // _PATCH**2,
        "add_control_noise_refiner": refining_stack,
        "dim": width,
        "n_heads": width // 128,
        "n_kv_heads": width // 128,
        "n_refiner_layers": refiners,
    }


def _refining_stack(net: Section) -> str | None:
    """The first Union has none. Version 2.0 never ran its refiner, and so never trained it."""
    embedder = net.shape("control_all_x_embedder.2-1.weight")
    if embedder[1] == _PATCH**2 * _LATENT_CHANNELS:
        return None
    first = net.tensors.get("control_noise_refiner.0.before_proj.weight")
    is_trained = first and first.stored.read().float().any()
    return "control_noise_refiner" if is_trained else "control_layers"


def _controlnet(version: str, stack: str | None, inert: str = "") -> ControlNetArchitecture:
    return ControlNetArchitecture(
        f"Z-Image ControlNet {version}",
        ZImageControlNetModel,
        lambda net: net.has(r"control_all_x_embedder\.2-1\.w") and _refining_stack(net) == stack,
        partial(_controlnet_config, stack),
        inert=inert,
    )


CONTROLNET_1 = _controlnet("1", None)
CONTROLNET_20 = _controlnet("2.0", "control_layers", inert=r"control_noise_refiner\.")
CONTROLNET_21 = _controlnet("2.1", "control_noise_refiner")
PUBLISHED = PublishedModel(
    "Z-Image",
    Architecture(
        "Z-Image transformer",
        ZImageTransformer2DModel,
        marked_by("cap_pad_token", r"noise_refiner\."),
        _config,
        from_makers_names(diffusers.ZImageTransformer2DModel, r"x_embedder\.|.*\.qkv\."),
        inert=r"norm_final\.weight",  # its makers never read it
    ),
    (
        Flavor("turbo", Z_IMAGE, flow_scheduler(shift=3.0), "(?<!de )turbo|zit", distilled=True),
        Flavor("base", Z_IMAGE, flow_scheduler(shift=6.0), "^z ?image$|base"),
    ),
    {
        "text_encoder": NeededEncoder(
            (text_encoders.QWEN3,), tokenizers.QWEN3, "qwen_3_4b", lambda it: it["cap_feat_dim"]
        )
    },
    vaes.FLUX_LATENTS,
)
