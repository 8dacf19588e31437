"""The connection to the jobs' database. While that is away, a call soon says so."""

import asyncio
import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy
from sqlalchemy import Connection, Double, Engine, event, exc, literal_column
from sqlalchemy.sql import ColumnElement

from warmkiln.errors import FailedPreconditionError, UnavailableError
from warmkiln_hosting.error_text import headline
from warmkiln_service.config.jobs import POSTGRESQL, SQLITE
from warmkiln_service.jobs.schema import create_or_check

log = logging.getLogger(__name__)

T = TypeVar("T")
CHANNEL = "warmkiln_jobs"
_CONNECTIONS = 4
_CALL_SECONDS, _CONNECT_SECONDS = 20, 5
_OUTAGES = exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError, OSError


class Database:
    def __init__(self, url: str, results_store: str) -> None:
        self.is_postgresql = url.startswith(POSTGRESQL)
        self.up_since: float | None = None  # by the monotonic clock
        self._url = url
        self._file = None if self.is_postgresql else Path(url.removeprefix(SQLITE))
        self._engine = _sqlite(self._file) if self._file else _postgresql(url)
        # A read is one statement, so it needs no round trips for a transaction.
        self._readers = self._engine
        if self.is_postgresql:
            self._readers = self._engine.execution_options(isolation_level="AUTOCOMMIT")
        self._results_store = results_store
        self._is_checked = False
        self._is_down = False
        self._checking = threading.Lock()
        self._writing = threading.Lock()
        # Its own, so that a database that hangs holds up nothing else.
        self._threads = ThreadPoolExecutor(_CONNECTIONS, "jobs")

    @property
    def exists(self) -> bool:
        """A SQLite file is made by the first job, so a server with none pays nothing."""
        return not self._file or self._file.exists()

    @property
    def is_up(self) -> bool:
        return not self._is_down

    @property
    def now(self) -> ColumnElement[float]:
        postgresql = "cast(extract(epoch from now()) as double precision)"
        sqlite = "((julianday('now') - 2440587.5) * 86400)"
        return literal_column(postgresql if self.is_postgresql else sqlite, Double)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._engine.dispose()

    async def read(self, work: Callable[[Connection], T]) -> T:
        return await self._run(lambda: self._reading(work))

    async def write(self, work: Callable[[Connection], T]) -> T:
        """In one transaction. If this raises UnavailableError, it may have been committed."""
        return await self._run(lambda: self._committed(work))

    async def erase_deleted(self) -> None:
        """SQLite's log keeps what has been deleted, until it is emptied."""

        def empty_the_log(connection: Connection) -> None:
            with self._writing:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()

        if self._file:
            await self.read(empty_the_log)

    async def listen(self, on_notice: Callable[[str], None]) -> None:
        """Without end, for PostgreSQL. Polling finds what is missed."""
        if not self.is_postgresql:
            return
        import psycopg

        while True:
            try:
                connecting = psycopg.AsyncConnection.connect(
                    self._url, autocommit=True, connect_timeout=_CONNECT_SECONDS
                )
                async with await connecting as connection:
                    await connection.execute(f"LISTEN {CHANNEL}")
                    async for notice in connection.notifies():
                        on_notice(notice.payload)
            except psycopg.Error:
                await asyncio.sleep(1)

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                result = await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except _OUTAGES as error:
            if not self._is_down:
                cause = headline(getattr(error, "orig", None) or error) or "it does not answer"
                log.error("the jobs' database is away: %s", cause)
            self._is_down, self.up_since = True, None
            raise UnavailableError(
                "the jobs' database is away: try again, or see the server's log", retry_after=1
            ) from None
        if self._is_down:
            log.info("the jobs' database is back")
        self._is_down, self.up_since = False, self.up_since or time.monotonic()
        return result

    def _reading(self, work: Callable[[Connection], T]) -> T:
        self._check()
        with self._readers.connect() as connection:
            return work(connection)

    def _committed(self, work: Callable[[Connection], T]) -> T:
        self._check()
        return self._transaction(work)

    def _check(self) -> None:
        if not self._is_checked:
            if self._file:
                with self._checking:
                    _create(self._file)
            self._transaction(lambda db: create_or_check(db, self._results_store))
            self._is_checked = True

    def _transaction(self, work: Callable[[Connection], T]) -> T:
        if not self._file:
            with self._engine.begin() as connection:
                return work(connection)
        # SQLite has one writer, and would have the others poll.
        with self._writing, self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            return work(connection)


def _create(file: Path) -> None:
    """Prompts are in it, so it is private."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not file.exists():
        file.touch(mode=0o600)
    try:
        with closing(sqlite3.connect(file, timeout=_CALL_SECONDS / 2)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
    except sqlite3.OperationalError as error:
        raise OSError(str(error)) from error
    except sqlite3.DatabaseError as error:
        raise FailedPreconditionError(
            f"the jobs' database {file.name} cannot be read ({error}): "
            "move it away, or choose another --jobs-database"
        ) from None


def _sqlite(file: Path) -> Engine:
    engine = sqlalchemy.create_engine(
        sqlalchemy.URL.create("sqlite", database=str(file)),
        connect_args={"timeout": _CALL_SECONDS / 2, "isolation_level": None},
        hide_parameters=True,
    )
    _on_connect(engine, "PRAGMA synchronous = FULL", "PRAGMA secure_delete = ON")
    return engine


def _postgresql(url: str) -> Engine:
    try:
        import psycopg
    except ImportError:
        raise FailedPreconditionError(
            "PostgreSQL needs psycopg: pip install 'warmkiln[postgres]'"
        ) from None
    try:
        psycopg.conninfo.conninfo_to_dict(url)
    except psycopg.ProgrammingError:  # its text may quote the password
        raise FailedPreconditionError(
            "--jobs-database is not a URL that PostgreSQL takes: percent-encode its password"
        ) from None
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://",
        creator=lambda: psycopg.connect(
            url, connect_timeout=_CONNECT_SECONDS, tcp_user_timeout=1000 * _CALL_SECONDS
        ),
        pool_size=_CONNECTIONS,
        pool_pre_ping=True,
        hide_parameters=True,
    )
    # A replica that freezes must not keep its locks.
    limits = "statement_timeout", "idle_in_transaction_session_timeout"
    _on_connect(engine, *(f"SET {each} = '{_CALL_SECONDS // 2}s'" for each in limits))
    return engine


def _on_connect(engine: Engine, *statements: str) -> None:
    def prepare(connection: Any, record: object) -> None:
        for each in statements:
            connection.execute(each)
        connection.commit()

    event.listen(engine, "connect", prepare)
