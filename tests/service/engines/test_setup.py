"""A plain Python process finds, builds, checks and binds plans, and shares them with servers."""

import json
import subprocess
import sys

import pytest

from tests.support.pictures import outcomes
from tests.support.programs import ROOT
from tests.support.servers import cache_server, inference_server
from warmkiln import Client

SCRIPT = """
import asyncio, json, sys
import pytest
from tests.support.fakes import FakeCompiler
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.entries import EngineUse
from warmkiln_service.engines.loading.verification import example_inputs
from warmkiln_service.engines.setup import open_engines, open_machine
from warmkiln_service.models.sources.weight_store import open_weight_store
from warmkiln_service.pipeline.job import RequestShape
from warmkiln_service.pipeline.loading.loader import Loader
from warmkiln_service.pipeline.shape import Shape

async def main(settings):
    async with open_machine(settings) as machine, open_engines(settings, machine) as engines:
        with open_weight_store(settings.data_dir) as store:
            loader = Loader.of(settings, store, machine.device)
            model = loader.model("demo", settings.of_model("demo"))
        wanted = RequestShape(model, Shape(32, 32, 1, True, 77))
        events = []
        await engines.manager.compile(
            engines.planner(settings, [model]).to_compile(wanted, False), events.append
        )
        (use,) = (each for each in events if isinstance(each, EngineUse))
        output = use.engine.value()(example_inputs(use.spec))["output"]
    print(json.dumps([use.outcome.name, list(output.shape), list(sys.modules)]))

if sys.argv[1] == "fake":
    compiler = FakeCompiler()
    compiler.may_finish.set()
    compiler.install(pytest.MonkeyPatch())
asyncio.run(main(Settings(**json.loads(sys.argv[2]))))
"""


@pytest.mark.parametrize("backend", ["fake", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_script_builds_an_engine_that_a_server_then_fetches(backend, request, tmp_path):
    if backend == "fake":
        request.getfixturevalue("compiler")
    with cache_server(tmp_path / "cache") as cache:
        settings = {"cache": cache, "components": ["denoiser"], "local_copy": False}
        own = settings | {"data_dir": str(tmp_path / "own"), "device": "cpu", "precision": "fp32"}
        command = [sys.executable, "-c", SCRIPT, backend, json.dumps(own)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
        assert done.returncode == 0, done.stderr
        outcome, size, modules = json.loads(done.stdout)
        assert (outcome, size) == ("BUILT", [2, 4, 4, 4])
        of_a_server = "rpc", "serving", "scheduling.scheduler"
        assert not {f"warmkiln_service.{each}" for each in of_a_server} & {*modules}
        with inference_server(tmp_path / "server", **settings, build="never") as address:
            result = Client(address).generate("a", steps=1, width=32, height=32, miss_policy="fail")
    assert outcomes(result.engines) == ["FETCHED"]
