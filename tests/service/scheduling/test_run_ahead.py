"""The host runs ahead of a simulated GPU, and the pictures stay. tests/cuda counts its waits."""

import pytest

from tests.support import gpu_tasks, simulated_gpu
from tests.support import transformer_zoo as transformers
from tests.support.cases import CASES, HIRES, IMAGE, MASK, request_for
from tests.support.pictures import EQUAL_DB, psnr
from warmkiln_service.pipeline.schedulers.names import SAMPLERS

SCHEDULERS = "default", *SAMPLERS, "dpmpp_2m_karras", "euler_beta", "unipc_simple"
ONE_PASS = {
    **{
        name: case.request
        for name, case in CASES.items()
        if name.split("-", 1)[1] in ("text", "inpaint") and "kandinsky" not in name
    },
    **{name: CASES[name].request for name in ("sd-lora", "sd-two-controls", "sdxl-refiner")},
    **{name: CASES[name].request for name in ("sdxl-control-inpaint", "cascade-image")},
    "deep-cache": request_for("sd", deep_cache_interval=2, batch_size=2),
    **{name: request_for("sd", scheduler=name) for name in SCHEDULERS},
    # Inpainting also adds noise to the picture at every step.
    **{f"{n}-inpaint": request_for("sd", scheduler=n, **IMAGE, **MASK) for n in SCHEDULERS},
    **{f"flux-{n}": request_for("flux", scheduler=n, flow_shift=2) for n in SAMPLERS},
    **{
        f"flux-{n}-inpaint": request_for("flux", scheduler=f"{n}_simple", **IMAGE, **MASK)
        for n in SAMPLERS
    },
}
TWO_PASSES = {
    "hires": request_for("sd", **HIRES),
    **{name: CASES[name].request for name in ("kandinsky-text", "kandinsky-image")},
}
REQUESTS = ONE_PASS | TWO_PASSES
QUICK = (
    *("sd-text", "sd-inpaint", "sd-lora", "sd-two-controls", "sdxl-refiner", "flux-text"),
    *("deep-cache", "hires", "euler", "euler_a", "dpmpp_2m_karras", "dpmpp_sde", "unipc"),
    *("er_sde", "flux-unipc", "flux-dpmpp_sde-inpaint"),
)
SMALL = {"prompt": "a red circle", "width": 32, "height": 32, "steps": 8}
LAG = 0.4  # many times what the host needs for a step


@pytest.fixture(scope="module")
def on_gpu():
    with simulated_gpu.process() as run:
        yield run


@pytest.fixture(scope="module")
def drawn(on_gpu, zoo, request):
    """One server draws for all the tests that were selected."""
    users = (each for each in request.session.items if each.path == request.path)
    names = [each.callspec.params["name"] for each in users if "drawn" in each.fixturenames]
    return on_gpu(gpu_tasks.images, zoo.settings(), {n: REQUESTS[n] for n in names})


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in REQUESTS],
)
def test_a_picture_is_the_cpus(drawn, keeper, name):
    assert psnr(drawn[name], keeper.generate(**REQUESTS[name]).images[0]) >= EQUAL_DB + 10


@pytest.mark.slow
def test_also_for_todays_transformers(on_gpu, transformer_zoo):
    models = "z-image", "flux2", "klein-base", "qwen-image", "krea2"
    requests = {model: transformers.request_for(model) for model in models}
    drawn = on_gpu(gpu_tasks.images, transformer_zoo.settings(*models), requests)
    for model, image in drawn.items():
        assert psnr(image, transformer_zoo.draw(**requests[model])) >= EQUAL_DB + 10, model


def test_the_host_keeps_the_device_busy_and_is_at_most_two_steps_ahead(on_gpu):
    lag = 3 * LAG  # one stall of the host that is as long as a step would fail it
    behind, idle_waits, error = on_gpu(gpu_tasks.on_a_slow_device, SMALL, lag)
    assert (behind[1:], idle_waits, error) == ([2] * 7, 0, None)


def test_nan_ends_a_request_within_the_steps_that_were_launched(on_gpu):
    calls, _, error = on_gpu(gpu_tasks.on_a_slow_device, SMALL, LAG, 2)
    assert "the denoiser of demo gave NaN" in error
    assert len(calls) <= 2 + 2


def test_nan_at_the_last_step_is_not_missed(on_gpu):
    *_, error = on_gpu(gpu_tasks.on_a_slow_device, SMALL | {"steps": 2}, LAG, 2)
    assert "the denoiser of demo gave NaN" in error


def test_a_stage_has_the_devices_time_and_not_the_hosts(on_gpu):
    seconds = on_gpu(gpu_tasks.timings, SMALL | {"steps": 4}, LAG)
    assert seconds["denoise_seconds"] >= 0.95 * 4 * LAG
    assert sum(seconds.values()) == pytest.approx(2 * seconds["total_seconds"])
