"""`warmkiln cache pin`, `unpin`, `remove` and `verify`"""

import argparse
import re
from collections.abc import Iterable, Sequence
from itertools import islice

from warmkiln import CacheClient
from warmkiln.cli import output
from warmkiln.errors import DataLossError, InvalidArgumentError, NotFoundError, quoted
from warmkiln.manifests import is_digest
from warmkiln.progress import progress_bar
from warmkiln_cache.commands.connection import connect, parser_for


def pin(argv: Sequence[str]) -> None:
    _set_pins("pin", "Keep entries from being evicted.", argv)


def unpin(argv: Sequence[str]) -> None:
    _set_pins("unpin", "Let entries be evicted again.", argv)


def remove(argv: Sequence[str]) -> None:
    given = _parse_keys("remove", "Remove entries, and forget failed builds of their keys.", argv)
    with connect(given) as cache:
        failed = [build.key_digest for build in cache.stats().builds if build.failure]
        for digest in _resolve(cache, given.keys, failed):
            done = cache.remove(digest)
            if not done.removed and not done.forgot_failure:
                raise _unknown(digest)
            print(f"{'removed' if done.removed else 'forgot the failed build of'} {digest[:12]}")


def verify(argv: Sequence[str]) -> None:
    parser = parser_for("cache verify", "Read every blob and manifest, and remove what is damaged.")
    parser.add_argument("--dry-run", action="store_true", help="remove nothing; fail on damage")
    parser.add_json()
    given = parser.parse_args(argv)
    damage = []
    total = 0
    with connect(given) as cache, progress_bar() as bar:
        task = bar.add_task("verifying", total=None)
        for event in cache.verify(dry_run=given.dry_run):
            total = event.total
            bar.update(task, completed=event.checked, total=total)
            if event.damaged:
                damage.append(event)
    if given.json:
        output.print_json(damage)
    else:
        for event in damage:
            print(f"{event.damaged}: {event.problem}")
        outcome = " and removed" if damage and not given.dry_run else ""
        print(f"{total} blobs and manifests checked, {len(damage)} damaged{outcome}")
    if damage and given.dry_run:
        raise DataLossError("the cache has damage: run this without --dry-run to remove it")


def _set_pins(command: str, description: str, argv: Sequence[str]) -> None:
    given = _parse_keys(command, description, argv)
    with connect(given, "the replica sets its pins") as cache:
        for digest in _resolve(cache, given.keys):
            cache.pin(digest, command == "pin")
            print(f"{command}ned {digest[:12]}")


def _parse_keys(command: str, description: str, argv: Sequence[str]) -> argparse.Namespace:
    parser = parser_for(f"cache {command}", description)
    meaning = "a key's digest, or its start, as `cache list` and `engines` show it"
    parser.add_argument("keys", nargs="+", type=_prefix, metavar="KEY", help=meaning)
    return parser.parse_args(argv)


def _prefix(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{4,64}", prefix := text.strip().lower()):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not 4 to 64 hex digits")
    return prefix


def _resolve(cache: CacheClient, prefixes: Iterable[str], others: Sequence[str] = ()) -> list[str]:
    """All before any is acted on, so that a typing mistake changes nothing."""
    digests = []
    for prefix in prefixes:
        matches = {entry.key_digest for entry in islice(cache.entries(prefix), 2)}
        matches.update(digest for digest in others if digest.startswith(prefix))
        if len(matches) > 1:
            raise InvalidArgumentError(f"several keys start with {prefix}: give more digits")
        if not matches and not is_digest(prefix):  # a pin can outlive its entry
            raise _unknown(prefix)
        digests.append(matches.pop() if matches else prefix)
    return list(dict.fromkeys(digests))


def _unknown(prefix: str) -> NotFoundError:
    return NotFoundError(f"no key starts with {prefix}: see `warmkiln cache list`")
