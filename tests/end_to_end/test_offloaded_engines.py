"""Real engines whose components move as a whole, and that are loaded over and over."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.cases import lora, request_for
from tests.support.checkpoints import fine_tune
from tests.support.pictures import outcomes
from tests.support.servers import inference_server
from warmkiln import Client
from warmkiln_service.system.processes import ServerProcess

REQUESTS = [request_for("sd"), request_for("sd", **lora("ink"))]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.xdist_group("offloaded")]),
    ],
)
def built(request, zoo, tmp_path_factory):
    home = tmp_path_factory.mktemp("data")
    tuned = fine_tune(shutil.copytree(zoo.home / "sd", home / "tuned"))
    settings = {"models": {"sd": str(zoo.home / "sd"), "tuned": str(tuned)}}
    settings |= {"device": request.param, "lora_dir": zoo.home / "loras"}
    settings |= {"components": "denoiser,vae_decoder"}
    with inference_server(home, max_builds=2, **settings) as address, Client(address) as kiln:
        kiln.compile(requests=[request_for(name) for name in settings["models"]])
        files = [kiln.generate(**each, miss_policy="fail").files for each in REQUESTS]
    assert files[0] != files[1]
    return home, settings, files


@pytest.mark.parametrize("mode", ["model", "balanced"])
def test_engines_give_the_same_images_as_they_come_and_go(built, mode):
    home, settings, files = built
    with inference_server(home, **settings) as address, Client(address) as kiln:
        kiln.generate(**REQUESTS[0])
        largest = max(each.size_bytes for each in kiln.server_info().residents)
    marks = {"high_watermark": int(largest * 1.05), "low_watermark": 0}
    server = inference_server(home, offload=mode, **marks, **settings)
    with server as address, Client(address) as kiln, ThreadPoolExecutor(2) as callers:
        draws = callers.map(lambda each: kiln.generate(**each, miss_policy="fail"), REQUESTS * 2)
        for result, expected in zip(list(draws), files * 2, strict=True):
            assert (result.files, result.warnings) == (expected, [])
            assert {use.backend for use in result.engines} == {"inductor"}
        assert kiln.generate(**REQUESTS[0]).timings.offload_seconds > 0
        assert "unet" not in {each.part for each in kiln.server_info().residents}


def test_memory_is_flat_over_50_loads_of_models_and_engines(built):
    home, settings, _ = built
    flags = [f"--model={name}={source}" for name, source in settings["models"].items()]
    flags += f"--device={settings['device']}", "--precision=fp32", "--max-engines=2"
    flags.append("--warm-from-traffic=0")  # or else the first request would find its engines loaded
    flags.append(f"--components={settings['components']}")
    command, sizes = ("serve", "--offload=model", *flags), []
    with ServerProcess(command, home, home / "log") as server, Client(server.address) as kiln:
        for turn, name in enumerate(["sd", "tuned"] * 35):
            result = kiln.generate(**request_for(name, prompt=str(turn % 4)), miss_policy="fail")
            assert outcomes(result.engines) == ["FETCHED"] * 2
            sizes.append(psutil.Process(server.process.pid).memory_info().rss)
    # The heap takes a dozen requests to fill. A model's weights, left each time, would be 200 MB.
    assert min(sizes[-6:]) - min(sizes[14:20]) < 20e6
