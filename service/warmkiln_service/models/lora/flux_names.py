"""The names of FLUX's layers in its makers' code, which joins some that diffusers keeps apart."""

import itertools
from collections.abc import Iterator
from typing import Any

from warmkiln_service.models.lora.targets import Target

_QKV = "attn.to_q", "attn.to_k", "attn.to_v"
_EMBEDDERS = {"time_in": "timestep", "vector_in": "text", "guidance_in": "guidance"}
_OUTSIDE_BLOCKS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    **{
        f"{theirs}.{layer}": f"time_text_embed.{ours}_embedder.linear_{number}"
        for theirs, ours in _EMBEDDERS.items()
        for number, layer in enumerate(("in_layer", "out_layer"), 1)
    },
}
_IN_DOUBLE_BLOCKS = {
    "img_attn.qkv": _QKV,
    "txt_attn.qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
    "img_attn.proj": ("attn.to_out.0",),
    "txt_attn.proj": ("attn.to_add_out",),
    "img_attn.norm.query_norm": ("attn.norm_q",),
    "img_attn.norm.key_norm": ("attn.norm_k",),
    "txt_attn.norm.query_norm": ("attn.norm_added_q",),
    "txt_attn.norm.key_norm": ("attn.norm_added_k",),
    "img_mlp.0": ("ff.net.0.proj",),
    "img_mlp.2": ("ff.net.2",),
    "txt_mlp.0": ("ff_context.net.0.proj",),
    "txt_mlp.2": ("ff_context.net.2",),
    "img_mod.lin": ("norm1.linear",),
    "txt_mod.lin": ("norm1_context.linear",),
}
# XLabs numbers the two streams.
_IN_DOUBLE_BLOCKS |= {
    f"{layer}{number}": _IN_DOUBLE_BLOCKS[f"{stream}_attn.{layer}"]
    for number, stream in enumerate(("img", "txt"), 1)
    for layer in ("qkv", "proj")
}
_IN_SINGLE_BLOCKS = {
    "linear1": (*_QKV, "proj_mlp"),
    "linear2": ("proj_out",),
    "modulation.lin": ("norm.linear",),
    "norm.query_norm": ("attn.norm_q",),
    "norm.key_norm": ("attn.norm_k",),
    "qkv": _QKV,
    "proj": ("proj_out",),
}
_BLOCKS = (
    ("double_blocks", "transformer_blocks", _IN_DOUBLE_BLOCKS),
    ("single_blocks", "single_transformer_blocks", _IN_SINGLE_BLOCKS),
)


def flux_layers(flux: Any) -> dict[str, tuple[Target, ...]]:
    present = dict(flux.named_modules())
    named: dict[str, tuple[Target, ...]] = {
        theirs: (Target(ours),) for theirs, ours in _OUTSIDE_BLOCKS.items() if ours in present
    }
    named["final_layer.adaLN_modulation.1"] = (Target("norm_out.linear", is_swapped=True),)
    for their_list, our_list, layers in _BLOCKS:
        for at, (theirs, ours) in itertools.product(range(len(present[our_list])), layers.items()):
            paths = [f"{our_list}.{at}.{each}" for each in ours]
            named[f"{their_list}.{at}.{theirs}"] = tuple(_joined(present, paths))
    # Its makers' norms call their weight a scale.
    return named | {f"{name}.scale": each for name, each in named.items() if name.endswith("_norm")}


def _joined(layers: dict[str, Any], paths: list[str]) -> Iterator[Target]:
    ends = list(itertools.accumulate((len(layers[each].weight) for each in paths), initial=0))
    for path, (start, end) in zip(paths, itertools.pairwise(ends), strict=True):
        yield Target(path, range(start, end) if len(paths) > 1 else None)
