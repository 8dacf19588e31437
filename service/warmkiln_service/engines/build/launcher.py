"""Runs a build in a subprocess, where a compiler that crashes, hangs or leaks harms nothing."""

import asyncio
import json
import logging
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from warmkiln.errors import BuildFailedError
from warmkiln_service.backends.base import Backend
from warmkiln_service.engines.build import worker
from warmkiln_service.engines.keys import EngineSpec
from warmkiln_service.models.architecture import architecture_of
from warmkiln_service.scratch import Scratch

log = logging.getLogger(__name__)

_LOG_BYTES = 16 << 10
_TAIL_CHARACTERS = 900
_FRAMES = re.compile(r"^Traceback \(most recent call last\):\n(?:[ \t].*\n)*", re.MULTILINE)
_FOLDERS = re.compile(r"(?:/[^\s/'\":]+)+/")
_CONTROLS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


@dataclass(frozen=True)
class BuildLauncher:
    backends: Mapping[str, Backend[Any]]
    scratch: Scratch
    timeout_seconds: float

    async def build(self, spec: EngineSpec, destination: Path) -> None:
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
        async with self.scratch.temporary_folder() as folder:
            (folder / worker.SPEC_FILE).write_text(json.dumps(description))
            destination.replace(folder / worker.PLAN_FOLDER)
            if spec.recipe.baked:
                weights = spec.call.part.weights
                assert weights, "a module that cannot move gets no engine"
                await asyncio.to_thread(weights.save, folder / worker.WEIGHTS_FILE)
            if problem := await self._run(folder):
                ending = _ending(folder / "log")
                log.error("the log of the build of %s ends:\n%s", spec, ending)
                tail = public_tail(ending, self.scratch.folder)
                raise BuildFailedError(f"the build of {spec} {problem}\nIts log ends:\n{tail}")
            (folder / worker.PLAN_FOLDER).replace(destination)

    async def _run(self, folder: Path) -> str:
        """What went wrong, or nothing."""
        with (folder / "log").open("wb") as output:
            # Not the event loop's own: under Ray that is uvloop, which has no `process_group`.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", worker.__name__, str(folder)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {"TMPDIR": str(folder), "PYTHONWARNINGS": "ignore"},
                process_group=0,  # so that its compilers can be ended with it
            )
        try:
            async with asyncio.timeout(self.timeout_seconds):
                while (status := process.poll()) is None:
                    await asyncio.sleep(0.05)
        except TimeoutError:
            return f"was stopped after {self.timeout_seconds:g} s, the build_timeout_seconds"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await asyncio.to_thread(process.communicate)
        if status < 0:
            hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
            return f"was ended by signal {-status}{hint}"
        return f"failed with exit status {status}" if status else ""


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
