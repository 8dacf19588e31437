"""The benchmark's rounds and report. test_demo_and_bench.py runs the real contenders."""

import io
import sys
import time
from dataclasses import dataclass, replace

import pytest
import torch
from PIL import Image

from warmkiln import FailedPreconditionError
from warmkiln_service.bench import matmul, report, run, timing
from warmkiln_service.bench.contenders import Peer, Servers
from warmkiln_service.bench.peers import RUNTIMES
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
