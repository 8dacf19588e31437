"""How the ControlNets of FLUX.1, Qwen-Image and Z-Image are called."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warmkiln_service.backends.base import Tensors
from warmkiln_service.pipeline.components import SECTION, hints, z_image_control
from warmkiln_service.pipeline.controls.base import ControlledPass, Steering

Generators = Sequence[torch.Generator]
Shared = Mapping[str, tuple[object, object]]
_PATCH = 2
_STACKS = {hints.BLOCKS: "num_layers", hints.SINGLE_BLOCKS: "num_single_layers"}


def _as_tokens(latents: Tensor) -> Tensor:
    return F.pixel_unshuffle(latents, _PATCH).flatten(2).transpose(1, 2)


def _flux_condition(pipeline: Any, config: Any, pixels: Tensor, noise: Generators) -> Tensor:
    if config.conditioning_embedding_channels:  # XLabs' read the pixels themselves
        return pixels
    vae = pipeline.vae
    latents = vae.encode(pixels).latent_dist.sample(list(noise))
    return _as_tokens((latents - vae.config.shift_factor) * vae.config.scaling_factor)


def _flux_hints(own: ControlledPass, inputs: Any) -> Tensors:
    given = {name: each for name, each in inputs.items() if name != "guidance"}
    given |= {"controlnet_cond": own.condition, "conditioning_scale": own.scale}
    if own.config.guidance_embeds:  # also beside schnell, which has none
        given["guidance"] = torch.full_like(inputs["timestep"], own.guidance)
    if own.config.num_mode:
        given["control_type"] = own.control.one_hot(own.config.num_mode, own.condition)
    return _for_its_blocks(own, own.run_net(given))


def _qwen_condition(pipeline: Any, config: Any, pixels: Tensor, noise: Generators) -> Tensor:
    vae = pipeline.vae
    latents = vae.encode(pixels.unsqueeze(2)).latent_dist.sample(list(noise)).squeeze(2)
    mean, deviation = (
        torch.tensor(vae.config[key]).view(-1, 1, 1).to(latents.device)
        for key in ("latents_mean", "latents_std")
    )
    return _as_tokens((latents - mean) / deviation)


def _qwen_hints(own: ControlledPass, inputs: Any) -> Tensors:
    given = {n: each for n, each in inputs.items() if n not in ("guidance", "attention_kwargs")}
    given |= {"controlnet_cond": own.condition, "conditioning_scale": own.scale}
    return _for_its_blocks(own, own.run_net(given))


def _for_its_blocks(own: ControlledPass, outputs: Tensors) -> Tensors:
    """A transformer gives each hint to a run of blocks, whose length follows from their count.

    So each block gets a hint of its own where two ControlNets may have different counts, and for
    XLabs', whose hints take turns.
    """
    take_turns = bool(own.config.get("conditioning_embedding_channels"))
    made = hints.hints_among(outputs)
    if not (take_turns or own.has_other_nets):
        return made
    spread = dict[str, Tensor]()
    for argument, few in hints.as_arguments(made).items():
        blocks = own.transformer_config[_STACKS[argument]]
        run = math.ceil(blocks / len(few))
        in_turn = take_turns and argument == hints.BLOCKS
        chosen = (few[at % len(few) if in_turn else at // run] for at in range(blocks))
        spread |= hints.named_hints(argument, enumerate(chosen))
    return spread


def _same_settings(net: Any, transformer: Any) -> Shared:
    keys = "num_attention_heads", "attention_head_dim", "joint_attention_dim", "in_channels"
    shared: dict[str, tuple[object, object]] = {key: (net[key], transformer[key]) for key in keys}
    for key in (key for key in _STACKS.values() if key in net):
        shared[key] = net[key], min(net[key], transformer[key])
    # One for inpainting reads a mask too.
    shared["extra_condition_channels"] = net.get("extra_condition_channels", 0), 0
    pooled = "pooled_projection_dim"
    return shared | {pooled: (net.get(pooled), transformer.get(pooled))}


def _z_image_condition(pipeline: Any, config: Any, pixels: Tensor, noise: Generators) -> Tensor:
    vae = pipeline.vae
    latents: Tensor = vae.encode(pixels).latent_dist.mode()
    return (latents - float(vae.config.shift_factor)) * float(vae.config.scaling_factor)


def _z_image_hints(own: ControlledPass, inputs: Any) -> Tensors:
    state: Any = dict(own.run_transformer(inputs | {SECTION: z_image_control.EMBED}))
    state = {"image": state.pop("output"), **state}
    for_the_net = {"condition": own.condition, "scale": own.scale}
    refined = own.run_net(state | for_the_net | {SECTION: z_image_control.REFINE_CONTROL})
    for_the_refiner = hints.hints_among(refined) | {SECTION: z_image_control.REFINE}
    state["image"] = own.run_transformer(state | for_the_refiner)["output"]
    last = {"context": refined["output"], "scale": own.scale, SECTION: z_image_control.HINTS}
    return hints.hints_among(own.run_net(state | last))


def _z_image_settings(net: Any, transformer: Any) -> Shared:
    deepest = max(net.control_layers_places)
    return {
        "dim": (net.dim, transformer.dim),
        "n_heads": (net.n_heads, transformer.n_heads),
        "last place": (deepest, min(deepest, transformer.n_layers - 1)),
        "control_in_dim": (net.control_in_dim, max(net.control_in_dim, transformer.in_channels)),
    }


FLUX = Steering(_flux_condition, _flux_hints, _same_settings)
QWEN_IMAGE = Steering(_qwen_condition, _qwen_hints, _same_settings, reuses_hints=True)
Z_IMAGE = Steering(_z_image_condition, _z_image_hints, _z_image_settings)
