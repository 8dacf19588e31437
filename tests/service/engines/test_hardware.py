"""Precision, threads and components, from the settings and the machine."""

import pytest
import torch

from tests.support.pictures import describe, oracle, psnr
from tests.support.servers import inference_server
from warmkiln import Client, WarmkilnError
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.hardware import fast_precisions
from warmkiln_service.engines.planning.engine_settings import engine_settings_for
from warmkiln_service.system import threads


@pytest.mark.parametrize(
    ("extension", "precision"),
    [("avx2", "fp32"), ("avx512_vnni", "fp32"), ("avx512_bf16", "bf16"), ("amx_bf16", "bf16")],
)
def test_bf16_is_offered_only_where_the_cpu_multiplies_in_it(monkeypatch, extension, precision):
    real = torch.cpu.get_capabilities()
    present = {k: v for k, v in real.items() if not k.endswith("bf16")} | {extension: True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: present)
    assert fast_precisions(torch.device("cpu"))[0] == precision


@pytest.mark.parametrize(("generation", "has_bf16"), [((7, 5), False), ((9, 0), True)])
def test_a_gpu_has_fp16_and_from_ampere_on_bf16(monkeypatch, generation, has_bf16):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: generation)
    fast = fast_precisions(torch.device("cuda", 0))
    assert ("fp16" in fast, "bf16" in fast) == (True, has_bf16)


def test_text_encoders_get_engines_on_a_gpu_unless_components_is_set():
    def compiled(device, **settings):
        return (
            engine_settings_for(Settings(**settings), torch.device(device), ())
            .models["demo"]
            .components
        )

    assert set(compiled("cuda")) - set(compiled("cpu")) == {
        *("text_encoder", "text_encoder_2", "text_encoder_3")
    }
    assert compiled("cuda", components="denoiser") == ("denoiser",)


def test_a_response_says_which_precision_ran(tmp_path):
    with inference_server(tmp_path, backend="eager", precision="bf16") as address:
        result = Client(address).generate("a red circle", seed=1)
        assert Client(address).server_info().precision == "bf16"
    assert [use.precision for use in result.engines] == ["bf16", "bf16"]
    assert 25 < psnr(result.images[0], oracle("a red circle", 1)) < 65
    assert describe(result.images[0]) == ("red", "circle")


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("", {}, None),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/the/hosts/path", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "800000 100000"}, 3),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        (
            "3:memory:/box\n2:cpu,cpuacct:/box",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
    ],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, membership, files, cpus):
    texts = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.cgroup_cpus(tmp_path) == cpus


@pytest.mark.parametrize(("setting", "used"), [(None, 1), (3, 3)])
def test_modules_run_within_the_quota_unless_threads_is_set(tmp_path, monkeypatch, setting, used):
    monkeypatch.setattr(threads, "cgroup_cpus", lambda: 1)
    usual, seen = torch.get_num_threads(), set()
    with (
        torch.nn.modules.module.register_module_forward_pre_hook(
            lambda *_: seen.add(torch.get_num_threads())
        ),
        inference_server(tmp_path, backend="eager", threads=setting) as address,
    ):
        Client(address).generate("", steps=1, width=8, height=8)
        reported = Client(address).server_info().hardware.threads
    torch.set_num_threads(usual)
    assert seen == {reported} == {used}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"components": "denoser"}, "components has 'denoser'; did you mean 'denoiser'"),
        ({"disable_rewrites": "winogard"}, "did you mean 'winograd'"),
        ({"quantize": "unet=int8_weights"}, "quantize has 'unet'"),
        (
            {"quantize": "text_encoder=int8_weights", "components": "denoiser"},
            "add it to components",
        ),
        (
            {"quantize": "denoiser=int8_dynamic", "disable_rewrites": "int8"},
            "leave one of them out",
        ),
        ({"quantize": "denoiser=int8_weights", "backend": "eager"}, "quantize needs engines"),
    ],
)
def test_a_setting_that_could_have_no_effect_stops_the_start(tmp_path, settings, message):
    with pytest.raises(WarmkilnError, match=message), inference_server(tmp_path, **settings):
        pass
