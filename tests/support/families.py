"""A tiny checkpoint of every family, made of diffusers' real classes."""

import shutil
import string

import diffusers
import torch
import transformers
from diffusers.models import StableCascadeUNet
from diffusers.pipelines.stable_cascade.pipeline_stable_cascade import PaellaVQModel

from tests.support.checkpoints import (
    WEIGHTS,
    edit_json,
    edit_weights,
    tiny_text,
    tiny_vae,
    write_tiny_sd2,
    write_tiny_sdxl,
)
from warmkiln_service.models.sources.source import DEMO_FOLDER

WIDTH = 32


def alive(make, *arguments, **settings):
    """With no parameter left at zero: such a layer would hide whatever comes before it."""
    module = make(*arguments, **settings).requires_grad_(False)
    for parameter in module.parameters():
        if not parameter.any():
            parameter.normal_(std=parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1)
    return module.eval()


def _clip(kind=transformers.CLIPTextModelWithProjection):
    tokenizer = transformers.CLIPTokenizer.from_pretrained(DEMO_FOLDER / "tokenizer")
    return {"tokenizer": tokenizer, "text_encoder": alive(kind, tiny_text(tokenizer, WIDTH))}


def t5():
    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁a", "▁red", "▁blue", *string.ascii_lowercase]
    vocabulary = [(piece, -1.0) for piece in pieces]
    sizes = {"d_model": 2 * WIDTH, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(pieces), feed_forward_proj="gated-gelu", **sizes)
    return {
        "tokenizer": transformers.T5Tokenizer(vocabulary, extra_ids=0, model_max_length=512),
        "text_encoder": alive(transformers.T5EncoderModel, config),
    }


def _numbered(parts, number):
    return {f"{name}_{number}": part for name, part in parts.items()}


def _vision():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.CLIPVisionConfig(
        projection_dim=WIDTH, num_hidden_layers=1, image_size=32, patch_size=16, **sizes
    )
    processor = transformers.CLIPImageProcessorPil(size=32, crop_size=32)
    return alive(transformers.CLIPVisionModelWithProjection, config), processor


def flow_vae():
    plain = {"use_quant_conv": False, "use_post_quant_conv": False}
    return alive(tiny_vae, latent_channels=16, shift_factor=0.06, scaling_factor=1.5, **plain)


def _with_scheduler(folder, kind, **settings):
    old = kind.load_config(folder / "scheduler")
    kind.from_config(old, **settings).save_pretrained(folder / "scheduler")
    edit_json(folder / "model_index.json", scheduler=["diffusers", kind.__name__])


def write_inpainting(folder):
    write_tiny_sd2(folder, in_channels=9)
    edit_json(folder / "model_index.json", _class_name="StableDiffusionInpaintPipeline")


def write_lcm(folder):
    _with_scheduler(write_tiny_sd2(folder, time_cond_proj_dim=16), diffusers.LCMScheduler)


def write_turbo(folder):
    kind = diffusers.EulerAncestralDiscreteScheduler
    _with_scheduler(write_tiny_sdxl(folder), kind, timestep_spacing="trailing")


def write_refiner(folder):
    """It has one text encoder, and an aesthetic score in place of the target size."""
    write_tiny_sdxl(folder, cross_attention_dim=32, projection_class_embeddings_input_dim=72)
    edit_weights(folder / "unet" / WEIGHTS, lambda tensors: tensors["conv_out.weight"].neg_())
    shutil.rmtree(folder / "text_encoder")
    shutil.rmtree(folder / "tokenizer")
    edit_json(
        folder / "model_index.json",
        _class_name="StableDiffusionXLImg2ImgPipeline",
        text_encoder=[None, None],
        tokenizer=[None, None],
        requires_aesthetics_score=True,
        force_zeros_for_empty_prompt=False,
    )


def sd3_pipeline():
    transformer = alive(
        diffusers.SD3Transformer2DModel,
        sample_size=8,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=2 * WIDTH,
        caption_projection_dim=WIDTH,
        pooled_projection_dim=2 * WIDTH,
        pos_embed_max_size=12,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=flow_vae(),
        **_clip(),
        **_numbered(_clip(), 2),
        **_numbered(t5(), 3),
    )


def flux_pipeline(is_dev=True):
    transformer = alive(
        diffusers.FluxTransformer2DModel,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=2 * WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(4, 6, 6),
        guidance_embeds=is_dev,
    )
    return diffusers.FluxPipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=is_dev),
        vae=flow_vae(),
        **_clip(transformers.CLIPTextModel),
        **_numbered(t5(), 2),
    )


def write_sd3(folder):
    sd3_pipeline().save_pretrained(folder)


def write_flux(folder, is_dev=True):
    flux_pipeline(is_dev).save_pretrained(folder)


def write_kandinsky(folder):
    """As it is published: the decoder, and the prior in a folder of its own."""
    encoder, processor = _vision()
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
    prior = alive(diffusers.PriorTransformer, embedding_dim=WIDTH, **sizes)
    prior.clip_std.fill_(2)
    diffusers.KandinskyV22PriorPipeline(
        prior=prior,
        image_encoder=encoder,
        image_processor=processor,
        scheduler=diffusers.UnCLIPScheduler(
            variance_type="fixed_small_log", prediction_type="sample", clip_sample_range=10.0
        ),
        **_clip(),
    ).save_pretrained(prior_of(folder))
    unet = alive(
        diffusers.UNet2DConditionModel,
        sample_size=8,
        out_channels=8,
        block_out_channels=(32, 64),
        down_block_types=("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
        up_block_types=("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        layers_per_block=1,
        addition_embed_type="image",
        encoder_hid_dim=WIDTH,
        encoder_hid_dim_type="image_proj",
        cross_attention_dim=WIDTH,
        attention_head_dim=16,
        resnet_time_scale_shift="scale_shift",
    )
    movq = alive(
        diffusers.VQModel,
        block_out_channels=(32,) * 4,
        down_block_types=("DownEncoderBlock2D",) * 3 + ("AttnDownEncoderBlock2D",),
        up_block_types=("AttnUpDecoderBlock2D",) + ("UpDecoderBlock2D",) * 3,
        latent_channels=4,
        vq_embed_dim=4,
        norm_type="spatial",
    )
    scheduler = diffusers.DDPMScheduler(beta_start=0.00085, beta_end=0.012)
    diffusers.KandinskyV22Pipeline(unet, scheduler, movq).save_pretrained(folder)


def write_cascade(folder):
    def unet(**settings):
        layers = {f"{side}_num_layers_per_block": (1, 1) for side in ("down", "up")}
        widths = {"conditioning_dim": WIDTH, "clip_text_pooled_in_channels": WIDTH}
        sizes = {"block_out_channels": (32, 32), "num_attention_heads": (2, 2)}
        made = alive(StableCascadeUNet, **layers, **widths, **sizes, **settings)
        for name, weight in made.named_parameters():
            if weight.ndim == 2 or name.startswith("clf"):
                gain = 4 if "attention.to_" in name else 1
                weight.normal_(std=gain * weight[0].numel() ** -0.5)
        return made

    text, (encoder, processor) = _clip(), _vision()
    reads = {"clip_text_in_channels": WIDTH, "clip_image_in_channels": WIDTH}
    diffusers.StableCascadePriorPipeline(
        prior=unet(switch_level=(False,), **reads),
        scheduler=diffusers.DDPMWuerstchenScheduler(),
        image_encoder=encoder,
        feature_extractor=processor,
        **text,
    ).save_pretrained(prior_of(folder))
    latents = {"in_channels": 4, "out_channels": 4, "patch_size": 2, "effnet_in_channels": 16}
    vqgan = alive(PaellaVQModel, embed_dim=32, bottleneck_blocks=1, scale_factor=0.005)
    diffusers.StableCascadeDecoderPipeline(
        decoder=unet(pixel_mapper_in_channels=3, timestep_conditioning_type=("sca",), **latents),
        scheduler=diffusers.DDPMWuerstchenScheduler(),
        vqgan=vqgan,
        **text,
    ).save_pretrained(folder)
    edit_json(folder / "model_index.json", vqgan=["wuerstchen", "PaellaVQModel"])  # as published


def write_pixart(folder):
    """A family that warmkiln does not declare."""
    transformer = alive(
        diffusers.PixArtTransformer2DModel,
        sample_size=32,
        num_layers=1,
        attention_head_dim=12,
        num_attention_heads=2,
        cross_attention_dim=24,
        caption_channels=2 * WIDTH,
    )
    diffusers.PixArtSigmaPipeline(
        transformer=transformer, vae=alive(tiny_vae), scheduler=diffusers.DDIMScheduler(), **t5()
    ).save_pretrained(folder)


def write_controlnet(folder, model, **settings):
    unet = diffusers.UNet2DConditionModel.from_pretrained(model / "unet")
    widths = {"conditioning_embedding_out_channels": (8, 8, 16, 16)}
    widths["conditioning_channels"] = settings.get("conditioning_channels", 3)
    net = alive(diffusers.ControlNetModel.from_unet, unet, load_weights_from_unet=False, **widths)
    for layer in net.controlnet_cond_embedding.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight *= 3  # or else little of the picture gets through its eight layers
    net.register_to_config(**settings)
    net.save_pretrained(folder)


def sharpen(folder):
    """Fresh weights barely heed the prompt or the image, and their output is lost in the noise."""
    heeding = "attn2.to_v", "add_v_proj", "text_embedder.linear_2"

    def amplify(tensors):
        for name, tensor in tensors.items():
            layer = name.removesuffix(".weight")
            tensor *= (
                15 if layer.endswith(heeding) else 3 if layer in ("conv_out", "proj_out") else 1
            )

    def amplify_the_mean(tensors):
        if "quant_conv.weight" in tensors:
            tensors["quant_conv.weight"][:4] *= 30

    for part in ("unet", "transformer"):
        if (folder / part).exists():
            edit_weights(folder / part / WEIGHTS, amplify)
    if (folder / "vae").exists():
        edit_weights(folder / "vae" / WEIGHTS, amplify_the_mean)


def prior_of(folder):
    return folder.with_name(f"{folder.name}-prior")


WRITERS = {
    "sd": write_tiny_sd2,
    "inpainting": write_inpainting,
    "lcm": write_lcm,
    "sdxl": write_tiny_sdxl,
    "refiner": write_refiner,
    "turbo": write_turbo,
    "sd3": write_sd3,
    "flux": write_flux,
    "schnell": lambda folder: write_flux(folder, is_dev=False),
    "kandinsky": write_kandinsky,
    "cascade": write_cascade,
    "pixart": write_pixart,
}
