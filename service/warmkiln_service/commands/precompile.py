"""`warmkiln precompile`"""

import argparse
import asyncio
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from warmkiln import CacheClient
from warmkiln.cli import arguments, output
from warmkiln.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    WarmkilnError,
)
from warmkiln.manifests import key_digest
from warmkiln.v1.cache_pb2 import Demand
from warmkiln_hosting.telemetry import Telemetry
from warmkiln_service.commands.serve import prepare_process
from warmkiln_service.config.access import AccessSettings
from warmkiln_service.config.settings import Settings, add_flags, read_settings
from warmkiln_service.config.warmup import Warmup
from warmkiln_service.pipeline.shape import Profile, Shape

if TYPE_CHECKING:
    from warmkiln_service.commands.precompile_gate import Finding

REPORT_VERSION = 1
_NAMED_IN_AN_ERROR = 8


def main(argv: Sequence[str]) -> None:
    given = _parser().parse_args(argv)
    report: dict[str, Any] = {"version": REPORT_VERSION, "ok": False, "engines": [], "warnings": []}
    try:
        settings = _read(given)
        prepare_process(settings)
        assert settings.cache
        with settings.connect(settings.cache, settings.cache_timeout_seconds) as cache:
            _try_the_cache(cache, writes=given.pin or given.unpin_old or not given.check)
            demand = cache.demand() if given.from_traffic else []
            findings = asyncio.run(_run(settings, given, cache, demand, report["warnings"]))
            report["engines"] = list(map(_described, findings))
            if lacking := [each for each in findings if not each.passes]:
                raise FailedPreconditionError(_complaint(lacking, given.check))
            if given.unpin_old:
                from warmkiln_service.commands.precompile_pins import unpin_old

                report["unpinned"] = unpin_old(cache, [each.spec.key for each in findings])
        report["ok"] = True
    except (WarmkilnError, OSError) as error:
        report["error"] = str(error)
        raise
    except asyncio.CancelledError:
        report["error"] = "it was stopped by SIGTERM"
        sys.exit(128 + signal.SIGTERM)
    finally:
        print(json.dumps(report, indent=2))


def _read(given: argparse.Namespace) -> Settings:
    """The replicas' own config serves. A job need not have their certificates and tokens."""
    fixed = dict(AccessSettings()) | {"local_copy": False}
    fixed["build"] = "never" if given.check else "auto"
    settings = read_settings(given, os.environ, fixed)
    if not settings.cache:
        raise InvalidArgumentError("give the fleet's cache, as --cache HOST:PORT", field="cache")
    return settings


def _try_the_cache(cache: CacheClient, writes: bool) -> None:
    """Before models load. No entry has this key, so nothing changes."""
    cache.lookup(nothing := {"probe": ""}, peek=True)
    if writes:
        with suppress(NotFoundError):
            cache.pin(key_digest(nothing), False)


def _entries(
    settings: Settings, given: argparse.Namespace, has_traffic: bool
) -> list[tuple[str, Warmup]]:
    entries = [(f"warmup[{index}]", entry) for index, entry in enumerate(settings.warmup)]
    if given.size or given.batch or not (entries or has_traffic):
        sizes = [f"{width}x{height}" for width, height in given.size]
        for model, size in ((m, s) for m in settings.models for s in sizes or [""]):
            fields = {"model": model, "sizes": size or [], "batch_sizes": given.batch}
            origin = f"--size {size} of {model}" if size else f"the usual size of {model}"
            entries.append((origin, Warmup.model_validate(fields)))
    return entries


async def _run(
    settings: Settings,
    given: argparse.Namespace,
    cache: CacheClient,
    demand: Sequence[Demand],
    warnings: list[str],
) -> list["Finding"]:
    from warmkiln_service.commands.precompile_gate import PrecompileGate, most_used, requirements_in
    from warmkiln_service.engines.entries import EngineEntry
    from warmkiln_service.serving.catalog.checkpoints import with_checkpoints
    from warmkiln_service.serving.replica import open_replica

    is_for_every_model = given.size or given.batch or not (settings.warmup or demand)
    if is_for_every_model:
        settings = with_checkpoints(settings, everything=True)
    else:  # no checkpoint may be closed before its engines are built
        most = settings.max_open_checkpoints + 2 * given.from_traffic
        settings = settings.model_copy(update={"max_open_checkpoints": most})
    if task := asyncio.current_task():  # so that its leases are given back
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with open_replica(settings, Telemetry()) as replica:
        snapshot = replica.snapshots.current
        used = await most_used(replica, demand, given.from_traffic, warnings)
        entries = _entries(settings, given, bool(used))
        requirements = await asyncio.to_thread(requirements_in, snapshot, entries, used)
        gate = PrecompileGate(replica.engines, settings, cache, given.pin, warnings)
        if not given.check:
            with output.engine_states(sys.stderr) as states:

                def show(event: object) -> None:
                    if isinstance(event, EngineEntry):
                        states(event.spec.digest, f"{event.spec}: {event.state.name.lower()}")

                await gate.build(requirements, show)
        return [await gate.find(each) for each in requirements]


def _described(finding: "Finding") -> dict[str, object]:
    spec = finding.spec
    return {
        "model": spec.model.name,
        "component": spec.call.component.name,
        "shape": _shape(spec.call.shape),
        "profile": _profile(spec.profile),
        "backend": spec.backend,
        "precision": spec.key["precision"],
        "key": spec.digest if spec.has_engine else None,
        "state": finding.state,
        "reason": finding.reason,
        "mismatch": list(finding.mismatch),
        "pinned": finding.pinned,
    }


def _shape(shape: Shape) -> dict[str, object]:
    return {name: each for name, each in asdict(shape).items() if name != "frames" or each}


def _profile(profile: Profile | None) -> dict[str, object] | None:
    return {name: _shape(each) for name, each in vars(profile).items()} if profile else None


def _complaint(lacking: Sequence["Finding"], only_checked: bool) -> str:
    shown = [f"{each.spec} ({each.reason.splitlines()[0]})" for each in lacking]
    if (rest := len(shown) - _NAMED_IN_AN_ERROR) > 0:
        shown[_NAMED_IN_AN_ERROR:] = [f"{rest} more"]
    advice = "run this without --check" if only_checked else "mend that, and run this again"
    return f"the cache lacks {'; '.join(shown)}: {advice}"


def _parser() -> arguments.Parser:
    parser = arguments.Parser(
        "warmkiln precompile",
        "Build a deployment's engines on this machine, and publish them to its cache. It takes\n"
        "the settings of `warmkiln serve`, and covers their warm-up list and --size. It prints\n"
        "JSON, and succeeds only if the cache holds every engine.",
    )
    parser.add_list("--size", arguments.size, "WxH", "for each model (default: the warm-up list)")
    parser.add_list("--batch", arguments.count, "N", "of each --size (default: 1)")
    parser.add_argument(
        "--from-traffic",
        type=arguments.count,
        default=0,
        metavar="N",
        help="also the N kinds of request that the fleet gets most",
    )
    parser.add_argument("--check", action="store_true", help="build nothing, and only look")
    parser.add_argument("--pin", action="store_true", help="keep these engines from eviction")
    parser.add_argument(
        "--unpin-old",
        action="store_true",
        help="if it succeeds, release the pins of other versions' engines for this hardware",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, as it always does")
    add_flags(parser)
    return parser
