"""`warmkiln cache list` and `warmkiln cache stats`"""

import sys
import time
from collections.abc import Mapping, Sequence

from warmkiln.cli import output
from warmkiln.signatures import fingerprint
from warmkiln.v1.cache_pb2 import GetStatsResponse
from warmkiln_cache.commands.connection import connect, parser_for

_RICH_TABLE_ROWS = 1000  # past this, laying a table out takes minutes


def list_entries(argv: Sequence[str]) -> None:
    parser = parser_for("cache list", "List a cache's entries. --json has their whole keys.")
    parser.add_argument("--pinned", action="store_true", help="only the pinned ones")
    parser.add_json()
    given = parser.parse_args(argv)
    with connect(given) as cache:
        entries = list(cache.entries(pinned_only=given.pinned))
    if given.json:
        output.print_json(entries)
        return
    entries.sort(key=lambda entry: -entry.used_unix_seconds)
    keys = [dict(entry.manifest.key.fields) for entry in entries]
    names = sorted({name for key in keys for name in key})
    telling = [name for name in names if len({key.get(name) for key in keys}) > 1]
    rows = [
        (
            entry.key_digest[:12],
            output.megabytes(sum(blob.size for blob in entry.manifest.blobs)),
            f"{_duration(time.time() - entry.used_unix_seconds)} ago",
            "yes" if entry.pinned else "",
            ",".join(map(fingerprint, entry.signers)),
            *(_plain(key.get(name, "")[:16]) for name in telling),
        )
        for entry, key in zip(entries, keys, strict=True)
    ]
    headings = "key", "size", "used", "pinned", "signers", *telling
    if len(rows) <= _RICH_TABLE_ROWS:
        output.print_table(headings, rows)
    else:
        print("\n".join(map("\t".join, [headings, *rows])))


def stats(argv: Sequence[str]) -> None:
    parser = parser_for(
        "cache stats", "Say how much a cache holds, how it is used, and what is built."
    )
    parser.add_json()
    given = parser.parse_args(argv)
    with connect(given) as cache:
        figures = cache.stats()
    if given.json:
        output.print_json(figures)
    else:
        print("\n".join(_describe(figures)))


def _describe(figures: GetStatsResponse) -> list[str]:
    size = output.megabytes
    limit = "" if figures.max_bytes == sys.maxsize else f" of {size(figures.max_bytes)}"
    lines = [
        f"{figures.entries} entries, {figures.blobs} blobs, {size(figures.stored_bytes)}{limit}",
        f"{figures.pinned_entries} pinned, {figures.evictions} evicted",
        f"{figures.hits} hits, which saved {_duration(figures.compile_seconds_saved)} of compiling",
        f"{sum(figures.misses.values())} misses{_counts(figures.misses)}",
    ]
    if figures.mismatches:
        lines.append(f"fields that differed{_counts(figures.mismatches)}")
    lines.append(f"{size(figures.bytes_read)} read, {size(figures.bytes_written)} written")
    for build in figures.builds:
        who = _plain(build.holder)
        since = _duration(time.time() - build.started_unix_seconds)
        state = f"{who} has been building it for {since}"
        if build.failure:
            reason = build.failure.partition("\n")[0]
            left = _duration(build.remaining_seconds)
            state = f"failed on {who}, and is held back for {left}: {_plain(reason)}"
        lines.append(f"{build.key_digest[:12]}: {state}")
    return lines


def _counts(counts: Mapping[str, int]) -> str:
    ordered = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return ": " + ", ".join(f"{name} {count}" for name, count in ordered) if counts else ""


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _plain(text: str) -> str:
    """With no control characters for the terminal to obey."""
    return repr(text)[1:-1]
