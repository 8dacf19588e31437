"""A folder for one process's builds and plans. The next process clears up after a killed one."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

from warmkiln.errors import FailedPreconditionError
from warmkiln_hosting.files import FolderLock, claim_folder


class Scratch:
    def __init__(self, data_dir: Path) -> None:
        root = data_dir / "scratch"
        claim_folder(root, "warmkiln-scratch", 1)
        with closing(FolderLock(root)) as lock:
            lock.acquire(wait=True)
            for other in root.glob("process-*"):
                _remove_if_abandoned(other)
            self.folder = Path(tempfile.mkdtemp(prefix="process-", dir=root))
            self._lock = FolderLock(self.folder)
            self._lock.acquire()

    def check_can_load_plans(self) -> None:
        """Or else each would fail to load, and be discarded from the fleet's cache as damaged."""
        if os.statvfs(self.folder).f_flag & getattr(os, "ST_NOEXEC", 0):
            raise FailedPreconditionError(
                f"{self.folder.parents[1]} is mounted noexec, so plans cannot be loaded from it: "
                "choose another --data-dir"
            )

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    @asynccontextmanager
    async def temporary_folder(self) -> AsyncIterator[Path]:
        folder = self.new_folder()
        try:
            yield folder
        finally:
            await asyncio.to_thread(remove, folder)

    def close(self) -> None:
        remove(self.folder)
        self._lock.close()


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # what stays is tried again at the next start


def _remove_if_abandoned(folder: Path) -> None:
    try:
        lock = FolderLock(folder)
    except FileNotFoundError:  # its owner has just removed it
        return
    with closing(lock):
        if lock.acquire():
            remove(folder)
