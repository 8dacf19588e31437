"""What counting demand costs a request, and what a million requests cost the cache.

A fifth of the requests are for 20 real shapes. The rest sweep 100,000 others. Lookups alternate
with those of a cache that gets no reports, because the machine drifts.
"""

import asyncio
import json
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch

from warmkiln import CacheClient
from warmkiln.v1.inference_pb2 import GenerateRequest
from warmkiln_hosting.watched import Watched
from warmkiln_service.bench import memory
from warmkiln_service.config.models import ModelSettings
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.engines.cache.connection import CacheConnection
from warmkiln_service.engines.cache.demand import DemandClient
from warmkiln_service.engines.keys.spec import spec_for
from warmkiln_service.models.sources.weight_store import open_weight_store
from warmkiln_service.pipeline.job import Job, RequestShape
from warmkiln_service.pipeline.loading.loader import Loader
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.tracing.shape_trace import trace_shapes
from warmkiln_service.rpc.requests.kinds import kind_of
from warmkiln_service.system.processes import ServerProcess

STAGES, REPORTS, REQUESTS_A_REPORT, REAL, SWEPT, LOOKUPS = 10, 100, 1000, 20, 100_000, 300
KEY = {"name": "plan"}


def lookup_milliseconds(*caches: CacheClient) -> list[float]:
    def one(cache: CacheClient) -> float:
        started = time.perf_counter()
        cache.lookup(KEY)
        return 1000 * (time.perf_counter() - started)

    rounds = [list(map(one, caches)) for _ in range(LOOKUPS)]
    return [round(statistics.median(each), 2) for each in zip(*rounds, strict=True)]


async def measure(home: Path, servers: list[ServerProcess], caches: list[CacheClient]) -> dict:
    with open_weight_store(home) as store:
        model = Loader(store, torch.device("cpu")).model("demo", ModelSettings(source="demo"))
    calls = trace_shapes(RequestShape(model, Shape(128, 128, 1, True, 77)))
    specs, request = [spec_for(each, Recipe(), {}) for each in calls], GenerateRequest()
    connection = CacheConnection(Watched((), lambda: caches[0]), "the cache", "")
    choices, stages, counting, reporting = random.Random(0), [], 0.0, 0.0
    for stage in range(1, STAGES + 1):
        for _ in range(REPORTS):
            is_real = [choices.random() < 0.2 for _ in range(REQUESTS_A_REPORT)]
            widths = [
                choices.randrange(REAL) if e else REAL + choices.randrange(SWEPT) for e in is_real
            ]
            jobs = [Job(RequestShape(model, Shape(w, 64, 1, True, 77)), (), 3) for w in widths]
            client, started = DemandClient(connection, False, 10), time.process_time()
            for job, is_a_hit in zip(jobs, is_real, strict=True):
                client.count(kind_of(request, job), specs, [] if is_a_hit else specs)
            counted = time.process_time()
            await client.close()  # which reports
            counting, reporting = (
                counting + counted - started,
                reporting + time.process_time() - counted,
            )
        started, listed = time.perf_counter(), caches[0].demand()
        stages.append(
            {
                "requests": stage * REPORTS * REQUESTS_A_REPORT,
                "get_demand_ms": round(1000 * (time.perf_counter() - started), 1),
                "kinds": len(listed),
                "real_kinds_on_top": sum(e.kind.shape.width < REAL for e in listed[:REAL]),
                "cache_megabytes": round(memory.counter(servers[0].process.pid, "VmRSS") / 1e6, 1),
                "lookup_ms_and_the_idle_caches": lookup_milliseconds(*caches),
            }
        )
    each = 1000 / stages[-1]["requests"]
    return {"count_ms": counting * each, "report_ms": reporting * each, "stages": stages}


def main() -> None:
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        started = (ServerProcess(["cache", "serve"], home / n, home / "log") for n in "ab")
        servers = list(map(stack.enter_context, started))
        caches = [stack.enter_context(CacheClient(each.address)) for each in servers]
        for cache in caches:
            cache.publish(KEY, [])
        print(json.dumps(asyncio.run(measure(home, servers, caches)), indent=2))


if __name__ == "__main__":
    main()
