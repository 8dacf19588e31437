"""Each video family builds its block plans and serves a file."""

import pytest

from tests.support.pictures import outcomes
from tests.support.servers import eventually
from tests.support.video_zoo import LENGTHS, TASKS, frames_in, generate, request_for

pytestmark = pytest.mark.timeout(1800)
SLOW = "wan-5b", "ltx2-perturbed"


@pytest.mark.parametrize(
    "model", ["wan-experts-first", *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)]
)
def test_one_build_serves_every_size_length_and_task(gpu, video_zoo, model):
    with gpu.serve(**video_zoo.settings(model)) as kiln:
        assert outcomes(kiln.compile([(128, 128)])).count("BUILT") == 1
        for task in TASKS[model]:
            for width, frames in zip((64, 96), LENGTHS[model], strict=True):
                request = request_for(model, task, width=width, frames=frames, video_format="mp4")
                launches = kiln.counts.launches
                response = generate(kiln, **request, miss_policy="fail")
                assert not response.warnings
                assert kiln.counts.launches > launches
                for use in response.engines:
                    assert use.key_fields["hardware"].startswith("sm_90")
                assert frames_in(response.videos[0]).shape == (frames, 64, width, 3)


@pytest.mark.slow
def test_a_job_is_saved_from_the_device_and_resumed_onto_it(gpu, video_zoo):
    settings = video_zoo.settings("wan") | {"backend": "eager", "drain_seconds": 4}
    request = request_for("wan", steps=3000, video_format="mp4")
    settings["max_steps"] = request["steps"]
    with gpu.serve(**settings) as kiln:
        job = kiln.submit_job(**request)
        eventually(lambda: kiln.get_job(job.id).progress.step > 10)
    with gpu.serve(**settings) as kiln:
        saved = kiln.get_job(job.id).saved_steps
        assert 10 < saved < request["steps"]
        eventually(lambda: kiln.get_job(job.id).progress.step > saved)
        resumed = kiln.cancel_job(job.id)
        assert (resumed.attempts, resumed.HasField("error")) == (1, False)
