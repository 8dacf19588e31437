"""Conversion by rows, beside diffusers' own conversion of the whole file."""

import diffusers
import pytest
import torch
import transformers

from tests.support.comfy_tree import save
from tests.support.makers_names import as_its_makers_save_it
from tests.support.single_files import prefixed
from tests.support.zoo import seeded
from warmkiln_service.models.formats import single_file
from warmkiln_service.models.formats.single_file import SingleFile
from warmkiln_service.pipeline.loading.files.pairing import text_encoder_in
from warmkiln_service.pipeline.loading.files.recognition import DENOISERS, recognise

TEXT = {"joint_attention_dim": 16, "pooled_projection_dim": 8}
SD3 = {"num_attention_heads": 1, "caption_projection_dim": 64, "qk_norm": "rms_norm"}
TRANSFORMERS = {
    "sd3": (diffusers.SD3Transformer2DModel, {"num_layers": 2, "pos_embed_max_size": 64, **SD3}),
    # Its converter knows only the real width.
    "flux": (diffusers.FluxTransformer2DModel, {"num_layers": 1, "num_single_layers": 1}),
}


@pytest.mark.parametrize("model", ["sd3", pytest.param("flux", marks=pytest.mark.slow)])
def test_a_transformer_of_a_whole_checkpoint(model, tmp_path):
    kind, sizes = TRANSFORMERS[model]
    with seeded():
        module = kind(**sizes, **TEXT).to(torch.bfloat16)
    module.save_config(tmp_path)
    tensors = prefixed({"model.diffusion_model": as_its_makers_save_it(model, module.state_dict())})
    section = SingleFile(save(tensors, tmp_path / "whole")).section(single_file.DENOISER)
    found = recognise(DENOISERS, section, "diffusion model")
    conversion = found.conversion(found.config)
    assert conversion.accounted_for == tensors.keys()
    expected = kind.from_single_file(tensors, config=str(tmp_path), dtype=torch.bfloat16)
    assert conversion.tensors.keys() == expected.state_dict().keys()
    for name, each in expected.state_dict().items():
        assert torch.equal(conversion.tensors[name].read(), each), name
        assert torch.equal(module.state_dict()[name], each), name


@pytest.mark.parametrize("left_out", ["shared.weight", "encoder.embed_tokens.weight", ""])
def test_t5_with_either_name_of_its_embedding(tmp_path, left_out):
    sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1}
    module = transformers.T5EncoderModel(
        transformers.T5Config(feed_forward_proj="gated-gelu", **sizes)
    )
    held = {name: each for name, each in module.state_dict().items() if name != left_out}
    found = text_encoder_in(save(held, tmp_path / "t5")).recognised
    conversion = found.conversion(found.config)
    assert conversion.accounted_for == held.keys()
    assert len(conversion.tensors) == len(list(module.parameters()))
    for name, each in conversion.tensors.items():
        assert torch.equal(each.read(), module.state_dict()[name]), name
