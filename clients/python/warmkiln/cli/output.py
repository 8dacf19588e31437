"""Tables, JSON and progress bars. Nothing here reads its text as markup."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from rich.console import Console
from rich.progress import TaskID
from rich.table import Table

from warmkiln.progress import progress_bar
from warmkiln.v1.engine_pb2 import EngineOutcome, EngineState, EngineStatus, EngineUse, Shape
from warmkiln.v1.inference_pb2 import Usage

_UNIT = re.compile(r" (tokens|frames)$")


def print_json(value: Message | Iterable[Message]) -> None:
    def plain(message: Message) -> object:
        return MessageToDict(
            message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )

    data = plain(value) if isinstance(value, Message) else [plain(item) for item in value]
    print(json.dumps(data, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    # A line that wraps is better than a value that is cut.
    Console(markup=False, emoji=False, highlight=False, width=400).print(table)


class StateLines:
    """A line for each change of an engine's state, where no progress bar shows it."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._shown = dict[str, str]()

    def show(self, key: str, text: str) -> None:
        if self._shown.get(key) != text and not (self._file.isatty() and sys.stderr.isatty()):
            print(text, file=self._file, flush=True)
        self._shown[key] = text


@contextmanager
def engine_states(file: TextIO) -> Iterator[Callable[[str, str], None]]:
    """Takes an engine's key and state. A terminal gets bars, and a file gets lines."""
    tasks = dict[str, TaskID]()
    lines = StateLines(file)

    def show(key: str, text: str) -> None:
        if key not in tasks:
            tasks[key] = bar.add_task("", total=None)
        bar.update(tasks[key], description=text)
        lines.show(key, text)

    with progress_bar() as bar:
        yield show


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def encodable(text: str, encoding: str, errors: str) -> str:
    return text.encode(encoding, errors).decode(encoding)


def megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"


def usage_text(usage: Usage) -> str:
    whose = f", for {printable(usage.caller)}" if usage.caller else ""
    return f"{usage.device_seconds:.2f} device seconds, {usage.output_pixels:,} pixels{whose}"


def shape_text(shape: Shape) -> str:
    parts = [f"{shape.width}x{shape.height}", f"batch {shape.batch_size}"] if shape.width else []
    if shape.frames:
        parts.append(f"{shape.frames} frames")
    if shape.HasField("guided"):
        parts.append("guided" if shape.guided else "unguided")
    if shape.prompt_tokens:
        parts.append(f"{shape.prompt_tokens} tokens")
    if shape.deep_cache:
        parts.append("shallow step")
    return ", ".join(parts)


def extent_text(engine: EngineStatus | EngineUse) -> str:
    if isinstance(engine, EngineStatus) and engine.any_size:
        return "any size"
    if not engine.HasField("profile"):
        return shape_text(engine.shape)
    ends = (shape_text(each).split(", ") for each in (engine.profile.min, engine.profile.max))
    return ", ".join(
        low if low == high else f"{_UNIT.sub('', low)} to {high.removeprefix('batch ')}"
        for low, high in zip(*ends, strict=True)
    )


def state_text(status: EngineStatus) -> str:
    return EngineState.Name(status.state).removeprefix("ENGINE_STATE_").lower()


def status_text(status: EngineStatus) -> str:
    return f"{status.component} ({extent_text(status)}): {state_text(status)}"


def use_text(use: EngineUse) -> str:
    outcome = EngineOutcome.Name(use.outcome).removeprefix("ENGINE_OUTCOME_")
    notes = [f"{outcome} on {use.backend} at {use.precision}"]
    narrow = (kind for kind in ("int8", "int4") if kind in use.rewrites)
    notes += (f"{use.rewrites[kind]} layers in {kind}" for kind in narrow)
    if use.loras:
        notes.append(f"with {', '.join(use.loras)}")
    if use.mismatch:
        notes.append(f"the nearest engine differs in {', '.join(use.mismatch)}")
    if use.reason:
        notes.append(use.reason)
    return f"{use.component} ({extent_text(use)}): {'; '.join(notes)}"
