"""Checks and times warmkiln on this machine's GPU, with no network, and within a time limit.

Tests and builds run side by side. For each timing, all else is paused. The report is written
again at every change, so a run that is cut short still has one.
"""

import argparse
import asyncio
import json
import os
import shlex
import signal
import sys
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.gpu_jobs import MARK
from warmkiln_service.bench.measures import psnr

GB = 10**9
TESTS_BYTES = 8 * GB


class Timed(NamedTuple):
    source: str
    side: int
    steps: int
    guidance_scale: float
    is_transformer: bool
    device_bytes: int  # for one contender
    target: float = 0  # how many times as fast as torch.compile


MODELS = {  # the longest build is first
    "sdxl": Timed("random:sdxl", 1024, 30, 5, False, 13 * GB, 1.3),
    "sd15": Timed("random:sd15", 512, 20, 7.5, False, 5 * GB, 1.5),
    "klein": Timed("random:klein", 1024, 4, 1, True, 20 * GB, 1.15),
    "zimage": Timed("random:zimage", 1024, 9, 0, True, 25 * GB, 1.15),
    "demo": Timed("demo", 128, 20, 3, False, GB),
}


class Report:
    def __init__(self, path: Path) -> None:
        self.jobs: dict[str, dict[str, Any]] = {}
        self.speeds: dict[str, dict[str, float]] = {}
        self._path, self._started = path, time.monotonic()

    @property
    def passed(self) -> bool:
        return all(each["state"] in ("passed", "skipped") for each in self.jobs.values())

    def say(self, job: str, text: str) -> None:
        print(f"{time.monotonic() - self._started:4.0f} s  {job}: {text}", flush=True)

    def set_state(self, job: str, state: str, **more: object) -> None:
        self.jobs.setdefault(job, {}).update(state=state, **more)
        self.say(job, "\n".join([state, *map(str, more.values())]))
        self.write()

    def write(self) -> None:
        seconds = round(time.monotonic() - self._started)
        whole = {"format_version": 1, "passed": self.passed, "seconds": seconds}
        draft = self._path.with_name(self._path.name + ".partial")
        draft.write_text(json.dumps(whole | {"speeds": self.speeds, "jobs": self.jobs}, indent=1))
        draft.replace(self._path)


class Jobs:
    """Runs each when the GPU has room for it."""

    def __init__(self, report: Report) -> None:
        self.report, self.device_bytes = report, 0
        self._used, self._room, self._turn = 0, asyncio.Condition(), asyncio.Lock()

    async def run(self, name: str, *arguments: str, device_bytes: int = 0) -> bool:
        if device_bytes > self.device_bytes:
            self.report.set_state(
                name, "skipped", why=f"it needs {device_bytes // GB} GB on the GPU"
            )
            return False
        self.report.jobs[name] = {"state": "waiting"}
        async with self._room_for(device_bytes):
            async with self._turn:  # nothing starts during a timing
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-m", "benchmarks.gpu_jobs", *arguments),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.STDOUT,
                    limit=1 << 24,
                )
            self.report.set_state(name, "running")
            return await self._follow(name, process)

    async def _follow(self, name: str, process: Any) -> bool:
        tail = deque[str](maxlen=30)
        events = _events(process, tail.append)
        async for event in events:
            self._note(name, event)
            if event.get("ready"):
                async with self._turn:
                    with _pausing_all_but(process.pid):
                        process.stdin.write(b"\n")
                        self._note(name, await anext(events, {}))
        if status := await process.wait():
            self.report.set_state(name, "failed", output="".join(tail)[-3000:])
        else:
            self.report.set_state(name, "passed")
        return not status

    def _note(self, name: str, event: dict[str, Any]) -> None:
        job = self.report.jobs[name]
        job.update(event.get("found", {}))
        for test, text in event.get("failed", {}).items():
            job.setdefault("failures", {})[test] = text
            self.report.say(name, f"{test} failed\n{text}")
        if outcome := event.get("count"):
            job[outcome] = job.get(outcome, 0) + 1
        self.report.write()

    @asynccontextmanager
    async def _room_for(self, size: int) -> AsyncIterator[None]:
        async with self._room:
            await self._room.wait_for(lambda: self._used + size <= self.device_bytes)
            self._used += size
        try:
            yield
        finally:
            async with self._room:
                self._used -= size
                self._room.notify_all()


async def _events(process: Any, on_other_line: Callable[[str], None]) -> AsyncIterator[Any]:
    async for line in process.stdout:
        if (text := line.decode(errors="replace")).startswith(MARK):
            yield json.loads(text.removeprefix(MARK))
        elif text.strip():
            on_other_line(text)


def _signal(processes: list[psutil.Process], number: int) -> None:
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            each.send_signal(number)


@contextmanager
def _pausing_all_but(pid: int) -> Iterator[None]:
    own = psutil.Process(pid)
    spared = {own, *own.children(recursive=True)}
    others = [each for each in psutil.Process().children(recursive=True) if each not in spared]
    _signal(others, signal.SIGSTOP)
    try:
        yield
    finally:
        _signal(others, signal.SIGCONT)


async def compare(jobs: Jobs, name: str, data_dir: Path, scratch: Path) -> None:
    model, report = MODELS[name], jobs.report
    if model.device_bytes > jobs.device_bytes:
        report.set_state(name, "skipped", why=f"it needs {model.device_bytes // GB} GB on the GPU")
        return
    if not await jobs.run(f"{name}: files", "write", model.source, str(data_dir)):
        return
    trial = {"source": model.source, "data_dir": str(data_dir), "device": "cuda:0", "threads": 4}
    trial |= {"width": model.side, "height": model.side, "steps": model.steps}
    trial |= {"guidance_scale": model.guidance_scale, "is_transformer": model.is_transformer}

    async def timed(job: str, label: str) -> tuple[float, bytes] | None:
        (folder := scratch / f"{name}-{job}").mkdir()
        given = f"{name}: {label}", job, json.dumps(trial), str(folder)
        if not await jobs.run(*given, device_bytes=model.device_bytes):
            return None
        return report.jobs[given[0]]["seconds"], (folder / "picture.png").read_bytes()

    ours, theirs = await asyncio.gather(timed("ours", "warmkiln"), timed("peer", "torch.compile"))
    if ours and theirs:
        found = {"speed": theirs[0] / ours[0], "target": model.target}
        report.speeds[name] = found | {"psnr": psnr(ours[1], theirs[1])}
        report.say(name, f"{ours[0]:.3g} s, {found['speed']:.2f}× torch.compile")
        report.write()


async def everything(given: argparse.Namespace, report: Report, scratch: Path) -> None:
    jobs = Jobs(report)
    if not await jobs.run("machine", "machine"):
        return
    jobs.device_bytes = report.jobs["machine"]["free_bytes"]
    await asyncio.gather(
        jobs.run("doctor", "doctor"),
        jobs.run("tests", "tests", *shlex.split(given.tests), device_bytes=TESTS_BYTES),
        *(
            compare(jobs, each, given.data_dir or scratch / "data", scratch)
            for each in given.models
        ),
    )


async def within_the_limit(given: argparse.Namespace, report: Report, scratch: Path) -> None:
    work = asyncio.create_task(everything(given, report, scratch))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, work.cancel)
    await asyncio.wait([work], timeout=given.seconds)
    work.cancel()
    _signal(psutil.Process().children(recursive=True), signal.SIGKILL)
    with suppress(asyncio.CancelledError):
        await work
    for name, job in report.jobs.items():
        if job["state"] in ("waiting", "running"):
            report.set_state(name, "cut short")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, workers = parser.add_argument, max(1, len(os.sched_getaffinity(0)) // 3)
    add("--out", type=Path, default=Path("gpu-report.json"), help="default: %(default)s")
    add("--seconds", type=float, default=520, help="default: %(default)s")
    add("--models", nargs="*", choices=MODELS, default=[each for each in MODELS if each != "demo"])
    add("--tests", default=f"--numprocesses {workers} --dist loadgroup", help="pytest's arguments")
    add("--data-dir", type=Path, help="to keep the random models, which take 55 GB")
    given = parser.parse_args()
    report = Report(given.out)
    os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "2"}
    with tempfile.TemporaryDirectory(prefix="gpu-report-", ignore_cleanup_errors=True) as scratch:
        asyncio.run(within_the_limit(given, report, Path(scratch)))
    print(f"{'passed' if report.passed else 'FAILED'}: see {given.out}")
    sys.exit(not report.passed)


if __name__ == "__main__":
    main()
