"""The benchmark's rounds and report. test_demo_and_bench.py runs the real contenders."""

import importlib
import io
import itertools
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from PIL import Image

from tests.support.makers_names import as_its_makers_save_it
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.transformer_zoo import request_for
from tests.support.zoo import photo
from warmkiln import FailedPreconditionError
from warmkiln_service.bench import matmul, report, run, timing
from warmkiln_service.bench.contenders import Peer, Servers
from warmkiln_service.bench.peers import RUNTIMES, Setup, sd_cpp, turn
from warmkiln_service.bench.peers.drawing import draw
from warmkiln_service.bench.peers.residence import Residence
from warmkiln_service.bench.trial import Drawn, Measurement, Trial

TRIAL = Trial("demo", "", 8, 8, 1, 3.0, 1)


@dataclass(frozen=True, eq=False)
class Scripted:
    name: str
    seconds: list
    turns: list

    def label(self):
        return {"name": self.name, "precision": "fp32", "lossy": False}

    def start_cold(self, trial):
        return {"plan_bytes": {}, "cached_engine_ready_seconds": 1}

    def take_turn(self, trial):
        self.turns.append((self.name, trial.prompt))
        Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "png")
        return Measurement(self.seconds.pop(), 1, 1, file.getvalue(), {"unencoded_seconds": 1})


@pytest.fixture
def race(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "matmul_gflops", lambda: 1)
    monkeypatch.setitem(sys.modules, "openvino", None)
    benchmark = run.Benchmark("demo", tmp_path, None, 1, 3, (), None, lambda *_: None)
    return lambda *field: benchmark._race(TRIAL, list(field))


def test_rounds_alternate_and_a_peer_that_is_not_installed_is_listed(race, tmp_path, capsys):
    turns = []
    times = {"eager": [9, 9, 9], "warmkiln": [2, 50, 1], "other": [6, 5, 7]}
    field = [Scripted(name, seconds, turns) for name, seconds in times.items()]
    rows, absent = race(*field, Peer(RUNTIMES[2], "fp32", tmp_path))
    assert [name for name, _ in turns] == [*times, *reversed(times), *times]
    assert len(set(turns)) == 9
    machine = {
        "name": "",
        "device": "cpu",
        "instruction_set": "",
        "threads": 1,
        "matmul_gflops": {},
    }
    results = {"model": "", "hardware": machine, "rows": rows, "absent": absent} | vars(TRIAL)
    assert report.speed(results, rows[-1]) == 3
    report.print_results(results)
    assert "OpenVINO at fp32: not installed (openvino): pip install" in capsys.readouterr().out


def test_with_no_reference_there_is_no_result(race, tmp_path):
    with pytest.raises(FailedPreconditionError, match="OpenVINO at fp32: not installed"):
        race(Peer(RUNTIMES[2], "fp32", tmp_path))


def test_a_gpu_has_its_own_peers_at_the_precision_of_auto(tmp_path):
    benchmark = run.Benchmark("demo", tmp_path, None, 1, 3, (), None, lambda *_: None)
    field = benchmark._field(
        Servers("demo", tmp_path, "", tmp_path, "cuda"),
        tmp_path,
        ["fp16"],
        replace(TRIAL, device="cuda"),
    )
    assert {each.label()["precision"] for each in field} == {"fp16"}
    assert [each.label()["name"] for each in field] == [
        *("diffusers eager", "warmkiln by default", "torch.compile", "warmkiln on a miss"),
        "warmkiln inductor + DeepCache 3",
    ]


def test_default_settings_meet_the_fastest_peer_of_any_precision(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "fast_precisions", lambda device: ("bf16", "fp32"))
    skipped = "miss", "deep-cache", "int8", "torch-compile", "onnxruntime", "openvino"
    benchmark = run.Benchmark("demo", tmp_path, None, 1, 3, skipped, None, lambda *_: None)
    servers = Servers("demo", tmp_path, "", tmp_path, "cpu")
    field = benchmark._field(servers, tmp_path, benchmark._precisions("fp32", TRIAL), TRIAL)
    timed = zip(field, (12, 6, 3, 2, 2), strict=True)
    rows = [each.label() | {"seconds_per_image": seconds} for each, seconds in timed]
    assert (rows[-1]["name"], rows[-1]["precision"]) == ("warmkiln by default", "auto")
    assert [report.speed({"rows": rows}, each) for each in rows] == [1, 2, 1, 1.5, 1.5]


def test_every_installed_library_has_its_rate_measured(monkeypatch):
    monkeypatch.setattr(matmul, "_SIDE", 64)
    rates = matmul.library_rates("fp32", 1)
    assert rates.keys() == {"numpy", "torch", "onednn", "openvino", "onnxruntime"}


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_gpu_draws_many_prompts_while_its_driver_is_read(monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "utilization", lambda device: 80)
    monkeypatch.setattr(torch.cuda, "device_memory_used", lambda device: 5)
    prompts = []

    def draw(prompt):
        prompts.append(prompt)
        time.sleep(0.05)
        return Drawn(prompt.encode(), 0.01)

    png, figures = timing.time_images(draw, replace(TRIAL, device=device, prompt="a"))
    assert png == b"a"
    assert figures.pop("seconds") - figures.pop("unencoded_seconds") == pytest.approx(0.01)
    assert len(prompts) == len(set(prompts))
    assert (len(prompts) > 1, figures) == (
        (False, {}) if device == "cpu" else (True, {"peak_device_bytes": 5, "busy_share": 0.8})
    )


def test_a_transformer_has_lossy_peers_which_only_lossy_rows_meet(tmp_path):
    benchmark = run.Benchmark("demo", tmp_path, None, 1, 3, ["miss"], None, lambda *_: None)
    servers, trial = (
        Servers("demo", tmp_path, "", tmp_path, "cpu"),
        replace(TRIAL, is_transformer=True),
    )
    labels = [each.label() for each in benchmark._field(servers, tmp_path, ["fp32"], trial)]
    peers = {row["name"]: row["lossy"] for row in labels if not row["name"].startswith("warmkiln")}
    assert peers == dict.fromkeys(["diffusers eager", "torch.compile", "OpenVINO"], False) | {
        "OpenVINO, int8 weights": True,
        "stable-diffusion.cpp, Q8_0": True,
    }
    rows = [row | {"seconds_per_image": 1 if row["lossy"] else 2} for row in labels]
    rows[-1]["seconds_per_image"] = 0.5
    assert rows[-1]["name"] == "warmkiln inductor + int8_dynamic"
    assert [report.speed({"rows": rows}, rows[at]) for at in (1, -1)] == [1, 2]


@pytest.mark.parametrize("module", ["eager", pytest.param("openvino", marks=pytest.mark.slow)])
def test_a_peer_that_does_not_fit_loads_in_turn_and_draws_the_same(
    transformer_zoo, tmp_path, monkeypatch, module
):
    request, held = request_for("klein", steps=2), []
    source = transformer_zoo.settings("klein")["models"]["klein"]
    trial = Trial(source, str(tmp_path), 64, 64, 2, 1.0, 1, "cpu", True, family="flux2-klein")
    widened = Residence.widened

    @contextmanager
    def counted(residence, module):
        held.append(module)
        assert len(held) == 1
        with widened(residence, module):
            yield
        held.remove(module)

    monkeypatch.setattr(Residence, "widened", counted)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1, available=1))
    setup = Setup(replace(trial, seed=request["seed"]), "fp32", tmp_path)
    pipeline = turn._pipeline(module, setup)
    importlib.import_module(f"warmkiln_service.bench.peers.{module}").accelerate(pipeline, setup)
    for _ in range(2):
        image = draw(pipeline, setup.trial, request["prompt"], 2)
        assert psnr(image, transformer_zoo.draw(**request)) >= EQUAL_DB + 10
    assert setup.residence.loading_seconds > 0


def test_loading_is_left_out_of_the_time(monkeypatch):
    monkeypatch.setattr(
        timing, "time", SimpleNamespace(perf_counter=itertools.count(step=10).__next__)
    )
    _, figures = timing.time_images(lambda prompt: Drawn(b"", 1, 4), TRIAL)
    assert figures == {"seconds": 6, "unencoded_seconds": 5}


def test_the_file_for_sd_cpp_is_as_kleins_makers_save_it(transformer_zoo):
    transformer = transformer_zoo.pipeline("klein").transformer
    expected = as_its_makers_save_it("klein", transformer.state_dict())
    found = dict(sd_cpp._by_makers_names(transformer))
    assert found.keys() == expected.keys()
    assert all(torch.equal(each, expected[name]) for name, each in found.items())


def test_sd_cpps_picture_can_be_compared_and_a_blank_one_is_refused(
    transformer_zoo, tmp_path, monkeypatch
):
    """The library takes minutes to compile, so this stands in for it. It draws with alpha."""
    pictures = [photo((64, 64)).convert("RGBA"), Image.new("RGBA", (64, 64), "red")]
    model = SimpleNamespace(generate_image=lambda *given, **named: [pictures.pop(0)])
    library = SimpleNamespace(StableDiffusion=lambda **settings: model)
    monkeypatch.setitem(sys.modules, "stable_diffusion_cpp", library)
    source = transformer_zoo.settings("klein")["models"]["klein"]
    trial = Trial(source, str(tmp_path), 64, 64, 2, 1.0, 1, "cpu", True, family="flux2-klein")
    drawing, _ = sd_cpp.start(Setup(trial, "fp32", tmp_path))
    assert drawing("a", 1).mode == "RGB"
    with pytest.raises(SystemExit, match="blank picture"):
        drawing("a", 1)
    with pytest.raises(SystemExit, match="only klein's"):
        sd_cpp.start(Setup(replace(trial, family="flux"), "fp32", tmp_path))
