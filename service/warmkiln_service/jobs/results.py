"""Jobs' files, in a folder or a bucket. Each is at ID/NAME, and appears whole or not at all."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

from warmkiln.errors import FailedPreconditionError, UnavailableError
from warmkiln_hosting.error_text import headline
from warmkiln_hosting.files import sync_folder, write_atomically
from warmkiln_service.config.jobs import FILE, S3

log = logging.getLogger(__name__)

T = TypeVar("T")
_THREADS = 8


class _Place(Protocol):
    """Its methods block, and raise OSError."""

    def write(self, job_id: str, name: str, data: bytes) -> None: ...

    def read(self, job_id: str, name: str) -> bytes | None: ...

    def names(self, job_id: str) -> list[str]: ...

    def delete(self, job_id: str, name: str) -> None: ...


class _ResultsFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, job_id: str, name: str, data: bytes) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # In the job's own folder, so that what a crash leaves goes with the job.
        (home := self._folder / job_id).mkdir(exist_ok=True)
        write_atomically(home / name, data, home)
        sync_folder(self._folder)

    def read(self, job_id: str, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self._folder / job_id / name).read_bytes()
        return None

    def names(self, job_id: str) -> list[str]:
        with suppress(FileNotFoundError):
            return [each.name for each in (self._folder / job_id).iterdir()]
        return []

    def delete(self, job_id: str, name: str) -> None:
        (self._folder / job_id / name).unlink(missing_ok=True)
        with suppress(OSError):  # it has more
            (self._folder / job_id).rmdir()


class _ResultsBucket:
    def __init__(self, url: str) -> None:
        try:
            from warmkiln_cache.storage.s3 import open_s3, s3_errors
        except ImportError:
            raise FailedPreconditionError(
                "--results-store needs obstore for S3: pip install 'warmkiln[s3]'"
            ) from None
        self._store = open_s3(url)
        self._errors = s3_errors

    def write(self, job_id: str, name: str, data: bytes) -> None:
        with self._errors():
            self._store.put(f"{job_id}/{name}", data)

    def read(self, job_id: str, name: str) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError):
            return bytes(self._store.get(f"{job_id}/{name}").bytes())
        return None

    def names(self, job_id: str) -> list[str]:
        with self._errors():
            return [e["path"].rpartition("/")[2] for page in self._store.list(job_id) for e in page]

    def delete(self, job_id: str, name: str) -> None:
        with self._errors(), suppress(FileNotFoundError):
            self._store.delete(f"{job_id}/{name}")


class Results:
    def __init__(self, url: str) -> None:
        self.is_up = True  # at the last call
        is_s3 = url.startswith(S3)
        self._place: _Place = (
            _ResultsBucket(url) if is_s3 else _ResultsFolder(Path(url.removeprefix(FILE)))
        )
        self._threads = ThreadPoolExecutor(_THREADS, "results")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def require(self) -> None:
        if not self.is_up:
            raise UnavailableError(
                "the store of jobs' results is away: try again, or see the server's log",
                retry_after=1,
            )

    async def write(self, job_id: str, name: str, data: bytes) -> None:
        await self._run(lambda: self._place.write(job_id, name, data))

    async def read(self, job_id: str, name: str) -> bytes | None:
        return await self._run(lambda: self._place.read(job_id, name))

    async def names(self, job_id: str) -> list[str]:
        return await self._run(lambda: self._place.names(job_id))

    async def delete(self, job_id: str, name: str) -> None:
        await self._run(lambda: self._place.delete(job_id, name))

    async def clear(self, job_id: str, but: str = "") -> None:
        for name in await self.names(job_id):
            if name != but:
                await self.delete(job_id, name)

    async def probe(self) -> None:
        await self.names("probe")

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            result = await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except OSError as error:
            if self.is_up:
                log.error("the store of jobs' results is away: %s", headline(error))
            self.is_up = False
            self.require()
        if not self.is_up:
            log.info("the store of jobs' results is back")
        self.is_up = True
        return result
