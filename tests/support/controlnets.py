"""Tiny ControlNets for the transformers, their cases, and diffusers' own pipelines for them."""

import copy
import functools
import inspect
import zlib

import diffusers
import torch
from PIL import Image

from tests.support import transformer_models
from tests.support.families import WIDTH, alive
from tests.support.zoo import photo, seeded

_HEADS = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
_FLUX = functools.partial(
    diffusers.FluxControlNetModel,
    num_layers=1,
    num_single_layers=0,
    joint_attention_dim=2 * WIDTH,
    pooled_projection_dim=WIDTH,
    guidance_embeds=True,
    **_HEADS,
)
_QWEN = functools.partial(
    diffusers.QwenImageControlNetModel, num_layers=2, joint_attention_dim=WIDTH, **_HEADS
)
_Z = functools.partial(
    diffusers.ZImageControlNetModel,
    control_layers_places=[0, 1],
    control_in_dim=16,
    dim=48,
    n_heads=3,
    n_kv_heads=3,
    n_refiner_layers=1,
)
_Z2 = functools.partial(_Z, control_in_dim=33, control_refiner_layers_places=[0])
# Each with the model that its cases use.
NETS = {
    "flux-edges": ("flux", _FLUX),
    "flux-union": ("flux", functools.partial(_FLUX, num_single_layers=1, num_mode=10)),
    "flux-xlabs": (
        "flux",
        functools.partial(_FLUX, conditioning_embedding_channels=16, patch_size=2),
    ),
    "qwen-union": ("qwen-image", _QWEN),
    "z-union": ("z-image-turbo", _Z),
    "z-union-2.0": (
        "z-image-turbo",
        functools.partial(_Z2, add_control_noise_refiner="control_layers"),
    ),
    "z-union-2.1": (
        "z-image",
        functools.partial(_Z2, add_control_noise_refiner="control_noise_refiner"),
    ),
}
_FLUX_MODES = "canny", "tile", "depth", "blur", "pose"  # as the card of InstantX's Union lists them
_PIPELINES = {
    "FluxPipeline": "FluxControlNetPipeline",
    "QwenImagePipeline": "QwenImageControlNetPipeline",
    "ZImagePipeline": "ZImageControlNetPipeline",
}


@functools.cache
def net(name):
    with seeded(zlib.crc32(name.encode())):
        return lively(alive(NETS[name][1]))


def lively(made):
    """Or else little of the picture gets through the eight layers that read its pixels."""
    for layer in made.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight *= 3
    return transformer_models.heedful(made)


def written(names, home):
    for name in names:
        if not (home / name).exists():
            net(name).save_pretrained(home / name)
    return {name: str(home / name) for name in names}


def control(name, turn=90, **options):
    mode = {"mode": "pose"} if name == "flux-union" else {}
    return {"name": name, "image": photo(turn=turn)} | mode | options


def steered(plain, controls, request):
    """diffusers' pipeline with those ControlNets, and its arguments. One may come as a module."""
    kind = getattr(diffusers, _PIPELINES[type(plain).__name__])
    named = {each["name"]: each.get("net") or net(each["name"]) for each in controls}
    nets, is_one = list(map(copy.deepcopy, named.values())), len(controls) == 1
    taken = inspect.signature(kind).parameters
    parts = {name: each for name, each in plain.components.items() if name in taken}
    several = getattr(diffusers, type(nets[0]).__name__.replace("Control", "MultiControl"), None)
    pipeline = kind(**parts, controlnet=nets[0] if is_one else several(nets))
    pipeline.set_progress_bar_config(disable=True)
    size = request["width"], request["height"]
    lists = {
        "control_image": [e["image"].resize(size, Image.Resampling.LANCZOS) for e in controls],
        "controlnet_conditioning_scale": [float(each.get("scale", 1)) for each in controls],
    }
    for name, usual in (("start", 0.0), ("end", 1.0)):
        if not is_one or name in controls[0]:  # or diffusers would drop all but the first
            lists[f"control_guidance_{name}"] = [each.get(name, usual) for each in controls]
    if any("mode" in each for each in controls):
        lists["control_mode"] = [
            _FLUX_MODES.index(each["mode"]) if "mode" in each else None for each in controls
        ]
    return pipeline, request | {name: each[0] if is_one else each for name, each in lists.items()}
