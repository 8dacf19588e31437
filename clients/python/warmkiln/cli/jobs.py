"""`warmkiln jobs`"""

import argparse
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from warmkiln.calls import Generation
from warmkiln.cli import (
    arguments,
    connection,
    drawing,
    formats,
    job_output,
    many,
    output,
    request_files,
    request_flags,
)
from warmkiln.cli.model_names import open_model
from warmkiln.client import Client
from warmkiln.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    WarmkilnError,
    quoted,
    suggestion,
)
from warmkiln.jobs import StateName, job_error
from warmkiln.v1.inference_pb2 import JOB_STATE_CANCELLED, Job

_LARGEST_PAGE = 1000
_OVERVIEW = """commands:
  submit  store a request as a job, and print its id
  get     say where a job stands, or save its result
  watch   follow a job until it ends
  cancel  cancel a job
  list    list your jobs, the newest first

Run `warmkiln jobs COMMAND --help` for its flags."""


def main(argv: Sequence[str]) -> None:
    commands = {"submit": _submit, "get": _get, "watch": _watch, "cancel": _cancel, "list": _list}
    parser = arguments.Parser("warmkiln jobs", "Requests that outlive their caller.", _OVERVIEW)
    parser.add_argument("command", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    given = parser.parse_args(argv)
    if given.command is None:
        parser.print_help()
    elif given.command in commands:
        commands[given.command](given.arguments)
    else:
        hint = suggestion(given.command, commands)
        parser.error(f"unknown command {quoted(given.command)}; {hint}")


def _submit(argv: Sequence[str]) -> None:
    parser = arguments.Parser(
        "warmkiln jobs submit", "Store a request as a job. With --save or --out, wait for it too."
    )
    request_flags.add_flags(parser)
    add = parser.add_argument
    add("--idempotency-key", metavar="KEY", help="the same key gives the same job again")
    add(
        "--format",
        choices=("png", "jpeg", "webp"),
        help="of images (default: that of --out, or png)",
    )
    given = _parse(parser, argv, can_save=True)
    request_flags.check(parser, given)
    if given.out and given.format not in (None, formats.asked_by(given.out).get("image_format")):
        parser.error("--format and the ending of --out differ: leave --format out")
    if given.source is not None:
        if given.save or given.json:
            parser.error("--from only prints each job's id: leave out --save, --out and --json")
        _submit_many(given)
        return
    with connection.connect(given) as kiln:
        prompt, options = request_flags.one_request(given, kiln, for_a_job=True)
        if not given.out:
            options["image_format"] = given.format
        key = given.idempotency_key
        job = kiln.submit_job(prompt, idempotency_key=key, timeout=given.timeout, **options)
        if given.json:
            output.print_json(job)
        else:
            print(job.id, flush=True)
        if given.save:
            _wait_and_save(kiln, job.id, given)


def _submit_many(given: argparse.Namespace) -> None:
    entries = request_files.read_entries(given.source)
    failed = 0
    with connection.connect(given) as kiln:
        _, common = request_flags.request(given, kiln, for_a_job=True)
        common["image_format"] = given.format
        for number, entry in enumerate(entries, 1):
            key = given.idempotency_key and f"{given.idempotency_key}-{number}"
            try:
                fields, _ = many.request_of(entry, common)
                job = kiln.submit_job(**fields, idempotency_key=key, timeout=given.timeout)
                print(f"{entry.place}: {job.id}", flush=True)
            except (*many.OF_EVERY_LINE, ResourceExhaustedError):
                raise
            except WarmkilnError as error:
                failed += 1
                print(f"error: {entry.place}: {error}", file=sys.stderr)
    if failed:
        raise InvalidArgumentError(f"{len(entries) - failed} submitted, {failed} refused")


def _get(argv: Sequence[str]) -> None:
    meaning = "Say where a job stands, or save its result."
    given = _parse(_about_one("get", meaning), argv, can_save=True)
    with connection.connect(given) as kiln:
        if given.save:
            _save(kiln.download_job(given.id, timeout=given.timeout), given.out)
        else:
            _show(kiln.get_job(given.id, timeout=given.timeout), given.json)


def _watch(argv: Sequence[str]) -> None:
    meaning = "Follow a job until it ends. The exit status is 1 unless it succeeds."
    given = _parse(_about_one("watch", meaning), argv, can_save=True)
    with connection.connect(given) as kiln:
        if given.out:  # and not after the wait
            name = kiln.get_job(given.id, timeout=given.timeout).model
            formats.check_medium(given.out, open_model(kiln.catalogue(given.timeout), name))
        if given.save:
            _wait_and_save(kiln, given.id, given)
            return
        with job_output.progress() as show:
            job = kiln.watch_job(given.id, on_event=show, timeout=given.timeout)
    _show(job, given.json)
    if error := job_error(job):
        raise error
    if job.state == JOB_STATE_CANCELLED:
        raise FailedPreconditionError("the job was cancelled")


def _cancel(argv: Sequence[str]) -> None:
    given = _parse(_about_one("cancel", "Cancel a job. One that has ended stays as it is."), argv)
    with connection.connect(given) as kiln:
        _show(kiln.cancel_job(given.id, timeout=given.timeout), given.json)


def _list(argv: Sequence[str]) -> None:
    parser = arguments.Parser("warmkiln jobs list", "List your jobs, the newest first.")
    add = parser.add_argument
    add("--state", choices=get_args(StateName), help="default: all")
    add("--limit", type=arguments.count, default=100, metavar="N", help="default: %(default)s")
    given = _parse(parser, argv)
    wanted = given.limit + 1  # to learn whether there are more
    with connection.connect(given) as kiln:
        page_size = min(wanted, _LARGEST_PAGE)
        every = kiln.list_jobs(given.state, page_size=page_size, timeout=given.timeout)
        jobs = list(itertools.islice(every, wanted))
    (output.print_json if given.json else job_output.print_jobs)(jobs[: given.limit])
    if jobs[given.limit :]:
        output.warn(f"there are more than {given.limit}: raise --limit")


def _about_one(command: str, description: str) -> arguments.Parser:
    parser = arguments.Parser(f"warmkiln jobs {command}", description)
    parser.add_argument("id", help="as `submit` printed it")
    return parser


def _parse(
    parser: arguments.Parser, argv: Sequence[str], can_save: bool = False
) -> argparse.Namespace:
    add = parser.add_argument
    if can_save:
        add("--save", action="store_true", help="save the result as warmkiln-SEED.png or .mp4")
        add("--out", type=Path, metavar="FILE", help="save it here; a batch adds -0, -1, ...")
    parser.add_json()
    add("--timeout", type=float, metavar="SECONDS", help="the job goes on after it (default: none)")
    connection.add_flags(parser)
    given = parser.parse_args(argv)
    if can_save and given.out:
        given.save = True
        arguments.check_writable("--out", given.out)
        formats.asked_by(given.out)
    elif can_save and given.save:
        arguments.check_writable("--save", Path("warmkiln.png"))
    if can_save and given.save and given.json:
        parser.error("--json does not go with --save or --out: leave one out")
    return given


def _show(job: Job, as_json: bool) -> None:
    (output.print_json if as_json else job_output.print_job)(job)


def _wait_and_save(kiln: Client, job_id: str, given: argparse.Namespace) -> None:
    with job_output.progress() as show:
        result = kiln.wait_for_job(job_id, on_event=show, timeout=given.timeout)
    _save(result, given.out)


def _save(result: Generation, out: Path | None) -> None:
    drawing.save(result, out)
    drawing.print_what_ran(result)
