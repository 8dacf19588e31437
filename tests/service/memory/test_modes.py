"""Every way to place a model gives the image that `none` gives."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from tests.support.cases import CASES, IMAGE, control, lora, request_for
from tests.support.checkpoints import add_safety_checker, write_tiny_sd2
from tests.support.pictures import diffusers_pipeline, oracle, outcomes, psnr
from tests.support.servers import inference_server
from tests.support.zoo import Zoo
from warmkiln import Client
from warmkiln_service.serving.loras import merged_sets

SAME_DB = 80
WAYS = {
    "model": {"offload": "model", "non_blocking": True},
    "sequential": {"offload": "sequential", "offload_buffers": True},
    "group": {"offload": "group", "group_size": "200kB", "non_blocking": True},
    "balanced": {"offload": "balanced", "high_watermark": "1MB", "max_memory": {"cpu": "4GB"}},
    "auto": {"device_map": "auto", "high_watermark": "1MB", "no_split_classes": "Attention"},
    "written": {"device_map": "=cpu,unet=disk,unet.down_blocks.0=cpu", "preload_classes": "GEGLU"},
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def serving(home, zoo, names, **settings):
    chosen = zoo.settings()
    chosen["models"] = {name: chosen["models"][name] for name in names}
    chosen["controlnets"] = {"edges": chosen["controlnets"]["edges"]}
    return inference_server(home, **chosen | settings)


REQUESTS = [
    request_for("sd"),
    request_for("sd", **lora("ink", 0.8), seed=3),
    request_for("sd", **control("edges"), **IMAGE, vae="sharp", preview_every=2, on_event=repr),
    request_for("sd", deep_cache_interval=2),
]


@pytest.fixture(scope="module", params=DEVICES)
def unmoved(request, zoo, tmp_path_factory):
    server = serving(
        tmp_path_factory.mktemp("none"), zoo, ["sd"], backend="eager", device=request.param
    )
    with server as address, Client(address) as kiln:
        results = [kiln.generate(**each) for each in REQUESTS]
    assert [each.timings.offload_seconds for each in results] == [0] * len(REQUESTS)
    assert psnr(results[0].images[0], results[1].images[0]) < 40
    return request.param, [each.images[0] for each in results]


@pytest.mark.parametrize("way", WAYS)
def test_it_draws_the_same_with_add_ons_and_with_two_requests_at_once(zoo, tmp_path, unmoved, way):
    device, expected = unmoved
    server = serving(tmp_path, zoo, ["sd"], backend="eager", device=device, **WAYS[way])
    with server as address, Client(address) as kiln, ThreadPoolExecutor(2) as callers:
        results = list(callers.map(lambda each: kiln.generate(**each), REQUESTS))
        assert not any(each.in_use for each in kiln.server_info().residents)
    for result, image in zip(results, expected, strict=True):
        assert psnr(result.images[0], image) >= SAME_DB
        assert (result.warnings, result.timings.offload_seconds > 0) == ([], True)


@pytest.mark.parametrize("device", DEVICES)
def test_every_family_runs_layer_by_layer(zoo, tmp_path, device, without_tf32):
    names = "sdxl", "sd3", "flux", "kandinsky", "cascade"
    server = serving(tmp_path, zoo, names, backend="eager", offload="sequential", device=device)
    with server as address, Client(address) as kiln:
        for name in names:
            request = CASES[f"{name}-image"].request
            result = kiln.generate(**request)
            assert psnr(result.images[0], Zoo(zoo.home, device).draw(**request)) >= 50


@pytest.mark.parametrize("way", ["model", "balanced"])
def test_a_pipeline_that_runs_whole_is_streamed(zoo, tmp_path, way):
    request = request_for("pixart")
    with serving(tmp_path, zoo, ["pixart"], **WAYS[way] | {"high_watermark": "50kB"}) as address:
        result = Client(address).generate(**request)
    assert psnr(result.images[0], zoo.draw(**request)) >= 50
    assert result.timings.offload_seconds > 0


def test_the_safety_checker_runs_offloaded(demo_copy, tmp_path):
    add_safety_checker(demo_copy, -2.0)
    models = {"checked": str(demo_copy)}
    with inference_server(tmp_path, backend="eager", offload="group", models=models) as address:
        assert Client(address).generate("a red circle", steps=1).images[0].getbbox() is None


@pytest.mark.parametrize(
    ("way", "reason"),
    [
        ("sequential", "offload is sequential, which streams its layers"),
        ("group", "offload is group, which streams its layers"),
        ("balanced", "does not fit under the high watermark"),
        ("written", "device_map puts some of it outside cpu"),
    ],
)
def test_a_streamed_component_runs_eager_and_says_why(zoo, compiler, tmp_path, way, reason):
    with serving(tmp_path, zoo, ["sd"], components="denoiser", **WAYS[way]) as address:
        kiln = Client(address)
        uses = [*kiln.compile(), *kiln.generate(**request_for("sd"), miss_policy="wait").engines]
    assert (outcomes(uses), compiler.builds) == (["EAGER", "EAGER"], [])
    assert all(reason in use.reason and use.backend == "eager" for use in uses)


@pytest.mark.parametrize("device", DEVICES)
def test_fp8_storage_equals_diffusers_layerwise_casting(compiler, tmp_path, device, without_tf32):
    folder = write_tiny_sd2(tmp_path / "sd2")
    pipeline = diffusers_pipeline(folder).to(device)
    plain = oracle("a red circle", 1, pipeline, steps=3)
    pipeline.unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    cast = oracle("a red circle", 1, pipeline, steps=3)
    assert psnr(plain, cast) < 60
    models = {"wide": str(folder), "narrow": {"source": str(folder), "storage": "denoiser=fp8"}}
    models["wide"] = {"source": str(folder), "backend": "eager"}
    settings = {"models": models, "components": "denoiser", "device": device}
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        options = {"seed": 1, "steps": 3, "guidance_scale": 3}
        wide, narrow = (kiln.generate("a red circle", model=name, **options) for name in models)
        sizes = {r.model: r.size_bytes for r in kiln.server_info().residents if r.part == "unet"}
    assert min(psnr(wide.images[0], plain), psnr(narrow.images[0], cast)) >= 70
    assert "stored narrow, and fake cannot widen" in narrow.engines[0].reason
    assert wide.model_hash != narrow.model_hash
    assert 0.25 < sizes["narrow"] / sizes["wide"] < 0.3


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its UNet has 133 MB."""
    return write_tiny_sd2(tmp_path_factory.mktemp("large"), block_out_channels=(256, 384))


@pytest.mark.parametrize(
    ("settings", "while_running", "afterwards"),
    [
        ({}, (0.95, 1.05), (0.95, 1.05)),
        ({"offload": "model"}, (0.95, 1.05), (0, 0.05)),
        ({"offload": "sequential"}, (0, 0.15), (0, 0.05)),
        ({"offload": "group", "group_size": "10MB"}, (0, 0.25), (0, 0.05)),
        ({"offload": "balanced", "high_watermark": "80MB"}, (0.3, 0.65), (0, 0.65)),
    ],
)
def test_weights_really_move_between_ram_and_the_disk(
    large, tmp_path, caplog, settings, while_running, afterwards
):
    """By the kernel's account of the pages that this process has of the model's files."""
    size, seen = (large / "unet/diffusion_pytorch_model.safetensors").stat().st_size, []

    def share():
        maps = psutil.Process().memory_maps()
        return sum(each.rss for each in maps if f"{tmp_path}/weights/files" in each.path) / size

    def look(module, inputs, output):
        if type(module).__name__ == "UNetMidBlock2DCrossAttn":
            seen.append(share())

    caplog.set_level(logging.DEBUG, "warmkiln_service.memory")
    server = inference_server(tmp_path, backend="eager", models={"large": str(large)}, **settings)
    with server as address, torch.nn.modules.module.register_module_forward_hook(look):
        assert share() < 0.05
        Client(address).generate("a red circle", steps=1)
        assert while_running[0] <= seen[0] <= while_running[1]
        assert afterwards[0] <= share() <= afterwards[1]
    assert "moved in the weights of the unet of large" in caplog.text


def test_a_sweep_of_lora_scales_leaves_no_threads_and_few_sets(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(merged_sets, "MOST_SETS_OF_A_PART", 3, raising=False)
    server = serving(tmp_path, zoo, ["sd"], backend="eager", **WAYS["group"])
    with server as address, Client(address) as kiln:
        for scale in range(1, 7):
            kiln.generate(**request_for("sd", **lora("ink", scale / 10), steps=1))
        prefetching = [each for each in threading.enumerate() if "prefetch" in each.name]
        kept = [each for each in kiln.server_info().residents if each.part == "unet"]
    assert (prefetching, len(kept)) == ([], 3)
