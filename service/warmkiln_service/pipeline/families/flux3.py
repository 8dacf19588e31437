"""FLUX 3 klein, base and distilled. Both edit from reference images."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import diffusers
from transformers import Qwen2Tokenizer

from warmkiln_service.models.add_ons.lora.aliases import Renamed
from warmkiln_service.models.formats.sections import Section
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
    Traits,
    as_texts,
    channels_misfit,
)
from warmkiln_service.pipeline.families.flux3_pipeline import Flux3Pipeline
from warmkiln_service.pipeline.families.published import (
    Flavor,
    NeededEncoder,
    PublishedModel,
    flow_scheduler,
)
from warmkiln_service.pipeline.prompts.chat import ChatPrompt

_SIDE, _PATCH, _HEAD_WIDTH, _MOST_REFERENCES = 1024, 2, 128, 10
_STATES, _LAST_STATE = 8, 32  # of its encoder, which it reads side by side
_SCHEDULER = flow_scheduler(shift=6.93)


def _traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    is_distilled = parts["transformer"].config.flow_map
    return Traits(
        Defaults(_SIDE, _SIDE, 1.0, 16) if is_distilled else Defaults(_SIDE, _SIDE, 3.5, 50),
        _PATCH * autoencoders.pixels_per_latent(parts["vae"].config),
        ("text", "edit"),
        "unused" if is_distilled else "negative",
        references=_MOST_REFERENCES,
        enlarges_references=False,
        is_flow_map=is_distilled,
    )


def _misfit(parts: Mapping[str, Any]) -> str:
    if not parts["tokenizer"].chat_template:
        return "its tokenizer has no chat template"
    if parts["text_encoder"].config.get_text_config().num_hidden_layers < _LAST_STATE:
        return f"its text_encoder has fewer than the {_LAST_STATE} layers that it reads"
    return channels_misfit(_PATCH**2)(parts)


_IN_BLOCKS = {
    **{f"{each}_proj": f"attn.to_{each}" for each in "qkv"},
    "attn_out": "attn.to_out.0",
    "mlp_in": "ff.linear_in",
    "mlp_out": "ff.linear_out",
    **flux.SINGLE_NORMS,
}
_STREAMS = "image", "image_cond"
_LORA_NAMES = (
    Renamed("", "", {"txt_in": "context_embedder"}),
    Renamed("emb_in", "x_embedders", {each: each for each in _STREAMS}),
    Renamed("time_in", "timestep_embedder", flux.EMBEDDER_LAYERS),
    Renamed("ref_time_in", "target_timestep_embedder", flux.EMBEDDER_LAYERS),
    Renamed("final_layer.image", "", {"linear": "proj_out"}),
    Renamed("final_layer.image", "", {"adaLN_modulation.1": "norm_out.linear"}, is_swapped=True),
    *(
        Renamed(table, table, {f"{each}.lin": f"{each}.linear" for each in (*_STREAMS, "txt")})
        for table in ("early_stream_modulations", "single_stream_modulations")
    ),
    *(Renamed(f"content_mode_blocks.{s}.*", f"mode_blocks.{s}.*", _IN_BLOCKS) for s in _STREAMS),
    Renamed("txt_mode_blocks.*", "txt_mode_blocks.*", _IN_BLOCKS),
    Renamed("single_blocks.*", "single_transformer_blocks.*", _IN_BLOCKS),
)

FLUX3_KLEIN = Family(
    name="flux3-klein",
    classes=("Flux3ModularPipeline", "Flux3DistilledModularPipeline"),
    pipelines=dict.fromkeys(("text", "edit"), Flux3Pipeline),
    denoiser=block_denoiser(diffusers.Flux3Transformer2DModel),
    decoder=replace(autoencoders.VAE_DECODER, kind=diffusers.AutoencoderKLFlux2),
    more=(replace(autoencoders.VAE_ENCODER, kind=diffusers.AutoencoderKLFlux2),),
    other_parts={"tokenizer": Qwen2Tokenizer},
    chat=ChatPrompt(None, last_state=lambda pipeline: _LAST_STATE, reads_padding=True),
    traits=_traits,
    misfit=_misfit,
    conditions=as_texts,
    read_references=reference_sizes.for_flux3,
    lora_names=_LORA_NAMES,
    usual_scheduler=_SCHEDULER,
    needs_range=True,
)


def _config(transformer: Section) -> Config:
    return {
        "num_layers": transformer.count("txt_mode_blocks"),
        "num_single_layers": transformer.count("single_transformer_blocks"),
        "num_attention_heads": transformer.rows("context_embedder") // _HEAD_WIDTH,
        "joint_attention_dim": transformer.columns("context_embedder"),
        "flow_map": transformer.has(r"target_timestep_embedder\."),
    }


BASE = PublishedModel(
    "FLUX 3 klein",
    Architecture(
        "FLUX 3 transformer",
        diffusers.Flux3Transformer2DModel,
        marked_by(r"early_stream_modulations\.image\."),
        _config,
        from_makers_names(diffusers.Flux3Transformer2DModel, r"content_mode_blocks\."),
        inert=r"repa_projectors\.",  # only for training
    ),
    (Flavor("base", FLUX3_KLEIN, _SCHEDULER),),
    {
        "text_encoder": NeededEncoder(
            (text_encoders.QWEN3_VL, text_encoders.QWEN3_VL_TEXT),
            tokenizers.QWEN3_VL,
            "qwen3vl_4b_fp8_scaled",
            lambda config: config["joint_attention_dim"] // _STATES,
            layers=_LAST_STATE + 1,
        )
    },
    vaes.FLUX2_LATENTS,
    applies=lambda config: not config["flow_map"],
)
DISTILLED = replace(
    BASE,
    flavors=(Flavor("distilled", FLUX3_KLEIN, _SCHEDULER, distilled=True),),
    applies=lambda config: config["flow_map"],
)
