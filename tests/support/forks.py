"""The `warmkiln` command in processes of its own, which a test can kill or pause.

They are forked from a process that has only imported the code, which saves seconds for each.
"""

import itertools
import json
import multiprocessing
import os
import signal
import sys
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from tests.support.fakes import FakeCompiler
from tests.support.servers import eventually
from warmkiln import CacheClient, Client, cli
from warmkiln_cache import journal
from warmkiln_cache.storage.bucket import Bucket
from warmkiln_hosting import disk_table, files

EXACT = "--device=cpu", "--precision=fp32", "--threads=1"


def fork_context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preloaded"])
    return context


class Fleet:
    """Its replicas have a fake compiler, which logs each build and waits while it is held."""

    def __init__(self, site):
        self.site = site
        self._context = fork_context()
        self._started = []
        self._numbers = itertools.count()

    def close(self):
        for server in self._started:
            server.kill()
            server.client.close()

    def cache(self, *flags, name="server", listen="127.0.0.1:0", prepare=None):
        command = "cache", "serve", *self.site.flags, *flags
        return self._start(name, command, listen, prepare, partial(CacheClient, timeout=60))

    def replica(self, name, cache, *flags, listen="127.0.0.1:0", starts_warm=False, **compiler):
        command = "serve", f"--cache={cache}", f"--replica={name}", *EXACT
        command += (*["--warm-from-traffic=0"] * (not starts_warm), *flags)
        fake = partial(_use_fake_compiler, self.site.home, name, compiler)
        server = self._start(name, command, listen, fake, partial(Client, retries=0))
        draw = partial(server.client.generate, "a red circle", steps=1, seed=1, miss_policy="wait")
        server.draw = draw
        return server

    def precompile(self, cache, *flags, **compiler):
        """Its exit status, its report and its log. Each run has an empty data directory."""
        command = "precompile", f"--cache={cache}", *EXACT, *flags
        name = f"gate{next(self._numbers)}"
        fake = partial(_use_fake_compiler, self.site.home, "gate", compiler)
        process, log = self._fork(name, command, fake, report := self.site.home / f"{name}.json")
        process.join()
        return process.exitcode, json.loads(report.read_text()), log.read_text()

    def run(self, name, *command, prepare=None):
        """To its end. Gives the process and its log."""
        process, log = self._fork(name, (*command, *EXACT), prepare)
        process.join()
        return process, log

    def builds(self):
        """Each as (replica, component)."""
        log = self.site.home / "builds"
        return (
            [tuple(line.split()) for line in log.read_text().splitlines()] if log.exists() else []
        )

    def hold(self, *replicas):
        """From now on, only the builds of these replicas do not finish."""
        (self.site.home / "holding").write_text(" ".join(replicas))
        (self.site.home / "holding").replace(self.site.home / "held")

    def _fork(self, name, command, prepare, output=None):
        log = self.site.home / f"{name}-{next(self._numbers)}.log"
        log.touch()
        command = *command, f"--data-dir={self.site.home / name}"
        given = command, output or log, log, dict(os.environ), prepare
        (process := self._context.Process(target=_run, args=given)).start()
        return process, log

    def _start(self, name, command, listen, prepare, connect):
        process, log = self._fork(name, (*command, f"--listen={listen}"), prepare)

        def address():
            assert process.is_alive(), log.read_text()
            return log.read_text().partition(" ready on ")[2].partition("\n")[0]

        self._started.append(Forked(process, connect(eventually(address)), log))
        return self._started[-1]


@dataclass
class Forked:
    process: multiprocessing.Process
    client: Client | CacheClient
    log: Path

    @property
    def address(self):
        return self.client.address

    def kill(self):
        self.process.kill()
        self.process.join()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def pause(self):
        self.signal(signal.SIGSTOP)

    def resume(self):
        self.signal(signal.SIGCONT)


def _run(command, output, log, environment, prepare):
    os.environ.update(environment)
    for path, stream in ((output, sys.stdout), (log, sys.stderr)):
        with path.open("ab") as file:
            os.dup2(file.fileno(), stream.fileno())
    if prepare:
        prepare(pytest.MonkeyPatch())
    sys.exit(cli.main(command))


def _use_fake_compiler(home, name, settings, patch):
    class Log:
        def append(self, component):
            with (home / "builds").open("a") as file:
                file.write(f"{name} {component}\n")

    class Gate:
        def is_set(self):
            return not (home / "held").exists() or name not in (home / "held").read_text().split()

    FakeCompiler(builds=Log(), may_finish=Gate(), **settings).install(patch)


def die_at_a_step(fuse, patch):
    """Once the file `fuse` holds N, the process is killed before the Nth step that writes."""
    steps, note, renewing = itertools.count(1), journal.Journal.note, threading.local()

    def uncounted_note(*arguments):
        """It renews a turn by the clock, which would give the steps other numbers in each run."""
        renewing.now = True
        try:
            note(*arguments)
        finally:
            renewing.now = False

    def counted(step):
        def run(*arguments, **keywords):
            counts = fuse.exists() and not getattr(renewing, "now", False)
            if counts and next(steps) == int(fuse.read_text()):
                os.kill(os.getpid(), signal.SIGKILL)
            return step(*arguments, **keywords)

        return run

    for owner, names in (
        (os, ["posix_fallocate", "fsync", "replace", "unlink"]),
        (files.StagedFile, ["write"]),
        (disk_table.DiskTable, ["set", "delete"]),
        (Bucket, ["write", "swap", "adopt", "delete"]),
    ):
        for name in names:
            patch.setattr(owner, name, counted(getattr(owner, name)))
    patch.setattr(journal.Journal, "note", uncounted_note)
    patch.setattr(journal, "TURN_SECONDS", 0.5)  # the next server waits for a dead one's turn
