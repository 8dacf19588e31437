"""`--device cuda`, with no engines: every family and task."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import checkpoints
from tests.support.cases import CASES
from tests.support.pictures import (
    EQUAL_DB,
    psnr,
    share_drawn_right,
)
from tests.support.servers import inference_server
from tests.support.zoo import Zoo
from warmkiln import Client
from warmkiln_service.pipeline import schedulers

pytestmark = pytest.mark.gpu
PROMPT = "a blue triangle"


@pytest.fixture(scope="module")
def kiln(zoo, tmp_path_factory):
    settings = zoo.settings()
    settings["models"] = {"demo": "demo", **settings["models"]}
    settings |= {"device": "auto", "backend": "eager"}
    server = inference_server(tmp_path_factory.mktemp("data"), **settings)
    with server as address, Client(address) as client:
        yield client


def test_auto_takes_the_gpu(kiln):
    assert kiln.server_info().hardware.name == torch.cuda.get_device_name(0)


@pytest.mark.parametrize("name", CASES)
def test_every_family_and_task_equals_diffusers_on_the_gpu(kiln, zoo, name, without_tf32):
    CASES[name].check(kiln, Zoo(zoo.home, "cuda"))


@pytest.mark.parametrize(
    "options",
    [
        *({"scheduler": name} for name in schedulers.NAMES),
        {"deep_cache_interval": 3},
        {"negative_prompt": "red " * 90},
        {"guidance_scale": 1},
    ],
    ids=lambda options: str(options)[:40],
)
def test_the_gpu_draws_what_the_cpu_draws(kiln, eager, options):
    options = {"seed": 3, "steps": 8, "guidance_scale": 3} | options
    on_gpu, on_cpu = (each.generate(PROMPT, **options).images[0] for each in (kiln, eager))
    assert psnr(on_gpu, on_cpu) >= EQUAL_DB


def test_previews_and_concurrent_requests_leave_the_images_alone(kiln):
    def draw(seed, **options):
        return kiln.generate(PROMPT, seed=seed, steps=4, **options).images[0]

    events = []
    with ThreadPoolExecutor(4) as callers:
        together = callers.map(lambda s: draw(s, preview_every=2, on_event=events.append), range(4))
        for seed, image in enumerate(list(together)):
            assert psnr(image, draw(seed)) >= EQUAL_DB
    assert any(event.HasField("preview") for event in events)


def test_the_safety_checker_runs(demo_copy, tmp_path):
    checkpoints.add_safety_checker(demo_copy, -2.0)
    server = inference_server(
        tmp_path, device="cuda", backend="eager", models={"checked": str(demo_copy)}
    )
    with server as address, Client(address) as kiln:
        assert kiln.generate(PROMPT, steps=2).images[0].getbbox() is None


@pytest.mark.parametrize(("precision", "used"), [("bf16",) * 2, ("fp16",) * 2, ("auto", "fp16")])
def test_half_precision_draws_what_was_asked(tmp_path, precision, used):
    server = inference_server(tmp_path, device="cuda:0", backend="eager", precision=precision)
    with server as address, Client(address) as kiln:
        assert kiln.generate(PROMPT, steps=1).engines[0].precision == used
        assert share_drawn_right(kiln) >= 0.9
