"""The benchmark's rounds and report. test_demo_and_bench.py runs the real contenders."""

import io
import sys
import time
from dataclasses import dataclass, replace

import pytest
import torch
from PIL import Image

from warmkiln import FailedPreconditionError
from warmkiln_service.bench import report, run, timing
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
    rows, absent, _ = race(*field, Peer(RUNTIMES[2], "fp32", tmp_path))
    assert [name for name, _ in turns] == [*times, *reversed(times), *times]
    assert len(set(turns)) == 9
    machine = {"name": "", "device": "cpu", "instruction_set": "", "threads": 1, "matmul_gflops": 1}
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
        Servers("demo", tmp_path, "", tmp_path, "cuda"), tmp_path, "fp16", True
    )
    assert {each.label()["precision"] for each in field} == {"fp16"}
    assert [each.label()["name"] for each in field] == [
        *("diffusers eager", "warmkiln inductor", "torch.compile", "warmkiln on a miss"),
        "warmkiln inductor + DeepCache 3",
    ]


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
