"""Jobs as text: one in full, many as a table, and one as it changes."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from warmkiln.cli import drawing, output
from warmkiln.jobs import JobListener
from warmkiln.progress import progress_bar
from warmkiln.v1.inference_pb2 import Job, JobState


def state_name(job: Job) -> str:
    return JobState.Name(job.state).removeprefix("JOB_STATE_").lower()


def print_job(job: Job) -> None:
    step = job.progress
    facts = {
        "model": job.model,
        "idempotency key": job.idempotency_key,
        "submitted": _time(job, "create_time"),
        "ended": _time(job, "end_time"),
        "kept until": _time(job, "expire_time"),
        "attempts": str(job.attempts),
        "replica": job.replica,
        "progress": f"{drawing.doing(step)}, {step.step} of {step.total}" if step.total else "",
        "usage": output.usage_text(job.usage) if job.usage.ByteSize() else "",
        "error": job.error.message,
    }
    print(f"{job.id}: {state_name(job)}")
    for name, value in facts.items():
        if value:
            print(f"  {name}: {output.printable(value)}")


def print_jobs(jobs: Iterable[Job]) -> None:
    output.print_table(
        ("id", "state", "model", "submitted", "attempts", "device seconds", "idempotency key"),
        (
            (
                job.id,
                state_name(job),
                output.printable(job.model),
                _time(job, "create_time"),
                job.attempts,
                f"{job.usage.device_seconds:.2f}",
                output.printable(job.idempotency_key),
            )
            for job in jobs
        ),
    )


@contextmanager
def progress() -> Iterator[JobListener]:
    lines = output.StateLines(sys.stderr)

    def show(job: Job) -> None:
        step = job.progress
        lines.show(job.id, state := state_name(job))
        doing = drawing.doing(step) if step.total else state
        bar.update(task, description=doing, completed=step.step, total=step.total or None)

    with progress_bar() as bar:
        task = bar.add_task("", total=None)
        yield show


def _time(job: Job, field: str) -> str:
    moment = getattr(job, field)
    return f"{moment.ToDatetime():%Y-%m-%dT%H:%M:%SZ}" if moment.seconds else ""
