"""A replica under a budget: what it unloads, and what it does when memory runs out."""

import gc
import resource
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from tests.support.checkpoints import fine_tune, write_tiny_sd2
from tests.support.pictures import outcomes, psnr
from tests.support.servers import eventually, inference_server
from warmkiln import BuildFailedError, Client, ResourceExhaustedError
from warmkiln.errors import WarmkilnError
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.rewrites import enabled
from warmkiln_service.system.processes import ServerProcess

ONE_MODEL = "50MB"  # each has 35 MB


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    home, wide = tmp_path_factory.mktemp("models"), {"block_out_channels": (128, 192)}
    first, second = (write_tiny_sd2(home / name, **wide) for name in "ab")
    return {"a": str(first), "b": str(fine_tune(second))}


def draw(kiln, model="a", **options):
    return kiln.generate("a red circle", model=model, **{"seed": 1, "steps": 2} | options)


def unets(kiln):
    return [(r.model, r.kind) for r in kiln.server_info().residents if r.part == "unet"]


def test_models_load_on_first_use_and_take_turns_in_the_budget(models, tmp_path):
    server = inference_server(tmp_path, backend="eager", models=models, memory_budget=ONE_MODEL)
    with server as address, Client(address) as kiln, ThreadPoolExecutor(4) as callers:
        assert not kiln.server_info().residents
        first, again = draw(kiln), draw(kiln)
        assert first.timings.model_load_seconds > again.timings.model_load_seconds == 0
        alone = {"a": first.files, "b": draw(kiln, "b").files}
        assert (unets(kiln), alone["a"] != alone["b"]) == ([("b", "weights")], True)
        together = [(name, callers.submit(draw, kiln, name)) for name in "abab"]
        while not all(work.done() for _, work in together):
            (memory,) = kiln.server_info().memory
            assert memory.used_bytes <= memory.budget_bytes == 50_000_000
        for name, work in together:
            assert (work.result().files, work.result().warnings) == (alone[name], [])


def test_compile_loads_what_runs_eager_and_lets_torchs_copy_go(models, compiler, tmp_path):
    with inference_server(tmp_path, models=models) as address, Client(address) as kiln:
        compiler.may_finish.clear()
        draw(kiln)
        eventually(lambda: ("a", "build") in unets(kiln))
        assert ("a", "weights") in unets(kiln)
        compiler.may_finish.set()
        kiln.compile(model="a"), kiln.compile(model="b")
        assert sorted(unets(kiln)) == [("a", "engine"), ("b", "engine")]
        assert draw(kiln, "b", miss_policy="fail").timings.model_load_seconds == 0


def test_a_build_that_the_budget_has_no_room_for_is_not_started(models, compiler, tmp_path):
    with inference_server(tmp_path, models=models, memory_budget="1GB") as address:
        with pytest.raises(BuildFailedError, match=r"1.50 GB on cpu .* raise memory_budget"):
            Client(address).compile()
        assert "raise memory_budget" in draw(Client(address)).engines[0].reason
    assert compiler.builds == []


def test_models_and_engines_leave_nothing_behind(models, compiler, tmp_path):
    def holdings():
        gc.collect()
        tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
        return tensors, psutil.Process().num_fds()

    with inference_server(tmp_path, models=models) as address:
        for name in models:
            Client(address).compile(model=name)
    server = inference_server(tmp_path, models=models, memory_budget=ONE_MODEL, max_engines=2)
    with server as address, Client(address) as kiln:
        counts = []
        for turn, name in enumerate("ab" * 4):
            assert outcomes(draw(kiln, name, miss_policy="fail").engines) == ["FETCHED"] * 2
            counts += [holdings()] if turn in (3, 7) else []
    assert counts[0] == counts[1]


def test_a_model_that_cannot_fit_is_warned_of_and_served_layer_by_layer(models, tmp_path, caplog):
    with inference_server(tmp_path, backend="eager", models=models) as address:
        expected = draw(Client(address))
    assert "will not fit" not in caplog.text
    with inference_server(
        tmp_path, backend="eager", models=models, memory_budget="20MB"
    ) as address:
        result = draw(Client(address))
    assert "which will not fit in the budget of 20.00 MB: use offload balanced" in caplog.text
    assert psnr(result.images[0], expected.images[0]) > 80
    assert "the denoiser of a ran out of memory" in result.warnings[-1]
    assert "it ran out of memory" in result.engines[0].reason


def test_a_vae_is_tiled_and_only_then_is_a_request_refused(eager, tmp_path):
    large = {"width": 256, "height": 256, "steps": 4, "guidance_scale": 1}
    expected = draw(eager, "demo", **large).images[0]
    with inference_server(tmp_path, backend="eager", memory_budget="30MB") as address:
        kiln = Client(address)
        tiled = draw(kiln, "demo", **large)
        assert "the vae_decoder of demo ran out of memory" in tiled.warnings[-1]
        assert "in tiles" in tiled.engines[-1].reason
        assert 15 < psnr(tiled.images[0], expected) < 80
        with pytest.raises(ResourceExhaustedError, match=r"even layer by layer.*smaller image"):
            draw(kiln, "demo", width=1024, height=1024)
        assert draw(kiln, "demo", width=64, height=64).warnings == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_allocation_that_really_fails_is_tried_once_more(tmp_path, device):
    refusals, where = 0, "UNetMidBlock2DCrossAttn"

    def greedy(module, inputs):
        nonlocal refusals
        if type(module).__name__ == where and refusals:
            refusals -= 1
            torch.empty(1 << 50, device=device)

    with (
        inference_server(tmp_path, backend="eager", device=device) as address,
        torch.nn.modules.module.register_module_forward_pre_hook(greedy),
    ):
        kiln = Client(address)
        expected, refusals = draw(kiln, "demo"), 1
        retried, refusals = draw(kiln, "demo"), 3
        assert psnr(retried.images[0], expected.images[0]) > 80
        assert retried.warnings == [
            "the denoiser of demo ran out of memory (an allocation failed), "
            "so it ran again, layer by layer"
        ]
        with pytest.raises(ResourceExhaustedError):
            draw(kiln, "demo")
        assert refusals == 1
        where = "UNet2DConditionModel"  # what the pipeline calls, outside of any component's turn
        with pytest.raises(ResourceExhaustedError, match="the request ran out of memory"):
            draw(kiln, "demo")
        assert (draw(kiln, "demo").files, kiln.server_info().residents[0].in_use) == (
            expected.files,
            False,
        )


def test_a_tight_budget_leaves_out_the_rewrite_that_enlarges_weights():
    usual, lean = (enabled(Recipe(target="gpu", lean=each)) for each in (False, True))
    assert [each.name for each in usual if each not in lean] == ["upsampler"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"low_watermark": 0.9}, "each must be at most the next"),
        ({"memory_budget": "100kB"}, r"is below the .* to run unet\..*, the largest layer"),
        ({"device_map": "unet=cpu"}, "device_map leaves out"),
        ({"device_map": "=cpu,unet.mid_blok=disk"}, "did you mean 'unet.mid_block'"),
        ({"device_map": "auto", "offload": "model"}, "leave out offload"),
        ({"always_offload": "vae", "never_offload": "vae"}, "'vae' is in always_offload and"),
        ({"never_offload": "denoser"}, "never_offload has 'denoser'; did you mean 'denoiser'"),
        ({"storage": "controlnet=fp8"}, "storage has 'controlnet'"),
    ],
)
def test_bad_memory_settings_stop_the_start(tmp_path, settings, message):
    server = inference_server(tmp_path, backend="eager", **settings)
    with pytest.raises(WarmkilnError, match=message), server:
        pass


def test_a_full_offload_disk_is_named(models, tmp_path):
    settings = {"backend": "eager", "models": {"a": models["a"]}, "offload_dir": tmp_path}
    with inference_server(tmp_path, **settings):
        pass  # it copies the files while there is room
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, usual[1]))
    try:
        with (
            pytest.raises(WarmkilnError, match=r"offload folder .* is full: make room"),
            inference_server(tmp_path, storage="denoiser=fp8", **settings),
        ):
            pass
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.slow
def test_a_killed_server_leaves_no_offload_file(tmp_path):
    (folder := tmp_path / "offload").mkdir()
    command = "serve", "--backend=eager", "--storage=denoiser=fp8", f"--offload-dir={folder}"
    with ServerProcess(command, tmp_path / "data", tmp_path / "log") as server:
        maps = psutil.Process(server.process.pid).memory_maps()
        assert any(each.path.startswith(str(folder)) for each in maps)
        server.process.kill()
    assert list(folder.iterdir()) == []
