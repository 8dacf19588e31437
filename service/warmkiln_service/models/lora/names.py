"""The names that trainers give a model's layers. All are compared with underscores for dots."""

import re
from collections.abc import Iterator, Mapping

from torch import nn

from warmkiln_service.models.lora.aliases import Aliases, aliased_layers
from warmkiln_service.models.lora.targets import Target

# What a key starts with -> the part's role. Longer ones come first.
_PREFIXES = {
    "lora_unet_": "denoiser",
    "lora_transformer_": "denoiser",
    "lora_te_": "text_encoder",
    "lora_te1_": "text_encoder",
    "lora_te2_": "text_encoder_2",
    "lora_te3_": "text_encoder_3",
    "text_encoders_clip_l_transformer_": "text_encoder",
    "text_encoders_clip_h_transformer_": "text_encoder",
    "text_encoders_clip_g_transformer_": "text_encoder_2",
    "text_encoders_t5xxl_transformer_": "text_encoder_3",
    "text_encoder_2_": "text_encoder_2",
    "text_encoder_3_": "text_encoder_3",
    "text_encoder_": "text_encoder",
    "unet_": "denoiser",
    "transformer_": "denoiser",
    "diffusion_model_": "denoiser",
    "model_diffusion_model_": "denoiser",
    "lycoris_": "denoiser",
    "base_model_model_": "denoiser",
}
# Stable Diffusion's original code, whose names kohya's SDXL LoRAs use.
_ORIGINAL = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
_IN_RESNETS = {
    "norm1": "in_layers.0",
    "norm2": "out_layers.0",
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_IN_A_BLOCK = re.compile(r"(down|mid|up)_blocks?(?:\.(\d+))?\.(\w+)\.(\d+)\.(.+)")


def role_and_layer(key: str) -> tuple[str, str]:
    flat = key.replace(".", "_").replace("_processor_", "_")
    for prefix, role in _PREFIXES.items():
        if flat.startswith(prefix) and not flat.startswith("transformer_blocks"):
            return role, flat.removeprefix(prefix).removeprefix("text_model_")
    return "denoiser", flat


def layers_by_name(module: nn.Module, aliases: Aliases = ()) -> Mapping[str, tuple[Target, ...]]:
    """What each name changes. It is several layers where the trainer has joined them."""
    named: dict[str, tuple[Target, ...]] = {
        name: (Target(path),)
        for path, layer in module.named_modules()
        if getattr(layer, "weight", None) is not None
        for name in _names(module, path)
    }
    named |= aliased_layers(module, aliases)
    return {name.replace(".", "_"): targets for name, targets in named.items()}


def _names(module: nn.Module, path: str) -> Iterator[str]:
    yield path.removeprefix("text_model.")
    if path.endswith("to_out.0"):
        yield path.removesuffix(".0")
    if projection := re.fullmatch(r"(?:text_model\.)?(.+)\.(q|k|v|out)_proj", path):
        yield f"{projection[1]}.to_{projection[2]}"
    if path in _ORIGINAL:
        yield _ORIGINAL[path]
    if block := _IN_A_BLOCK.fullmatch(path):
        side, level, kind, index, rest = block.groups()
        yield _original(module, side, int(level or 0), kind, int(index), rest)


def _original(unet: nn.Module, side: str, level: int, kind: str, index: int, rest: str) -> str:
    inner = _IN_RESNETS.get(rest, rest) if kind == "resnets" else rest
    place = int(kind == "attentions")
    if side == "mid":
        return f"middle_block.{2 * index + place}.{inner}"
    width = len(list(unet.get_submodule("up_blocks.0.resnets").children()))
    if kind == "downsamplers":
        return f"input_blocks.{(level + 1) * width}.0.op"
    if kind == "upsamplers":
        after = 1 + hasattr(unet.get_submodule(f"up_blocks.{level}"), "attentions")
        return f"output_blocks.{(level + 1) * width - 1}.{after}.conv"
    if side == "down":
        return f"input_blocks.{level * width + index + 1}.{place}.{inner}"
    return f"output_blocks.{level * width + index}.{place}.{inner}"
