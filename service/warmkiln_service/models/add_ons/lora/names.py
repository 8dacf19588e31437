"""The names that trainers give a model's layers. All are compared with underscores for dots."""

import re
from collections.abc import Iterator

from torch import nn

from warmkiln_service.models.add_ons.lora.aliases import Aliases, aliased_layers
from warmkiln_service.models.add_ons.lora.fused import Named, fused_and_split_names
from warmkiln_service.models.add_ons.lora.targets import Target

# A pattern for what a key starts with -> the part's role. Longer ones come first.
_PREFIXES = {
    "lora_(unet|transformer)_": "denoiser",
    "lora_te1?_": "text_encoder",
    "lora_te2_": "text_encoder_2",
    "lora_te3_": "text_encoder_3",
    # ComfyUI's have its name for the encoder, such as clip_l or qwen3_4b, or have none.
    "text_encoders_clip_g_transformer_": "text_encoder_2",
    "text_encoders_(t5xxl_)?transformer_(?=encoder_block|shared)": "text_encoder_3",
    "text_encoders_([a-z0-9]+_){0,3}?transformer_": "text_encoder",
    # The Open Model Initiative's.
    "clip_l_(?=text_)": "text_encoder",
    "clip_g_(?=text_)": "text_encoder_2",
    "t5_(?=encoder_block)": "text_encoder_3",
    "text_encoder_2_": "text_encoder_2",
    "text_encoder_3_": "text_encoder_3",
    "text_encoder_": "text_encoder",
    "unet_|transformer_(?!blocks)|lycoris_": "denoiser",
}
_PEFT = "base_model_model_"  # it comes before a prefix, or after one, or in place of one
_AROUND_A_DENOISER = re.compile(rf"^({_PEFT}|(model_)?diffusion_model_|_)+")
# Which of these an encoder has depends on its class, and on the version of transformers.
_AROUND_AN_ENCODER = re.compile(rf"^({_PEFT}|(text_|language_)?model_|_)+")
_FOR_PICTURES = re.compile("(visual|vision_tower|multi_modal_projector)_")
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


def flat(name: str) -> str:
    return name.replace(".", "_")


def role_and_layer(key: str) -> tuple[str, str]:
    name = flat(key).replace("_processor_", "_").removeprefix(_PEFT)
    role = "denoiser"
    for prefix, meant in _PREFIXES.items():
        if found := re.match(prefix, name):
            name = name[found.end() :]
            role = meant
            break
    return role, (_AROUND_A_DENOISER if role == "denoiser" else _AROUND_AN_ENCODER).sub("", name)


def denoiser_layers(module: nn.Module, aliases: Aliases) -> Named:
    """What each name changes. It is several layers where the trainer has joined them."""
    aliased = aliased_layers(module, aliases)
    named = {**fused_and_split_names(module, aliased), **_layers(module), **aliased}
    layers = {flat(name): targets for name, targets in named.items()}
    # Once flat, the prefix of `transformer.blocks` cannot be told from `transformer_blocks`.
    prefixed = {f"transformer_{n}": each for n, each in layers.items() if n.startswith("blocks_")}
    return prefixed | layers


def encoder_layers(module: nn.Module) -> Named:
    return {_AROUND_AN_ENCODER.sub("", flat(name)): each for name, each in _layers(module).items()}


def is_cut_off(name: str, layers: Named) -> bool:
    """Whether it is of what a language model's file may lack: its last layers, or its eyes."""
    if tower := _FOR_PICTURES.match(name):
        return not any(each.startswith(tower[0]) for each in layers)
    return name == "norm" or re.sub(r"^layers_\d+_", "layers_0_", name) in layers


def _layers(module: nn.Module) -> Named:
    return {
        name: (Target(path),)
        for path, layer in module.named_modules()
        if getattr(layer, "weight", None) is not None
        for name in _names(module, path)
    }


def _names(module: nn.Module, path: str) -> Iterator[str]:
    yield path
    if path.endswith("to_out.0"):
        yield path.removesuffix(".0")
    if projection := re.fullmatch(r"(.+)\.(q|k|v|out)_proj", path):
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
