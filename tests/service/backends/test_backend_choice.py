"""Backends by name, their options, and what `doctor` says is in their way."""

import argparse
import json
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.servers import inference_server
from warmkiln import FailedPreconditionError, InvalidArgumentError
from warmkiln_service.backends import choose_backend, open_backends
from warmkiln_service.backends.onnxruntime import providers
from warmkiln_service.commands import doctor, doctor_checks, doctor_probe
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.config.settings import Settings, add_flags, read_settings
from warmkiln_service.engines.loading.allocations import build_reservation
from warmkiln_service.memory.eviction import usage
from warmkiln_service.memory.residency import Label
from warmkiln_service.system import packages

CPU = torch.device("cpu")


def offered(options=""):
    return open_backends(CPU, Settings(backend_options=options).backend_options)


def test_auto_is_inductor_and_fastest_tries_all_that_run_here_without_tracing():
    names = [[each.name for each in choose_backend(n, offered())] for n in ("auto", "fastest")]
    assert names == [["inductor"], ["inductor", "openvino", "onnxruntime"]]


def test_asking_what_can_run_does_not_import_every_compiler_that_torch_knows(monkeypatch):
    monkeypatch.delattr(torch.compiler, "list_backends")
    assert not offered()["torch-compile"].availability().cannot_load


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("inductor.max_autotun=1", "max_autotune"),
        ("onxruntime.provider=cpu", "onnxruntime"),
        ("onnxruntime.provider=gpu", r"onnxruntime\.provider.*'cuda'"),
        ("inductor.cuda_graphs=perhaps", r"inductor\.cuda_graphs"),
        ("openvino.device=TPU", r"openvino\.device"),
        ("tensorrt.optimization_level=6", r"tensorrt\.optimization_level"),
        ("torch-compile.mode=fast", "reduce-overhead"),
    ],
)
def test_a_bad_option_is_refused_with_the_way_out(options, words):
    with pytest.raises(InvalidArgumentError, match=words):
        offered(options)


def test_a_flag_and_a_file_give_the_same_options(tmp_path):
    (file := tmp_path / "warmkiln.toml").write_text(
        "[backend_options.inductor]\nmax_autotune = true\n"
        '[backend_options.onnxruntime.provider_options]\n"a.b" = "1"\n'
    )
    flag = "inductor.max_autotune=true, onnxruntime.provider_options.a.b=1"
    add_flags(parser := argparse.ArgumentParser())
    read = (
        read_settings(parser.parse_args(w), {})
        for w in (["--config", str(file)], ["--backend-options", flag])
    )
    first, second = (
        [b.options for b in open_backends(CPU, s.backend_options).values()] for s in read
    )
    assert first == second != [each.options for each in offered().values()]


@given(st.lists(st.sampled_from(["inductor", "cuda_graphs", "a", ".", ".", "=", ",", "1"])))
def test_any_text_of_options_is_taken_or_refused_cleanly(pieces):
    add_flags(parser := argparse.ArgumentParser())
    try:
        settings = read_settings(parser.parse_args([f"--backend-options={''.join(pieces)}"]), {})
        assert "inductor" in open_backends(CPU, settings.backend_options)
    except InvalidArgumentError as refusal:
        assert refusal.field == "backend_options"


@pytest.mark.parametrize(
    ("option", "in_key"),
    [
        ("inductor.max_autotune=true", True),
        ("inductor.coordinate_descent=true", True),
        ("inductor.conv_1x1_as_mm=false", True),
        ("inductor.cuda_graphs=false", False),
        ("onnxruntime.olive=true", True),
        ("tensorrt.weights=inputs", True),
        ("torch-compile.mode=max-autotune", True),
    ],
)
def test_an_option_that_changes_a_plan_is_in_its_key(option, in_key):
    name = option.partition(".")[0]
    assert (offered(option)[name].fingerprint() != offered()[name].fingerprint()) == in_key


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"backend": "onnxruntime", "backend_options": "onnxruntime.provider=cuda"},
            r"warmkiln\[onnxruntime-gpu\]",
        ),
        (
            {"backend": "onnxruntime", "backend_options": "onnxruntime.provider=directml"},
            "onnxruntime-directml",
        ),
        ({"backend": "onnxruntime", "precision": "bf16"}, "fp32 or fp16"),
        ({"backend": "onnxruntime", "quantize": "denoiser=int8_weights"}, "openvino has"),
        ({"backend": "inductor", "quantize": "denoiser=int4_weights"}, "openvino has"),
        ({"backend": "openvino", "backend_options": "openvino.device=NPU.7"}, "driver"),
        (
            {"backend": "tensorrt", "backend_options": "tensorrt.package=tensorrt"},
            r"warmkiln\[tensorrt\]",
        ),
        ({"backend": "tensorrt"}, "weights=inputs"),
        ({"backend": "torch-compile", "backend_options": "torch-compile.backend=nil"}, "registers"),
    ],
)
def test_what_cannot_run_here_stops_the_start_and_names_the_cure(tmp_path, settings, words):
    with (
        pytest.raises(FailedPreconditionError, match=words),
        inference_server(tmp_path, **settings),
    ):
        pass


@pytest.mark.parametrize("name", ["openvino", "onnxruntime"])
def test_a_backend_that_is_not_installed_names_its_extra(monkeypatch, name):
    monkeypatch.setattr(packages, "find_spec", lambda module: None)
    with pytest.raises(FailedPreconditionError, match=rf"pip install 'warmkiln\[{name}\]'"):
        choose_backend(name, offered())


def test_two_builds_of_onnxruntime_together_are_refused(monkeypatch):
    monkeypatch.setattr(providers, "version_of", lambda name: name.count("-") == name.count("-gpu"))
    assert "overwrite each other" in offered()["onnxruntime"].availability().cannot_load


@pytest.mark.parametrize(
    ("torch_cuda", "driver", "words"),
    [
        (None, (13, 0), "this torch has no CUDA"),
        ("13.0", None, "libcuda.so.1"),
        ("13.0", (12, 4), "up to 12.4"),
        ("13.0", (13, 0), "CUDA_VISIBLE_DEVICES"),
        ("12.8", (13, 0), "tensorrt-rtx-cu12"),
    ],
)
def test_doctor_says_what_keeps_the_gpu_from_use(monkeypatch, torch_cuda, driver, words):
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(doctor_checks, "driver_version", lambda: driver)
    assert words in " ".join(doctor_checks.problems())


@pytest.mark.parametrize("compiler", [pytest.param("g++", marks=pytest.mark.slow), "false"])
def test_doctor_builds_a_plan(monkeypatch, capsys, compiler):
    monkeypatch.setenv("CXX", compiler)
    doctor.main(["--json", "--device=cpu"])
    backends = json.loads(capsys.readouterr().out)["backends"]
    (found,) = (each for each in backends if each["name"] == "inductor")
    assert found["can_build"] == ("set CXX" not in found["reason"]) == (compiler == "g++")


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("cuda_fp16.h:129:10: fatal error: nv/target: No such file or directory", "inductor-cuda"),
        ("main.c:5:10: fatal error: Python.h: No such file or directory", "python3-dev"),
        ("OSError: plan.so: failed to map segment from shared object", "noexec"),
        ("/usr/bin/ld: cannot find -lcuda: No such file or directory", "LD_LIBRARY_PATH"),
        ("cc1plus: error: bad value 'x86-64-v3' for '-march=' switch", "GCC 11"),
    ],
)
def test_doctor_names_the_cure_of_a_failed_build(line, cure):
    command = "g++ plan.o -lcuda " + "-Ifolder " * 60
    said = doctor_probe.explained(f"Command:\n{command}\nOutput:\n{line}\ncompilation terminated.")
    assert line in said
    assert cure in said


def test_cuda_providers_get_the_gpus_index_and_true_fp32_unless_told_otherwise():
    def chain(name, **given):
        options = providers.OnnxRuntimeOptions(provider_options=given)
        return providers.provider_chain(providers.PROVIDERS[name], options, torch.device("cuda:1"))

    cuda = "CUDAExecutionProvider"
    assert chain("cuda", use_tf32=1) == [(cuda, {"device_id": "1", "use_tf32": "1"})]
    assert chain("tensorrt", trt_fp16_enable=True) == [
        ("TensorrtExecutionProvider", {"device_id": "1", "trt_fp16_enable": "True"}),
        (cuda, {"device_id": "1", "use_tf32": "0"}),
    ]
    assert chain("directml") == [("DmlExecutionProvider", {})]


def test_onnx_runtimes_tensorrt_provider_names_the_version_that_it_links(monkeypatch):
    provider = providers.PROVIDERS["tensorrt"]
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: [provider.name])
    said = providers.unavailable(provider, torch.device("cuda:0"))
    assert "needs libnvinfer.so.10" in said
    assert "pip install 'tensorrt-cu13<11'" in said


@pytest.mark.parametrize(
    ("name", "weights", "copies"),
    [("onnxruntime", "refit", 0), ("tensorrt", "refit", 1), ("tensorrt", "inputs", 0)],
)
def test_a_gpus_build_reserves_only_the_ram_that_it_reads(name, weights, copies):
    size, device = 5_000_000_000, torch.device("cuda:0")
    backend = open_backends(device, {"tensorrt": {"weights": weights}})[name]
    placed = SimpleNamespace(size=size, label=Label("xl", "unet", "weights"))
    facts = {"bytes_a_value": 2, "recipe": Recipe("fp16"), "blocks": None}
    facts |= {"shape_range": None, "working_bytes": 0}
    spec = SimpleNamespace(placed=placed, model=SimpleNamespace(device=device), **facts)
    (allocation,) = build_reservation(spec, backend).lifetimes
    assert usage([allocation.items])["cpu"] // size == copies
