"""An IP-Adapter and the encoder of its images. Each takes one row, and its results are kept."""

from dataclasses import replace
from typing import Any

import torch

from warmkiln_service.backends.base import Tensors
from warmkiln_service.models.add_ons.ip_adapter import TOKENS, IpAdapter
from warmkiln_service.pipeline.components.encoders import IMAGE_ENCODER


def _patches(encoder: Any, inputs: Tensors) -> Tensors:
    return {"output": encoder(**inputs, output_hidden_states=True).hidden_states[-2]}


def _blank_patches(config: Any, inputs: Tensors) -> Tensors:
    count = (config.image_size // config.patch_size) ** 2 + 1
    return {"output": torch.zeros(1, count, config.hidden_size)}


def _keys_and_values(adapter: Any, inputs: Tensors) -> Tensors:
    return dict(zip(("output", "values"), adapter(inputs["embedding"]), strict=True))


def _blank_keys(config: Any, inputs: Tensors) -> Tensors:
    return dict.fromkeys(("output", "values"), torch.zeros(1, TOKENS, sum(config.layer_widths)))


POOLED_IMAGE = replace(IMAGE_ENCODER, part="ip_image_encoder", add_on="ip_adapter")
IMAGE_PATCHES = replace(POOLED_IMAGE, run=_patches, blank=_blank_patches, variant="patches")
IP_ADAPTER = replace(
    IMAGE_ENCODER,
    name="ip_adapter",
    part="ip_adapter",
    add_on="ip_adapter",
    kind=IpAdapter,
    run=_keys_and_values,
    blank=_blank_keys,
)
COMPONENTS = POOLED_IMAGE, IMAGE_PATCHES, IP_ADAPTER
