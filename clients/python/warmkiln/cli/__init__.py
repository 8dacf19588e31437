"""The `warmkiln` command. A subcommand is imported only when it is called, so --help is instant."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import EntryPoint, entry_points, version

from warmkiln.cli.arguments import Parser
from warmkiln.errors import WarmkilnError, quoted, suggestion

_GROUP = "warmkiln.commands"
_CLIENT_COMMANDS = (
    EntryPoint("generate", "warmkiln.cli.generate:main", _GROUP),
    EntryPoint("upscale", "warmkiln.cli.upscale:main", _GROUP),
    EntryPoint("jobs", "warmkiln.cli.jobs:main", _GROUP),
    EntryPoint("compile", "warmkiln.cli.compile:main", _GROUP),
    EntryPoint("reload", "warmkiln.cli.reload:main", _GROUP),
    EntryPoint("models", "warmkiln.cli.listings:models", _GROUP),
    EntryPoint("loras", "warmkiln.cli.listings:loras", _GROUP),
    EntryPoint("engines", "warmkiln.cli.listings:engines", _GROUP),
    EntryPoint("info", "warmkiln.cli.listings:info", _GROUP),
)
_SERVICE_PACKAGES = (
    *("accelerate", "cachetools", "diffusers", "huggingface_hub", "numpy"),
    *("psutil", "safetensors", "torch", "transformers", "yaml"),
)
_OVERVIEW = """commands:
  demo        show the whole product on the bundled model
  serve       run the inference service
  fetch       download models ahead of time
  plan        show where models would be placed in memory
  precompile  build a deployment's engines into the cache, with no server
  cache       run or inspect the cache service
  shapes      list the kinds of request that a fleet gets most
  prune       remove copies of weights that no server uses
  generate    make images or videos on a running server
  upscale     enlarge a picture on a running server
  jobs        submit, follow and cancel requests that outlive their caller
  compile     get engines ready on a running server
  reload      roll new and changed models out on a running server
  models      list a server's models
  loras       list a server's LoRAs
  engines     list a server's engines
  info        describe a server
  doctor      say what this machine can build and run
  bench       compare warmkiln's speed with diffusers'

Run `warmkiln COMMAND --help` for its flags."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        "warmkiln", "Diffusion models on compiled engines, built once for a whole fleet.", _OVERVIEW
    )
    parser.add_argument("--version", action="version", version=f"warmkiln {version('warmkiln')}")
    parser.add_argument("command", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    given = parser.parse_args(argv)
    if given.command is None:
        parser.print_help()
        return 0
    commands = {entry.name: entry for entry in (*entry_points(group=_GROUP), *_CLIENT_COMMANDS)}
    if given.command not in commands:
        parser.error(
            f"unknown command {quoted(given.command)}; {suggestion(given.command, commands)}"
        )
    try:
        commands[given.command].load()(given.arguments)
        sys.stdout.flush()
    except ModuleNotFoundError as error:
        if error.name not in _SERVICE_PACKAGES:
            raise
        return _fail(
            f"`{given.command}` needs {error.name}, from the `service` extra: "
            "pip install 'warmkiln[service]'"
        )
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (WarmkilnError, OSError) as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 130
    return 0


def _fail(message: str) -> int:
    print(f"warmkiln: {message}", file=sys.stderr)
    return 1
