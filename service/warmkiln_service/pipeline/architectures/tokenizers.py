"""The tokenizer of each kind of text encoder, which is all that a model's files may lack."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import transformers
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

_TEXT = "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}"
# Each gives what its publisher's gives for the messages that image pipelines send. It replaces a
# folder's own, as one vocabulary is published with several.
_QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n" + _TEXT + "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
_MISTRAL_TEMPLATE = (
    "<s>{% for m in messages %}{% set tag = 'SYSTEM_PROMPT' if m.role == 'system' else 'INST' %}"
    "[{{ tag }}]" + _TEXT + "[/{{ tag }}]{% endfor %}"
)
_QWEN_OPTIONS = {
    "chat_template": _QWEN_TEMPLATE,
    "pad_token": "<|endoftext|>",
    "padding_side": "right",
}


@dataclass(frozen=True)
class PublishedTokenizer:
    name: str  # of its folder in `tokenizer_dir`
    repository: str  # an open one, on the hub
    kind: Any
    classes: str  # what its config may call it, as a regular expression
    options: Mapping[str, object]
    subfolder: str = ""
    # Where it extends an earlier model's vocabulary: a token that it adds, and one that both have.
    own_token: str = ""
    earlier_token: str = ""
    processor: str = ""  # transformers' class that adds pictures to it
    picture_settings: Mapping[str, object] = field(default_factory=dict)


def _pictures(patch: int, mean: Any, deviation: Any, fewest: int, most: int) -> dict[str, object]:
    return {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": patch,
        "image_mean": mean,
        "image_std": deviation,
        "size": {"shortest_edge": fewest, "longest_edge": most},
    }


CLIP = PublishedTokenizer(
    "clip",
    "stabilityai/stable-diffusion-xl-base-1.0",
    transformers.CLIPTokenizer,
    "CLIP",
    {"pad_token": "<|endoftext|>", "model_max_length": 77},
    subfolder="tokenizer",
)
SD1_CLIP = replace(CLIP, repository="stable-diffusion-v1-5/stable-diffusion-v1-5")
OPEN_CLIP = replace(CLIP, options={**CLIP.options, "pad_token": "!"}, subfolder="tokenizer_2")
T5 = PublishedTokenizer(
    "t5", "google/t5-v1_1-xxl", transformers.T5Tokenizer, "T5", {"model_max_length": 512}
)
UMT5 = replace(T5, name="umt5", repository="google/umt5-xxl")
QWEN25_VL = PublishedTokenizer(
    "qwen2.5-vl",
    "Qwen/Qwen2.5-VL-7B-Instruct",
    transformers.Qwen2Tokenizer,
    "Qwen",
    _QWEN_OPTIONS,
    processor="Qwen2VLProcessor",
    picture_settings=_pictures(14, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD, 56**2, 3584**2),
)
QWEN3 = PublishedTokenizer(
    "qwen3",
    "Qwen/Qwen3-4B",
    transformers.Qwen2Tokenizer,
    "Qwen",
    _QWEN_OPTIONS,
    own_token="<think>",
    earlier_token="<|file_sep|>",
)
QWEN3_VL = replace(
    QWEN25_VL,
    name="qwen3-vl",
    repository="Qwen/Qwen3-VL-4B-Instruct",
    processor="Qwen3VLProcessor",
    picture_settings=_pictures(16, [0.5] * 3, [0.5] * 3, 256**2, 4096**2),
)
MISTRAL = PublishedTokenizer(
    "mistral",
    "mistralai/Mistral-Small-3.1-24B-Instruct-2503",
    transformers.TokenizersBackend,
    "Llama|Mistral|TokenizersBackend|PreTrainedTokenizer",
    {"chat_template": _MISTRAL_TEMPLATE, "pad_token": "<pad>", "padding_side": "left"},
)
