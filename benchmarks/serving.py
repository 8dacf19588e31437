"""One `demo` replica under load: batching, overload, a background build, and a long mixed run."""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import psutil

from warmkiln import AsyncClient, EngineState, ResourceExhaustedError, WarmkilnError
from warmkiln_service.bench.measures import psnr
from warmkiln_service.system.processes import ServerProcess

CALLERS, OVERLOAD, SMALL = 8, 10, {"width": 64, "height": 64}
PROMPTS = [f"a {c} {s}" for c in ("red", "green", "blue") for s in ("circle", "square", "triangle")]
BAD = (
    {"width": 65},
    {"steps": 100_000},
    {"model": "none"},
    {"loras": ["none"]},
    {"init_image": b"not an image"},
    {"scheduler": "none"},
    {"guidance_scale": float("nan")},
    {"width": 72},
)
HANG_SECONDS = 120


def percentile(values: list[float], share: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[share - 1]


class Load:
    def __init__(self, kiln: AsyncClient, server: psutil.Process) -> None:
        self.kiln, self._server = kiln, server

    def memory(self) -> int:
        """Anonymous, in MB."""
        held = self._server.memory_info()
        return (held.rss - held.shared) // 10**6

    async def draw(self, number: int, **options: Any) -> Any:
        usual = {"seed": number, "miss_policy": "fail", "timeout": HANG_SECONDS}
        return await self.kiln.generate(PROMPTS[number % len(PROMPTS)], **usual | options)

    async def timed(self, number: int) -> float:
        started = time.perf_counter()
        await self.draw(number)
        return time.perf_counter() - started


async def in_turn(callers: int, count: int, call: Callable[[int], Awaitable[object]]) -> float:
    """Each caller sends its next request when it has its last. Gives requests a second."""
    numbers, started = iter(range(count)), time.perf_counter()

    async def caller() -> None:
        for number in numbers:
            await call(number)

    await asyncio.gather(*(caller() for _ in range(callers)))
    return count / (time.perf_counter() - started)


async def batching(load: Load, given: argparse.Namespace) -> dict[str, Any]:
    files: dict[tuple[int, int], bytes] = {}
    rates: dict[int, list[float]] = {1: [], CALLERS: []}
    for _, callers in itertools.product(range(given.rounds), rates):

        async def call(number: int, callers: int = callers) -> None:
            files[callers, number] = (await load.draw(number)).files[0]

        rates[callers].append(round(await in_turn(callers, 64, call), 2))
    ratios = [many / one for one, many in zip(*rates.values(), strict=True)]
    worst = min(psnr(files[1, number], files[CALLERS, number]) for number in range(64))
    ratio = round(statistics.median(ratios), 2)
    return {"images_a_second": rates, "ratio": ratio, "worst_psnr_to_solo": round(worst)}


async def overload(load: Load, given: argparse.Namespace) -> dict[str, Any]:
    """Requests arrive at random, whether or not earlier ones have ended."""
    limits = (await load.kiln.server_info()).limits
    places = limits["max_running_requests"] + limits["max_queued_requests"]
    capacity = await in_turn(places, 2 * places, load.draw)
    chance, refusals, served, memory = random.Random(0), [], [], []

    async def offer(number: int) -> None:
        started = time.perf_counter()
        try:
            served.append(len((await load.draw(number)).images))
        except ResourceExhaustedError as refusal:
            assert refusal.retry_after
            refusals.append(1000 * (time.perf_counter() - started))

    async with asyncio.TaskGroup() as offers:
        due = started = time.perf_counter()
        for number in range(count := round(OVERLOAD * capacity * given.overload_seconds)):
            due += chance.expovariate(OVERLOAD * capacity)
            await asyncio.sleep(due - time.perf_counter())
            offers.create_task(offer(number))
            if (number + 1) % (count // 6) == 0:
                memory.append(load.memory())
    times = statistics.median(refusals), percentile(refusals, 99), max(refusals)
    return {
        "capacity": round(capacity, 1),
        "offered": count,
        "served_a_second": round(len(served) / (time.perf_counter() - started), 1),
        "refused": len(refusals),
        "refusal_ms": dict(
            zip(("median", "p99", "worst"), (round(t, 1) for t in times), strict=True)
        ),
        "memory_mb": memory,
    }


async def build(load: Load, given: argparse.Namespace) -> dict[str, Any]:
    """One caller with no pause. The usual times are taken before and after the builds."""
    before = [await load.timed(number) for number in range(300)]
    started, during = time.perf_counter(), []
    await load.draw(0, width=8 * random.randrange(17, 32), height=104, miss_policy="eager")

    async def is_building() -> bool:
        states = {each.state for each in await load.kiln.list_engines()}
        assert EngineState.ENGINE_STATE_FAILED not in states
        return states != {EngineState.ENGINE_STATE_LOADED}

    while await is_building():
        during += [await load.timed(number) for number in range(5)]
    assert during, "the cache had those engines: run it again"
    seconds = time.perf_counter() - started
    usual = before + [await load.timed(number) for number in range(300)]
    figures = {
        name: {
            "requests": len(each),
            **{f"p{p}_ms": round(1000 * percentile(each, p)) for p in (50, 99)},
        }
        for name, each in {"usual": usual, "during": during}.items()
    }
    ratio = round(percentile(during, 99) / percentile(usual, 99), 2)
    return {**figures, "build_seconds": round(seconds), "ratio": ratio}


async def soak(load: Load, given: argparse.Namespace) -> dict[str, Any]:
    chance, endings, memory = random.Random(0), Counter[str](), []

    async def call(number: int) -> None:
        options = {
            "steps": chance.randint(2, 8),
            "scheduler": chance.choice(["default", "euler_a", "dpmpp_2m", "unipc", "ddim"]),
            "image_format": chance.choice(["png", "jpeg", "webp"]),
            "preview_every": chance.choice([0, 0, 0, 2]),
            "negative_prompt": f"number {number}" * (chance.random() < 0.2),
            **chance.choice([{}, {}, {"batch_size": 2}, SMALL, SMALL]),
        }
        kind = chance.choices(["good", "bad", "cancelled", "late"], [90, 5, 2.5, 2.5])[0]
        options |= chance.choice(BAD) if kind == "bad" else {}
        options |= {"steps": 150} if kind in ("cancelled", "late") else {}
        options |= {"timeout": chance.uniform(0.001, 0.3)} if kind == "late" else {}
        wait = chance.uniform(0, 0.3) if kind == "cancelled" else None
        try:
            async with asyncio.timeout(wait):
                await load.draw(number, **options)
            endings[f"{kind}: OK"] += 1
        except WarmkilnError as error:
            endings[f"{kind}: {error.code.name}"] += 1
        except TimeoutError:
            endings[f"{kind}: CANCELLED"] += 1
        if (number + 1) % (given.requests // 10) == 0:
            memory.append(load.memory())

    rate = await in_turn(CALLERS, given.requests, call)
    return {
        "a_second": round(rate, 1),
        "endings": dict(sorted(endings.items())),
        "memory_mb": memory,
    }


PARTS = {"batching": batching, "overload": overload, "build": build, "soak": soak}


async def measure(server: ServerProcess, given: argparse.Namespace) -> None:
    async with AsyncClient(server.address, retries=0) as kiln:
        load = Load(kiln, psutil.Process(server.process.pid))
        await in_turn(CALLERS, 4 * CALLERS, load.draw)
        for name in given.parts.split(","):
            print(json.dumps({name: await PARTS[name](load, given)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default=",".join(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--overload-seconds", type=int, default=60)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--data-dir", type=Path, help="to keep the engines (default: a new one)")
    given = parser.parse_args()
    command = ["serve", "--device=cpu", "--precision=fp32", "--warmup=128x128@1+2+4+8,64x64"]
    with (
        tempfile.TemporaryDirectory() as home,
        ServerProcess(command, given.data_dir or Path(home), Path(home, "log")) as server,
    ):
        asyncio.run(measure(server, given))
        lines = server.log.read_text().splitlines()
        print(
            json.dumps(
                {"not_info_in_the_log": [each for each in lines if " INFO " not in each][:20]}
            )
        )


if __name__ == "__main__":
    main()
