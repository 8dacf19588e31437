"""The video families in eager, against diffusers. end_to_end has the same on real engines."""

import numpy as np
import pytest

from tests.support.pictures import EQUAL_DB
from tests.support.servers import inference_server
from tests.support.video_zoo import TASKS, frames_in, generate, request_for, sound_in, worst_psnr
from warmkiln import Client

QUICK = ("wan-experts", "video"), ("wan-5b", "video_from_first"), ("ltx2", "video_from_both")
CASES = [
    pytest.param(model, task, marks=[pytest.mark.slow] * ((model, task) not in QUICK))
    for model, tasks in TASKS.items()
    for task in tasks
]


@pytest.mark.parametrize(("model", "task"), CASES)
def test_it_equals_diffusers(video_zoo, tmp_path, model, task):
    request = request_for(model, task)
    server = inference_server(tmp_path, backend="eager", **video_zoo.settings(model))
    with server as address, Client(address) as kiln:
        (listed,) = kiln.list_models()
        response = generate(kiln, **request)
    (video,) = response.videos
    frames, sound = video_zoo.film(**request)
    assert tuple(listed.tasks) == TASKS[model]
    assert (list(response.images), list(response.warnings)) == ([], [])
    assert (video.frames, video.height, video.width, 3) == frames.shape
    assert worst_psnr(frames_in(video), frames) >= EQUAL_DB + 10
    assert worst_psnr(frames[1:], frames[:-1]) < EQUAL_DB, "a frame out of place would not show"
    assert video.has_sound == listed.has_sound == (sound is not None)
    if video.has_sound:
        np.testing.assert_allclose(sound_in(video)[0], sound, atol=1e-3 * sound.std())
