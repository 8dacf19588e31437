"""Starts real servers as child processes, for the demo, the benchmark and the tests."""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from warmkiln.errors import UnavailableError

_START_SECONDS = 1800  # a model may have to be downloaded
_STOP_SECONDS = 60


def unwind_on_sigterm() -> None:
    """For a command that starts servers: by default SIGTERM would end it and leave them running."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))


class ServerProcess:
    """`warmkiln COMMAND` on a free loopback port, with none of the user's WARMKILN_* settings."""

    def __init__(
        self,
        command: Sequence[str],
        data_dir: Path,
        log: Path,
        environment: Mapping[str, str] | None = None,
        python: str = sys.executable,
    ) -> None:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("WARMKILN_")}
        listen = [] if "--listen" in command else ["--listen", "127.0.0.1:0"]
        self.log = log
        with log.open("ab") as errors:
            self.process = subprocess.Popen(
                [python, "-m", "warmkiln", *command, *listen, "--data-dir", str(data_dir)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                env={**inherited, **(environment or {})},
            )
        try:
            self.address = self._await_address()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _await_address(self) -> str:
        output = self.process.stdout
        if not output or not select.select([output], [], [], _START_SECONDS)[0]:
            raise UnavailableError(f"a server was not ready after {_START_SECONDS} s")
        if b" ready on " not in (line := output.readline()):
            self.process.wait()
            last = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise UnavailableError(f"a server did not start: {last.removeprefix('warmkiln: ')}")
        return str(line.split()[-1].decode())
