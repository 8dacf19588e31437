"""Full-size transformer models with seeded random weights at bf16. None is ever whole in memory."""

import string
from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType
from typing import Any

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor, nn

from warmkiln_service.models.formats.shards import DIFFUSERS_STEM, write_shards
from warmkiln_service.models.precision import named_tensors

_CHAT = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}"
_FLOW = diffusers.FlowMatchEulerDiscreteScheduler


def _byte_tokenizer() -> Any:
    letters = {each: at for at, each in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    return transformers.Qwen2Tokenizer(letters, [], chat_template=_CHAT)


def _letter_tokenizer() -> Any:
    pieces = [(each, -1.0) for each in ("<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase)]
    return transformers.T5Tokenizer(pieces, extra_ids=0, model_max_length=512)


def _qwen3_4b(kind: Any) -> Any:
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    return kind(transformers.Qwen3Config(**sizes, **heads, tie_word_embeddings=True))


def _flux_vae() -> Any:
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        latent_channels=16,
        sample_size=1024,
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


def _flux(clip_tokenizer: Any) -> Any:
    clip = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    t5 = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(guidance_embeds=True),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip)),
        tokenizer=clip_tokenizer,
        text_encoder_2=transformers.T5EncoderModel(
            transformers.T5Config(feed_forward_proj="gated-gelu", **t5)
        ),
        tokenizer_2=_letter_tokenizer(),
        vae=_flux_vae(),
        scheduler=_FLOW(shift=3.0, use_dynamic_shifting=True),
    )


def _klein(clip_tokenizer: Any) -> Any:
    transformer = diffusers.Flux2Transformer2DModel(
        num_layers=5,
        num_single_layers=20,
        num_attention_heads=24,
        joint_attention_dim=7680,
        guidance_embeds=False,
    )
    return diffusers.Flux2KleinPipeline(
        transformer=transformer,
        text_encoder=_qwen3_4b(transformers.Qwen3ForCausalLM),
        tokenizer=_byte_tokenizer(),
        vae=diffusers.AutoencoderKLFlux2(),
        scheduler=_FLOW(shift=3.0, use_dynamic_shifting=True),
        is_distilled=True,
    )


def _z_image(clip_tokenizer: Any) -> Any:
    return diffusers.ZImagePipeline(
        transformer=diffusers.ZImageTransformer2DModel(axes_lens=[1536, 512, 512]),
        text_encoder=_qwen3_4b(transformers.Qwen3Model),
        tokenizer=_byte_tokenizer(),
        vae=_flux_vae(),
        scheduler=_FLOW(shift=3.0),
    )


def _qwen_image(clip_tokenizer: Any) -> Any:
    text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    config = transformers.Qwen2_5_VLConfig(
        text_config={
            **text,
            "num_attention_heads": 28,
            "num_key_value_heads": 4,
            "rope_parameters": rope,
        },
        vision_config={"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
    )
    return diffusers.QwenImagePipeline(
        transformer=diffusers.QwenImageTransformer2DModel(),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=_byte_tokenizer(),
        vae=diffusers.AutoencoderKLQwenImage(),
        scheduler=_FLOW(use_dynamic_shifting=True),
    )


def _wan(clip_tokenizer: Any) -> Any:
    text = {"vocab_size": 256384, "d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    return diffusers.WanPipeline(
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=12, ffn_dim=8960, num_layers=30
        ),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**text)),
        tokenizer=_letter_tokenizer(),
        vae=diffusers.AutoencoderKLWan(),
        scheduler=_wan_scheduler(),
    )


def _wan_scheduler() -> Any:
    with torch.device("cpu"):  # it moves its sigmas there as it is made
        return diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        )


TRANSFORMERS = MappingProxyType(
    {
        "random:flux": _flux,
        "random:klein": _klein,
        "random:zimage": _z_image,
        "random:qwen-image": _qwen_image,
        "random:wan": _wan,
    }
)


def on_meta_device(source: str, clip_tokenizer: Any) -> Any:
    with torch.device("meta"):
        return TRANSFORMERS[source](clip_tokenizer)


def write_pipeline(pipeline: Any, folder: Path, generator: torch.Generator) -> None:
    """Its modules are on the meta device."""
    pipeline.save_config(folder)
    for name, part in pipeline.components.items():
        if isinstance(part, transformers.PreTrainedModel):
            part.config.save_pretrained(folder / name)
            write_shards(_weights(part, generator), folder / name, "model")
        elif isinstance(part, diffusers.ModelMixin):
            part.save_config(folder / name)
            write_shards(_weights(part, generator), folder / name, DIFFUSERS_STEM)
        elif part is not None:
            part.save_pretrained(folder / name)


def _weights(module: nn.Module, generator: torch.Generator) -> Iterator[tuple[str, Tensor]]:
    saved = module.state_dict()
    held = named_tensors(module).items()
    return ((name, random_weight(name, each, generator)) for name, each in held if name in saved)


def random_weight(name: str, like: Tensor, generator: torch.Generator) -> Tensor:
    if not like.is_floating_point():
        return torch.zeros(like.shape, dtype=like.dtype)
    is_a_gain = name.endswith(("gamma", "running_var")) or (
        like.ndim == 1 and name.endswith("weight")
    )
    bound = 0.1 if like.ndim == 1 or is_a_gain else like[0].numel() ** -0.5
    values = torch.empty(like.shape).uniform_(
        is_a_gain - bound, is_a_gain + bound, generator=generator
    )
    return values.bfloat16()
