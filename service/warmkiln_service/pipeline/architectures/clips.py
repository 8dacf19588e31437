"""CLIP's text encoders, with transformers' names or with OpenCLIP's."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from transformers import CLIPTextModel

from warmkiln_service.models.formats.conversion import WRAPPERS
from warmkiln_service.models.formats.sections import FileTensor, Section
from warmkiln_service.models.mapped import Stored
from warmkiln_service.pipeline.architectures.base import Architecture, Config

_SPELLINGS = {
    WRAPPERS.pattern: "",
    r"^token_embedding\.": "embeddings.token_embedding.",
    r"^positional_embedding$": "embeddings.position_embedding.weight",
    r"^ln_final\.": "final_layer_norm.",
    r"^transformer\.resblocks\.": "encoder.layers.",
    r"\.ln_([12])\.": r".layer_norm\1.",
    r"\.attn\.": ".self_attn.",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
}
_LAYER = r"((text_model\.)?encoder\.layers|transformer\.resblocks)\.{}\.(layer_norm1|ln_1)\."
_PROJECTION, _HEAD_WIDTH = "text_projection.weight", 64
_SD2_LAYERS = 23  # of 24


def _renamed(section: Section) -> Section:
    tensors = {}
    for name, each in section.respelled(_SPELLINGS).tensors.items():
        layer, is_joined, ending = name.partition("in_proj_")
        if is_joined:
            thirds = torch.arange(each.stored.shape[0]).chunk(3)
            for letter, rows in zip("qkv", thirds, strict=True):
                tensors[f"{layer}{letter}_proj.{ending}"] = each.with_rows(rows)
        elif name == "text_projection":  # OpenCLIP multiplies from the other side
            tensors[_PROJECTION] = each.changed(each.stored.shape[::-1], torch.t)
        else:
            tensors[name] = each
    return replace(section, tensors=tensors)


def _with_a_projection(section: Section) -> Section:
    """SD3's makers take an identity for the one that CLIP-L's file lacks."""
    clip = _renamed(section)
    width = clip.rows("final_layer_norm")
    identity = Stored(torch.Size([width, width]), torch.float32, partial(torch.eye, width))
    return replace(clip, tensors={_PROJECTION: FileTensor("", identity), **clip.tensors})


def _config(activation: str, most_layers: int, clip: Section) -> Config:
    width = clip.rows("final_layer_norm")
    return {
        "hidden_size": width,
        "intermediate_size": clip.rows("encoder.layers.0.mlp.fc1"),
        "num_hidden_layers": min(clip.count("encoder.layers"), most_layers),
        "num_attention_heads": width // _HEAD_WIDTH,
        "projection_dim": clip.shape(_PROJECTION)[0] if _PROJECTION in clip.tensors else width,
        "vocab_size": clip.rows("embeddings.token_embedding"),
        "max_position_embeddings": clip.rows("embeddings.position_embedding"),
        "hidden_act": activation,
        "dropout": 0.0,  # unused, but the published configs have it, and so do their plans' keys
        # As published. With 2, transformers pools at the highest token, which is the true end.
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
    }


def _has_layers(fewest: int, most: int) -> Callable[[Section], bool]:
    return lambda clip: clip.has(_LAYER.format(fewest - 1)) and not clip.has(_LAYER.format(most))


CLIP = Architecture(
    "CLIP text encoder",
    CLIPTextModel,
    lambda clip: clip.has(_LAYER.format(0)),
    partial(_config, "quick_gelu", 12),
    _with_a_projection,
    # Its other half, a projection that only some pipelines use, and the layer after SD 2's last.
    inert=r"vision_model\.|visual|text_projection|encoder\.layers\.23\.",
)
CLIP_L = replace(CLIP, name="CLIP-L", matches=_has_layers(12, 12))
CLIP_H = replace(
    CLIP,
    name="OpenCLIP-H",
    matches=_has_layers(_SD2_LAYERS, _SD2_LAYERS + 1),
    measure=partial(_config, "gelu", _SD2_LAYERS),
    rename=_renamed,
)
CLIP_G = replace(
    CLIP_H, name="OpenCLIP-G", matches=_has_layers(32, 32), measure=partial(_config, "gelu", 32)
)
CLIPS = CLIP_L, CLIP_H, CLIP_G, CLIP  # the last serves only a model that has a `config`
