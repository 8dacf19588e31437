"""`warmkiln cache`"""

import argparse
from collections.abc import Sequence

from warmkiln.cli.arguments import Parser
from warmkiln_cache.commands import entries, keys, reports, serve

_OVERVIEW = """commands:
  serve   run the cache service
  list    list the entries
  stats   say how much the cache holds, how it is used, and what is being built
  pin     keep entries from being evicted
  unpin   let them be evicted again
  remove  remove entries, and forget failed builds
  verify  find and remove damage
  keygen  make a key for signing entries
  sign    sign the entries with another key"""


def main(argv: Sequence[str]) -> None:
    commands = {
        "serve": serve.serve,
        "list": reports.list_entries,
        "stats": reports.stats,
        "pin": entries.pin,
        "unpin": entries.unpin,
        "remove": entries.remove,
        "verify": entries.verify,
        "keygen": keys.keygen,
        "sign": keys.sign,
    }
    parser = Parser("warmkiln cache", "The service that holds engines for a fleet.", _OVERVIEW)
    parser.add_argument("command", choices=commands, help=argparse.SUPPRESS)
    commands[parser.parse_args(argv[:1]).command](argv[1:])
