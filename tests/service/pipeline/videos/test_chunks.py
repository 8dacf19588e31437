"""The VAEs in chunks, against diffusers' whole decoding, and the lengths that a model can make."""

import functools
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import video_models
from tests.support.zoo import seeded
from warmkiln_service.pipeline.videos.lengths import Lengths
from warmkiln_service.pipeline.videos.ltx2_vae import LTX2_DECODER
from warmkiln_service.pipeline.videos.wan_vae import WAN_DECODER

_AS_IN_23 = {
    "decoder_block_out_channels": (16, 32, 32, 64),
    "decoder_layers_per_block": (1, 1, 1, 1, 1),
    "decoder_spatio_temporal_scaling": True,
    "decoder_inject_noise": False,
    "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
    "upsample_residual": False,
    "upsample_factor": (2, 2, 1, 2),
}
VAES = {
    "wan": (WAN_DECODER, video_models.wan_vae),
    "wan-5b": (WAN_DECODER, video_models.wan_22_vae),
    "ltx2": (LTX2_DECODER, video_models.ltx2_vae),
    "ltx2-causal": (LTX2_DECODER, functools.partial(video_models.ltx2_vae, decoder_causal=True)),
    "ltx2.3": (LTX2_DECODER, functools.partial(video_models.ltx2_vae, **_AS_IN_23)),
}


@functools.cache
def vae_named(name):
    with seeded():
        return VAES[name][1]()


def latents_for(vae, length):
    channels = vae.config.get("z_dim") or vae.config.latent_channels
    return torch.randn(1, channels, length, 2, 1, generator=torch.Generator().manual_seed(length))


@pytest.mark.parametrize("name", VAES)
@settings(max_examples=5)
@given(length=st.integers(1, 20))
def test_chunks_equal_the_whole_even_if_each_call_is_made_twice(name, length):
    def after_a_lack_of_memory(work):
        work(vae)
        return work(vae)

    vae = vae_named(name)
    latents = latents_for(vae, length)
    joined = torch.cat([*VAES[name][0].chunks(vae, latents, after_a_lack_of_memory)], 2)
    whole = vae.decode(latents).sample
    torch.testing.assert_close(joined.clamp(-1, 1), whole.clamp(-1, 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["wan", "ltx2"])
def test_a_longer_video_holds_no_more_between_the_layers(name):
    vae = vae_named(name)

    def peak(length):
        alive, most, latents = weakref.WeakSet(), [0], latents_for(vae, length)

        def note(layer, given, result):
            alive.update(each.untyped_storage() for each in (given[0], result))
            alive.discard(latents.untyped_storage())
            most[0] = max(most[0], sum(each.nbytes() for each in alive))

        layers = (each for each in vae.modules() if isinstance(each, torch.nn.Conv3d))
        hooks = [each.register_forward_hook(note) for each in layers]
        chunks = VAES[name][0].chunks(vae, latents, lambda work: work(vae))
        assert sum(each.shape[2] for each in chunks) > 3 * length
        for each in hooks:
            each.remove()
        return most[0]

    assert 0 < peak(100) <= 1.05 * peak(24)


@given(
    lengths=st.builds(Lengths, st.integers(1, 30), st.integers(1, 20), st.sampled_from([0, 77])),
    frames=st.integers(-(2**31), 2**31 - 1) | st.integers(0, 150),
    limit=st.integers(30, 120),
)
def test_the_nearest_length_is_one_that_can_be_made_and_none_is_nearer(lengths, frames, limit):
    valid = range(lengths.least, min(limit, lengths.most or limit) + 1, lengths.step)
    assert lengths.nearest(frames, limit) == min(reversed(valid), key=lambda n: abs(n - frames))
