"""Block plans through real servers, on the real export and rewrites, with no C++ compiler."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from diffusers.models.transformers.transformer_krea2 import Krea2TransformerBlock

from tests.support.marks import slow_but
from tests.support.pictures import EQUAL_DB, outcomes, psnr
from tests.support.servers import cache_server, eventually, inference_server
from tests.support.transformer_zoo import CASES, EDIT_ONLY, LONG_PROMPT, MODELS, request_for
from warmkiln import BuildFailedError, CacheClient, Client, EngineMissError
from warmkiln_service.scheduling import scheduler

SAME_DB = EQUAL_DB + 10
OFFLOADS = {
    "sequential": {"offload": "sequential"},
    "group": {"offload": "group", "group_size": "20kB"},
    "balanced": {"offload": "balanced", "high_watermark": "400kB", "max_memory": {"cpu": "4GB"}},
    "model": {"offload": "model"},
}


def drawn_right(kiln, zoo, request, **options):
    result = kiln.generate(**request, **options)
    assert psnr(result.images[0], zoo.draw(**request)) >= SAME_DB
    return result


def test_a_new_size_batch_or_prompt_length_needs_no_build(
    block_replica, graph_compiler, transformer_zoo
):
    request = request_for("qwen-image")
    changes = {
        "width": {"width": 96},
        "batch": {"batch_size": 2},
        "prompt_tokens": {"prompt": LONG_PROMPT},
    }
    with block_replica("qwen-image") as kiln:
        with pytest.raises(EngineMissError):
            kiln.generate(**request, miss_policy="fail")
        (first,) = kiln.generate(**request, miss_policy="wait").engines
        assert (first.key_fields["width"], outcomes([first])) == ("64", ["BUILT"])
        for field, change in changes.items():
            before = graph_compiler.calls
            result = kiln.generate(**request | change, miss_policy="fail")
            assert (outcomes(result.engines), result.warnings) == (["REBOUND"], [])
            assert result.engines[0].mismatch == [field]
            # Three steps, two prompts and two blocks, and so no call for a check.
            assert graph_compiler.calls - before == 3 * 2 * 2
            (again,) = kiln.generate(**request | change).engines
            assert (outcomes([again]), again.key) == (["LOADED"], result.engines[0].key)
        drawn_right(kiln, transformer_zoo, request | {"prompt": LONG_PROMPT, "height": 128})
        assert [(each.key, each.any_size) for each in kiln.list_engines()] == [(first.key, True)]
    assert graph_compiler.builds == ["denoiser"]


@pytest.mark.slow
def test_a_plan_is_checked_once_for_each_model_in_a_fleet(block_replica, graph_compiler, tmp_path):
    def calls_to_compile(kiln, side, model):
        before = graph_compiler.calls
        (use,) = kiln.compile([(side, side)], model=model)
        return outcomes([use])[0], graph_compiler.calls - before

    with cache_server(tmp_path / "shared") as address, CacheClient(address) as cache:
        fleet = {"cache": address, "local_copy": False}
        with block_replica("krea2", **fleet) as kiln:
            outcome, check = calls_to_compile(kiln, 64, "krea2")
            assert (outcome, check >= 2) == ("BUILT", True)
        with block_replica("krea2", "krea2-turbo", **fleet) as kiln:
            assert calls_to_compile(kiln, 96, "krea2") == ("REBOUND", 0)
            assert calls_to_compile(kiln, 96, "krea2-turbo") == ("REBOUND", check)
        keys = [dict(each.manifest.key.fields) for each in cache.entries()]
    assert len(keys) == 3  # the plan, and one engine for each model
    (plan,) = (each for each in keys if "model_hash" not in each)
    assert (plan["width"], plan["batch"]) == ("any", "any")
    assert "Krea2TransformerBlock" in plan["blocks"]
    assert graph_compiler.builds == ["denoiser"]


@pytest.mark.parametrize(("fault", "reason"), [("failure", "no export"), ("error", "from eager")])
def test_a_plan_that_fails_is_not_tried_again_at_another_size(
    block_replica, graph_compiler, transformer_zoo, fault, reason
):
    setattr(graph_compiler, fault, {"failure": "no export", "error": 0.1}[fault])
    with block_replica("qwen-image") as kiln:
        with pytest.raises(BuildFailedError, match=reason):
            kiln.compile([(64, 64)])
        for width in (96, 128):
            result = drawn_right(kiln, transformer_zoo, request_for("qwen-image", width=width))
            assert outcomes(result.engines) == ["EAGER"]
            assert reason in result.engines[0].reason
    assert graph_compiler.builds == ["denoiser"]


def test_a_block_that_cannot_be_traced_leaves_its_model_in_eager(
    block_replica, graph_compiler, transformer_zoo, monkeypatch
):
    def reads_a_value(block, hidden_states, *more, **named):
        assert hidden_states.isfinite().all()
        return forward(block, hidden_states, *more, **named)

    forward = Krea2TransformerBlock.forward
    monkeypatch.setattr(Krea2TransformerBlock, "forward", reads_a_value)
    with block_replica("krea2") as kiln:
        result = drawn_right(kiln, transformer_zoo, request_for("krea2"))
    assert "its blocks cannot be traced" in result.engines[0].reason
    assert graph_compiler.builds == []


def test_a_branch_that_no_plan_holds_runs_in_eager_and_is_named(
    block_replica, graph_compiler, transformer_zoo, monkeypatch
):
    def branches(block, hidden_states, *more, **named):
        result = forward(block, hidden_states, *more, **named)
        return -result if hidden_states.shape[0] == 3 else result

    forward = Krea2TransformerBlock.forward
    monkeypatch.setattr(Krea2TransformerBlock, "forward", branches)
    monkeypatch.setattr(graph_compiler, "graphs", {})
    request = request_for("krea2", batch_size=3)
    with block_replica("krea2") as kiln:
        eager, plain = kiln.generate(**request), kiln.generate(**request | {"batch_size": 1})
        kiln.compile([(64, 64)])
        result = kiln.generate(**request, miss_policy="fail")
    assert psnr(plain.images[0], eager.images[0]) < EQUAL_DB
    assert psnr(result.images[0], eager.images[0]) >= SAME_DB
    assert "Krea2TransformerBlock" in result.warnings[0]


def test_a_backend_with_no_block_plans_says_so_at_start(
    compiler, transformer_zoo, tmp_path, caplog
):
    caplog.set_level(logging.WARNING)
    with inference_server(tmp_path, **transformer_zoo.settings("klein", "flux")) as address:
        (said,) = (each.message for each in caplog.records if "block plans" in each.message)
        assert said.startswith("model klein: a flux2-klein model needs block plans, which fake")
        result = drawn_right(kiln := Client(address), transformer_zoo, request_for("klein"))
        assert "use the backend inductor" in result.engines[0].reason
        assert "blocks" not in kiln.compile([(64, 64)], model="flux")[0].key_fields


@pytest.mark.parametrize("way", slow_but(OFFLOADS, "group", "model"))
def test_offloaded_blocks_run_on_their_plans(block_replica, graph_compiler, transformer_zoo, way):
    with block_replica("qwen-image", **OFFLOADS[way]) as kiln:
        kiln.compile([(128, 128)])
        for name in ("prompt", "lora"):
            before = graph_compiler.calls
            result = CASES[f"qwen-image:{name}"].check(kiln, transformer_zoo, miss_policy="fail")
            assert (graph_compiler.calls - before, result.warnings) == (3 * 2 * 2, [])
            assert result.timings.offload_seconds > 0


@pytest.fixture
def at_once(monkeypatch):
    """Sends requests together, to a server that finds any batch worth it."""
    monkeypatch.setattr(scheduler, "_GRACE_SECONDS", 1)  # a busy machine is slow between steps
    monkeypatch.setattr(scheduler.LatencyEstimate, "seconds", lambda latency, now: 1.0)
    running, everyone = scheduler.StepScheduler.running, threading.Barrier(3)

    def in_step(self, state):
        everyone.wait(60)
        return running(self, state)

    def send(kiln, requests):
        with monkeypatch.context() as patch, ThreadPoolExecutor(3) as callers:
            patch.setattr(scheduler.StepScheduler, "running", in_step)
            return list(callers.map(lambda each: kiln.generate(**each), requests))

    return send


def three(model, **options):
    prompts = "a red circle", "a blue cross", "a red square"
    return [request_for(model, prompt=p, seed=n, steps=6, **options) for n, p in enumerate(prompts)]


def batch_sizes(results):
    return {each.batch_size for r in results for use in r.engines for each in use.shared}


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(model, marks=[pytest.mark.slow] * (model not in ("krea2-turbo", "qwen-image")))
        for model in MODELS
        if model not in (*EDIT_ONLY, "chroma", "ernie")
    ],
)
def test_requests_share_steps_on_one_plan(block_replica, transformer_zoo, at_once, model):
    size, requests = {"width": 64, "height": 64}, three(model)
    with block_replica(model) as kiln:
        kiln.compile(profiles=[{"min": size, "opt": size, "max": size | {"batch_size": 4}}])
        results = at_once(kiln, requests)
    if model == "qwen-2.1":  # each call has its own request's cache of keys
        assert not batch_sizes(results)
    else:
        assert batch_sizes(results) in ({2}, {3}, {2, 3})
    assert psnr(results[0].images[0], results[1].images[0]) < EQUAL_DB
    for request, result in zip(requests, results, strict=True):
        assert psnr(result.images[0], transformer_zoo.draw(**request)) >= SAME_DB


@pytest.mark.parametrize("method", ["factors", "merged"])
def test_shared_steps_keep_their_loras_and_the_limit_on_a_batch(
    block_replica, transformer_zoo, at_once, method
):
    requests = three(model := "krea2-turbo", loras=[{"name": model, "scale": 1.5}])
    settings = {"exact_after_requests": 9, "max_batch_size": 2} | OFFLOADS["group"]
    with block_replica(model, **settings) as kiln:
        kiln.compile(requests=requests[:1] if method == "factors" else three(model)[:1])
        kiln.compile([(64, 64)], [2])  # the plain plans, which would drop factors
        results = at_once(kiln, requests)
    assert ({r.engines[0].lora_method for r in results}, batch_sizes(results)) == ({method}, {2})
    assert psnr(results[0].images[0], transformer_zoo.draw(**three(model)[0])) < EQUAL_DB
    for request, result in zip(requests, results, strict=True):
        assert psnr(result.images[0], transformer_zoo.draw(**request)) >= SAME_DB


def test_a_vae_serves_any_size_and_gets_an_exact_plan_for_one_that_keeps_coming(
    block_replica, graph_compiler, transformer_zoo
):
    request = request_for("klein", width=96)
    with block_replica("klein", components=["vae_decoder"], exact_after_requests=2) as kiln:
        kiln.compile([(64, 64)])
        (use,) = drawn_right(kiln, transformer_zoo, request, miss_policy="fail").engines
        assert (outcomes([use]), len(graph_compiler.builds)) == (["REBOUND"], 1)
        eventually(lambda: "free_sizes" not in kiln.generate(**request).engines[0].key_fields)
        drawn_right(kiln, transformer_zoo, request, miss_policy="fail")
    assert len(graph_compiler.builds) == 2


@pytest.mark.parametrize(
    ("model", "target"),
    [
        pytest.param(model, target, marks=[pytest.mark.slow] * (model != "z-image-turbo"))
        for model in MODELS
        for target in ("cpu", "gpu")
    ],
)
def test_half_precision_passes_its_check(
    block_replica, graph_compiler, transformer_zoo, model, target
):
    graph_compiler.target, request = target, request_for(model, steps=2)
    with block_replica(model, precision="bf16") as kiln:
        eager, result = (kiln.generate(**request, miss_policy=each) for each in ("eager", "wait"))
    assert (outcomes(eager.engines), result.engines[0].backend) == (["EAGER"], "fake")
    assert (result.warnings, result.engines[0].precision) == ([], "bf16")
    assert psnr(result.images[0], eager.images[0]) >= 30
