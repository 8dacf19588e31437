"""A line on the terminal for each build. It is tqdm's, so it keeps clear of a pipeline's bar."""

import asyncio
import sys
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

from tqdm import tqdm

from warmkiln_service.engines.entries import EngineEntry, EngineState

_SECONDS = 0.5
_DOING = MappingProxyType(
    {
        EngineState.WAITING: "waiting while another builds",
        EngineState.BUILDING: "building",
        EngineState.CHECKING: "checking",
    }
)


class _Line(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # or tqdm would start a thread that outlives `remove`


async def show_progress(build: asyncio.Future[Any], entry: Callable[[], EngineEntry[Any]]) -> None:
    """Until the build ends. One that is only queued has no line."""
    if not (sys.stderr and sys.stderr.isatty()):
        return
    while not build.done() and entry().state not in _DOING:
        await asyncio.wait([build], timeout=_SECONDS)
    with _Line(bar_format="warmkiln: {desc} [{elapsed}]", leave=False) as line:
        while not build.done():
            now = entry()
            line.set_description_str(f"{_DOING.get(now.state, 'fetching')} {now.spec}")
            await asyncio.wait([build], timeout=_SECONDS)
