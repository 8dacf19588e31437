"""A real PostgreSQL server on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

from tests.support.programs import find_program
from tests.support.servers import eventually, free_ports


def _program(name):
    debians = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    return debians[-1] if debians else find_program(name, "postgresql")


class PostgreSQL:
    def __init__(self, home):
        self._home = home
        (self._port,) = free_ports(1)
        self._account = {"cwd": home}
        if os.geteuid() == 0:  # it refuses to run as root
            shutil.chown(home, "nobody")
            self._account["user"] = "nobody"
        command = (
            _program("initdb"),
            "--no-sync",
            "--auth=trust",
            "--username=kiln",
            "-EUTF8",
            "data",
        )
        subprocess.run(command, check=True, capture_output=True, **self._account)

    def url(self, database="postgres"):
        return f"postgresql://kiln@127.0.0.1:{self._port}/{database}"

    def new_database(self):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := f'jobs_{uuid.uuid4().hex}')}")
        return self.url(name)

    def start(self):
        flags = "-Ddata", "-h127.0.0.1", f"-p{self._port}", "-k", ""
        with (log := self._home / "log").open("ab") as file:
            command = _program("postgres"), *flags
            self._process = subprocess.Popen(command, stdout=file, stderr=file, **self._account)

        def answers():
            assert self._process.poll() is None, log.read_text()[-2000:]
            with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
                return True

        eventually(answers)

    def stop(self):
        """As a crash does: the next start recovers from its log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    @contextmanager
    def away(self):
        self.stop()
        try:
            yield
        finally:
            self.start()


@contextmanager
def postgresql():
    with tempfile.TemporaryDirectory() as home:  # pytest's folders are closed to other accounts
        server = PostgreSQL(Path(home))
        server.start()
        try:
            yield server
        finally:
            server.stop()
