"""An upscaler: one of spandrel's architectures, with a config that a build can make it from."""

from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.shape import Shape

_HOME = "spandrel.architectures."
_LEAST_BANDED_SCALE, _BANDS = 4, 8
_REACH = 2  # the rows above and below that ESRGAN's last layers see


class UpscalerNet(ModelMixin, ConfigMixin):  # type: ignore[misc]
    """Its pixels go from 0 to 1."""

    @register_to_config  # type: ignore[untyped-decorator]
    def __init__(
        self,
        home: str,  # the module that has its class, inside spandrel's architectures
        name: str,
        hyperparameters: Mapping[str, Any],
        spandrel_version: str,
        scale: int,
        channels: int,
        tile: int,  # the longest side that it is given
        least_side: int,
        size_multiple: int,
        takes_any_size: bool,  # between those. Otherwise every tile is a whole one.
        force_upcast: bool,  # it overflows fp16, by a VAE's word for that
        needs_fp32: bool,
    ) -> None:
        super().__init__()
        device = torch.get_default_device()
        # Some work out tables as they are made, which takes values.
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            self.net = getattr(import_module(_HOME + home), name)(**hyperparameters).eval()
        if name == "RRDBNet" and scale >= _LEAST_BANDED_SCALE:
            self.net.model = _InBands(*self.net.model)
        for layer in self.net.modules():
            _register_plain_tensors(layer)
            if hasattr(layer, "update_params"):  # SPAN's would merge their weights at every call
                layer.update_params = _already_merged
        if device.type == "meta":
            self.to_empty(device=device)

    def forward(self, pixels: Tensor) -> Tensor:
        larger: Tensor = self.net(pixels.clone())  # RCAN writes to it
        return larger


class _InBands(nn.Sequential):
    """ESRGAN's layers. Those after its trunk enlarge one band of rows at a time.

    For a whole tile they would fill hundreds of megabytes, which the system must clear each time.
    """

    def forward(self, pixels: Tensor) -> Tensor:
        first, trunk, *enlarging = self
        features = trunk(first(pixels))
        height = features.shape[2]
        own = (height + _BANDS - 1) // _BANDS
        read = own + 2 * _REACH
        # Rows are picked by tensors, so that one trace serves every height.
        count = partial(torch.arange, device=features.device)
        starts = (count(_BANDS) * own - _REACH).clamp(0, height - read)
        bands = []
        for start in starts.split(1):
            band = features.index_select(2, start + count(read))
            for layer in enlarging:
                band = layer(band)
            bands.append(band)
        scale = bands[0].shape[3] // features.shape[3]
        rows = count(height * scale)
        homes = rows // (own * scale)
        return torch.cat(bands, 2).index_select(2, rows + (homes * read - starts[homes]) * scale)


def home_of(net: nn.Module) -> str:
    return type(net).__module__.removeprefix(_HOME)


def _already_merged() -> None:
    pass


def _register_plain_tensors(layer: nn.Module) -> None:
    """So that they move with the weights, and are a plan's arguments."""
    for name, held in list(vars(layer).items()):
        if isinstance(held, Tensor):
            delattr(layer, name)
            layer.register_buffer(name, held, persistent=False)


UPSCALER = Component(
    name="upscaler",
    part="upscaler",
    kind=UpscalerNet,
    stage="upscale",
    gather=lambda pixels: {"pixels": pixels},
    run=lambda net, inputs: {"output": net(inputs["pixels"])},
    blank=None,
    own_shape=lambda shape: Shape(0, 0, 1, None, 0),
)
