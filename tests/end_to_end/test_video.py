"""Each video family against diffusers on real block plans, with one build of its denoiser."""

import itertools

import pytest

from tests.support.pictures import EQUAL_DB, outcomes
from tests.support.servers import inference_server
from tests.support.video_zoo import LENGTHS, TASKS, frames_in, request_for, worst_psnr
from warmkiln import Client

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.usefixtures("forked_builds")]
MODELS = [each for each in TASKS if each not in ("latte", "ltx2-modular")]


@pytest.mark.parametrize("model", MODELS)
def test_one_build_serves_every_size_length_and_task(video_zoo, tmp_path, model):
    settings = video_zoo.settings(model) | {"backend": "inductor"}
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        built = kiln.compile([(128, 128)])
        assert sorted(outcomes(built)) == ["BUILT", "REBOUND"][: 1 + ("experts" in model)]
        worst = []
        sizes = (64, 64), (96, 128)
        for task, (width, height), frames in itertools.product(TASKS[model], sizes, LENGTHS[model]):
            request = request_for(model, task, width=width, height=height, frames=frames)
            response = kiln.generate(**request, miss_policy="fail")
            assert not response.warnings
            assert set(outcomes(response.engines)) <= {"LOADED", "REBOUND"}
            assert {each.key for each in response.engines} == {each.key for each in built}
            for use in response.engines:
                assert (use.backend, use.key_fields["frames"]) == ("inductor", str(frames))
            worst.append(worst_psnr(frames_in(response.videos[0]), video_zoo.film(**request)[0]))
        print(f"{model}: {min(worst):.1f} dB in the worst frame")
        assert min(worst) >= EQUAL_DB + 10
