"""A module that can run: a copy of the meta module, with weights where a placement puts them.

The meta module is never changed, so dropping the copy unloads it. The hooks of
accelerate and diffusers replace `forward` and copy what they load, so they do not serve here.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from warmkiln_service.config.memory import DISK
from warmkiln_service.config.recipe import Precision
from warmkiln_service.memory.blocks import Block
from warmkiln_service.memory.placement import Placement
from warmkiln_service.memory.streamer import WeightStreamer
from warmkiln_service.models.module_copies import filled
from warmkiln_service.models.weights import Weights


@dataclass(frozen=True)
class MaterializedModule:
    module: nn.Module
    streamer: WeightStreamer | None = None


def materialize(
    weights: Weights, precision: Precision, placement: Placement, non_blocking: bool
) -> MaterializedModule:
    main = weights.device
    passing = set(placement.passing)
    dtypes = weights.dtypes(precision)
    devices = {b: main if at == DISK else torch.device(at) for b, at in placement.places.items()}
    tensors = dict[str, Tensor]()
    for block, device in devices.items():
        present = [*block.staying, *(() if block in passing else block.movable)]
        tensors |= {name: weights.stored(name, precision, device) for name in present}
    # One that is absent has the right shape and type, and spoils any result that it gets into.
    homes = {name: device for block, device in devices.items() for name in block.movable}
    for name in weights.sources.keys() - tensors.keys():
        spoiled = torch.full((), math.nan, device=homes.get(name, main)).to(dtypes[name])
        tensors[name] = spoiled.expand(weights.sources[name].shape)
    module = filled(weights.meta_module, tensors)
    streamer = None
    if passing:
        in_order = {block: devices[block] for block in placement.passing}
        streamer = WeightStreamer(weights, precision, in_order, placement.prefetch, non_blocking)
        for block in in_order:
            _stream_layers(module, block, streamer, tensors)
    for block, device in devices.items():
        for path in block.paths if device != main else ():
            _run_elsewhere(module.get_submodule(path), device, main)
    return MaterializedModule(module, streamer)


def _stream_layers(
    module: nn.Module, block: Block, streamer: WeightStreamer, absent: Mapping[str, Tensor]
) -> None:
    def put_in(names: Mapping[str, str], layer: nn.Module, inputs: object) -> None:
        _install(layer, names, streamer.tensors_of(block))

    def take_out(
        names: Mapping[str, str], layer: nn.Module, inputs: object, output: object
    ) -> None:
        _install(layer, names, absent)

    for path, names in block.layers.items():
        layer = module.get_submodule(path)
        layer.register_forward_pre_hook(partial(put_in, names))
        layer.register_forward_hook(partial(take_out, names), always_call=True)


def _install(layer: nn.Module, names: Mapping[str, str], tensors: Mapping[str, Any]) -> None:
    for here, name in names.items():
        path, _, attribute = here.rpartition(".")
        owner = layer.get_submodule(path)
        table = owner._parameters if attribute in owner._parameters else owner._buffers
        table[attribute] = tensors[name]


def _run_elsewhere(module: nn.Module, device: torch.device, main: torch.device) -> None:
    """Results come back at once, so that a skip connection never meets two devices."""
    module.register_forward_pre_hook(
        lambda _, *inputs: send_to_device(inputs, device), with_kwargs=True
    )
    module.register_forward_hook(lambda _, inputs, output: send_to_device(output, main))
