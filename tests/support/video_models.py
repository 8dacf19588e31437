"""Tiny checkpoints of the video families, and of undeclared video pipelines."""

from functools import partial

import diffusers
import transformers
from diffusers.pipelines.ltx2 import LTX2TextConnectors
from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder
from tokenizers.pre_tokenizers import ByteLevel

from tests.support import families, transformer_models
from tests.support.checkpoints import tiny_vae
from tests.support.families import WIDTH, alive

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_TEXT_WIDTH = 2 * WIDTH  # of the tiny T5
_CLIP_TOKENS = 5


def umt5():
    tokenizer = families.t5()["tokenizer"]
    sizes = {"d_model": _TEXT_WIDTH, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = transformers.UMT5Config(vocab_size=len(tokenizer), **sizes)
    return {"tokenizer": tokenizer, "text_encoder": alive(transformers.UMT5EncoderModel, config)}


def wan_vae(**settings):
    usual = {"base_dim": 8, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1}
    return alive(diffusers.AutoencoderKLWan, **usual | settings)


def wan_22_vae(**settings):
    """The 5B's, which works on patches."""
    sides = {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    return wan_vae(is_residual=True, **sides | settings)


def wan_transformer(**settings):
    usual = {**_HEADS, "text_dim": _TEXT_WIDTH, "ffn_dim": 64, "num_layers": 3, "freq_dim": 32}
    return alive(diffusers.WanTransformer3DModel, **usual | settings)


def unipc(shift=3.0):
    return diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift
    )


def _wan(kind=diffusers.WanPipeline, vae=wan_vae, options=None, **settings):
    options = dict(options or {})
    if options.get("boundary_ratio"):
        options["transformer_2"] = wan_transformer(**settings)
    if settings.get("image_dim"):
        sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
        config = transformers.CLIPVisionConfig(
            num_hidden_layers=2, image_size=32, patch_size=16, **sizes
        )
        options["image_encoder"] = alive(transformers.CLIPVisionModel, config)
        options["image_processor"] = transformers.CLIPImageProcessorPil(size=32, crop_size=32)
    return kind(
        transformer=wan_transformer(**settings), vae=vae(), scheduler=unipc(), **umt5(), **options
    )


def ltx2_vae(**settings):
    usual = {
        "latent_channels": 8,
        "block_out_channels": (8, 16, 32, 64),
        "decoder_block_out_channels": (16, 32, 64),
        "layers_per_block": (1, 1, 1, 1, 1),
        "decoder_layers_per_block": (1, 2, 1, 2),
        "decoder_causal": False,
        "spatial_compression_ratio": 32,
        "temporal_compression_ratio": 8,
        "decoder_spatial_padding_mode": "zeros",
    }
    return _with_statistics(alive(diffusers.AutoencoderKLLTX2Video, **usual | settings))


def _with_statistics(vae):
    vae.latents_mean.normal_(std=0.3)
    vae.latents_std.uniform_(0.5, 2)
    return vae


def _ltx2_parts(padding_side="left", **settings):
    # With a token for each letter, its usual negative prompt would be cut.
    pairs = [tuple(each) for each in ("in", "on", "er", "te", "or")]
    pieces = ["<|endoftext|>", *sorted(ByteLevel.alphabet()), *map("".join, pairs)]
    vocabulary = {each: at for at, each in enumerate(pieces)}
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, pairs, padding_side=padding_side)
    text = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "head_dim": 16, "vocab_size": 272}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    gemma = transformers.Gemma3Config(
        text_config=text | heads, vision_config=vision | {"num_attention_heads": 2}
    )
    connector = {**_HEADS, "num_layers": 1, "num_learnable_registers": 8}
    connectors = {
        f"{medium}_connector_{name}": each
        for medium in ("video", "audio")
        for name, each in connector.items()
    }
    transformer = {
        **_HEADS,
        **{"in_channels": 8, "out_channels": 8, "cross_attention_dim": WIDTH, "num_layers": 2},
        **{"audio_in_channels": 8, "audio_out_channels": 8, "audio_cross_attention_dim": 16},
        **{"audio_num_attention_heads": 2, "audio_attention_head_dim": 8},
        **{"caption_channels": WIDTH, "rope_type": "split"},
    }
    audio_vae = alive(
        diffusers.AutoencoderKLLTX2Audio,
        base_channels=8,
        num_res_blocks=1,
        latent_channels=2,
        mel_bins=16,
    )
    vocoder = alive(
        LTX2Vocoder,
        in_channels=32,
        hidden_channels=32,
        resnet_kernel_sizes=[3],
        resnet_dilations=[[1]],
    )
    return {
        "transformer": alive(diffusers.LTX2VideoTransformer3DModel, **transformer | settings),
        "text_encoder": alive(transformers.Gemma3ForConditionalGeneration, gemma),
        "tokenizer": tokenizer,
        "connectors": alive(
            LTX2TextConnectors, caption_channels=WIDTH, text_proj_in_factor=2, **connectors
        ),
        "vae": ltx2_vae(),
        "audio_vae": _with_statistics(audio_vae),
        "vocoder": vocoder,
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, base_shift=0.95, max_shift=2.05, shift_terminal=0.1
        ),
    }


def _ltx2(**settings):
    return diffusers.LTX2Pipeline(**_ltx2_parts(**settings))


def _cogvideox():
    transformer = alive(
        diffusers.CogVideoXTransformer3DModel,
        **_HEADS,
        in_channels=4,
        out_channels=4,
        time_embed_dim=8,
        text_embed_dim=_TEXT_WIDTH,
        num_layers=2,
        use_rotary_positional_embeddings=True,
    )
    vae = alive(
        diffusers.AutoencoderKLCogVideoX,
        block_out_channels=(8, 8, 8, 8),
        latent_channels=4,
        layers_per_block=1,
        norm_num_groups=2,
    )
    scheduler = diffusers.CogVideoXDDIMScheduler()
    return diffusers.CogVideoXPipeline(
        transformer=transformer, vae=vae, scheduler=scheduler, **families.t5()
    )


def _latte():
    """Its transformer lists no blocks, and its VAE is an image's."""
    transformer = alive(
        diffusers.LatteTransformer3DModel,
        **_HEADS,
        in_channels=4,
        out_channels=8,
        cross_attention_dim=WIDTH,
        sample_size=8,
        patch_size=2,
        norm_type="ada_norm_single",
        caption_channels=_TEXT_WIDTH,
    )
    parts = {"vae": tiny_vae(), "scheduler": diffusers.DDIMScheduler()}
    return diffusers.LattePipeline(transformer=transformer, **parts, **families.t5())


def _modular(kind, parts):
    pipeline = kind()
    pipeline.update_components(**parts())
    return pipeline


def _minimax_parts():
    transformer = alive(
        diffusers.MiniMaxH3Transformer3DModel,
        **_HEADS,
        **{"hidden_size": WIDTH, "num_layers": 2, "num_refiner_layers": 1, "ffn_dim": 64},
        **{"in_channels": 4, "audio_in_channels": 4, "text_dim": WIDTH, "freq_dim": 16},
        **{"time_embed_hidden_dim": WIDTH, "time_embed_dim": 16, "rope_freq_dim": 2},
    )
    vae = alive(
        diffusers.AutoencoderKLMiniMaxH3,
        **{"latent_channels": 4, "block_out_channels": (8,) * 6, "layers_per_block": 1},
        **{"norm_num_groups": 2, "decoder_num_layers": 1, "decoder_num_attention_heads": 2},
        **{"decoder_attention_head_dim": 16, "latents_mean": (0.1,) * 4, "latents_std": (1.5,) * 4},
    )
    audio_vae = alive(
        diffusers.AutoencoderKLMiniMaxH3Audio,
        **{"encoder_dim": 2, "latent_dim": 16, "latent_channels": 4, "num_attention_heads": 2},
        **{"decoder_dim": 128, "resblock_kernel_sizes": (3,), "resblock_dilation_sizes": ((1,),)},
        **{"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4},
    )
    return {
        "transformer": transformer,
        **transformer_models.qwen3_vl_parts(51),
        "vae": vae,
        "audio_vae": audio_vae,
        "scheduler": diffusers.MiniMaxH3Scheduler(shift=12.0),
        "audio_scheduler": diffusers.MiniMaxH3Scheduler(shift=3.0),
    }


_FROM_A_FRAME = partial(_wan, diffusers.WanImageToVideoPipeline, in_channels=36)
_WITH_CLIP = partial(_FROM_A_FRAME, image_dim=WIDTH, added_kv_proj_dim=WIDTH)
PIPELINES = {
    "wan": _wan,
    "wan-first": _WITH_CLIP,
    "wan-both": partial(_WITH_CLIP, pos_embed_seq_len=2 * _CLIP_TOKENS),
    "wan-experts": partial(_wan, options={"boundary_ratio": 0.875}),
    "wan-experts-first": partial(_FROM_A_FRAME, options={"boundary_ratio": 0.9}),
    "wan-5b": partial(_wan, vae=wan_22_vae, options={"expand_timesteps": True}),
    "ltx2": _ltx2,
    # As from version 2.3 on. It is deep enough to have the block that is perturbed.
    "ltx2-perturbed": partial(
        _ltx2,
        num_layers=29,
        perturbed_attn=True,
        gated_attn=True,
        cross_attn_mod=True,
        audio_cross_attn_mod=True,
    ),
    "cogvideox": _cogvideox,
    "latte": _latte,
    "minimax": partial(_modular, diffusers.MiniMaxH3ModularPipeline, _minimax_parts),
    "ltx2-modular": partial(_modular, diffusers.LTX2ModularPipeline, partial(_ltx2_parts, "right")),
}
