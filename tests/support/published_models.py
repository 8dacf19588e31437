"""Published models, made narrow and shallow, with all else as their makers' configs have it.

A file has no config, so these are the oracle for all that the server must know by itself.
"""

import base64
import copy
import functools
import json
import zlib

import diffusers
import tokenizers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support import families, transformer_models
from tests.support.families import alive
from tests.support.zoo import seeded
from warmkiln_service.models.formats.processors import in_place_of
from warmkiln_service.models.sources.source import DEMO_FOLDER

_FLOW = diffusers.FlowMatchEulerDiscreteScheduler
_QWEN_FLOW = {"use_dynamic_shifting": True, "max_shift": 0.9, "max_image_seq_len": 8192}
_BETAS = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
_FIRST_QWEN_MARK = 151_643
_QWEN_MARKS = [
    "endoftext",
    "im_start",
    "im_end",
    "object_ref_start",
    "object_ref_end",
    "box_start",
    "box_end",
    "quad_start",
    "quad_end",
    "vision_start",
    "vision_end",
    "vision_pad",
    "image_pad",
    "video_pad",
]
_QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if m.content is string else m.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
    "{% endif %}"
)
_MISTRAL_MARKS = [
    "<unk>",
    "<s>",
    "</s>",
    "[INST]",
    "[/INST]",
    "<pad>",
    "[SYSTEM_PROMPT]",
    "[/SYSTEM_PROMPT]",
    "[IMG]",
]
_MISTRAL_TEMPLATE = (
    "<s>[SYSTEM_PROMPT]{{ messages[0].content[0].text }}[/SYSTEM_PROMPT]"
    "[INST]{{ messages[1].content[0].text }}[/INST]"
)
_WORDS = r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+"


@functools.cache
def qwen_tokenizer(sees=False):
    """One that `sees` has its marks at their published numbers, which its model looks for."""
    letters = sorted(ByteLevel.alphabet())
    unused = [f"unused{at}" for at in range(_FIRST_QWEN_MARK - len(letters))] if sees else []
    marks = [f"<|{each}|>" for each in _QWEN_MARKS] + ["<think>", "</think>"]
    vocabulary = {each: at for at, each in enumerate([*letters, *unused, *marks])}
    return transformers.Qwen2Tokenizer(
        vocabulary, [], chat_template=_QWEN_TEMPLATE, extra_special_tokens=marks[1:]
    )


def clip_tokenizer(**options):
    return transformers.CLIPTokenizer.from_pretrained(DEMO_FOLDER / "tokenizer", **options)


def tekken():
    """Mistral's own format: its marks, and then each byte."""
    marks = [{"rank": at, "token_str": each} for at, each in enumerate(_MISTRAL_MARKS)]
    codes = (base64.b64encode(bytes([at])).decode() for at in range(256))
    vocabulary = [{"rank": at, "token_bytes": each} for at, each in enumerate(codes)]
    config = {"pattern": _WORDS, "default_num_special_tokens": len(marks), "version": "v11"}
    text = json.dumps({"config": config, "vocab": vocabulary, "special_tokens": marks})
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def _mistral_tokenizer():
    letters = bytes_to_unicode()
    pieces = [*_MISTRAL_MARKS, *(letters[at] for at in range(256))]
    made = tokenizers.Tokenizer(tokenizers.models.BPE({p: at for at, p in enumerate(pieces)}, []))
    made.pre_tokenizer = ByteLevel(add_prefix_space=False)
    made.add_special_tokens(_MISTRAL_MARKS)
    options = {"pad_token": "<pad>", "padding_side": "left", "chat_template": _MISTRAL_TEMPLATE}
    return transformers.TokenizersBackend(tokenizer_object=made, **options)


def _text(layers, theta, width=64, words=288, **rope):
    return {
        "vocab_size": words,
        "hidden_size": width,
        "intermediate_size": 32,
        "num_hidden_layers": layers,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "initializer_range": 0.15,  # or the positions would hardly matter
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": theta, **rope},
    }


def _qwen25_vl():
    text = _text(2, 1e6, 128, 151_680, mrope_section=[16, 24, 24])
    vision = {"depth": 8, "hidden_size": 64, "intermediate_size": 32, "out_hidden_size": 128}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=vision | {"tokens_per_second": 2}
    )
    return alive(transformers.Qwen2_5_VLForConditionalGeneration, config)


def _qwen3_vl(kind, layers, width, depth, deepstack):
    text = _text(layers, 5e6, width, 151_680, mrope_section=[24, 20, 20], mrope_interleaved=True)
    vision = {"depth": depth, "hidden_size": 64, "intermediate_size": 32, "out_hidden_size": width}
    vision["deepstack_visual_indexes"] = deepstack
    return alive(kind, transformers.Qwen3VLConfig(text_config=text, vision_config=vision))


def _mistral():
    text = _text(31, 1e9) | {"model_type": "mistral", "rms_norm_eps": 1e-5, "sliding_window": None}
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision)
    return alive(transformers.Mistral3ForConditionalGeneration, config)


def _clip(layers, activation, kind=transformers.CLIPTextModelWithProjection):
    config = transformers.CLIPTextConfig(
        vocab_size=len(clip_tokenizer()),
        hidden_size=64,
        projection_dim=64,
        intermediate_size=32,
        num_attention_heads=1,
        num_hidden_layers=layers,
        hidden_act=activation,
        initializer_factor=3.0,
        bos_token_id=0,
        pad_token_id=1,
        eos_token_id=2,
    )
    return alive(kind, config)


def _t5():
    sizes = {"d_model": 128, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=40, feed_forward_proj="gated-gelu", **sizes)
    return alive(transformers.T5EncoderModel, config)


def _kl(kind=diffusers.AutoencoderKL, **settings):
    blocks = {
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "block_out_channels": (32, 32, 32, 64),
    }
    return alive(kind, layers_per_block=1, **blocks, **settings)


def _kl_16(scale, shift):
    plain = {"use_quant_conv": False, "use_post_quant_conv": False}
    return _kl(latent_channels=16, scaling_factor=scale, shift_factor=shift, **plain)


def _flux2_vae():
    vae = _kl(diffusers.AutoencoderKLFlux2, decoder_block_out_channels=(32, 32, 32, 32))
    vae.bn.running_mean.normal_(std=0.3)
    vae.bn.running_var.uniform_(0.5, 2)
    return vae


def _unet(widths, attends, **settings):
    down = ["CrossAttnDownBlock2D" if each else "DownBlock2D" for each in attends]
    return alive(
        diffusers.UNet2DConditionModel,
        block_out_channels=widths,
        down_block_types=down,
        up_block_types=[each.replace("Down", "Up") for each in reversed(down)],
        layers_per_block=1,
        **{"cross_attention_dim": 64} | settings,
    )


def _transformer(kind, **settings):
    return transformer_models.heedful(alive(kind, **settings))


_HEAD = {"attention_head_dim": 128, "num_attention_heads": 1}
_FLUX2 = {"num_layers": 1, "num_single_layers": 2, "joint_attention_dim": 192}
_FLUX2 |= {"num_attention_heads": 2}  # as wide as ConvRot's usual group
_FLUX = {"num_layers": 1, "num_single_layers": 2, "joint_attention_dim": 128, **_HEAD}
_FLUX |= {"pooled_projection_dim": 64}
_QWEN = {"num_layers": 2, "joint_attention_dim": 128, **_HEAD}
_LINEAR = {"use_linear_projection": True}
_MODULES = {
    "clip_l": lambda: _clip(12, "quick_gelu", transformers.CLIPTextModel),
    "clip_h": lambda: _clip(23, "gelu", transformers.CLIPTextModel),
    "clip_g": lambda: _clip(32, "gelu"),
    "t5": _t5,
    "qwen3": lambda: alive(
        transformers.Qwen3ForCausalLM,
        transformers.Qwen3Config(tie_word_embeddings=True, **_text(28, 1e6)),
    ),
    "qwen2.5-vl": _qwen25_vl,
    "qwen3-vl-4b": lambda: _qwen3_vl(transformers.Qwen3VLModel, 36, 128, 24, [5, 11, 17]),
    "qwen3-vl-8b": lambda: _qwen3_vl(
        transformers.Qwen3VLForConditionalGeneration, 4, 64, 27, [8, 16, 24]
    ),
    "mistral": _mistral,
    "sd-vae": _kl,
    "sdxl-vae": lambda: _kl(scaling_factor=0.13025),
    "sd3-vae": lambda: _kl_16(1.5305, 0.0609),
    "flux-vae": lambda: _kl_16(0.3611, 0.1159),
    "flux2-vae": _flux2_vae,
    "qwen-vae": lambda: alive(diffusers.AutoencoderKLQwenImage, base_dim=8),
    "qwen-2.1-vae": lambda: alive(
        diffusers.AutoencoderKLQwenImage21, base_dim=4, decoder_base_dim=6
    ),
    "sd1": lambda: _unet((32, 64), (True, False), attention_head_dim=8),
    "sd2": lambda: _unet((64, 64), (True, False), attention_head_dim=1, **_LINEAR),
    "sdxl": lambda: _unet(
        (64, 64, 128),
        (False, True, True),
        attention_head_dim=(1, 1, 2),
        transformer_layers_per_block=(1, 1, 2),
        cross_attention_dim=128,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=6 * 256 + 64,
        **_LINEAR,
    ),
    "sd3": lambda: _transformer(
        diffusers.SD3Transformer2DModel,
        num_layers=2,
        num_attention_heads=1,
        caption_projection_dim=64,
        joint_attention_dim=128,
        pooled_projection_dim=128,
        pos_embed_max_size=12,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    ),
    "flux": lambda: _transformer(diffusers.FluxTransformer2DModel, guidance_embeds=True, **_FLUX),
    "schnell": lambda: _transformer(diffusers.FluxTransformer2DModel, **_FLUX),
    "fill": lambda: _transformer(
        diffusers.FluxTransformer2DModel,
        in_channels=384,
        out_channels=64,
        guidance_embeds=True,
        **_FLUX,
    ),
    "flux3-distilled": lambda: _transformer(
        diffusers.Flux3Transformer2DModel,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=8 * 128,
        flow_map=True,
        **_HEAD,
    ),
    "flux2": lambda: _transformer(diffusers.Flux2Transformer2DModel, **_FLUX2),
    "klein": lambda: _transformer(
        diffusers.Flux2Transformer2DModel, guidance_embeds=False, **_FLUX2
    ),
    "z-image": lambda: _transformer(
        diffusers.ZImageTransformer2DModel,
        dim=384,
        n_heads=3,
        n_kv_heads=3,
        n_layers=1,
        n_refiner_layers=1,
        cap_feat_dim=64,
        axes_lens=[1536, 512, 512],
    ),
    "qwen-image": lambda: _transformer(diffusers.QwenImageTransformer2DModel, **_QWEN),
    "qwen-2511": lambda: _transformer(
        diffusers.QwenImageTransformer2DModel, zero_cond_t=True, **_QWEN
    ),
    "qwen-2.1": lambda: _transformer(
        diffusers.QwenImage21Transformer2DModel, num_layers=2, context_in_dim=64, **_HEAD
    ),
    "krea2": lambda: _transformer(
        diffusers.Krea2Transformer2DModel,
        num_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        intermediate_size=64,
        text_hidden_dim=128,
        text_num_attention_heads=1,
        text_num_key_value_heads=1,
        text_intermediate_size=64,
    ),
}


@functools.cache
def module(name):
    with seeded(zlib.crc32(name.encode())):
        made = _MODULES[name]()
    return transformer_models.vivid(made) if name.endswith("vae") else made


def copy_of(name, weights=()):
    """With those in place of its own."""
    made = copy.deepcopy(module(name))
    assert not made.load_state_dict(dict(weights), strict=False).unexpected_keys
    return made


def _processor(name, **pictures):
    cutter = transformers.Qwen2VLImageProcessorPil(**pictures)
    return in_place_of(name)(cutter, qwen_tokenizer(sees=True), _QWEN_TEMPLATE)


def _sd(unet, clip, scheduler, **options):
    parts = module("sd-vae"), module(clip), clip_tokenizer(**options), module(unet), scheduler
    return diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)


def _sdxl():
    return diffusers.StableDiffusionXLPipeline(
        *map(module, ("sdxl-vae", "clip_l", "clip_g")),
        clip_tokenizer(),
        clip_tokenizer(pad_token="!"),
        module("sdxl"),
        diffusers.EulerDiscreteScheduler(steps_offset=1, timestep_spacing="leading", **_BETAS),
    )


def _sd3():
    """Its makers take CLIP-L's pooled result as it is."""
    clip = transformers.CLIPTextModelWithProjection(module("clip_l").config).eval()
    own = {f"text_model.{n}": each for n, each in module("clip_l").state_dict().items()}
    clip.load_state_dict(own | {"text_projection.weight": torch.eye(64)})
    return diffusers.StableDiffusion3Pipeline(
        transformer=module("sd3"),
        scheduler=_FLOW(shift=3.0),
        vae=module("sd3-vae"),
        text_encoder=clip,
        tokenizer=clip_tokenizer(),
        text_encoder_2=module("clip_g"),
        tokenizer_2=clip_tokenizer(pad_token="!"),
        text_encoder_3=module("t5"),
        tokenizer_3=families.t5()["tokenizer"],
    )


def _flux(kind, transformer, **shifting):
    encoders = module("clip_l"), clip_tokenizer(), module("t5"), families.t5()["tokenizer"]
    return kind(_FLOW(**shifting), module("flux-vae"), *encoders, module(transformer))


def _flux2(kind, transformer, encoder, tokenizer, **options):
    parts = module("flux2-vae"), module(encoder), tokenizer, module(transformer)
    return kind(_FLOW(**_DYNAMIC), *parts, **options)


def _z_image(shift):
    parts = module("flux-vae"), module("qwen3").model, qwen_tokenizer(), module("z-image")
    return diffusers.ZImagePipeline(_FLOW(shift=shift), *parts)


def _qwen(kind, transformer):
    sees = kind is not diffusers.QwenImagePipeline
    return kind(
        scheduler=_FLOW(shift_terminal=0.02, **_QWEN_FLOW),
        vae=module("qwen-vae"),
        text_encoder=module("qwen2.5-vl"),
        tokenizer=qwen_tokenizer(sees=True),
        transformer=module(transformer),
        **{"processor": _processor("Qwen2VLProcessor", max_pixels=12_845_056)} if sees else {},
    )


def _qwen_21():
    halves = dict.fromkeys(("image_mean", "image_std"), (0.5, 0.5, 0.5))
    sizes = {"patch_size": 16, "min_pixels": 65_536, "max_pixels": 16_777_216}
    return diffusers.QwenImage21Pipeline(
        _FLOW(shift_terminal=0.02, **_QWEN_FLOW),
        module("qwen-2.1-vae"),
        module("qwen3-vl-8b"),
        _processor("Qwen3VLProcessor", **halves, **sizes),
        module("qwen-2.1"),
    )


def _krea2(is_distilled):
    parts = module("qwen-vae"), module("qwen3-vl-4b"), qwen_tokenizer(sees=True), module("krea2")
    scheduler = _FLOW(use_dynamic_shifting=True, max_image_seq_len=6400)
    return diffusers.Krea2Pipeline(scheduler, *parts, is_distilled=is_distilled)


_DYNAMIC = {"shift": 3.0, "use_dynamic_shifting": True}
_OLD = {"steps_offset": 1, "set_alpha_to_one": False, **_BETAS}
_KLEIN = functools.partial(_flux2, diffusers.Flux2KleinPipeline, "klein", "qwen3")
# By the names that the transformer zoo has for the same models.
PIPELINES = {
    "sd1": lambda: _sd("sd1", "clip_l", diffusers.PNDMScheduler(skip_prk_steps=True, **_OLD)),
    "sd2": lambda: _sd(
        "sd2",
        "clip_h",
        diffusers.DDIMScheduler(prediction_type="v_prediction", clip_sample=False, **_OLD),
        pad_token="!",
    ),
    "sdxl": _sdxl,
    "sd3": _sd3,
    "flux": lambda: _flux(diffusers.FluxPipeline, "flux", **_DYNAMIC),
    "schnell": lambda: _flux(diffusers.FluxPipeline, "schnell"),
    "kontext": lambda: _flux(diffusers.FluxKontextPipeline, "flux", **_DYNAMIC),
    "fill": lambda: _flux(diffusers.FluxFillPipeline, "fill", **_DYNAMIC),
    "flux3-distilled": lambda: transformer_models.flux3_pipeline(
        diffusers.Flux3DistilledModularPipeline,
        transformer=module("flux3-distilled"),
        text_encoder=module("qwen3-vl-4b"),
        tokenizer=_processor("Qwen3VLProcessor"),
        vae=module("flux2-vae"),
    ),
    "flux2": lambda: _flux2(diffusers.Flux2Pipeline, "flux2", "mistral", _mistral_tokenizer()),
    "klein": lambda: _KLEIN(qwen_tokenizer(), is_distilled=True),
    "klein-base": lambda: _KLEIN(qwen_tokenizer(), is_distilled=False),
    "z-image": lambda: _z_image(6.0),
    "z-image-turbo": lambda: _z_image(3.0),
    "qwen-image": lambda: _qwen(diffusers.QwenImagePipeline, "qwen-image"),
    "qwen-edit-2509": lambda: _qwen(diffusers.QwenImageEditPlusPipeline, "qwen-image"),
    "qwen-edit-plus": lambda: _qwen(diffusers.QwenImageEditPlusPipeline, "qwen-2511"),
    "qwen-2.1": _qwen_21,
    "krea2": lambda: _krea2(False),
    "krea2-turbo": lambda: _krea2(True),
}
