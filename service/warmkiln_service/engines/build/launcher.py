"""Runs a build in a subprocess, where a compiler that crashes, hangs or leaks harms nothing."""

import asyncio
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from warmkiln.errors import BuildFailedError
from warmkiln_service.backends.base import Backend
from warmkiln_service.engines.build import worker
from warmkiln_service.engines.build.starvation import StarvationMeter
from warmkiln_service.engines.entries import LocalBuildError
from warmkiln_service.engines.keys.keyed import Keyed
from warmkiln_service.models.architecture import architecture_of
from warmkiln_service.system.scratch import Scratch, remove

if TYPE_CHECKING:
    from warmkiln_service.engines.keys.spec import EngineSpec

log = logging.getLogger(__name__)

_LOG_BYTES = 16 << 10
_TAIL_CHARACTERS = 900
_FRAMES = re.compile(r"^Traceback \(most recent call last\):\n(?:[ \t].*\n)*", re.MULTILINE)
_FOLDERS = re.compile(r"(?:/[^\s/'\":]+)+/")
_CONTROLS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")
_NICENESS = 10
_NEARLY_FULL_BYTES = 256 << 20  # a compiler that fails removes what it had written
_OF_THE_MACHINE = re.compile(
    "no space left|disk quota|file too large|read-only file system|input/output error"
    "|too many open files|resource temporarily unavailable|can't start new thread"
    "|cannot allocate|can't allocate|memory exhausted|out of memory|memoryerror|bad_alloc"
    "|killed signal|with status -9|cuda error|cuda driver",
    re.IGNORECASE,
)


class _Failure(NamedTuple):
    problem: str
    is_local: bool


class _StarvedError(Exception):
    pass


@dataclass(frozen=True)
class BuildLauncher:
    backends: Mapping[str, Backend[Any]]
    scratch: Scratch
    timeout_seconds: float

    async def build(
        self, spec: "EngineSpec", destination: Path, is_awaited: Callable[[], bool] = bool
    ) -> None:
        """Add the plan's files to those in `destination`, or raise BuildFailedError."""
        description = {
            "backend": spec.backend,
            "options": self.backends[spec.backend].options.model_dump(),
            "device": str(spec.model.device),
            "family": spec.model.family.name,
            "component": spec.call.component.name,
            "variant": spec.call.component.variant,
            "guided": spec.call.shape.guided,
            "recipe": asdict(spec.recipe),
            "config": architecture_of(spec.module),
            "signature": spec.call.signature,
            "shape_range": spec.shape_range and asdict(spec.shape_range),
            "class": [type(spec.module).__module__, type(spec.module).__name__],
            "packings": spec.packings,
            "blocks": spec.blocks and [each.for_worker() for each in spec.blocks.planned],
        }

        def add_weights(folder: Path) -> None:
            if spec.recipe.baked:
                weights = spec.call.part.weights
                assert weights, "a module that cannot move gets no engine"
                weights.save(folder / worker.WEIGHTS_FILE)

        await self.launch(spec, description, add_weights, destination, is_awaited)

    async def launch(
        self,
        spec: Keyed,
        description: Mapping[str, Any],
        add_files: Callable[[Path], None],
        destination: Path,
        is_awaited: Callable[[], bool],
    ) -> None:
        """The worker reads `description`, and what `add_files` writes beside it."""
        async with self.scratch.temporary_folder() as folder:
            (folder / worker.SPEC_FILE).write_text(json.dumps(description))
            destination.replace(folder / worker.PLAN_FOLDER)
            await asyncio.to_thread(add_files, folder)
            if failure := await self._with_its_share(folder, is_awaited):
                ending = _ending(folder / "log")
                log.error("the log of the build of %s ends:\n%s", spec, ending)
                is_full = shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES
                is_local = failure.is_local or is_full or _OF_THE_MACHINE.search(ending)
                problem = f"{failure.problem}, with the disk full" if is_full else failure.problem
                tail = public_tail(ending, self.scratch.folder)
                raise (LocalBuildError if is_local else BuildFailedError)(
                    f"the build of {spec.unnamed} {problem}\nIts log ends:\n{tail}"
                )
            (folder / worker.PLAN_FOLDER).replace(destination)

    async def _with_its_share(
        self, folder: Path, is_awaited: Callable[[], bool]
    ) -> _Failure | None:
        """It yields to requests, until it starves while a caller waits for it."""
        places = folder, folder / worker.PLAN_FOLDER
        given = {each for place in places for each in place.iterdir()}
        try:
            return await self._run(folder, _NICENESS, is_awaited)
        except _StarvedError:
            log.info("a build is starved while a caller waits: it starts again at usual priority")
        for made in {each for place in places for each in place.iterdir()} - given:
            await asyncio.to_thread(remove if made.is_dir() else Path.unlink, made)
        return await self._run(folder, 0, bool)

    async def _run(
        self, folder: Path, niceness: int, is_awaited: Callable[[], bool]
    ) -> _Failure | None:
        with (folder / "log").open("wb") as output:
            # Not the event loop's own: under Ray that is uvloop, which has no `process_group`.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", worker.__name__, str(folder), str(niceness)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {"TMPDIR": str(folder), "PYTHONWARNINGS": "ignore"},
                process_group=0,  # so that its compilers can be ended with it
            )
        try:
            async with asyncio.timeout(self.timeout_seconds):
                status = await _status_of(process, is_awaited)
        except TimeoutError:
            problem = f"was stopped after {self.timeout_seconds:g} s, the build_timeout_seconds"
            return _Failure(problem, is_local=True)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await asyncio.to_thread(process.communicate)
        if status < 0:
            hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
            is_a_crash = -status in (signal.SIGSEGV, signal.SIGABRT)
            return _Failure(f"was ended by signal {-status}{hint}", is_local=not is_a_crash)
        return _Failure(f"failed with exit status {status}", is_local=False) if status else None


async def _status_of(process: subprocess.Popen[bytes], is_awaited: Callable[[], bool]) -> int:
    meter = None
    is_raised = False
    while (status := process.poll()) is None:
        if is_awaited() and not is_raised:
            meter = meter or StarvationMeter(process.pid)
            if meter.is_starved() and not (is_raised := meter.raise_priority()):
                raise _StarvedError
        await asyncio.sleep(0.05)
    return status


def _ending(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LOG_BYTES))
        return file.read().decode(errors="replace")


def public_tail(text: str, private_folder: Path) -> str:
    """The end of a log, for a caller: no traceback, and no path of the server."""
    # A long command line would crowd out the errors that follow it.
    text = _FRAMES.sub("", _CONTROLS.sub("", text)).replace(str(private_folder), "/scratch")
    lines = (line[:300] for line in _FOLDERS.sub("", text).splitlines() if line.strip())
    return "\n".join(lines)[-_TAIL_CHARACTERS:] or "(it is empty)"
