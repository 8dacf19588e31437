"""Two callers on one `demo` replica, and what a job costs. From the root: -m benchmarks.callers"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, insert, select, update

from benchmarks.serving import PROMPTS, in_turn, percentile
from tests.support.postgresql import postgresql
from tests.support.s3 import BUCKET, seaweedfs
from warmkiln import AsyncClient, ResourceExhaustedError
from warmkiln_service.config.jobs import JobSettings
from warmkiln_service.jobs.database import Database
from warmkiln_service.jobs.records import Quota, StoredRequest, Submission, new_id
from warmkiln_service.jobs.schema import CALLERS, JOBS, QUEUES, REQUESTS
from warmkiln_service.jobs.table import JobTable
from warmkiln_service.system.processes import ServerProcess

WEIGHTS = {"flood": 1, "calm": 1, "three": 3, "one": 1}
OVERLOAD, BACKLOG, TAKEN = 10, 24, 100


def token(name: str) -> str:
    return f"{name}-0123456789abcdef"


def client(address: str, name: str) -> AsyncClient:
    return AsyncClient(address, token=token(name), retries=0)


def asked(number: int) -> dict[str, Any]:
    return {"prompt": PROMPTS[number % len(PROMPTS)], "seed": number, "miss_policy": "fail"}


async def timed(call: Any) -> float:
    started = time.perf_counter()
    await call
    return 1000 * (time.perf_counter() - started)


async def neighbour(address: str, given: argparse.Namespace) -> dict[str, Any]:
    """One caller sends one request at a time, by turns alone and beside another's flood."""
    chance, flooded = random.Random(0), Counter[str]()
    alone, beside = list[float](), list[float]()
    async with client(address, "flood") as flood, client(address, "calm") as calm:
        capacity = await in_turn(48, 144, lambda number: flood.generate(**asked(number)))

        async def sample(times: list[float]) -> None:
            for number in range(given.samples):
                await asyncio.sleep(chance.uniform(0, 0.3))
                try:
                    times.append(await timed(calm.generate(**asked(number))))
                except ResourceExhaustedError:
                    flooded["calm_refused"] += 1

        async def offer(number: int) -> None:
            flooded["offered"] += 1
            with suppress(ResourceExhaustedError):
                await flood.generate(**asked(number))
                flooded["served"] += 1

        for _ in range(given.rounds):
            await sample(alone)
            async with asyncio.TaskGroup() as offers:
                due = started = time.perf_counter()
                sampling = None
                while not (sampling and sampling.done()):
                    due += chance.expovariate(OVERLOAD * capacity)
                    await asyncio.sleep(due - time.perf_counter())
                    offers.create_task(offer(flooded["offered"]))
                    if not sampling and due > started + 3:  # its queue is full by then
                        sampling = offers.create_task(sample(beside))
    medians = [statistics.median(each) for each in (alone, beside)]
    return {
        "capacity": round(capacity, 1),
        "calm_refused": 0,
        **flooded,
        "median_ms": dict(zip(("alone", "beside"), map(round, medians), strict=True)),
        "p95_beside_ms": round(percentile(beside, 95)),
        "ratio": round(medians[1] / medians[0], 2),
    }


async def weights(address: str, given: argparse.Namespace) -> dict[str, Any]:
    """Both always have requests waiting. Counted are those that end after the first sixth."""
    seconds, images = Counter[str](), Counter[str]()
    begin = time.perf_counter() + given.seconds / 6
    end = begin + given.seconds

    async def keep_asking(kiln: AsyncClient, number: int) -> None:
        while time.perf_counter() < end:
            try:
                usage = (await kiln.generate(**asked(number))).usage
            except ResourceExhaustedError as refusal:
                await asyncio.sleep(refusal.retry_after or 0)
                continue
            if begin < time.perf_counter() < end:
                seconds[usage.caller] += usage.device_seconds
                images[usage.caller] += 1

    async with client(address, "three") as three, client(address, "one") as one:
        await asyncio.gather(*(keep_asking(k, n) for k in (three, one) for n in range(BACKLOG)))
    return {
        "device_seconds": {name: round(each, 1) for name, each in seconds.items()},
        "images": images,
        "ratio": round(seconds["three"] / seconds["one"], 2),
    }


async def job_overhead(address: str, given: argparse.Namespace) -> dict[str, Any]:
    """From the submit until the picture is in hand, by turns with the same request."""
    async with client(address, "calm") as kiln:

        async def as_a_job(number: int) -> None:
            await kiln.wait_for_job((await kiln.submit_job(**asked(number))).id)

        await as_a_job(0)
        pairs = [
            (await timed(kiln.generate(**asked(number))), await timed(as_a_job(number)))
            for number in range(given.pairs)
        ]
    added = [job - request for request, job in pairs]
    return {
        "request_ms": round(statistics.median(request for request, _ in pairs)),
        "added_ms": round(statistics.median(added), 1),
        "p95_added_ms": round(percentile(added, 95), 1),
    }


def add_waiting(count: int, table: JobTable) -> None:
    """One as a replica adds it, and the rest as copies of its rows."""
    new = Submission("calm", "demo", "", "", StoredRequest(bytes(100), "", ""))
    job = table.add(new, Quota(1 << 40, 1 << 40))
    ids = [new_id() for _ in range(count - 1)]
    for rows in (JOBS, REQUESTS):
        row = table.db.execute(select(rows).where(rows.c.id == job.id)).one()._asdict()
        if ids:
            table.db.execute(insert(rows), [row | {"id": each} for each in ids])
    for sums in (CALLERS, QUEUES):
        table.db.execute(update(sums).values(waiting=sums.c.waiting + len(ids)))


async def taking(new_database: Callable[[], str]) -> dict[str, Any]:
    """As a worker does: it reads the queues, and takes a lease. Each job taken is replaced."""

    def in_table(database: Database, work: Any) -> Callable[[Connection], Any]:
        return lambda db: work(JobTable(db, database.now, JobSettings()))

    async def take(database: Database) -> None:
        (queue,) = await database.read(in_table(database, JobTable.queues))
        await database.write(in_table(database, partial(JobTable.take, queue=queue, replica="a")))

    with ExitStack() as stack:
        databases = {
            n: stack.enter_context(closing(Database(new_database(), ""))) for n in (100, 100_000)
        }
        times: dict[int, list[float]] = {count: [] for count in databases}
        for count, database in databases.items():
            for done in range(0, count, 5000):
                await database.write(
                    in_table(database, partial(add_waiting, min(5000, count - done)))
                )
        for _ in range(TAKEN):
            for count, database in databases.items():
                times[count].append(await timed(take(database)))
                await database.write(in_table(database, partial(add_waiting, 1)))
    few, many = medians = [statistics.median(each) for each in times.values()]
    return {
        "ms": {count: round(each, 2) for count, each in zip(times, medians, strict=True)},
        "ratio": round(many / few, 2),
    }


@contextmanager
def replica(home: Path, data_dir: Path, *flags: str, **variables: str) -> Iterator[str]:
    tables = []
    for name, weight in WEIGHTS.items():
        (home / name).write_text(token(name))
        tables.append(f'[callers.{name}]\ntoken_file = "{name}"\nweight = {weight}\nmodels = ["*"]')
    (config := home / "kiln.toml").write_text("\n".join(tables))
    command = "serve", f"--config={config}", "--device=cpu", "--precision=fp32"
    command += ("--warmup=128x128@1+2+4+8", *flags)
    with ServerProcess(command, data_dir, home / "log", variables) as server:
        yield server.address


def show(name: str, work: Any) -> None:
    print(json.dumps({name: asyncio.run(work)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default="neighbour,weights,job_overhead,taking")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--samples", type=int, default=20)
    parser.add_argument("--pairs", type=int, default=120)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--data-dir", type=Path, help="to keep the engines (default: a new one)")
    given = parser.parse_args()
    parts = given.parts.split(",")
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        data_dir = given.data_dir or home / "data"
        with replica(home, data_dir) as address:
            for part in (neighbour, weights, job_overhead):
                if part.__name__ in parts:
                    show(part.__name__, part(address, given))
        if "job_overhead" in parts:
            with postgresql() as server, seaweedfs(home) as variables:
                stores = f"--jobs-database={server.url()}", f"--results-store=s3://{BUCKET}/jobs"
                with replica(home, data_dir, *stores, **variables) as address:
                    show("job_overhead_postgresql_s3", job_overhead(address, given))
        if "taking" in parts:
            show("taking", taking(lambda: f"sqlite:///{home / new_id()}"))
            with postgresql() as server:
                show("taking_postgresql", taking(server.new_database))


if __name__ == "__main__":
    main()
