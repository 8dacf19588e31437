"""What every backend must do, on its real compiler: with a UNet, SDXL and a transformer."""

import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass

import pytest
import torch

from tests.support.cases import lora, request_for
from tests.support.checkpoints import fine_tune
from tests.support.pictures import EQUAL_DB, outcomes, psnr
from tests.support.servers import cache_server, inference_server
from tests.support.zoo import Zoo
from warmkiln import Client, EngineMissError
from warmkiln_service.backends import BACKENDS, open_backends
from warmkiln_service.system.processes import ServerProcess

pytestmark = pytest.mark.timeout(1800)
DENOISERS = {"sd": "unet", "sdxl": "unet", "sd3": "transformer"}
LORAS = {"sd": "ink", "sdxl": "xl-ink", "sd3": "sd3-ink"}
each_model = pytest.mark.parametrize("model", DENOISERS)


@dataclass
class Bench:
    backend: str
    zoo: Zoo
    built: list
    profiles: dict  # by model: its build, which runs beside the others
    builder: Client
    other: Client  # another process, which never builds

    def equals_diffusers(self, kiln, request):
        result = kiln.generate(**request, miss_policy="fail")
        assert {use.backend for use in result.engines} == {self.backend}
        assert psnr(result.images[0], self.zoo.draw(**request)) >= EQUAL_DB
        return result


def has_block_plans(backend, model):
    return (backend, model) == ("inductor", "sd3")


def profile_for(model):
    most = {"width": 128, "height": 96, "batch_size": 3}
    most |= {} if model == "sd3" else {"prompt_tokens": 154}
    return {"min": {"width": 48, "height": 32}, "opt": {"width": 96, "height": 64}, "max": most}


def _on(device, backend):
    mark = pytest.mark.slow if device == "cpu" else pytest.mark.gpu
    return pytest.param(
        (backend, device), marks=[mark, pytest.mark.xdist_group(backend)], id=f"{backend}-{device}"
    )


@pytest.fixture(scope="module")
def tuned(zoo):
    for model, part in DENOISERS.items():
        fine_tune(shutil.copytree(zoo.home / model, zoo.home / f"{model}-tuned"), [part])


@pytest.fixture(
    scope="module",
    params=[
        *(_on("cpu", each) for each in BACKENDS if each != "tensorrt"),
        *(_on("cuda", each) for each in BACKENDS if each != "openvino"),
    ],
)
def bench(request, zoo, tuned, tmp_path_factory):
    (backend, device), home = request.param, tmp_path_factory.mktemp("backend")
    if device == "cuda" and (
        unavailable := open_backends(torch.device("cuda", 0), {})[backend]
        .availability()
        .cannot_load
    ):
        pytest.skip(unavailable)
    if device == "cpu":
        request.getfixturevalue("forked_builds")
    models = {n: str(zoo.home / n) for model in DENOISERS for n in (model, f"{model}-tuned")}
    with ExitStack() as stack:
        cache = stack.enter_context(cache_server(home / "cache"))
        shared = {"backend": backend, "device": device, "cache": cache, "precision": "fp32"}
        shared |= {"lora_dir": zoo.home / "loras", "components": "denoiser"}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in shared.items()]
        flags += [f"--model={name}={source}" for name, source in models.items()]
        command = "serve", "--build=never", "--warm-from-traffic=0", *flags
        other = stack.enter_context(ServerProcess(command, home / "other", home / "log"))
        server = inference_server(home / "builder", models=models, max_builds=6, **shared)
        builder = stack.enter_context(Client(stack.enter_context(server)))
        callers = stack.enter_context(ThreadPoolExecutor(len(DENOISERS)))
        profiles = {
            model: callers.submit(builder.compile, model=model, profiles=[profile_for(model)])
            for model in DENOISERS
            if not has_block_plans(backend, model)
        }
        built = builder.compile(requests=[request_for(model) for model in DENOISERS])
        wait(profiles.values())
        reader = stack.enter_context(Client(other.address))
        yield Bench(backend, Zoo(zoo.home, device), built, profiles, builder, reader)


@each_model
def test_a_built_engine_equals_diffusers(bench, model):
    assert outcomes(use for use in bench.built if use.model == model) == ["BUILT"]
    result = bench.equals_diffusers(bench.builder, request_for(model))
    assert outcomes(result.engines) == ["LOADED"]


@each_model
def test_another_process_fetches_it(bench, model):
    result = bench.equals_diffusers(bench.other, request_for(model, prompt="a blue square"))
    assert outcomes(result.engines) == ["FETCHED"]


@each_model
def test_other_weights_are_bound_to_its_plan_and_the_first_stay(bench, model):
    before = bench.builder.generate(**request_for(model))
    result = bench.equals_diffusers(bench.builder, request_for(f"{model}-tuned"))
    assert outcomes(result.engines) == ["REBOUND"]
    assert psnr(result.images[0], before.images[0]) < EQUAL_DB
    assert bench.builder.generate(**request_for(model)).files == before.files


@each_model
def test_a_profile_serves_all_within_its_bounds_and_nothing_else(bench, model):
    def sized(width, height, **options):
        return request_for(model, width=width, height=height, **options)

    profile, is_free = profile_for(model), has_block_plans(bench.backend, model)
    if is_free:  # a profile adds nothing to the engine that is there
        (built,) = (use for use in bench.built if use.model == model)
    else:
        (built,) = bench.profiles[model].result()
    fetched = bench.other.compile(model=model, profiles=[profile])
    assert outcomes([built, *fetched]) == ["BUILT", "REBOUND" if is_free else "FETCHED"]
    odd = (80, 48) if model == "sd3" else (88, 40)
    for request in (
        sized(48, 32),
        sized(96, 64),
        sized(*odd),
        sized(128, 96, **lora(LORAS[model])),
    ):
        assert [use.key for use in bench.equals_diffusers(bench.other, request).engines] == [
            built.key
        ]
    largest = sized(128, 96, prompt="a red circle " * 30)
    batch = bench.other.generate(**largest, batch_size=3, miss_policy="fail").images
    alone = bench.other.generate(**largest | {"seed": largest["seed"] + 2}, miss_policy="fail")
    assert psnr(batch[2], alone.images[0]) >= EQUAL_DB
    for beyond in (sized(32, 32), sized(144, 96), sized(96, 64, batch_size=4)):
        with nullcontext() if is_free else pytest.raises(EngineMissError):
            bench.other.generate(**beyond, miss_policy="fail")


@each_model
def test_a_lora_goes_on_and_off(bench, model):
    before = bench.builder.generate(**request_for(model))
    result = bench.equals_diffusers(bench.builder, request_for(model, **lora(LORAS[model])))
    assert [list(use.loras) for use in result.engines] == [[LORAS[model]]]
    assert psnr(result.images[0], before.images[0]) < EQUAL_DB
    assert bench.builder.generate(**request_for(model)).files == before.files
