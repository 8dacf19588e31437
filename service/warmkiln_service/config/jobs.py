"""The settings of jobs."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from warmkiln.errors import InvalidArgumentError
from warmkiln_hosting.settings import Count, Size

POSTGRESQL, SQLITE, S3, FILE = "postgresql://", "sqlite:///", "s3://", "file://"
NO_DATABASE = "none"
_MONTH = 31 * 86_400


def _database_url(url: str) -> str:
    """No error quotes it: it may hold a password."""
    url = url.strip()
    if url.startswith("postgres://"):
        url = POSTGRESQL + url.removeprefix("postgres://")
    if url != NO_DATABASE and not url.startswith((POSTGRESQL, SQLITE + "/")):
        raise ValueError(
            "write it as postgresql://USER@HOST/DATABASE, sqlite:////PATH/jobs.db or none"
        )
    return url


def _results_url(url: str) -> str:
    url = url.strip().rstrip("/")
    if not url.startswith((S3, FILE + "/")):
        raise ValueError("write it as s3://BUCKET/PREFIX or file:///PATH")
    return url


class JobSettings(BaseModel, frozen=True):
    jobs_database: Annotated[str, AfterValidator(_database_url)] | None = Field(
        default=None,
        repr=False,
        description="postgresql://USER@HOST/DATABASE, or none to refuse jobs "
        "(default: SQLite in the data directory)",
    )
    results_store: Annotated[str, AfterValidator(_results_url)] | None = Field(
        default=None,
        description="s3://BUCKET/PREFIX for jobs' results (default: the data directory)",
    )
    max_running_jobs: Annotated[int, Field(ge=0, le=1024)] = Field(
        default=2, description="jobs that this replica runs at once; 0 only answers for them"
    )
    max_waiting_jobs: Count = Field(default=100_000, description="one caller's, in the fleet")
    max_stored_size: Size = Field(
        default_factory=lambda: 100 << 30,
        description="one caller's jobs and their results (default: 100GiB)",
    )
    max_job_attempts: Annotated[Count, Field(le=10)] = Field(
        default=3, description="starts of a job whose replicas die"
    )
    job_lease_seconds: Annotated[Count, Field(le=3600)] = Field(
        default=30, description="how soon another takes over the job of a replica that dies"
    )
    job_save_seconds: Annotated[Count, Field(le=86_400)] = Field(
        default=60, description="how often a running job's progress is saved"
    )
    job_retention_seconds: Annotated[Count, Field(le=12 * _MONTH)] = Field(
        default=86_400, description="how long a job that has ended is kept, with its result"
    )
    unrunnable_job_seconds: Annotated[Count, Field(le=_MONTH)] = Field(
        default=3600, description="how long a job waits for a replica that has its weights"
    )

    @property
    def has_postgresql(self) -> bool:
        return (self.jobs_database or "").startswith(POSTGRESQL)

    def check_jobs(self) -> None:
        if self.has_postgresql and not (self.results_store or "").startswith(S3):
            raise InvalidArgumentError(
                "any replica answers for a job in PostgreSQL, and only this one could read its "
                "results: give --results-store s3://BUCKET/PREFIX",
                field="results_store",
            )
