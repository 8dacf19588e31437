"""DeepCache (Ma, Fang and Wang, 2024): a UNet's deep features change slowly from step to step.

A full step also returns what enters the UNet's last layer. A shallow step takes those features,
and runs only the first convolution and that layer. Both run diffusers' own `forward`, on a copy of
the meta module that shares its layers, so the module itself is never changed.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from warmkiln_service.backends.base import Tensors
from warmkiln_service.models.module_copies import with_children

FEATURES = "deep_features"
MAX_INTERVAL = 50
_LAST_BLOCKS = ("UpBlock2D", "CrossAttnUpBlock2D")


def suits(config: Any) -> bool:
    return config.up_block_types[-1] in _LAST_BLOCKS


def is_shallow(call: int, interval: int) -> bool:
    return interval > 1 and call % interval > 0


def full_step(unet: Any, arguments: dict[str, Any]) -> Tensors:
    """Returning the features costs nothing, so the ordinary engine serves as the full step."""
    if not suits(unet.config):
        return {"output": unet(**arguments, return_dict=False)[0]}
    *earlier, last = unet.up_blocks
    kind = "attentions" if hasattr(last, "attentions") else "resnets"
    layers = list(getattr(last, kind))
    features = []
    tapped = layers[-2]

    def tap(*given: Any, **keywords: Any) -> Any:
        output = tapped(*given, **keywords)
        features.append(output[0] if kind == "attentions" else output)
        return output

    layers[-2] = _Layer(tap)
    meta_module = with_children(unet, up_blocks=[*earlier, with_children(last, **{kind: layers})])
    noise = meta_module(**arguments, return_dict=False)[0]
    return {"output": noise, FEATURES: features[0].permute(0, 2, 3, 1)}


def shallow_step(unet: Any, arguments: dict[str, Any]) -> Tensors:
    features: Tensor = arguments.pop(FEATURES).permute(0, 3, 1, 2)
    if "mid_block_additional_residual" in arguments:  # the features have had it added
        arguments["mid_block_additional_residual"] = 0
    last = unet.up_blocks[-1]
    kept = {kind: [layers[-1]] for kind, layers in last.named_children()}
    middle = _Layer(lambda *given: features)
    meta_module = with_children(
        unet, down_blocks=[], mid_block=middle, up_blocks=[with_children(last, **kept)]
    )
    return {"output": meta_module(**arguments, return_dict=False)[0]}


class _Layer(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
