"""IP-Adapter (Ye et al., 2023), plain and Plus, with its tensors named as its files have them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

from warmkiln.errors import FailedPreconditionError

# Attention is the same if each token is repeated, so every adapter gives this many, and one engine
# serves them all.
TOKENS = 16
_HEAD = 64
_KEYS = re.compile(r"ip_adapter\.([0-9]{1,6})\.to_k_ip\.weight")
# Each by a tensor that none of those after it has. An adapter for a UNet has no layer 0.
_FOR_TRANSFORMERS = {
    "ip_adapter_proj_model.proj.weight": "XLabs' IP-Adapter for FLUX.1",
    "ip_adapter.0.norm_ip.linear.weight": "InstantX's IP-Adapter for SD3.5",
    "ip_adapter.0.to_k_ip.weight": "InstantX's IP-Adapter for FLUX.1",
}


class IpAdapter(ModelMixin, ConfigMixin):  # type: ignore[misc]
    """From an image's embedding to the keys and values of every cross-attention, side by side."""

    @register_to_config  # type: ignore[untyped-decorator]
    def __init__(
        self,
        image_width: int,
        token_width: int,
        tokens: int,
        layer_widths: Sequence[int],
        resampler: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        sizes = image_width, token_width, tokens
        self.image_proj = _Resampler(*sizes, **resampler) if resampler else _Projection(*sizes)
        # The even numbers are those of the UNet's self-attentions.
        self.ip_adapter = nn.ModuleDict(
            {
                str(2 * at + 1): nn.ModuleDict(
                    {f"to_{n}_ip": nn.Linear(token_width, width, bias=False) for n in "kv"}
                )
                for at, width in enumerate(layer_widths)
            }
        )

    def forward(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.image_proj(embedding)
        tokens = tokens.repeat(1, TOKENS // tokens.shape[1], 1)
        layers: Any = self.ip_adapter.values()
        keys, values = (torch.cat([e[f"to_{n}_ip"](tokens) for e in layers], -1) for n in "kv")
        return keys, values


class _Projection(nn.Module):
    def __init__(self, image_width: int, width: int, tokens: int) -> None:
        super().__init__()
        self.proj = nn.Linear(image_width, tokens * width)
        self.norm = nn.LayerNorm(width)

    def forward(self, embedding: Tensor) -> Any:
        return self.norm(self.proj(embedding).unflatten(1, (-1, *self.norm.normalized_shape)))


class _Resampler(nn.Module):
    """Learned tokens that attend to the image's patches."""

    def __init__(
        self, image_width: int, out: int, tokens: int, width: int, inner: int, depth: int
    ) -> None:
        super().__init__()
        self.latents = nn.Parameter(torch.empty(1, tokens, width))
        self.proj_in = nn.Linear(image_width, width)
        self.proj_out = nn.Linear(width, out)
        self.norm_out = nn.LayerNorm(out)
        self.layers: Any = nn.ModuleList(
            nn.ModuleList([_Gathering(width, inner), _feed_forward(width)]) for _ in range(depth)
        )

    def forward(self, patches: Tensor) -> Any:
        tokens = self.latents.expand(len(patches), -1, -1)
        patches = self.proj_in(patches)
        for gathering, feed_forward in self.layers:
            tokens = tokens + gathering(patches, tokens)
            tokens = tokens + feed_forward(tokens)
        return self.norm_out(self.proj_out(tokens))


class _Gathering(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.to_q, self.to_kv = (nn.Linear(width, n * inner, bias=False) for n in (1, 2))
        self.to_out = nn.Linear(inner, width, bias=False)

    def forward(self, patches: Tensor, tokens: Tensor) -> Any:
        tokens = self.norm2(tokens)
        keys, values = self.to_kv(torch.cat([self.norm1(patches), tokens], 1)).chunk(2, -1)
        return self.to_out(attended(self.to_q(tokens), keys, values, _HEAD))


def _feed_forward(width: int) -> nn.Module:
    up = nn.Linear(width, 4 * width, bias=False)
    down = nn.Linear(4 * width, width, bias=False)
    return nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)


def attended(queries: Tensor, keys: Tensor, values: Tensor, head: int) -> Tensor:
    """All are [rows, tokens, channels]."""
    q, k, v = (
        each.reshape(each.shape[0], -1, each.shape[2] // head, head).transpose(1, 2)
        for each in (queries, keys, values)
    )
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def config_of(sizes: Mapping[str, Sequence[int]], label: object) -> dict[str, Any]:
    """A file has no config, so it is read from the sizes of its tensors."""
    _refuse_those_for_transformers(sizes, label)
    keys = {int(found[1]): each for name, each in sizes.items() if (found := _KEYS.fullmatch(name))}
    config: dict[str, Any] = {}
    try:
        config["layer_widths"] = [keys[number][0] for number in sorted(keys)]
        config["token_width"] = width = keys[1][1]
        if "image_proj.latents" in sizes:
            _, config["tokens"], own_width = sizes["image_proj.latents"]
            config["image_width"] = sizes["image_proj.proj_in.weight"][1]
            inner = sizes["image_proj.layers.0.0.to_q.weight"][0]
            depth = sum(name.endswith(".0.to_q.weight") for name in sizes)
            config["resampler"] = {"width": own_width, "inner": inner, "depth": depth}
        else:
            rows, config["image_width"] = sizes["image_proj.proj.weight"]
            config["tokens"] = rows // width
        is_known = TOKENS % config["tokens"] == 0
    except (LookupError, ValueError, ArithmeticError):
        is_known = False
    if not is_known:
        raise FailedPreconditionError(
            f"{label} is not a plain or Plus IP-Adapter for SD or SDXL: the Full Face and FaceID "
            "kinds are not served, so use another"
        )
    return config


def _refuse_those_for_transformers(sizes: Mapping[str, Sequence[int]], label: object) -> None:
    for tensor, kind in _FOR_TRANSFORMERS.items():
        if tensor in sizes:
            raise FailedPreconditionError(
                f"{label} is {kind}, and only those for SD and SDXL are served: use one of those, "
                "or send the picture in reference_images to FLUX.1 Kontext or FLUX.2"
            )
