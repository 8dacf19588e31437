"""Frames and sound as files, read back by FFmpeg."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.pictures import COLOURS
from tests.support.video_zoo import frames_in, sound_in
from warmkiln_service.pipeline.videos.clips import Clip, Sound
from warmkiln_service.serving.output.videos import encode_video


@settings(max_examples=15)
@given(
    lengths=st.lists(st.integers(1, 5), min_size=1, max_size=4),
    sides=st.tuples(st.integers(1, 6), st.integers(1, 6)),
    fps=st.floats(1, 120),
)
def test_lossless_frames_are_exact_and_an_mp4_has_them_all(lengths, sides, fps):
    noise = np.random.default_rng(0)
    chunks = [
        noise.integers(256, size=(n, 8 * sides[0], 8 * sides[1], 3), dtype=np.uint8)
        for n in lengths
    ]
    exact, small = (encode_video(Clip(chunks, fps, 0), each) for each in ("lossless", "mp4"))
    assert (frames_in(exact) == np.concatenate(chunks)).all()
    assert frames_in(small).shape == (small.frames, small.height, small.width, 3)
    assert (small.frames, small.fps) == (sum(lengths), pytest.approx(fps, rel=1e-3))


def test_the_same_frames_give_the_same_mp4():
    noise = np.random.default_rng(0)
    still = noise.integers(128, size=(6, 10, 3)).repeat(8, 0).repeat(8, 1)
    frames = np.uint8(still + noise.integers(20, size=(9, 48, 80, 3)))
    assert len({encode_video(Clip([frames], 16, 0), "mp4").data for _ in range(12)}) == 1


def test_an_mp4_keeps_its_colours():
    frames = np.uint8([*COLOURS.values()])[:, None, None].repeat(32, 1).repeat(32, 2)
    read = frames_in(encode_video(Clip([frames], 8, 0), "mp4"))
    assert np.abs(read.astype(int) - frames).max() <= 4


@pytest.mark.parametrize(("channels", "rate"), [(1, 16000), (2, 24000), (2, 25000)])
def test_an_mp4s_sound_keeps_its_pitch_and_its_time(channels, rate):
    def tone(times):
        return np.float32([np.sin(2 * np.pi * 440 * n * times) / 2 for n in (1, 2)][:channels])

    frames = np.zeros((20, 16, 16, 3), np.uint8)
    sound = Sound.of(tone(np.arange(int(2.5 * rate)) / rate)[None], rate)
    heard, stored = sound_in(encode_video(Clip([frames], 8, 0, sound), "mp4"))
    assert abs(heard.shape[1] / stored - 2.5) < 0.07
    assert np.abs(heard[:, : 2 * stored] - tone(np.arange(2 * stored) / stored)).mean() < 0.01
