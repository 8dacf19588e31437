"""Tiny checkpoints of the families that only block plans serve, and of undeclared transformers."""

import json
from functools import partial

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.support import families
from tests.support.checkpoints import edit_json, tiny_vae
from tests.support.families import WIDTH, alive
from warmkiln_service.models.formats.processors import in_place_of

_MARKS = "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if m.content is string else m.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": 272, "head_dim": 16}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
_HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}
_FLOW = diffusers.FlowMatchEulerDiscreteScheduler


def tokenizer():
    letters = {each: at for at, each in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    made = transformers.Qwen2Tokenizer(letters, [], chat_template=_TEMPLATE)
    made.add_special_tokens({"extra_special_tokens": [f"<|{each}|>" for each in _MARKS]})
    return made


def _picture_ids():
    names = "vision_start", "vision_end", "image", "video"
    ids = tokenizer().convert_tokens_to_ids([f"<|{each}|>" for each in _MARKS[2:]])
    return {f"{name}_token_id": each for name, each in zip(names, ids, strict=True)}


def _qwen3(kind, layers):
    return alive(kind, transformers.Qwen3Config(num_hidden_layers=layers, **_TEXT))


def _mistral3(kind, layers):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Mistral3Config(
        text_config={"model_type": "mistral", "num_hidden_layers": layers, **_TEXT},
        vision_config={"model_type": "pixtral", "num_attention_heads": 2, **vision},
    )
    return alive(kind, config)


def _with_vision(config, kind, layers, **vision):
    text = _TEXT | {"num_hidden_layers": layers, "rope_parameters": _ROPE}
    vision |= {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    made = config(
        text_config=text, vision_config=vision | {"out_hidden_size": WIDTH}, **_picture_ids()
    )
    return alive(kind, made)


def _processor(name, patch):
    pictures = transformers.Qwen2VLImageProcessorPil(patch_size=patch, max_pixels=128 * 128)
    return in_place_of(name)(pictures, tokenizer(), _TEMPLATE)


def _qwen_vae():
    return alive(
        diffusers.AutoencoderKLQwenImage, base_dim=8, dim_mult=[1, 2, 2, 2], num_res_blocks=1
    )


def _flux2_vae():
    config = {k: v for k, v in tiny_vae().config.items() if "block" in k or k == "norm_num_groups"}
    vae = alive(diffusers.AutoencoderKLFlux2, latent_channels=8, **config)
    vae.bn.running_mean.normal_(std=0.3)
    vae.bn.running_var.uniform_(0.5, 2)
    return vae


def _z_image(shift):
    sizes = {"dim": 48, "n_heads": 3, "n_kv_heads": 3, "n_layers": 2, "n_refiner_layers": 1}
    return diffusers.ZImagePipeline(
        transformer=alive(
            diffusers.ZImageTransformer2DModel, cap_feat_dim=WIDTH, axes_dims=[4, 6, 6], **sizes
        ),
        text_encoder=_qwen3(transformers.Qwen3Model, 2),
        tokenizer=tokenizer(),
        vae=families.flow_vae(),
        scheduler=_FLOW(shift=shift),
    )


def _flux2(kind, text_encoder, heads=2, **options):
    transformer = alive(
        diffusers.Flux2Transformer2DModel,
        in_channels=32,
        num_layers=2,
        num_single_layers=2,
        joint_attention_dim=3 * WIDTH,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=kind is diffusers.Flux2Pipeline,
        **_HEADS | {"num_attention_heads": heads},
    )
    scheduler = _FLOW(use_dynamic_shifting=True)
    return kind(scheduler, _flux2_vae(), text_encoder(), tokenizer(), transformer, **options)


def _qwen(kind, **settings):
    sizes = {"num_layers": 2, "joint_attention_dim": WIDTH, "axes_dims_rope": (4, 6, 6)}
    sees = (
        {}
        if kind is diffusers.QwenImagePipeline
        else {"processor": _processor("Qwen2VLProcessor", 14)}
    )
    return kind(
        transformer=alive(diffusers.QwenImageTransformer2DModel, **sizes, **_HEADS, **settings),
        text_encoder=_with_vision(
            transformers.Qwen2_5_VLConfig, transformers.Qwen2_5_VLForConditionalGeneration, 1
        ),
        tokenizer=tokenizer(),
        vae=_qwen_vae(),
        scheduler=_FLOW(use_dynamic_shifting=True),
        **sees,
    )


def _qwen21():
    sizes = {"num_layers": 2, "context_in_dim": WIDTH, "axes_dims_rope": (4, 6, 6)}
    widths = {"base_dim": 8, "decoder_base_dim": 8, "dim_mult": [1, 2, 2, 2, 2]}
    # It has a token for each four latents of a picture, so nothing may shrink that.
    pictures = transformers.Qwen2VLImageProcessorPil(patch_size=16, max_pixels=1 << 24)
    return diffusers.QwenImage21Pipeline(
        transformer=alive(diffusers.QwenImage21Transformer2DModel, **sizes, **_HEADS),
        text_encoder=_qwen3_vl(transformers.Qwen3VLForConditionalGeneration, 1),
        processor=in_place_of("Qwen3VLProcessor")(pictures, tokenizer(), _TEMPLATE),
        vae=alive(diffusers.AutoencoderKLQwenImage21, num_res_blocks=1, **widths),
        scheduler=_FLOW(use_dynamic_shifting=True),
    )


_qwen3_vl = partial(_with_vision, transformers.Qwen3VLConfig, deepstack_visual_indexes=[0])


def qwen3_vl_parts(layers):
    return {
        "text_encoder": _qwen3_vl(transformers.Qwen3VLForConditionalGeneration, layers),
        "tokenizer": tokenizer(),
        "processor": _processor("Qwen3VLProcessor", 16),
    }


def _krea2(is_distilled):
    transformer = alive(
        diffusers.Krea2Transformer2DModel,
        num_layers=2,
        num_key_value_heads=1,
        intermediate_size=64,
        text_hidden_dim=WIDTH,
        num_text_layers=2,
        text_num_attention_heads=2,
        text_num_key_value_heads=2,
        text_intermediate_size=WIDTH,
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1,
        axes_dims_rope=(4, 6, 6),
        **_HEADS,
    )
    parts = _qwen_vae(), _qwen3_vl(transformers.Qwen3VLModel, 2), tokenizer(), transformer
    return diffusers.Krea2Pipeline(_FLOW(use_dynamic_shifting=True), *parts, (1, 2), is_distilled)


def _flux3(kind, flow_map):
    """It is only a modular pipeline."""
    transformer = alive(
        diffusers.Flux3Transformer2DModel,
        in_channels=32,
        cond_in_channels=32,
        num_layers=1,
        num_single_layers=2,
        joint_attention_dim=8 * WIDTH,
        axes_dims_rope=(4, 4, 4, 4),
        flow_map=flow_map,
        **_HEADS,
    )
    return flux3_pipeline(
        kind,
        transformer=transformer,
        text_encoder=_qwen3_vl(transformers.Qwen3VLForConditionalGeneration, 33),
        tokenizer=_processor("Qwen3VLProcessor", 16),
        vae=_flux2_vae(),
    )


def flux3_pipeline(kind, **parts):
    """With no prompt upsampler."""
    blocks = kind().blocks
    blocks.sub_blocks.pop("prompt_upsampler")
    pipeline = kind(blocks=blocks)
    pipeline.update_components(scheduler=_FLOW(shift=6.93), **parts)
    return pipeline


def _fill():
    parts = families.flux_pipeline().components
    config = dict(parts["transformer"].config) | {"in_channels": 384, "out_channels": 64}
    del config["_use_default_values"]
    parts["transformer"] = alive(diffusers.FluxTransformer2DModel.from_config, config)
    return diffusers.FluxFillPipeline(**{n: each for n, each in parts.items() if each})


def _chroma():
    transformer = alive(
        diffusers.ChromaTransformer2DModel,
        num_layers=1,
        num_single_layers=2,
        joint_attention_dim=2 * WIDTH,
        axes_dims_rope=(4, 6, 6),
        approximator_hidden_dim=WIDTH,
        approximator_layers=1,
        **_HEADS,
    )
    parts = {"transformer": transformer, "vae": families.flow_vae(), "scheduler": _FLOW()}
    return diffusers.ChromaPipeline(**parts, **families.t5())


def _ernie():
    """A modular pipeline."""
    transformer = alive(
        diffusers.ErnieImageTransformer2DModel,
        hidden_size=WIDTH,
        num_attention_heads=2,
        num_layers=2,
        ffn_hidden_size=64,
        in_channels=32,
        out_channels=32,
        text_in_dim=WIDTH,
        rope_axes_dim=(4, 6, 6),
    )
    pipeline = diffusers.ErnieImageModularPipeline()
    pipeline.update_components(
        transformer=transformer,
        text_encoder=_mistral3(transformers.Mistral3Model, 2),
        tokenizer=tokenizer(),
        vae=_flux2_vae(),
        scheduler=_FLOW(),
    )
    return pipeline


_KLEIN = partial(
    _flux2, diffusers.Flux2KleinPipeline, partial(_qwen3, transformers.Qwen3ForCausalLM, 28)
)
_MISTRAL = partial(_mistral3, transformers.Mistral3ForConditionalGeneration, 31)
PIPELINES = {
    "z-image": partial(_z_image, 6.0),
    "z-image-turbo": partial(_z_image, 3.0),
    "flux2": partial(_flux2, diffusers.Flux2Pipeline, _MISTRAL),
    "klein": partial(_KLEIN, is_distilled=True),
    "klein-base": partial(_KLEIN, is_distilled=False),
    "qwen-image": partial(_qwen, diffusers.QwenImagePipeline),
    "qwen-edit": partial(_qwen, diffusers.QwenImageEditPipeline),
    "qwen-edit-plus": partial(_qwen, diffusers.QwenImageEditPlusPipeline, zero_cond_t=True),
    "qwen-2.1": _qwen21,
    "krea2": partial(_krea2, False),
    "krea2-turbo": partial(_krea2, True),
    "kontext": lambda: diffusers.FluxKontextPipeline(**families.flux_pipeline().components),
    "flux": families.flux_pipeline,
    "fill": _fill,
    "flux3": partial(_flux3, diffusers.Flux3ModularPipeline, False),
    "flux3-distilled": partial(_flux3, diffusers.Flux3DistilledModularPipeline, True),
    "sd3": families.sd3_pipeline,
    "chroma": _chroma,
    "ernie": _ernie,
}
# Its rows are as long as the blocks of GGUF's K types.
_OTHERS = {"klein-wide": partial(_KLEIN, heads=16, is_distilled=True)}


def make(name):
    pipeline = (PIPELINES | _OTHERS)[name]()
    heedful(pipeline.transformer)
    vivid(pipeline.vae)
    return pipeline


@torch.no_grad()
def heedful(transformer):
    """Fresh weights barely heed the prompt or a picture, so some are made larger."""
    gains = {"norm_q": 3, "norm_added_k": 1.5, "to_v": 2, "add_v_proj": 2, "proj_out": 2}
    for path, weight in transformer.named_parameters():
        if weight.ndim == 2:
            weight.normal_(std=weight.shape[1] ** -0.5)
        weight *= gains.get(path.removesuffix(".weight").rpartition(".")[2], 1)
    return transformer


@torch.no_grad()
def vivid(vae):
    vae.decoder.conv_out.weight *= 3
    if quantiser := getattr(vae, "quant_conv", None):
        quantiser.weight[: len(quantiser.weight) // 2] *= 30
    return vae


def save(pipeline, folder):
    pipeline.save_pretrained(str(folder))
    if (file := folder / "model_index.json").exists():
        index = json.loads(file.read_text())
        if "processor" in index:  # as published
            edit_json(file, processor=["transformers", index["processor"][1]])
        if isinstance(pipeline, diffusers.Flux2Pipeline):
            edit_json(file, tokenizer=["transformers", "PixtralProcessor"])
    return folder
