"""What `generate`, `upscale` and `jobs` share: a request's progress, and its results as files."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from warmkiln.calls import GenerateListener, Generation
from warmkiln.cli import formats, output
from warmkiln.errors import InvalidArgumentError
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
            bar.update(task, description=doing(step), completed=step.step, total=step.total)
        elif event.HasField("preview") and preview:
            preview.write_bytes(event.preview.images[0].data)

    with progress_bar() as bar:
        task = bar.add_task("queued", total=None)
        yield show


def doing(step: GenerateStreamResponse.Step) -> str:
    return "upscaling" if step.pass_name == "upscale" else f"denoising: {step.pass_name}"


def save(result: Generation, out: Path | None) -> None:
    ending = formats.ending_of(result)
    # A job's format was chosen when it was submitted.
    if out and formats.asked_by(out) != formats.asked_by(out.with_suffix(f".{ending}")):
        raise InvalidArgumentError(f"the result is a .{ending} file: end --out in .{ending}")
    for index, (seed, file) in enumerate(zip(result.seeds, result.files, strict=True)):
        path = out or unused_path(f"warmkiln-{seed}", ending)
        if out and len(result.files) > 1:
            path = path.with_stem(f"{path.stem}-{index}")
        path.write_bytes(file)
        lengths = (f"{e.frames} frames at {e.fps:g} fps, " for e in result.videos[:1])
        print(f"{path} (seed {seed}, {''.join(lengths)}{result.timings.total_seconds:.2f} s)")


def print_what_ran(result: Generation) -> None:
    for use in result.engines:
        print(f"  {output.use_text(use)}")
    if result.usage.ByteSize():  # an older server sends none
        print(f"  usage: {output.usage_text(result.usage)}")
    for warning in result.warnings:
        output.warn(warning)


def unused_path(stem: str, ending: str = "png") -> Path:
    path = Path(f"{stem}.{ending}")
    copy = 1
    while path.exists():
        copy += 1
        path = Path(f"{stem}.{copy}.{ending}")
    return path
