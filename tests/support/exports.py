"""Writes a diffusers folder as ONNX, with the files and names that Optimum gives."""

import shutil

import torch
from torch import nn

from tests.support.checkpoints import edit_json
from tests.support.pictures import diffusers_pipeline


class _Calling(nn.Module):
    def __init__(self, module, call):
        super().__init__()
        self.module, self.call = module, call

    def forward(self, *tensors):
        return self.call(*tensors)


def _text(encoder, ids):
    result = encoder(ids, output_hidden_states=True)
    return result[0], result[1].clone(), *(each.clone() for each in result.hidden_states)


def export_pipeline(source, folder, fixed=False):
    pipeline = diffusers_pipeline(source)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copytree(folder / "vae", folder / "vae_encoder")
    (folder / "vae").rename(folder / "vae_decoder")
    edit_json(folder / "model_index.json", _class_name=f"ORT{type(pipeline).__name__}")

    def write(name, module, call, inputs, outputs):
        free = {key: [0, *{4: [2, 3], 3: [1]}.get(each.ndim, [])] for key, each in inputs.items()}
        torch.onnx.export(
            _Calling(module, call).eval(),
            tuple(inputs.values()),
            folder / name / "model.onnx",
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=None if fixed else {k: v for k, v in free.items() if inputs[k].ndim},
            dynamo=False,
        )

    unet, vae = pipeline.unet, pipeline.vae
    side, scale = unet.config.sample_size, pipeline.vae_scale_factor
    latents, pixels = torch.rand(2, 4, side, side), torch.rand(1, 3, side * scale, side * scale)
    given = {"sample": latents, "timestep": torch.tensor(1.0)}
    given["encoder_hidden_states"] = torch.rand(2, 77, unet.config.cross_attention_dim)
    if second := getattr(pipeline, "text_encoder_2", None):
        given["text_embeds"] = torch.rand(2, second.config.projection_dim)
        given["time_ids"] = torch.rand(2, 6)

    def step(sample, timestep, prompt, *added):
        conditions = dict(zip(("text_embeds", "time_ids"), added, strict=False))
        return unet(sample, timestep, prompt, added_cond_kwargs=conditions).sample

    write("unet", unet, step, given, ["out_sample"])
    decode, encode = lambda x: vae.decode(x).sample, lambda x: vae.encode(x).latent_dist.parameters
    write("vae_decoder", vae, decode, {"latent_sample": latents[:1]}, ["decoded"])
    write("vae_encoder", vae, encode, {"sample": pixels}, ["latent_parameters"])
    firsts = {"text_encoder": ["last_hidden_state", "pooler_output"]}
    firsts |= {"text_encoder_2": ["text_embeds", "last_hidden_state"]} if second else {}
    for name, first in firsts.items():
        encoder, ids = getattr(pipeline, name), torch.ones(1, 77, dtype=torch.int32)
        layers = [f"hidden_states.{at}" for at in range(encoder.config.num_hidden_layers + 1)]
        write(name, encoder, lambda x, e=encoder: _text(e, x), {"input_ids": ids}, first + layers)
    if checker := getattr(pipeline, "safety_checker", None):
        seen = torch.rand(1, 3, *[checker.config.vision_config.image_size] * 2)
        given = {"clip_input": seen, "images": pixels.permute(0, 2, 3, 1)}
        write("safety_checker", checker, checker.forward_onnx, given, ["out", "has_nsfw_concepts"])
    return folder
