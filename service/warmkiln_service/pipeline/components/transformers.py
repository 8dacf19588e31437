"""Denoisers that are transformers, and the ControlNets that are made of their blocks."""

from dataclasses import dataclass, replace
from typing import Any, cast

import diffusers
import torch
from diffusers import FluxTransformer2DModel, SD3Transformer2DModel
from torch import Tensor
from torch.utils._pytree import tree_leaves

from warmkiln_service.backends.base import Tensors
from warmkiln_service.config.recipe import Precision
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.pipeline.components import (
    Component,
    blank_like,
    hints,
    plain_forward,
    tensors_among,
)
from warmkiln_service.pipeline.proxies.modules import as_if_fp32

SD3_DENOISER = Component(
    name="denoiser",
    part="transformer",
    kind=SD3Transformer2DModel,
    stage="denoise",
    gather=tensors_among,
    run=lambda module, inputs: plain_forward(module, hints.as_arguments(inputs)),
    blank=blank_like("hidden_states"),
    blocks=("JointTransformerBlock",),
)


def _blank_tokens(config: Any, inputs: Tensors) -> Tensors:
    """Fill is given more channels than it predicts."""
    return {"output": torch.zeros_like(inputs["hidden_states"][..., : config.out_channels])}


FLUX_DENOISER = replace(
    SD3_DENOISER,
    kind=FluxTransformer2DModel,
    blank=_blank_tokens,
    blocks=tuple(FluxTransformer2DModel._repeated_blocks),
)


def block_denoiser(kind: Any) -> Component:
    """One that only block plans can serve. Its pipeline calls it once for each prompt."""
    return replace(
        SD3_DENOISER,
        kind=kind,
        gather=_given,
        own_shape=lambda shape: replace(shape, guided=False),
        blocks=tuple(kind._repeated_blocks),
        is_plain=False,
    )


def _given(*, return_dict: bool, **arguments: Any) -> Tensors:
    return {name: each for name, each in arguments.items() if each is not None}


def _flux_hints(net: Any, inputs: Tensors) -> Tensors:
    arguments = dict(inputs)
    if (one_hot := arguments.pop("control_type", None)) is not None:
        arguments["controlnet_mode"] = one_hot.argmax(1, keepdim=True)
    double, single = net(**arguments, return_dict=False)
    return hints.with_output(
        hints.named_hints(hints.BLOCKS, enumerate(double or ()))
        | hints.named_hints(hints.SINGLE_BLOCKS, enumerate(single or ()))
    )


def _qwen_hints(net: Any, inputs: Tensors) -> Tensors:
    samples = net(**inputs, return_dict=False)
    return hints.with_output(hints.named_hints(hints.BLOCKS, enumerate(samples)))


def _blank_hints(config: Any, inputs: Tensors) -> Tensors:
    tokens = inputs["hidden_states"]
    width = config.num_attention_heads * config.attention_head_dim
    zeros = tokens.new_zeros(()).expand(*tokens.shape[:2], width)
    return {
        "output": tokens.new_zeros(1),
        **hints.named_hints(hints.BLOCKS, enumerate([zeros] * config.num_layers)),
        **hints.named_hints(
            hints.SINGLE_BLOCKS, enumerate([zeros] * config.get("num_single_layers", 0))
        ),
    }


def controlnet_for(denoiser: Component, kind: Any, **changes: Any) -> Component:
    """diffusers lists no repeated blocks for a ControlNet, and it has its transformer's."""
    names = dict.fromkeys(("name", "part", "add_on"), "controlnet")
    return replace(denoiser, kind=kind, **{"blank": _blank_hints, **names, **changes})


FLUX_CONTROLNET = controlnet_for(FLUX_DENOISER, diffusers.FluxControlNetModel, run=_flux_hints)
QWEN_IMAGE_DENOISER = block_denoiser(diffusers.QwenImageTransformer2DModel)
QWEN_IMAGE_CONTROLNET = controlnet_for(
    QWEN_IMAGE_DENOISER, diffusers.QwenImageControlNetModel, run=_qwen_hints
)


@dataclass(frozen=True, eq=False)
class _Opaque(Component):
    def _run_at(self, precision: Precision, module: Any, inputs: Any) -> Any:
        wide = as_if_fp32(module, module.device, DTYPES[precision])
        return with_first_tensor(wide(*inputs["arguments"], **inputs["keywords"]))


def with_first_tensor(result: Any) -> Any:
    """The outputs of a call whose result may be of any kind."""
    first = next(each for each in tree_leaves(result) if isinstance(each, Tensor))
    return {"output": first, "result": result}


def generic_denoiser(part: str, kind: Any, blocks: tuple[str, ...]) -> Component:
    """It is called with whatever its pipeline gives, and that gets whatever it returns."""
    return _Opaque(
        name="denoiser",
        part=part,
        kind=kind,
        stage="denoise",
        gather=lambda *arguments, **keywords: cast(
            Any, {"arguments": arguments, "keywords": keywords}
        ),
        run=plain_forward,
        blank=blank_like("hidden_states"),
        reply=lambda outputs: outputs["result"],
        blocks=blocks,
        is_plain=False,
        is_opaque=True,
    )
