"""`accelerate` with the real compiler, a cache service, and scripts in processes of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from jupyter_client.manager import run_kernel

import warmkiln
from tests.support import transformer_models
from tests.support.pictures import EQUAL_DB, NoiseInFp32, outcomes
from tests.support.script_changes import follow_every_change
from tests.support.scripts import PIPELINES, SIZES, decibels, draw, make
from tests.support.servers import cache_server, inference_server
from tests.support.transformer_zoo import request_for
from tests.support.zoo import seeded
from warmkiln import Client

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.usefixtures("forked_builds"),
    pytest.mark.filterwarnings("error::warmkiln.AccelerationWarning"),
]
ROOT = Path(__file__).parents[2]
DRAW = """
import json, sys, numpy, warmkiln
from tests.support import transformer_models
from tests.support.pictures import outcomes
from tests.support.scripts import SIZES, draw, make

name, cache, folder = sys.argv[1:]
handle, seen = warmkiln.accelerate(pipeline := make(name), cache, data_dir=folder), []
for at, size in enumerate(SIZES):
    numpy.save(f"{folder}/{at}.npy", draw(name, pipeline, size))
    seen += outcomes(handle.engines)
print(json.dumps(seen))
"""
END_IN_A_BUILD = """
import sys, time, psutil, warmkiln
from tests.support.scripts import draw, make

warmkiln.accelerate(pipeline := make("community"), data_dir=sys.argv[1])
draw("community", pipeline)
while not (builds := psutil.Process().children()):
    time.sleep(0.1)
print(builds[0].pid)
"""
CELLS = (
    """
import asyncio, torch, warmkiln
assert asyncio.get_running_loop()

class Block(torch.nn.Linear):
    def forward(self, tokens):
        return super().forward(tokens).{function}()

model, tokens = Block(16, 16).requires_grad_(False), torch.randn(3, 16)
expected = model(tokens)
""",
    "handle = warmkiln.accelerate(model, wait=True, data_dir={folder!r})",
    "handle = warmkiln.accelerate(model, wait=True, data_dir={folder!r})",
    "torch.testing.assert_close(model(tokens), expected)",
    "assert handle.engines[0].outcome == warmkiln.EngineOutcome.ENGINE_OUTCOME_BUILT",
)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with cache_server(tmp_path_factory.mktemp("fleet")) as address:
        yield address


@pytest.fixture
def accelerate(tmp_path):
    handles = []

    def start(pipeline, cache, **settings):
        folder = tmp_path / "script"
        handles.append(warmkiln.accelerate(pipeline, cache, True, data_dir=folder, **settings))
        return handles[-1]

    yield start
    for each in handles:
        each.remove()


def run(script, *arguments, **variables):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    given = os.environ | variables
    done = subprocess.run(command, cwd=ROOT, env=given, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("name", PIPELINES)
def test_it_equals_its_plain_self_and_a_second_process_builds_nothing(
    accelerate, cache, tmp_path, name
):
    pipeline = make(name)
    expected = [draw(name, pipeline, size) for size in SIZES]
    handle = accelerate(pipeline, cache)
    for size, picture in zip(SIZES, expected, strict=True):
        assert decibels(draw(name, pipeline, size), picture) > EQUAL_DB + 30
        assert {each.backend for each in handle.engines} == {"inductor"}
        assert {"denoiser", "vae_decoder"} <= {each.component for each in handle.engines}

    second = run(DRAW, name, cache, tmp_path, CXX="/no/such/g++", PATH="")
    assert {"FETCHED"} <= set(json.loads(second.stdout)) <= {"FETCHED", "LOADED"}
    assert "warmkiln:" not in second.stderr
    for at, picture in enumerate(expected):
        assert decibels(np.load(tmp_path / f"{at}.npy"), picture) > EQUAL_DB + 30


@pytest.mark.parametrize("name", ["klein", "sd"])
def test_any_order_of_changes_equals_a_plain_pipeline(accelerate, cache, name):
    follow_every_change(name, lambda pipeline: accelerate(pipeline, cache))


def at_two_sizes(pipeline):
    usual = {"prompt": "a red circle", "num_inference_steps": 2, "output_type": "np"}
    with NoiseInFp32():
        return [
            pipeline(width=w, height=h, generator=torch.Generator().manual_seed(0), **usual).images
            for w, h in SIZES
        ]


@pytest.mark.parametrize("model", ["z-image", "qwen-image", "krea2", "sd3"])
def test_todays_transformers_need_no_server(accelerate, cache, model):
    with seeded():
        pipeline = transformer_models.make(model)
    expected, handle = at_two_sizes(pipeline), accelerate(pipeline, cache, components=["denoiser"])
    assert min(map(decibels, at_two_sizes(pipeline), expected)) > EQUAL_DB + 30
    assert outcomes(handle.engines) == ["LOADED"]


def test_bf16_is_as_near_to_fp32_as_diffusers_own(accelerate, cache):
    pipeline = make("klein")
    exact, theirs = at_two_sizes(pipeline), at_two_sizes(pipeline.to(torch.bfloat16))
    handle = accelerate(pipeline, cache)
    for ours, plain, wide in zip(at_two_sizes(pipeline), theirs, exact, strict=True):
        assert decibels(ours, wide) > decibels(plain, wide) - 3 > 15
    assert [(each.backend, each.precision) for each in handle.engines] == [("inductor", "bf16")] * 2


def test_a_servers_transformer_needs_no_build(accelerate, transformer_zoo, tmp_path):
    pipeline = make("klein")
    expected = [draw("klein", pipeline, size) for size in SIZES]
    with cache_server(tmp_path / "fleet") as cache:
        settings = transformer_zoo.settings("klein") | {"components": ["denoiser"], "cache": cache}
        with inference_server(tmp_path / "server", **settings) as address, Client(address) as kiln:
            assert outcomes(kiln.compile(requests=[request_for("klein")])) == ["BUILT"]
        handle = accelerate(pipeline, cache, components=["denoiser"], build="never")
        for size, picture, outcome in zip(SIZES, expected, ("REBOUND", "LOADED"), strict=True):
            assert decibels(draw("klein", pipeline, size), picture) > EQUAL_DB + 30
            assert outcomes(handle.engines) == [outcome]


class Repeating(torch.nn.Linear):
    def forward(self, tokens):
        return super().forward(tokens).sin(), super().forward(tokens).sin(), tokens.clone()


@torch.no_grad()
def test_equal_results_are_tensors_of_their_own(accelerate):
    model, tokens = Repeating(16, 16), torch.randn(3, 16)
    expected, handle = model(tokens), accelerate(model, None)
    results = model(tokens)
    assert outcomes(handle.engines) == ["BUILT"]
    torch.testing.assert_close(results, expected)
    assert len({each.data_ptr() for each in (tokens, *results)}) == 4


def test_a_script_that_ends_leaves_no_build_and_says_so(tmp_path):
    done = run(END_IN_A_BUILD, tmp_path)
    assert "was dropped" in done.stderr and "wait=True" in done.stderr
    assert "Traceback" not in done.stderr
    assert not psutil.pid_exists(int(done.stdout))
    assert not list((tmp_path / "scratch").glob("process-*"))


def test_a_class_in_a_notebook_gets_a_new_engine_when_its_cell_is_edited(tmp_path):
    with run_kernel(cwd=tmp_path) as kernel:
        for function in ("tanh", "sin"):
            for cell in CELLS:
                code = cell.format(function=function, folder=str(tmp_path))
                reply = kernel.execute_interactive(code, timeout=300)["content"]
                assert reply["status"] == "ok", reply
