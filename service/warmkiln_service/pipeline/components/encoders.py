"""Text and image encoders. Each takes one row, so that a result can be kept for later requests."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from transformers import (
    CLIPTextModel,
    CLIPTextModelWithProjection,
    CLIPVisionModelWithProjection,
    T5EncoderModel,
)
from transformers.models.clip.modeling_clip import CLIPVisionModelOutput

from warmkiln_service.backends.base import Tensors
from warmkiln_service.pipeline.components import Component, tensors_among
from warmkiln_service.pipeline.shape import Shape

VECTORS, IS_VECTOR = "vectors", "is_vector"


def _encode(encoder: Any, inputs: Tensors, **options: bool) -> Any:
    """An embedding's vectors are inputs, so that it needs no engine or vocabulary of its own."""
    tokens = {
        name: inputs[name].long() for name in ("input_ids", "attention_mask") if name in inputs
    }
    if VECTORS not in inputs:
        return encoder(**tokens, **options)

    def with_vectors(table: Any, given: object, own: torch.Tensor) -> torch.Tensor:
        return inputs[VECTORS].where(inputs[IS_VECTOR] > 0, own)

    with encoder.get_input_embeddings().register_forward_hook(with_vectors):
        return encoder(**tokens, **options)


def _one_layer(encoder: Any, inputs: Tensors) -> Tensors:
    """The layer is an input, so that clip_skip needs no engine of its own."""
    result = _encode(encoder, inputs, output_hidden_states=True)
    chosen = torch.stack(result.hidden_states).index_select(0, inputs["layer"].long())[0]
    return {"output": chosen, **({"pooled": result.text_embeds} if "text_embeds" in result else {})}


def _normed_layer(encoder: Any, inputs: Tensors) -> Tensors:
    return {"output": encoder.final_layer_norm(_one_layer(encoder, inputs)["output"])}


def _last_layer(encoder: Any, inputs: Tensors) -> Tensors:
    result = _encode(encoder, inputs)
    pooled = result.get("text_embeds", result.get("pooler_output"))
    return {"output": result.last_hidden_state, **tensors_among(pooled=pooled)}


def _blank_text(config: Any, inputs: Tensors) -> Tensors:
    ids = inputs["input_ids"]
    return {"output": ids.new_zeros(*ids.shape, config.hidden_size)}


def _blank_projected(config: Any, inputs: Tensors) -> Tensors:
    return {**_blank_text(config, inputs), "pooled": torch.zeros(1, config.projection_dim)}


def _blank_pooled(config: Any, inputs: Tensors) -> Tensors:
    return {**_blank_text(config, inputs), "pooled": torch.zeros(1, config.hidden_size)}


CLIP_TEXT = Component(
    name="text_encoder",
    part="text_encoder",
    kind=CLIPTextModel,
    stage="text",
    gather=lambda input_ids: tensors_among(input_ids=input_ids),
    run=_normed_layer,
    blank=_blank_text,
    own_shape=lambda shape: Shape(0, 0, 1, None, shape.prompt_tokens),
    inert_config=("dtype", "architectures"),
)
SDXL_TEXT = replace(CLIP_TEXT, run=_one_layer, variant="penultimate")
SD3_TEXT = replace(SDXL_TEXT, kind=CLIPTextModelWithProjection, blank=_blank_projected)
SDXL_TEXT_2 = replace(SD3_TEXT, name="text_encoder_2", part="text_encoder_2")
FLUX_TEXT = replace(CLIP_TEXT, run=_last_layer, blank=_blank_pooled, variant="pooled")
FLUX_T5 = replace(
    CLIP_TEXT, name="text_encoder_2", part="text_encoder_2", kind=T5EncoderModel, run=_last_layer
)
SD3_T5 = replace(FLUX_T5, name="text_encoder_3", part="text_encoder_3")
CASCADE_TEXT = replace(SD3_TEXT, part="prior_text_encoder", variant="masked")
KANDINSKY_TEXT = replace(
    CASCADE_TEXT,
    run=_last_layer,
    reply=lambda outputs: SimpleNamespace(
        last_hidden_state=outputs["output"], text_embeds=outputs["pooled"]
    ),
    variant="pooled",
)
IMAGE_ENCODER = replace(
    CLIP_TEXT,
    name="image_encoder",
    part="prior_image_encoder",
    kind=CLIPVisionModelWithProjection,
    gather=lambda pixel_values: {"pixel_values": pixel_values},
    run=lambda encoder, inputs: {"output": encoder(**inputs).image_embeds},
    blank=lambda config, inputs: {"output": torch.zeros(1, config.projection_dim)},
    reply=lambda outputs: CLIPVisionModelOutput(image_embeds=outputs["output"]),
    own_shape=lambda shape: Shape(0, 0, 1, None, 0),
)
