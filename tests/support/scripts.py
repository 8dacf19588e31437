"""Tiny pipelines as people's scripts hold them, and a quick compiler for `accelerate`."""

import copy
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import families, loras, transformer_models
from tests.support.checkpoints import tiny_vae
from tests.support.fakes import GraphCompiler
from tests.support.families import WIDTH, alive
from tests.support.pictures import diffusers_pipeline
from tests.support.transformer_models import heedful, vivid
from tests.support.zoo import photo, seeded
from warmkiln.errors import BuildFailedError
from warmkiln_service.acceleration import session
from warmkiln_service.backends.calls import build_call
from warmkiln_service.config.recipe import Recipe

_FLOW = diffusers.FlowMatchEulerDiscreteScheduler
SIZES = (64, 64), (96, 128)


@dataclass(eq=False)
class CallCompiler(GraphCompiler):
    """It traces and rewrites as a build does, in this process, and PyTorch runs the graph."""

    def install(self, monkeypatch):
        super().install(monkeypatch)
        monkeypatch.setattr(session, "open_backends", lambda *settings: {"inductor": self})
        monkeypatch.setattr(session, "BuildLauncher", lambda *settings: self)

    options = SimpleNamespace(model_dump=dict)

    async def launch(self, spec, description, add_files, destination, is_awaited):
        self.builds.append(spec.key["module"])
        await self.gate()
        if self.failure:
            raise BuildFailedError(self.failure)
        if files := self.graphs.get(spec.plan_digest):
            for name, content in files.items():
                (destination / name).write_bytes(content)
            return
        with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
            add_files(Path(scratch))
            (plan := Path(scratch, spec.plan_digest)).mkdir()
            recipe = Recipe(**description["recipe"])
            build_call(SimpleNamespace(build=self._export), recipe, Path(scratch), plan)
            self.graphs[spec.plan_digest] = {f.name: f.read_bytes() for f in plan.iterdir()}
            for file in plan.iterdir():
                file.replace(destination / file.name)


class Mixer(nn.Module):
    """A block that is nobody's but its script's."""

    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.to_q = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.gain = 1.5

    def forward(self, tokens, shift):
        query, key, value = self.to_q(self.norm(tokens) + shift).unsqueeze(1).chunk(3, -1)
        mixed = F.scaled_dot_product_attention(query, key, value).squeeze(1)
        return tokens + self.gain * self.out(activation(mixed + value.squeeze(1)))


def activation(tokens):
    return torch.tanh(tokens)


class MixerModel(diffusers.ModelMixin, diffusers.ConfigMixin):
    config_name = "config.json"

    def __init__(self):
        super().__init__()
        self.register_to_config()
        self.into = nn.Linear(4, WIDTH)
        self.blocks = nn.ModuleList([Mixer(), Mixer()])
        self.back = nn.Linear(WIDTH, 4)

    def forward(self, latents, time):
        tokens = self.into(latents.flatten(2).mT)
        shift = torch.full((len(tokens), 1, WIDTH), time).to(tokens)
        for block in self.blocks:
            tokens = block(tokens, shift)
        return self.back(tokens).mT.reshape(latents.shape)


class CommunityPipeline(diffusers.DiffusionPipeline):
    def __init__(self, transformer, vae):
        super().__init__()
        self.register_modules(transformer=transformer, vae=vae)

    @torch.no_grad()
    def __call__(self, width, height, num_inference_steps, generator, output_type):
        latents = torch.randn(1, 4, height // 8, width // 8, generator=generator)
        for step in range(num_inference_steps):
            latents = latents - self.transformer(latents, step / num_inference_steps)
        return [(self.vae.decode(latents).sample / 2 + 0.5).clamp(0, 1).numpy()]


def _pixart():
    transformer = alive(
        diffusers.PixArtTransformer2DModel,
        sample_size=32,
        num_layers=2,
        attention_head_dim=12,
        num_attention_heads=2,
        cross_attention_dim=24,
        caption_channels=2 * WIDTH,
    )
    parts = {"vae": vivid(alive(tiny_vae)), "scheduler": diffusers.DDIMScheduler()}
    return diffusers.PixArtSigmaPipeline(transformer=transformer, **parts, **families.t5())


def _flux_controlnet():
    parts = transformer_models.make("flux").components
    names = "attention_head_dim", "num_attention_heads", "joint_attention_dim", "axes_dims_rope"
    names += "pooled_projection_dim", "num_layers", "num_single_layers"
    sizes = {name: parts["transformer"].config[name] for name in names}
    controlnet = heedful(alive(diffusers.FluxControlNetModel, **sizes))
    return diffusers.FluxControlNetPipeline(controlnet=controlnet, **parts)


def _wan():
    transformer = alive(
        diffusers.WanTransformer3DModel,
        num_attention_heads=2,
        attention_head_dim=12,
        text_dim=2 * WIDTH,
        freq_dim=32,
        ffn_dim=32,
        num_layers=2,
    )
    vae = alive(diffusers.AutoencoderKLWan, base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    parts = {"transformer": heedful(transformer), "vae": vae, "scheduler": _FLOW(shift=3.0)}
    return diffusers.WanPipeline(**parts, **families.t5())


def _cogvideox():
    transformer = alive(
        diffusers.CogVideoXTransformer3DModel,
        num_attention_heads=2,
        attention_head_dim=16,
        in_channels=4,
        out_channels=4,
        time_embed_dim=8,
        text_embed_dim=2 * WIDTH,
        num_layers=2,
        use_rotary_positional_embeddings=True,
    )
    sizes = {"block_out_channels": (8,) * 4, "layers_per_block": 0, "norm_num_groups": 2}
    vae = alive(diffusers.AutoencoderKLCogVideoX, latent_channels=4, **sizes)
    parts = {"transformer": heedful(transformer), "vae": vae}
    scheduler = diffusers.CogVideoXDDIMScheduler()
    return diffusers.CogVideoXPipeline(scheduler=scheduler, **parts, **families.t5())


_PROMPT = {"prompt": "a red circle"}
_SHORT = {**_PROMPT, "max_sequence_length": 12}
# The first two have a family. Each is how to make it, and its own arguments.
PIPELINES = {
    "sd": (diffusers_pipeline, _PROMPT),
    "klein": (lambda: transformer_models.make("klein"), {**_PROMPT, "guidance_scale": 1.0}),
    "chroma": (lambda: transformer_models.make("chroma"), _SHORT),
    "pixart": (_pixart, {**_SHORT, "use_resolution_binning": False}),
    "flux-controlnet": (_flux_controlnet, {**_SHORT, "control_image": photo()}),
    "wan": (_wan, {**_SHORT, "num_frames": 9}),
    "cogvideox": (_cogvideox, {**_SHORT, "num_frames": 9}),
    "community": (lambda: CommunityPipeline(alive(MixerModel), vivid(alive(tiny_vae))), {}),
}


def make(name):
    with seeded():
        pipeline = PIPELINES[name][0]()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(name, pipeline, size=SIZES[0], seed=0, **changes):
    usual = {"width": size[0], "height": size[1], "num_inference_steps": 2, "output_type": "np"}
    usual["generator"] = torch.Generator().manual_seed(seed)
    return np.asarray(pipeline(**usual | PIPELINES[name][1] | changes)[0])


def decibels(first, second):
    assert first.shape == second.shape
    error = np.mean((first.astype(float) - second) ** 2)
    return -10 * math.log10(error) if error else math.inf


def lora_for(pipeline, seed, targets=("to_q", "to_v"), **settings):
    """For `load_lora_weights`."""
    part = "unet" if hasattr(pipeline, "unet") else "transformer"
    with seeded(seed):
        tensors = loras.trained(copy.deepcopy(getattr(pipeline, part)), list(targets), **settings)
    return loras.in_peft_style({part: tensors})
