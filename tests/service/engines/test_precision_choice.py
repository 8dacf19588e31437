"""`auto` on a CPU with bf16, with a fake backend whose speed at each precision a test sets."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.cases import lora
from tests.support.pictures import outcomes
from tests.support.servers import cache_server, eventually, inference_server
from tests.support.transformer_zoo import request_for
from warmkiln import Client, cli
from warmkiln_service.commands import plan_forecast, precompile
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines import comparer, setup

SIZE = 32, 32


@pytest.fixture
def timings(monkeypatch):
    """What each call is taken to cost. The calls are really made."""
    seconds = {"denoiser": {"fp32": 2, "bf16": 1}, "vae_decoder": {"fp32": 1, "bf16": 0.95}}
    real, calls = comparer._seconds, []

    def scripted(spec, *rest):
        calls.append(real(spec, *rest))
        return seconds[spec.call.component.name][spec.recipe.precision]

    monkeypatch.setattr(setup, "fast_precisions", lambda device: ("bf16", "fp32"))
    monkeypatch.setattr(comparer, "_seconds", scripted)
    return calls


@pytest.fixture
def replica(compiler, timings, tmp_path):
    with ExitStack() as stack:
        cache = stack.enter_context(cache_server(tmp_path / "cache"))

        def start(name, **settings):
            settings = {"precision": "auto", "cache": cache, "replica": name} | settings
            address = stack.enter_context(inference_server(tmp_path / name, **settings))
            return stack.enter_context(Client(address))

        start.cache = cache
        yield start


def ran(kiln, miss_policy="fail", width=32):
    result = kiln.generate("a", steps=1, width=width, height=32, miss_policy=miss_policy)
    return [f"{use.backend} {use.precision}" for use in result.engines]


def test_only_what_is_clearly_faster_is_bf16_and_the_fleet_measures_once(
    replica, timings, compiler
):
    first = replica("first")
    assert first.server_info().precision == "fp32"
    assert outcomes(first.compile([SIZE])) == ["BUILT"] * 2
    assert (ran(first), first.server_info().precision) == (["fake bf16", "fake fp32"], "bf16")
    choices = [each.choices[0] for each in first.list_engines()]  # the losers are unloaded
    assert [(each.sample, each.chosen) for each in choices] == [
        *(("precision", "bf16"), ("precision", "fp32"))
    ]
    assert dict(choices[0].seconds) == {"fp32": 2, "bf16": 1}
    timings.clear(), compiler.builds.clear()
    second = replica("second")
    assert ran(second) == ran(second, "wait", 40) == ["fake bf16", "fake fp32"]
    assert (timings, compiler.builds) == ([], ["denoiser", "vae_decoder"])


def test_until_it_is_measured_it_is_fp32_and_no_request_falls_back_to_eager(replica, compiler):
    with_fp32 = replica("earlier", precision="fp32")
    with_fp32.compile([SIZE, (40, 32)])
    kiln = replica("first")
    assert ran(kiln, width=40) == ["fake fp32"] * 2
    compiler.may_finish.clear()
    assert ran(kiln, "eager") == ["fake fp32"] * 2
    assert ran(kiln, "eager", 48) == ["eager fp32"] * 2
    compiler.may_finish.set()
    eventually(lambda: ran(kiln)[0] == "fake bf16")
    assert ran(kiln, width=40) == ["fake fp32"] * 2
    eventually(lambda: ran(kiln, "eager", 40)[0] == "fake bf16")


def test_compile_joins_a_timing_that_began_at_another_size(replica, compiler):
    kiln = replica("only", components=["denoiser"])
    compiler.may_finish.clear()
    assert ran(kiln, "eager", 40) == ["eager fp32"]
    with ThreadPoolExecutor(1) as thread:
        compiling = thread.submit(kiln.compile, [SIZE])
        time.sleep(0.5)  # for it to join. If it is late, it only finds the result.
        compiler.may_finish.set()
        (use,) = compiling.result()
    assert (use.shape.width, use.precision, outcomes([use])) == (32, "bf16", ["BUILT"])


def test_with_no_engine_it_is_fp32_unless_the_model_would_not_fit(replica):
    assert ran(replica("eager", backend="eager")) == ["eager fp32"] * 2
    assert ran(replica("tight", backend="eager", high_watermark="3MB")) == ["eager bf16"] * 2


@pytest.mark.parametrize(("watermark", "precision"), [("1GB", "fp32"), ("3MB", "bf16")])
def test_the_plan_says_the_same(tmp_path, monkeypatch, watermark, precision):
    monkeypatch.setattr(plan_forecast, "fast_precisions", lambda device: ("bf16", "fp32"))
    settings = Settings(data_dir=tmp_path, device="cpu", high_watermark=watermark)
    assert {row.precision for row in plan_forecast.forecast(settings)[1]} == {precision}


def test_a_precision_that_is_named_is_not_measured(replica, timings):
    models = {"demo": {"source": "demo", "precision": {"denoiser": "fp32", "vae_decoder": "bf16"}}}
    assert ran(replica("named", models=models), "wait") == ["fake fp32", "fake bf16"]
    assert not timings


@pytest.mark.slow
def test_block_plans_are_timed_by_their_blocks_and_keep_it_for_loras(timings, block_replica):
    with block_replica("klein", precision="auto") as kiln:
        kiln.compile(requests=[request := request_for("klein", **lora("klein"))])
        (use,) = kiln.generate(**request, miss_policy="fail").engines
    assert (use.precision, use.lora_method, len(timings)) == ("bf16", "factors", 8)


def test_precompile_measures_and_check_needs_the_verdict(replica, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(precompile, "prepare_process", lambda settings: None)
    flags = ["--device=cpu", "--size=32x32", f"--cache={replica.cache}", "--json"]
    flags.append(f"--data-dir={tmp_path / 'gate'}")
    replica("earlier", precision="fp32").compile([SIZE])
    assert cli.main(["precompile", *flags, "--check"])
    assert "which precision is fastest" in capsys.readouterr().out
    assert not cli.main(["precompile", *flags])
    assert ran(replica("served", build="never")) == ["fake bf16", "fake fp32"]
