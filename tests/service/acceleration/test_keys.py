"""Which plans a script shares, and which sizes they take."""

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_flux2
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.support import scripts, transformer_models
from tests.support.marks import slow_but
from tests.support.pictures import EQUAL_DB, outcomes
from tests.support.scripts import SIZES, decibels, draw, lora_for, make
from tests.support.servers import cache_server, inference_server
from tests.support.transformer_zoo import request_for
from tests.support.zoo import seeded
from warmkiln import CacheClient, Client

pytestmark = pytest.mark.filterwarnings("error::warmkiln.AccelerationWarning")
SAME_DB = EQUAL_DB + 30


@pytest.fixture
def cache(tmp_path):
    with cache_server(tmp_path / "fleet") as address:
        yield address


@pytest.fixture
def compile_on_a_server(call_compiler, transformer_zoo, cache, tmp_path):
    def run(model, **changes):
        own = transformer_zoo.settings(model) | {"components": ["denoiser"], "cache": cache}
        with inference_server(tmp_path / "server", **own) as address, Client(address) as kiln:
            kiln.compile(requests=[request_for(model, **changes)])
        call_compiler.builds.clear()

    return run


@pytest.mark.parametrize(
    "model",
    slow_but(
        ["klein", "flux", "z-image", "qwen-image", "sd3", "flux2", "chroma"],
        "klein",
    ),
)
def test_a_servers_transformer_needs_no_build(
    accelerate, call_compiler, compile_on_a_server, cache, model
):
    compile_on_a_server(model)
    with seeded(5):  # other weights than the server's
        pipeline = transformer_models.make(model)
    pipeline.set_progress_bar_config(disable=True)

    def pictures():
        return [
            pipeline(
                prompt="a red circle",
                width=width,
                height=height,
                num_inference_steps=1,
                num_images_per_prompt=1 if model == "chroma" else batch,  # as a server does
                generator=torch.Generator().manual_seed(0),
                output_type="np",
            ).images
            for batch, (width, height) in enumerate(SIZES, 1)
        ]

    expected, handle = pictures(), accelerate(pipeline, cache=cache)
    assert min(map(decibels, pictures(), expected)) > SAME_DB
    assert (outcomes(handle.engines), call_compiler.builds) == (["LOADED"], [])


@pytest.mark.slow
def test_nor_do_its_loras(accelerate, call_compiler, compile_on_a_server, cache):
    compile_on_a_server("klein", loras=[{"name": "klein"}])
    pipeline = make("klein")
    pipeline.load_lora_weights(lora_for(pipeline, 1))
    expected, handle = draw("klein", pipeline), accelerate(pipeline, cache=cache)
    assert decibels(draw("klein", pipeline), expected) > SAME_DB
    assert (handle.engines[0].lora_method, call_compiler.builds) == ("factors", [])


@pytest.mark.slow
def test_a_servers_plan_is_not_given_a_tensor_to_broadcast(
    accelerate, call_compiler, compile_on_a_server, cache
):
    compile_on_a_server("klein")
    model = make("klein").transformer
    inputs = {
        "hidden_states": torch.randn(2, 6, 32),
        "encoder_hidden_states": torch.randn(2, 512, 96),
        "timestep": torch.tensor([0.5]),  # one for both rows
        "img_ids": torch.rand(6, 4),
        "txt_ids": torch.rand(512, 4),
    }
    expected, handle = model(**inputs).sample, accelerate(model, cache=cache)
    torch.testing.assert_close(model(**inputs).sample, expected, atol=1e-4, rtol=1e-4)
    assert handle.engines[0].key_fields["reach"] == "free"


def _patch_a_method(monkeypatch):
    monkeypatch.setattr(transformer_flux2.Flux2SwiGLU, "forward", lambda _, x: x.chunk(2, -1)[0])


def _patch_a_function(monkeypatch):
    monkeypatch.setattr(transformer_flux2, "apply_rotary_emb", lambda x, *rest, **named: x)


def _patch_torch(monkeypatch):
    monkeypatch.setattr(F, "silu", lambda x, inplace=False: x.cos())


@pytest.mark.parametrize(
    "patch", slow_but([_patch_a_method, _patch_a_function, _patch_torch], _patch_a_function)
)
@pytest.mark.slow
def test_patched_code_is_keyed_by_its_graph(
    accelerate, compile_on_a_server, cache, monkeypatch, patch
):
    compile_on_a_server("klein")
    pipeline, plain = make("klein"), make("klein")
    handle = accelerate(pipeline, cache=cache)
    before = draw("klein", pipeline)
    assert "graph" not in handle.engines[0].key_fields
    with CacheClient(cache) as client, monkeypatch.context() as patched:
        keys = {each.key_digest for each in client.entries()}
        patch(patched)
        expected = draw("klein", plain)
        assert decibels(before, expected) < EQUAL_DB
        assert decibels(draw("klein", pipeline), expected) > SAME_DB
        added = [
            each.manifest.key.fields for each in client.entries() if each.key_digest not in keys
        ]
    assert added and all("graph" in each and "call_code" in each for each in added)
    assert decibels(draw("klein", pipeline), before) > SAME_DB


def test_two_scripts_with_one_class_name_share_only_an_equal_graph(
    accelerate, call_compiler, monkeypatch
):
    def run():
        pipeline = make("community")
        expected, handle = draw("community", pipeline), accelerate(pipeline)
        assert decibels(draw("community", pipeline), expected) > SAME_DB
        return outcomes(handle.engines)

    assert (run(), run()) == (["BUILT"], ["FETCHED"])
    monkeypatch.setattr(scripts, "activation", lambda tokens: tokens.sin())
    assert run() == ["BUILT"]


class Picky(nn.Module):
    """It branches on sizes, and broadcasts."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, tokens, shift):
        tokens = self.layer(tokens + shift)
        if tokens.shape[1] > 6:
            tokens = tokens.flip(1)
        return tokens.cumsum(1) if tokens.shape[1] % 2 else tokens.mean(0)


def test_any_sizes_equal_eager(accelerate, call_compiler):
    plain, model = Picky().requires_grad_(False), Picky().requires_grad_(False)
    model.load_state_dict(plain.state_dict())
    accelerate(model)

    @settings(max_examples=25)
    @given(st.integers(1, 3), st.sampled_from([1, 2, 4, 5, 8]), st.booleans())
    def check(rows, count, is_shared):
        inputs = torch.randn(rows, count, 16), torch.randn(1 if is_shared else rows, 1, 16)
        torch.testing.assert_close(model(*inputs), plain(*inputs))

    check()
    assert call_compiler.calls >= 25


def test_a_videos_vae_keeps_its_cache_between_chunks(accelerate):
    class Causal(nn.Linear):
        def forward(self, frame, cache, at):
            earlier, cache[at[0]] = cache[at[0]], frame
            at[0] += 1
            return super().forward(frame if earlier is None else frame + earlier)

    def decode():
        cache, places = [None, None], [[0] for _ in frames]
        results = [layer(frame, cache, at) for frame, at in zip(frames, places, strict=True)]
        return results, cache, places

    layer, frames = Causal(16, 16).requires_grad_(False), torch.randn(3, 4, 16)
    expected, handle = decode(), accelerate(layer)
    torch.testing.assert_close(decode(), expected)
    assert outcomes(handle.engines) == ["LOADED"]
