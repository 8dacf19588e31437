"""What `generate` and `upscale` share: a request's progress, and its results as files."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from warmkiln.calls import GenerateListener, Generation
from warmkiln.cli import output
from warmkiln.errors import InvalidArgumentError, quoted
from warmkiln.progress import progress_bar
from warmkiln.v1.inference_pb2 import GenerateStreamResponse


@contextmanager
def progress(preview: Path | None = None) -> Iterator[GenerateListener]:
    lines = output.StateLines(sys.stderr)

    def show(event: GenerateStreamResponse) -> None:
        if event.HasField("compiling"):
            bar.update(task, description=(text := output.status_text(event.compiling)))
            lines.show(event.compiling.key, text)
        elif event.HasField("step"):
            step = event.step
            doing = "upscaling" if step.pass_name == "upscale" else f"denoising: {step.pass_name}"
            bar.update(task, description=doing, completed=step.step, total=step.total)
        elif event.HasField("preview") and preview:
            preview.write_bytes(event.preview.images[0].data)

    with progress_bar() as bar:
        task = bar.add_task("queued", total=None)
        yield show


def print_what_ran(result: Generation) -> None:
    for use in result.engines:
        print(f"  {output.use_text(use)}")
    for warning in result.warnings:
        output.warn(warning)


def format_of(path: Path) -> Literal["png", "jpeg", "webp"]:
    match path.suffix.lower():
        case ".png":
            return "png"
        case ".jpg" | ".jpeg":
            return "jpeg"
        case ".webp":
            return "webp"
    raise InvalidArgumentError(f"--out {quoted(str(path))} must end in .png, .jpg or .webp")


def unused_path(stem: str) -> Path:
    path = Path(f"{stem}.png")
    copy = 1
    while path.exists():
        copy += 1
        path = Path(f"{stem}.{copy}.png")
    return path
