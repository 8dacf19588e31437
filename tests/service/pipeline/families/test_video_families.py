"""The video families in eager, against diffusers. end_to_end has the same on real engines."""

import json
import shutil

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


@pytest.mark.slow
def test_a_generic_pipeline_that_rounds_its_length_says_so(video_zoo, tmp_path):
    request = request_for("cogvideox", frames=13)
    server = inference_server(tmp_path, backend="eager", **video_zoo.settings("cogvideox"))
    with server as address, Client(address) as kiln:
        response = generate(kiln, **request)
    made = len(video_zoo.film(**request)[0])
    assert response.videos[0].frames == made != 13
    assert response.usage.output_pixels == 64 * 64 * made
    assert response.warnings == [f"cogvideox made {made} frames at 64x64, and not 13 at 64x64"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("CogVideoXImageToVideoPipeline", "does not make a video from a prompt"),
        ("CosmosTextToWorldPipeline", "safety checker is the code of another package"),
    ],
)
def test_a_generic_pipeline_that_needs_more_is_refused(video_zoo, tmp_path, kind, message):
    other = shutil.copytree(video_zoo.settings("cogvideox")["models"]["cogvideox"], tmp_path / "it")
    index = other / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"_class_name": kind}))
    server = inference_server(tmp_path, backend="eager", models={"demo": "demo", "it": str(other)})
    with server as address, Client(address) as kiln:
        assert message in str(kiln.catalogue().failures)
