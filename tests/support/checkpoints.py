"""Checkpoints for tests, made of diffusers' real classes."""

import json
import shutil

import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    EulerDiscreteScheduler,
    StableDiffusionPipeline,
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
)
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from safetensors.torch import load_file, save_file
from transformers import (
    CLIPConfig,
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    CLIPTokenizer,
)

from warmkiln_service.config.models import ModelSettings
from warmkiln_service.models.random.checkpoints import randomised
from warmkiln_service.models.sources.source import DEMO_FOLDER
from warmkiln_service.models.sources.weight_store import open_weight_store
from warmkiln_service.pipeline.loading.loader import Loader

WEIGHTS = "diffusion_pytorch_model.safetensors"


def load(source, data_dir, precisions=None, **settings):
    with open_weight_store(data_dir) as weight_store:
        chosen = ModelSettings(source=str(source), **settings)
        return Loader(weight_store, torch.device("cpu")).model("test", chosen, None, precisions)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(path, change):
    """Writes into the same file, as `cp` does."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, staged := path.with_suffix(".new"))
    path.write_bytes(staged.read_bytes())
    staged.unlink()


def fine_tune(folder, parts=("unet", "vae")):
    generator = torch.Generator().manual_seed(1)

    def nudge(tensors):
        for tensor in tensors.values():
            tensor *= 1 + 0.2 * torch.randn(tensor.shape, generator=generator)

    for part in parts:
        edit_weights(folder / part / WEIGHTS, nudge)
    return folder


def write_fine_tune(folder, parts=("unet", "vae")):
    return fine_tune(shutil.copytree(DEMO_FOLDER, folder), parts)


def tiny_text(tokenizer, width):
    return CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=64,
        projection_dim=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        hidden_act="gelu",
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )


def tiny_vae(**settings):
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 16, 32, 32),
        norm_num_groups=8,
        **settings,
    )


def write_tiny_sd2(folder, **unet_settings):
    """What sets SD 2 apart: linear projections, heads by level, v-prediction and "!" padding."""
    generator = torch.Generator().manual_seed(0)
    tokenizer = CLIPTokenizer.from_pretrained(DEMO_FOLDER / "tokenizer", pad_token="!")
    text = tiny_text(tokenizer, 48)
    unet = {
        "sample_size": 8,
        "block_out_channels": (32, 64),
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "layers_per_block": 1,
        "cross_attention_dim": 48,
        "attention_head_dim": (2, 4),
        "use_linear_projection": True,
        "upcast_attention": True,
    } | unet_settings
    StableDiffusionPipeline(
        unet=randomised(lambda: UNet2DConditionModel(**unet), generator),
        vae=randomised(tiny_vae, generator),
        text_encoder=randomised(lambda: CLIPTextModel(text), generator),
        tokenizer=tokenizer,
        scheduler=DDIMScheduler(
            beta_schedule="scaled_linear",
            beta_start=0.00085,
            beta_end=0.012,
            prediction_type="v_prediction",
            clip_sample=False,
            steps_offset=1,
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return folder


def write_tiny_sdxl(folder, **unet_settings):
    """What sets SDXL apart: two text encoders, and the size and a pooled prompt as conditions."""
    generator = torch.Generator().manual_seed(0)
    tokenizer = CLIPTokenizer.from_pretrained(DEMO_FOLDER / "tokenizer")
    first, second = tiny_text(tokenizer, 16), tiny_text(tokenizer, 32)
    unet = {
        "sample_size": 8,
        "block_out_channels": (32, 64),
        "down_block_types": ("DownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "layers_per_block": 1,
        "cross_attention_dim": 48,
        "attention_head_dim": (2, 4),
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 6 * 8 + 32,
    } | unet_settings
    StableDiffusionXLPipeline(
        unet=randomised(lambda: UNet2DConditionModel(**unet), generator),
        vae=randomised(tiny_vae, generator),
        text_encoder=randomised(lambda: CLIPTextModel(first), generator),
        text_encoder_2=randomised(lambda: CLIPTextModelWithProjection(second), generator),
        tokenizer=tokenizer,
        tokenizer_2=CLIPTokenizer.from_pretrained(DEMO_FOLDER / "tokenizer", pad_token="!"),
        scheduler=EulerDiscreteScheduler(
            beta_schedule="scaled_linear",
            beta_start=0.00085,
            beta_end=0.012,
            timestep_spacing="leading",
            steps_offset=1,
        ),
    ).save_pretrained(folder)
    return folder


def add_safety_checker(folder, threshold):
    """It catches a picture whose cosine with a concept is above `threshold`."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 32, "patch_size": 16}
    checker = StableDiffusionSafetyChecker(CLIPConfig(vision_config=vision, projection_dim=8))
    checker.concept_embeds_weights.fill_(threshold)
    checker.save_pretrained(folder / "safety_checker")
    (folder / "feature_extractor").mkdir()
    old_style = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 32, "crop_size": 32}
    (folder / "feature_extractor/preprocessor_config.json").write_text(json.dumps(old_style))
    edit_json(
        folder / "model_index.json",
        safety_checker=["stable_diffusion", "StableDiffusionSafetyChecker"],
        feature_extractor=["transformers", "CLIPFeatureExtractor"],
    )
