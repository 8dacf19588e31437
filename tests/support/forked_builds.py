"""Real builds that share their fixed costs, for suites that make dozens.

Each is forked from a process that has imported the compiler, and ccache, if it is installed,
compiles the same C++ only once. Other suites start builds as a server does.
"""

import asyncio
import os
import shutil
import sys
import tempfile

import torch

from tests.support.forks import fork_context
from warmkiln_service.engines.build import launcher, worker


def install(patch, home):
    environment = dict(os.environ)
    if ccache := shutil.which("ccache"):
        (home / "g++").unlink(missing_ok=True)
        (home / "g++").symlink_to(ccache)
        environment["PATH"] = f"{home}:{environment['PATH']}"
        environment |= {"CCACHE_DIR": str(home / "ccache"), "CCACHE_NOHASHDIR": "1"}

    async def run(self, folder, niceness, is_awaited):
        process = fork_context().Process(target=_build, args=(folder, environment))
        await asyncio.to_thread(process.start)
        try:
            while process.is_alive():
                await asyncio.sleep(0.05)
        finally:
            process.kill()
            process.join()
        if process.exitcode:
            return launcher._Failure(f"failed with exit status {process.exitcode}", False)
        return None

    patch.setattr(launcher.BuildLauncher, "_run", run)


def _build(folder, environment):
    # ccache makes paths under its base relative, so that a build's own folder is in no key.
    os.environ.update(environment, TMPDIR=str(folder), CCACHE_BASEDIR=str(folder))
    os.chdir(folder)
    tempfile.tempdir = str(folder)
    with (folder / "log").open("wb") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    torch.fx.config.do_not_emit_stack_traces = True  # they take a tenth of a tiny build
    worker.build(folder)
