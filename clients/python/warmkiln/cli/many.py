"""`warmkiln generate --from`: many requests, a few at a time, into a folder.

A file's name has a digest of its request. So a second run skips what is there, however the lines
have moved, and needs no record of its own.
"""

import hashlib
import re
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from warmkiln.calls import GenerateOptions, Generation
from warmkiln.cli import formats, output
from warmkiln.cli.request_files import Entry
from warmkiln.client import Client
from warmkiln.errors import (
    InvalidArgumentError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
    WarmkilnError,
)
from warmkiln.messages import message
from warmkiln.progress import progress_bar
from warmkiln.v1 import inference_pb2 as pb

MAX_CONCURRENCY = 1024
_SPARE = 2  # calls that wait on the server, so that it never waits for the next
_NAME_LENGTH, _DIGITS = 48, 12
OF_EVERY_LINE = UnavailableError, UnauthenticatedError, PermissionDeniedError

# The files that a request lacks, by their places in its batch. Its result gives their ending.
Missing = dict[int, Path]


def request_of(entry: Entry, common: GenerateOptions) -> tuple[dict[str, Any], pb.GenerateRequest]:
    """As fields and as a message. The entry's own fields win."""
    fields = {**common, **entry.fields()}
    request = message(pb.GenerateRequest, fields)
    if fields.get("prompt") is None:
        raise InvalidArgumentError('it has no "prompt"')
    return fields, request


def _files(missing: Missing, result: Generation) -> dict[int, Path]:
    return {at: stem.with_suffix(f".{formats.ending_of(result)}") for at, stem in missing.items()}


@dataclass
class Batch:
    kiln: Client
    folder: Path
    common: GenerateOptions  # a line's own fields win
    timeout: float | None
    _repeats: Counter[bytes] = field(default_factory=Counter)
    _counts: Counter[str] = field(default_factory=Counter)

    def run(self, entries: Sequence[Entry], concurrency: int | None) -> None:
        most = min(concurrency or self._room(), MAX_CONCURRENCY)
        self.folder.mkdir(parents=True, exist_ok=True)
        running: dict[Future[Generation], tuple[Entry, Missing]] = {}
        with progress_bar() as bar, ThreadPoolExecutor(most) as threads:
            task = bar.add_task("", total=len(entries))

            def until_only(left: int) -> None:
                while len(running) > left:
                    for call in wait(running, return_when=FIRST_COMPLETED).done:
                        self._finish(call, *running.pop(call))
                    done = self._counts.total()
                    bar.update(task, completed=done, description=f"{done} of {len(entries)}")

            try:
                for entry in entries:
                    if pending := self._pending(entry):
                        running[threads.submit(self._draw, *pending)] = entry, pending[1]
                    until_only(most - 1)
                until_only(0)
            finally:
                self.kiln.close()  # or else Ctrl-C would wait for the calls under way
        counts = self._counts
        summary = f"{counts['drawn']} drawn, {counts['there']} already there"
        if counts["failed"]:
            raise InvalidArgumentError(f"{summary}, {counts['failed']} failed")
        print(summary, file=sys.stderr)

    def _room(self) -> int:
        limits = self.kiln.server_info(self.timeout).limits
        return limits["max_running_requests"] + min(_SPARE, limits["max_queued_requests"])

    def _pending(self, entry: Entry) -> tuple[dict[str, Any], Missing] | None:
        """Its fields and its missing files, unless it is done or cannot be read."""
        try:
            fields, request = request_of(entry, self.common)
        except WarmkilnError as error:
            self._fail(entry, error)
            return None
        endings = formats.possible_endings(request)
        missing = {
            at: stem
            for at, stem in enumerate(self._stems(request))
            if not any(stem.with_suffix(f".{each}").exists() for each in endings)
        }
        if not missing:
            self._counts["there"] += 1
            return None
        return fields, missing

    def _stems(self, request: pb.GenerateRequest) -> list[Path]:
        request.ClearField("miss_policy")  # it does not change what is drawn
        digest = hashlib.sha256(request.SerializeToString(deterministic=True)).digest()
        self._repeats[digest] += 1
        own = hashlib.sha256(digest + str(self._repeats[digest]).encode()).hexdigest()[:_DIGITS]
        words = "-".join(re.findall(r"\w+", request.prompt.lower()))[:_NAME_LENGTH]
        words = output.encodable(words, sys.getfilesystemencoding(), "ignore")
        stem = f"{words or 'image'}-{own}"
        places = [f"-{at}" for at in range(min(request.batch_size, MAX_CONCURRENCY))]
        return [self.folder / f"{stem}{each}" for each in (places if places[1:] else [""])]

    def _draw(self, fields: dict[str, Any], missing: Missing) -> Generation:
        while True:
            try:
                result = self.kiln.generate(**fields, timeout=self.timeout)
                break
            except ResourceExhaustedError as error:
                if error.retry_after is None or self.timeout is not None:
                    raise
                time.sleep(error.retry_after)  # others have filled the queue
        # Those that are there stay: with no seed, they would come out as other pictures.
        for at, path in _files(missing, result).items():
            (staged := path.with_name(f".{path.name}")).write_bytes(result.files[at])
            staged.replace(path)  # it appears whole, because that says that it is done
        return result

    def _finish(self, call: Future[Generation], entry: Entry, missing: Missing) -> None:
        try:
            result = call.result()
        except OF_EVERY_LINE:
            raise
        except WarmkilnError as error:
            self._fail(entry, error)
            return
        self._counts["drawn"] += 1
        for at, path in _files(missing, result).items():
            line = f"{entry.place}: {path} (seed {result.seeds[at]})"
            print(output.encodable(line, sys.stdout.encoding or "utf-8", "replace"), flush=True)
        for warning in result.warnings:
            output.warn(f"{entry.place}: {warning}")

    def _fail(self, entry: Entry, error: WarmkilnError) -> None:
        self._counts["failed"] += 1
        print(f"error: {entry.place}: {error}", file=sys.stderr)
