"""Conversion by rows, beside diffusers' own conversion of the whole file."""

import diffusers
import pytest
import torch
import transformers

from tests.support.makers_names import as_its_makers_save_it
from tests.support.zoo import seeded
from warmkiln_service.models.conversion import DENOISER_MARK, convert
from warmkiln_service.models.mapped import Stored

TEXT = {"joint_attention_dim": 16, "pooled_projection_dim": 8}
SD3 = {"attention_head_dim": 8, "num_attention_heads": 2, "caption_projection_dim": 16}
TRANSFORMERS = {
    "sd3": (diffusers.SD3Transformer2DModel, {"num_layers": 2, "pos_embed_max_size": 64, **SD3}),
    # Its converter knows only the real width.
    "flux": (diffusers.FluxTransformer2DModel, {"num_layers": 1, "num_single_layers": 1}),
}


def assert_same(actual, expected):
    assert actual.state_dict().keys() == expected.state_dict().keys()
    for name, each in expected.state_dict().items():
        assert torch.equal(actual.state_dict()[name], each), name


@pytest.mark.parametrize("model", ["sd3", pytest.param("flux", marks=pytest.mark.slow)])
def test_a_transformer_of_a_whole_checkpoint(model, tmp_path):
    kind, sizes = TRANSFORMERS[model]
    with seeded():
        module = kind(**sizes, **TEXT).to(torch.bfloat16)
    module.save_config(tmp_path)
    named = as_its_makers_save_it(model, module.state_dict())
    tensors = {DENOISER_MARK + name: each for name, each in named.items()}
    used = convert(kind, {name: Stored.of(each) for name, each in tensors.items()}, tmp_path)
    assert used == sorted(tensors)
    expected = kind.from_single_file(tensors, config=str(tmp_path), dtype=torch.bfloat16)
    assert_same(kind.from_pretrained(tmp_path, dtype=torch.bfloat16), expected)


@pytest.mark.parametrize("left_out", ["shared.weight", "encoder.embed_tokens.weight", ""])
def test_t5_with_either_name_of_its_embedding(tmp_path, left_out):
    config = transformers.T5Config(vocab_size=32, d_model=16, d_kv=4, d_ff=8, num_layers=1)
    module = transformers.T5EncoderModel(config)
    config.save_pretrained(tmp_path)
    held = {
        f"text_encoders.t5xxl.transformer.{name}": Stored.of(each)
        for name, each in module.state_dict().items()
        if name != left_out
    }
    assert convert(type(module), held, tmp_path) == sorted(held)
    assert_same(type(module).from_pretrained(tmp_path), module)
