"""Replicas count their demand, start warm from the fleet's, and build for each other."""

import json
import shutil
import time
from contextlib import ExitStack, contextmanager

import grpc
import pytest

from tests.support.cases import CASES
from tests.support.checkpoints import fine_tune, write_tiny_sd2
from tests.support.pictures import outcomes
from tests.support.servers import cache_server, eventually, free_address, inference_server
from tests.support.zoo import photo
from warmkiln import CacheClient, Client, EngineMissError, EngineState, cli
from warmkiln.errors import WarmkilnError
from warmkiln.v1.cache_pb2 import Demand
from warmkiln_cache.servicer import CacheServicer
from warmkiln_service.commands import precompile
from warmkiln_service.models.sources.source import DEMO_FOLDER

READ, WRITE = "reader-0123456789", "writer-0123456789"
PROMPT = "a secret red circle"


class UnimplementedError(WarmkilnError):
    code = grpc.StatusCode.UNIMPLEMENTED


class Fleet:
    """A cache with tokens. A replica that never builds has only the one that reads."""

    def __init__(self, home, stack):
        self.home, self.numbers = home, iter(range(100))
        for right, token in (("read", READ), ("write", WRITE)):
            (home / right).write_text(token)
        tokens = {f"{right}_token_file": home / right for right in ("read", "write")}
        address = stack.enter_context(cache_server(home / "cache", **tokens))
        self.cache = stack.enter_context(CacheClient(address, token=WRITE))

    @contextmanager
    def replica(self, **settings):
        usual = {"cache": self.cache.address, "components": ["denoiser"], "warm_from_traffic": 32}
        usual["cache_token"] = READ if settings.get("build") == "never" else WRITE
        server = inference_server(self.home / str(next(self.numbers)), **usual | settings)
        with server as address, Client(address) as kiln:
            yield kiln


@pytest.fixture
def site(tmp_path, compiler):
    with ExitStack() as stack:
        yield Fleet(tmp_path, stack)


def draw(kiln, width, times=1, **options):
    options = {"width": width, "height": 32, "steps": 1, "miss_policy": "wait"} | options
    return [outcomes(kiln.generate(PROMPT, **options).engines) for _ in range(times)][-1]


def loaded(kiln):
    engines = (e for e in kiln.list_engines() if e.state == EngineState.ENGINE_STATE_LOADED)
    return sorted(each.shape.width for each in engines)


def test_hits_and_misses_are_reported_at_shutdown_with_no_prompt(site):
    with site.replica() as kiln:
        draw(kiln, 32, 3)
        kiln.compile([(48, 32)])
    with site.replica(build="never") as kiln, pytest.raises(EngineMissError):
        draw(kiln, 40, miss_policy="fail")
    listed = site.cache.demand()
    found = [(e.kind.shape.width, round(e.hits), round(e.misses), e.cached) for e in listed]
    assert found == [(32, 2, 1, True), (40, 0, 1, False)]
    assert [round(each.unbuilt_misses) for each in listed] == [0, 1]
    assert "secret" not in str(listed)


def test_a_new_replica_loads_the_most_used_that_are_cached_and_fit_its_limits(site, compiler):
    with site.replica() as kiln:
        for width, times in ((32, 1), (40, 2), (48, 3), (96, 4)):
            draw(kiln, width, times)
    reported = [
        {"model": "demo", "shape": {"width": 56, "height": 32}},  # it is not cached
        {"model": "elsewhere"},
        {"model": "demo", "shape": {"width": 2**31 - 1, "batch_size": -1}},
        {"model": "demo", "task": "video"},
        {"model": "demo", "reference_images": 2**31 - 1},
        {"model": "demo", "controlnets": ["../x"] * 500},
    ]
    site.cache.report_demand([Demand(kind=each, hits=100) for each in reported])
    builds = len(compiler.builds)
    with site.replica(warm_from_traffic=3, max_side=64) as kiln:
        assert loaded(kiln) == [40, 48]
        assert draw(kiln, 48, miss_policy="fail") == ["LOADED"]
    with site.replica(max_engines=1, warmup="32x32") as kiln:
        assert loaded(kiln) == [32]
    with site.replica(warm_from_traffic=0) as kiln:
        assert loaded(kiln) == []
    assert len(compiler.builds) == builds


def test_a_warm_start_pushes_no_engine_out_of_memory(site, demo_copy):
    fine_tune(demo_copy)
    models = {"demo": "demo", "tuned": str(demo_copy)}
    with site.replica(models=models) as kiln:
        draw(kiln, 32, 2), draw(kiln, 32, model="tuned")
    with site.replica(models=models, warm_from_traffic=1) as kiln:
        info = kiln.server_info()
        (engine,) = (each for each in info.residents if each.kind == "engine")
    budget = {"memory_budget": info.memory[0].used_bytes + engine.size_bytes // 2}
    with site.replica(models=models, offload="none", **budget) as kiln:
        assert [each.model for each in kiln.list_engines()] == ["demo"]
        assert [e.model for e in kiln.server_info().residents if e.kind == "engine"] == ["demo"]


def test_a_warm_start_has_a_time_limit_and_needs_no_cache(site, compiler, monkeypatch):
    with site.replica() as kiln:
        draw(kiln, 32)
    with site.replica(cache=free_address()) as kiln:
        assert loaded(kiln) == []
    started, load = [], compiler.load
    monkeypatch.setattr(
        compiler, "load", lambda folder: eventually(lambda: started) and load(folder)
    )
    with site.replica(warm_from_traffic_seconds=1) as kiln:
        assert loaded(kiln) == []
        started.append(True)
        eventually(lambda: loaded(kiln) == [32])


def opened(kiln):
    return sorted(each.name for each in kiln.list_models())


@pytest.mark.slow
def test_a_warm_start_opens_the_most_used_checkpoints_and_closes_none(site, tmp_path, caplog):
    folder = {"model_dir": tmp_path / "models"}
    for name in "abcd":
        shutil.copytree(DEMO_FOLDER, tmp_path / "models" / name)
    with site.replica(**folder) as kiln:
        # No one kind of b's comes as often as c's.
        for name, width, times in (
            ("a", 32, 7),
            ("b", 32, 3),
            ("b", 40, 2),
            ("c", 32, 4),
            ("d", 32, 1),
        ):
            draw(kiln, width, times, model=name)
    caplog.set_level("INFO")
    with site.replica(**folder, max_open_checkpoints=2) as kiln:
        assert (opened(kiln), caplog.text.count("loaded the model")) == (["a", "b"], 2)
        assert loaded(kiln) == [32, 40]
        kiln.compile_dry_run(model="d")
        assert opened(kiln) == ["a", "d"]
    (tmp_path / "models/a/model_index.json").write_text("{")
    with site.replica(**folder, max_open_checkpoints=2, warmup="d:32x32") as kiln:
        assert opened(kiln) == ["b", "d"]


def test_a_warm_start_opens_no_checkpoint_that_has_no_plan_for_it(site, compiler, tmp_path):
    folder = {"model_dir": tmp_path / "models"}
    shutil.copytree(DEMO_FOLDER, tmp_path / "models/a")
    write_tiny_sd2(tmp_path / "models/b")
    with site.replica(**folder) as kiln:
        draw(kiln, 32, model="a"), draw(kiln, 32, model="b")
    compiler.version = "2"
    with site.replica(**folder) as kiln:
        assert opened(kiln) == []
        kiln.compile([(32, 32)], model="a")  # as for an upgrade, of which demand knows nothing
        kiln.compile([(40, 32)], model="b")
    with site.replica(**folder) as kiln:
        assert (opened(kiln), loaded(kiln)) == (["a"], [32])


@pytest.mark.slow
def test_the_gate_passes_a_size_that_a_reader_rebound(
    tmp_path, graph_compiler, transformer_zoo, monkeypatch, capsys
):
    def gate(model):
        flags = ["--check", "--from-traffic=1", "--pin", f"--data-dir={tmp_path / 'gate'}"]
        flags += [f"--cache={site.cache.address}", f"--cache-token-file={tmp_path / 'write'}"]
        flags += ["--components=denoiser", "--device=cpu", "--precision=fp32"]
        capsys.readouterr()
        status = cli.main(["precompile", *flags, f"--model=m={transformer_zoo.home / model}"])
        (engine,) = json.loads(capsys.readouterr().out)["engines"]
        return status, engine["state"], len(engine["pinned"]), engine["mismatch"]

    monkeypatch.setattr(precompile, "prepare_process", lambda settings: None)
    models = {"m": transformer_zoo.settings("krea2", "krea2-turbo")["models"]["krea2"]}
    with ExitStack() as stack:
        site = Fleet(tmp_path, stack)
        with site.replica(models=models) as kiln:
            kiln.compile([(64, 64)])
        with site.replica(models=models, build="never") as kiln:
            assert draw(kiln, 96, miss_policy="fail") == ["REBOUND"]
        assert gate("krea2") == (0, "cached", 2, [])
        assert gate("krea2-turbo") == (1, "missing", 0, ["model_hash"])  # its weights are unchecked


def test_a_builder_takes_up_what_others_keep_missing(site, compiler):
    often = {"demand_report_seconds": 1}
    with site.replica(**often), site.replica(build="never", **often) as server:
        with site.replica(build="never", precision="bf16", **often) as unlike:
            draw(unlike, 56, 9, miss_policy="eager")
        for width in (40, 48):  # a sweep
            draw(server, width, miss_policy="eager")
        assert draw(server, 32, 3, miss_policy="eager") == ["EAGER"]
        eventually(lambda: loaded(server) == [32])
    assert compiler.builds == ["denoiser"]


def test_a_builder_keeps_to_its_budget(site, compiler, caplog):
    caplog.set_level("INFO")
    with site.replica(build="never") as server:
        draw(server, 32, 4, miss_policy="eager"), draw(server, 40, 3, miss_policy="eager")
    compiler.may_finish.clear()
    with site.replica(demand_report_seconds=1, miss_build_seconds_per_hour=1) as builder:
        eventually(lambda: compiler.running)
        time.sleep(1)
        compiler.may_finish.set()
        eventually(lambda: "other replicas' misses wait" in caplog.text)
        assert (loaded(builder), len(compiler.builds)) == ([32], 1)


def test_a_cache_without_the_calls_still_shares_engines(tmp_path, compiler, monkeypatch, capsys):
    for name in ("ReportDemand", "GetDemand"):

        async def unknown(self, request, context):
            raise UnimplementedError("Method not found!")

        monkeypatch.setattr(CacheServicer, name, unknown)
    with ExitStack() as stack:
        site = Fleet(tmp_path, stack)
        with site.replica() as kiln:
            assert draw(kiln, 32) == ["BUILT"]
        with site.replica(build="never") as kiln:
            result = kiln.generate(PROMPT, width=32, height=32, steps=1, miss_policy="fail")
            assert (outcomes(result.engines), result.warnings) == (["FETCHED"], [])
        flags = f"--cache={site.cache.address}", f"--cache-token-file={tmp_path / 'read'}"
        assert cli.main(["shapes", *flags]) == 1
    assert "counts no demand: upgrade it" in capsys.readouterr().err


def test_a_kind_stands_for_the_engines_of_its_request(site, zoo):
    names = "sd-inpaint", "sd-two-controls", "sd-hires", "sd-lora", "sdxl-refiner", "flux-image"
    long = CASES["sd-text"].request | {"prompt": "a " * 90, "batch_size": 2, "guidance_scale": 1}
    requests = [*(CASES[n].request for n in (*names, "kandinsky-negative")), long]
    requests.append(CASES["sd-text"].request | {"deep_cache_interval": 2})
    check_kinds(site, requests, zoo.settings())


def test_so_does_a_transformers(tmp_path, graph_compiler, transformer_zoo):
    requests = [{"prompt": "a", "width": 64, "height": 96}]
    requests.append(requests[0] | {"reference_images": [photo(), photo()]})
    with ExitStack() as stack:
        check_kinds(Fleet(tmp_path, stack), requests, transformer_zoo.settings("klein"))


def check_kinds(site, requests, settings):
    components = ["denoiser", "vae_decoder", "vae_encoder", "prior", "controlnet", "text_encoder"]
    with site.replica(demand_report_seconds=1, components=components, **settings) as kiln:
        for request in requests:
            with pytest.raises(EngineMissError):
                kiln.generate(**request, miss_policy="fail")
        eventually(lambda: len(site.cache.demand()) == len(requests))

        def keys(**asked):
            return sorted(each.key for each in kiln.compile_dry_run(**asked))

        by_kind = sorted(keys(kinds=[each.kind]) for each in site.cache.demand())
        assert by_kind == sorted(keys(requests=[each]) for each in requests)
