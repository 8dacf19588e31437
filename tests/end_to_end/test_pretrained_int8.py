"""Rotated int8 on the real compiler, with a pretrained T5. It downloads 1 GB."""

import pytest
import torch
from transformers import AutoTokenizer, T5EncoderModel

from tests.support.graphs import error, on_meta
from warmkiln_service.backends.base import BuildSpec
from warmkiln_service.backends.choices import Choices
from warmkiln_service.backends.inductor import InductorBackend
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.models.quantized.packing import packed
from warmkiln_service.models.weights import CPU, Weights
from warmkiln_service.pipeline.components import EXACT_INPUTS
from warmkiln_service.pipeline.components.encoders import FLUX_T5

pytestmark = pytest.mark.slow
MODEL, TOKENS = "google/flan-t5-base", 22  # each prompt has so many or more
PROMPTS = (
    "two otters asleep on a raft of kelp, seen from above in the evening, 35 mm film",
    "a shop window with a hand-painted sign that says FRESH BREAD DAILY",
    "isometric cutaway of a lighthouse with a spiral staircase, ink and watercolour",
)


def test_flan_t5_in_int8_is_near_fp32(tmp_path, monkeypatch):
    encoder = T5EncoderModel.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    tokenizer, backend = AutoTokenizer.from_pretrained(MODEL), InductorBackend(CPU)
    weights = packed(Weights(encoder), (), "int8_dynamic")
    recipe = Recipe(quantization="int8_dynamic", quantize_layers="all", packed_int8=True)
    signature = {"input_ids": (1, TOKENS)}
    build_spec = BuildSpec(
        on_meta(weights.meta_module), FLUX_T5.run, signature, recipe, EXACT_INPUTS
    )
    for name in ("LIBRARY_PATH", "TORCHINDUCTOR_CACHE_DIR"):  # a build sets these
        monkeypatch.setenv(name, "")
    (folder := tmp_path / "plan").mkdir()
    backend.build(build_spec, folder, tmp_path)
    assert Choices.read(folder).rewrites["int8"] == 12 * 7  # every linear layer
    engine = backend.bind(backend.load(folder), weights)
    for prompt in PROMPTS:
        ids = tokenizer(prompt, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
        found = error(engine({"input_ids": ids.float()})["output"], encoder(ids).last_hidden_state)
        print(f"relative error: {found:.4f}")
        assert 1e-3 < found < 0.03
