"""UNets, and the ControlNets that steer them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from diffusers import ControlNetModel, ControlNetUnionModel, UNet2DConditionModel
from torch import Tensor

from warmkiln_service.backends.base import Tensors
from warmkiln_service.models.module_copies import with_children
from warmkiln_service.pipeline.components import Component, for_each_row, tensors_among
from warmkiln_service.pipeline.components.image_attention import (
    KEYS,
    MAX_IMAGE_PROMPTS,
    VALUES,
    attending,
)
from warmkiln_service.pipeline.step_caches import deep_cache

_ADDED_CONDITIONS = ("text_embeds", "time_ids", "image_embeds")
# Between engines they are NHWC, as the kernels make and want them.
_RESIDUAL = "residual_"


def residual_sizes(config: Any, sample: Tensor) -> list[tuple[int, ...]]:
    """Of a ControlNet's outputs, in NCHW: the skip connections', and last the middle block's."""
    rows, _, height, width = sample.shape
    widths = config.block_out_channels
    layers = config.layers_per_block
    sizes = [(rows, widths[0], height, width)]
    for level, channels in enumerate(widths):
        count = layers if isinstance(layers, int) else layers[level]
        sizes += [(rows, channels, height, width)] * count
        if level < len(widths) - 1:
            padding = config.downsample_padding or 0.5  # with none, diffusers pads one side
            height, width = (int(side + 2 * padding - 3) // 2 + 1 for side in (height, width))
        sizes.append((rows, channels, height, width))
    return list(sizes)


def residuals_in(tensors: Tensors) -> list[Tensor]:
    names = (f"{_RESIDUAL}{at}" for at in itertools.count())
    return [
        tensors[n].permute(0, 3, 1, 2) for n in itertools.takewhile(tensors.__contains__, names)
    ]


def _by_name(residuals: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"{_RESIDUAL}{at}": each.permute(0, 2, 3, 1) for at, each in enumerate(residuals)}


def _unet_inputs(
    sample: Tensor,
    timestep: Tensor,
    *,
    added_cond_kwargs: Tensors | None = None,
    down_block_additional_residuals: Sequence[Tensor] = (),
    mid_block_additional_residual: Tensor | None = None,
    **conditions: object,
) -> Tensors:
    given = tensors_among(**conditions, **added_cond_kwargs or {})
    if mid_block_additional_residual is not None:
        given |= _by_name([*down_block_additional_residuals, mid_block_additional_residual])
    return {"sample": sample, "timestep": for_each_row(timestep, sample), **given}


def _arguments(inputs: Tensors) -> dict[str, Any]:
    arguments: dict[str, Any] = {"encoder_hidden_states": None}
    arguments |= {name: each for name, each in inputs.items() if not name.startswith(_RESIDUAL)}
    added = {name: arguments.pop(name) for name in _ADDED_CONDITIONS if name in inputs}
    if residuals := residuals_in(inputs):
        arguments["down_block_additional_residuals"] = residuals[:-1]
        arguments["mid_block_additional_residual"] = residuals[-1]
    return arguments | {"added_cond_kwargs": added or None}


def _denoise(step: Callable[[Any, dict[str, Any]], Tensors], unet: Any, inputs: Tensors) -> Tensors:
    with attending(unet, inputs):
        return step(unet, _arguments({n: t for n, t in inputs.items() if n not in (KEYS, VALUES)}))


def _blank_noise(config: Any, inputs: Tensors) -> Tensors:
    sample = inputs["sample"]
    rows, _, height, width = sample.shape
    features = torch.empty(rows, height, width, config.block_out_channels[0], device="meta")
    noise = sample.new_zeros(rows, config.out_channels, height, width)
    return {"output": noise, deep_cache.FEATURES: features}


def _control(net: Any, inputs: Tensors, **others: Any) -> Tensors:
    arguments = _arguments(inputs) | others
    scales = arguments.pop("scales")
    skips, middle = net(**arguments, return_dict=False)
    residuals = [each * scales[at] for at, each in enumerate([*skips, middle])]
    # A result must not be returned twice, and the output is what is checked for NaN.
    return {"output": residuals[-1].sum((2, 3)), **_by_name(residuals)}


def _union_control(net: Any, inputs: Tensors) -> Tensors:
    layers = [partial(_row_by_row, each) for each in net.transformer_layes]
    return _control(
        with_children(net, transformer_layes=layers),
        inputs,
        controlnet_cond=[inputs["controlnet_cond"]],
        control_type_idx=[inputs["control_type"].argmax(1)],
    )


def _row_by_row(layer: Any, tokens: Tensor) -> Tensor:
    """As its makers wrote it, the layer attends across the batch, and so would mix its images.

    Its first side is the one that it attends along, and with one image that has a length of 1.
    """
    mixed: Tensor = layer(tokens.flatten(0, 1)[None]).reshape(tokens.shape)
    return mixed


def _blank_residuals(config: Any, inputs: Tensors) -> Tensors:
    sizes = residual_sizes(config, inputs["sample"])
    return _by_name([torch.empty(size, device="meta") for size in sizes])


UNET_DENOISER = Component(
    name="denoiser",
    part="unet",
    kind=UNet2DConditionModel,
    stage="denoise",
    gather=_unet_inputs,
    run=partial(_denoise, deep_cache.full_step),
    blank=_blank_noise,
    inert_config=("sample_size",),
    repeated=("sample", "timestep"),
    invariant_inputs=("encoder_hidden_states",),
)
UNET_SHALLOW_STEP = replace(
    UNET_DENOISER,
    run=partial(_denoise, deep_cache.shallow_step),
    own_shape=lambda shape: shape,
    variant="shallow",
)


def _step(controlled: bool, shallow: bool, image_prompts: int) -> Component:
    plain = UNET_SHALLOW_STEP if shallow else UNET_DENOISER
    words = "controlled" * controlled, plain.variant, image_prompts and f"images_{image_prompts}"
    variant = "+".join(each for each in words if each)
    return plain if variant == plain.variant else replace(plain, variant=variant)


# By whether a ControlNet steers it, whether it is shallow, and its count of image prompts.
UNET_STEPS = MappingProxyType(
    {
        kind: _step(*kind)
        for kind in itertools.product((False, True), (False, True), range(MAX_IMAGE_PROMPTS + 1))
    }
)
CONTROLNET = replace(
    UNET_DENOISER,
    name="controlnet",
    part="controlnet",
    add_on="controlnet",
    kind=ControlNetModel,
    run=_control,
    blank=_blank_residuals,
    repeated=("sample", "timestep", "controlnet_cond"),
)
UNION_CONTROLNET = replace(
    CONTROLNET,
    kind=ControlNetUnionModel,
    run=_union_control,
    variant="union",
    repeated=(*CONTROLNET.repeated, "control_type"),
)
KANDINSKY_DENOISER = replace(
    UNET_DENOISER,
    run=lambda unet, inputs: {"output": unet(**_arguments(inputs), return_dict=False)[0]},
    own_shape=lambda shape: replace(shape, prompt_tokens=0),
    invariant_inputs=(),
)
