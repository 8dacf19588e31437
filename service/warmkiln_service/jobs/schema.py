"""The tables of jobs. A change needs a new VERSION, and a migration from each earlier one.

Times are Unix seconds by the database's clock, so that replicas' clocks need not agree.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    func,
    insert,
    inspect,
    select,
)

from warmkiln.errors import FailedPreconditionError

VERSION = 1
_CREATION_LOCK = 0x7761726D6B696C6E  # "warmkiln"


def _zero(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False, server_default="0")


def _text(name: str) -> Column[str]:
    return Column(name, Text, nullable=False, server_default="")


METADATA = MetaData()
FORMAT = Table(
    "warmkiln_format",
    METADATA,
    Column("version", Integer, nullable=False),
    _text("results_store"),
)
JOBS = Table(
    "warmkiln_jobs",
    METADATA,
    Column("id", Text, primary_key=True),  # it sorts by the time of submission
    _text("caller"),
    _text("model"),
    Column("state", Integer, nullable=False),  # a JobState
    Column("idempotency_key", Text),
    _text("request_digest"),
    _zero("attempts", Integer),
    _zero("created_at", Double),
    Column("ready_at", Double),  # only while it is queued
    Column("leased_until", Double),  # only while it runs
    Column("ended_at", Double),
    Column("expires_at", Double),
    Column("unrunnable_since", Double),
    _text("lease"),  # the latest start's own name, which its result has too
    _text("replica"),
    Column("progress", LargeBinary),  # a Step
    Column("checkpoint", Text),  # a Checkpoint, as JSON
    _zero("saved_steps", Integer),
    _zero("saved_bytes", BigInteger),  # its caller's request_bytes has them too
    Column("untidy_since", Double),  # it has ended, and its earlier starts may have left files
    Column("outcome", LargeBinary),  # a GenerateResponse without its files, or a JobError
    _zero("request_bytes", BigInteger),
    _zero("result_bytes", BigInteger),
    _zero("device_seconds", Double),
    _zero("output_pixels", BigInteger),
    Index("warmkiln_jobs_by_key", "caller", "idempotency_key", unique=True),
    Index("warmkiln_jobs_by_caller", "caller", "id"),
    Index("warmkiln_jobs_by_state", "caller", "state", "id"),
    Index("warmkiln_jobs_by_turn", "caller", "model", "ready_at", "id"),
    Index("warmkiln_jobs_by_lease", "leased_until"),
    Index("warmkiln_jobs_by_expiry", "expires_at"),
    Index("warmkiln_jobs_by_tidiness", "untidy_since"),
)
# Apart, because a row goes when its job ends, and is large.
REQUESTS = Table(
    "warmkiln_job_requests",
    METADATA,
    Column("id", Text, primary_key=True),
    Column("request", LargeBinary, nullable=False),  # a GenerateRequest, with its seed
    _text("weights"),  # a digest of all that it runs on
    _text("request_id"),
)
# These two hold sums, so that no call has to count jobs. A job's row is locked before them.
CALLERS = Table(
    "warmkiln_job_callers",
    METADATA,
    Column("caller", Text, primary_key=True),
    _zero("waiting", BigInteger),
    _zero("request_bytes", BigInteger),
    _zero("result_bytes", BigInteger),
)
QUEUES = Table(
    "warmkiln_job_queues",
    METADATA,
    Column("caller", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    _zero("waiting", BigInteger),
    _zero("offered_at", Double),  # when a replica last said that it has the model for the caller
    _zero("deaths", Integer),  # of replicas that ran its jobs, since one of them succeeded
    _zero("paused_until", Double),
)


def create_or_check(connection: Connection, results_store: str) -> None:
    if connection.dialect.name == "postgresql":  # replicas start together
        connection.execute(select(func.pg_advisory_xact_lock(_CREATION_LOCK)))
    if not inspect(connection).has_table(FORMAT.name):
        METADATA.create_all(connection)
        connection.execute(insert(FORMAT).values(version=VERSION, results_store=results_store))
    if (version := connection.scalar(select(FORMAT.c.version))) != VERSION:
        raise FailedPreconditionError(
            f"the jobs' database has format version {version}, and this warmkiln reads {VERSION}: "
            "upgrade warmkiln, or choose another --jobs-database"
        )
    if (known := connection.scalar(select(FORMAT.c.results_store))) != results_store:
        raise FailedPreconditionError(
            f"the results of this database's jobs are in {known or 'the data directory'}: give "
            "that as --results-store, or move them and set results_store in the table "
            f"{FORMAT.name}"
        )
