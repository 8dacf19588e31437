"""Servers run on the null driver, in the environment that `make test-cuda` makes.

The tests themselves run in the usual one, so nothing that they need can hide what a server lacks.
"""

import ctypes
import mmap
import os
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tomlkit

from tests.cuda import null_driver
from tests.support.servers import free_address, metric
from warmkiln import Client
from warmkiln_service.system.processes import ServerProcess

ROOT = Path(__file__).parents[2]
ENVIRONMENT = ROOT / ".venv-cuda"


@dataclass(frozen=True)
class NullGpu:
    driver: Path  # its folder
    home: Path
    python: str = str(ENVIRONMENT / "bin/python")

    def variables(self, sm=90, mib=80 << 10):
        own = {"NULL_CUDA_SM": str(sm), "NULL_CUDA_MIB": str(mib), "PYTHONPATH": str(ROOT)}
        return null_driver.variables(self.driver) | own

    def run(self, *arguments, sm=90, **variables):
        """Python, with these arguments. Gives what it prints."""
        given = os.environ | self.variables(sm) | variables
        done = subprocess.run([self.python, *arguments], env=given, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    @contextmanager
    def serve(self, sm=90, mib=80 << 10, variables=None, **settings):
        """Gives a client, with the server's `counts`, `metric` and `data`."""
        folder, data = Path(tempfile.mkdtemp(dir=self.home)), self.home / f"sm_{sm}"
        metrics = free_address()
        settings = {"device": "cuda", "warm_from_traffic": 0, "metrics_listen": metrics} | settings
        (config := folder / "warmkiln.toml").write_text(tomlkit.dumps(_with_texts(settings)))
        (counts := folder / "counts").write_bytes(bytes(ctypes.sizeof(null_driver.Counts)))
        given = self.variables(sm, mib) | {"NULL_CUDA_COUNTS": str(counts)} | (variables or {})
        command, log = ["serve", f"--config={config}"], folder / "log"
        try:
            with (
                ServerProcess(command, data, log, given, self.python) as server,
                Client(server.address, retries=0) as kiln,
                counts.open("r+b") as file,
            ):
                kiln.counts = null_driver.Counts.from_buffer(mmap.mmap(file.fileno(), 0))
                kiln.data, kiln.metric = data, partial(metric, metrics)
                yield kiln
        finally:
            print(log.read_text()[-8000:])  # pytest shows it if the test fails


def _with_texts(value):
    if isinstance(value, dict):
        return {name: _with_texts(each) for name, each in value.items()}
    return str(value) if isinstance(value, Path) else value
