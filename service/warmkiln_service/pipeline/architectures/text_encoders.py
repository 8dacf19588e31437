"""T5 and the language models, as transformers, ComfyUI and llama.cpp save them."""

from dataclasses import replace
from typing import Any

import torch
import transformers

from warmkiln_service.models.formats.conversion import WRAPPERS
from warmkiln_service.models.formats.gguf_files import ARCHITECTURE
from warmkiln_service.models.formats.sections import Section
from warmkiln_service.pipeline.architectures.base import Architecture, Config
from warmkiln_service.pipeline.architectures.clips import CLIPS
from warmkiln_service.pipeline.architectures.language_models import MistralLayers, Qwen3VLEncoder

TEKKEN = "tekken_model"  # the tensor that holds Mistral's tokenizer
_T5_SPELLINGS = {
    r"^token_embd\.": "shared.",
    r"^enc\.output_norm\.": "encoder.final_layer_norm.",
    r"^enc\.blk\.": "encoder.block.",
    r"\.attn_([qkvo])\.": r".layer.0.SelfAttention.\1.",
    r"\.attn_rel_b\.": ".layer.0.SelfAttention.relative_attention_bias.",
    r"\.attn_norm\.": ".layer.0.layer_norm.",
    r"\.ffn_gate\.": ".layer.1.DenseReluDense.wi_0.",
    r"\.ffn_up\.": ".layer.1.DenseReluDense.wi_1.",
    r"\.ffn_down\.": ".layer.1.DenseReluDense.wo.",
    r"\.ffn_norm\.": ".layer.1.layer_norm.",
}
_SPELLINGS = {
    WRAPPERS.pattern: "",
    r"^token_embd\.": "embed_tokens.",
    r"^output_norm\.": "norm.",
    r"^output\.": "lm_head.",
    r"^blk\.": "layers.",
    r"\.attn_([qkv])\.": r".self_attn.\1_proj.",
    r"\.attn_output\.": ".self_attn.o_proj.",
    r"\.attn_([qk])_norm\.": r".self_attn.\1_norm.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.ffn_(gate|up|down)\.": r".mlp.\1_proj.",
}
_INSIDE = r"(model\.|language_model\.)*"
_ATTENTION = _INSIDE + r"layers\.0\.self_attn\."
_T5_POSITIONS = r"(encoder\.block\.{0}\..*relative_attention_bias|enc\.blk\.{0}\.attn_rel_b)\."
_HEAD_WIDTH, _HEAD = 128, r"lm_head\."
_DEEPSTACK = {24: [5, 11, 17], 27: [8, 16, 24]}  # by the depth of Qwen3-VL's vision tower


def _is_gguf_of(architecture: str, section: Section) -> bool:
    return section.metadata.get(ARCHITECTURE) == architecture


def _renamed(section: Section) -> Section:
    return section.respelled(_SPELLINGS)


def _t5_config(t5: Section) -> Config:
    attention = "encoder.block.0.layer.0.SelfAttention"
    table = "shared" if t5.has(r"shared\.") else "encoder.embed_tokens"
    heads = t5.columns(f"{attention}.relative_attention_bias")
    return {
        "vocab_size": t5.rows(table),
        "d_model": t5.columns(table),
        "d_kv": t5.rows(f"{attention}.q") // heads,
        "d_ff": t5.rows("encoder.block.0.layer.1.DenseReluDense.wi_0"),
        "num_layers": t5.count("encoder.block"),
        "num_heads": heads,
        "feed_forward_proj": "gated-gelu",
    }


def _language(model: Section, theta: float, **rope: object) -> dict[str, Any]:
    stated = model.metadata.get(f"{model.metadata.get(ARCHITECTURE)}.rope.freq_base")
    return {
        "vocab_size": model.rows("embed_tokens"),
        "hidden_size": model.columns("embed_tokens"),
        "intermediate_size": model.rows("layers.0.mlp.up_proj"),
        "num_hidden_layers": model.count("layers"),
        "num_attention_heads": model.rows("layers.0.self_attn.q_proj") // _HEAD_WIDTH,
        "num_key_value_heads": model.rows("layers.0.self_attn.k_proj") // _HEAD_WIDTH,
        "head_dim": _HEAD_WIDTH,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": float(stated or theta), **rope},
    }


def _qwen25_text(model: Section) -> Config:
    return _language(model, 1e6, mrope_section=[16, 24, 24])


def _qwen25_vl(model: Section) -> Config:
    vision = _vision(model, "visual.blocks.0.mlp.up_proj") | {"tokens_per_second": 2}
    return {"text_config": _qwen25_text(model), "vision_config": vision}


def _qwen3_text(model: Section) -> Config:
    return _language(model, 5e6, mrope_section=[24, 20, 20], mrope_interleaved=True)


def _qwen3_vl(model: Section) -> Config:
    vision = _vision(model, "visual.blocks.0.mlp.linear_fc1")
    if vision["depth"] not in _DEEPSTACK:
        raise ValueError(f"no published one has a vision tower of {vision['depth']} blocks")
    vision["deepstack_visual_indexes"] = _DEEPSTACK[vision["depth"]]
    return {"text_config": _qwen3_text(model), "vision_config": vision}


def _vision(model: Section, first_of_mlp: str) -> dict[str, Any]:
    return {
        "depth": model.count("visual.blocks"),
        "hidden_size": model.rows("visual.patch_embed.proj"),
        "intermediate_size": model.rows(first_of_mlp),
        "out_hidden_size": model.columns("embed_tokens"),
    }


def _is_mistral(model: Section) -> bool:
    """Llama has the same tensors, and other widths."""
    if ARCHITECTURE in model.metadata:
        return _is_gguf_of("llama", model)
    has_more = model.has(_ATTENTION + r"(q_norm|q_proj\.bias)|.*pre_feedforward_layernorm")
    return model.has(_ATTENTION + r"q_proj\.") and not has_more


def _renamed_mistral(section: Section) -> Section:
    """llama.cpp interleaves the two halves of each head's queries and keys."""
    model = _renamed(section)
    if not _is_gguf_of("llama", model):
        return model
    width = int(model.metadata.get("llama.attention.key_length", _HEAD_WIDTH))
    tensors = dict(model.tensors)
    for name, each in model.tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            rows = torch.arange(each.stored.shape[0]).view(-1, width // 2, 2)
            tensors[name] = each.with_rows(rows.transpose(1, 2).flatten())
    return replace(model, tensors=tensors)


T5 = Architecture(
    "T5",
    transformers.T5EncoderModel,
    lambda t5: t5.has(_T5_POSITIONS.format(0)) and not t5.has(_T5_POSITIONS.format(1)),
    _t5_config,
    lambda t5: t5.respelled(_T5_SPELLINGS),
    inert=rf"decoder\.|{_HEAD}",
)
UMT5 = replace(
    T5,
    name="umT5",
    kind=transformers.UMT5EncoderModel,
    matches=lambda t5: t5.has(_T5_POSITIONS.format(1)),  # each of its layers has its own
    inert=f"{T5.inert}|spiece_model$",
)
QWEN25_VL = Architecture(
    "Qwen2.5-VL",
    transformers.Qwen2_5_VLModel,
    lambda it: it.has(_INSIDE + r"visual\.merger\.ln_q\.") and it.has(_ATTENTION),
    _qwen25_vl,
    _renamed,
    inert=_HEAD,
)
QWEN25_VL_TEXT = replace(
    QWEN25_VL,
    name="Qwen2.5-VL with no vision tower",
    kind=transformers.Qwen2_5_VLTextModel,
    matches=lambda model: _is_gguf_of("qwen2vl", model),
    measure=_qwen25_text,
)
QWEN3_VL = replace(
    QWEN25_VL,
    name="Qwen3-VL",
    kind=Qwen3VLEncoder,
    matches=lambda it: it.has(_INSIDE + r"visual\.deepstack_merger_list\.") and it.has(_ATTENTION),
    measure=_qwen3_vl,
)
QWEN3_VL_TEXT = replace(
    QWEN25_VL,
    name="Qwen3-VL with no vision tower",
    kind=transformers.Qwen3VLTextModel,
    matches=lambda model: _is_gguf_of("qwen3vl", model),
    measure=_qwen3_text,
)
QWEN3 = replace(
    QWEN25_VL,
    name="Qwen3",
    kind=transformers.Qwen3Model,
    matches=lambda it: (
        _is_gguf_of("qwen3", it)
        or (it.has(r"(model\.)?layers\.0\.self_attn\.q_norm\.") and not it.has(".*pre_feedforward"))
    ),
    measure=lambda model: _language(model, 1e6),
)
MISTRAL = Architecture(
    "Mistral or Llama",
    MistralLayers,
    _is_mistral,
    lambda model: _language(model, 1e9) | {"rms_norm_eps": 1e-5, "sliding_window": None},
    _renamed_mistral,
    inert=rf"{_HEAD}|norm\.|vision_tower\.|multi_modal_projector\.|{TEKKEN}$",
)
# The first that matches is taken.
TEXT_ENCODERS = (
    *CLIPS,
    T5,
    UMT5,
    QWEN25_VL,
    QWEN25_VL_TEXT,
    QWEN3_VL,
    QWEN3_VL_TEXT,
    QWEN3,
    MISTRAL,
)


def language_config(config: Config) -> Config:
    """Of an encoder that may also see."""
    inner: Config = config.get("text_config") or config
    return inner


def width_of(config: Config) -> int:
    return int(config.get("d_model") or language_config(config)["hidden_size"])
