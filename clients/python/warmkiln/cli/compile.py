"""`warmkiln compile`"""

import argparse
import sys
from collections.abc import Sequence

from warmkiln.calls import CompileOptions, Fields
from warmkiln.cli import arguments, connection, features, output
from warmkiln.cli.listings import print_engines
from warmkiln.errors import InvalidArgumentError
from warmkiln.v1.inference_pb2 import CompileResponse

_PIECE_TOKENS = 77


def main(argv: Sequence[str]) -> None:
    given = _parser().parse_args(argv)
    options = CompileOptions(
        model=given.model,
        frames=given.frames,
        guided=given.guided,
        prompt_tokens=given.prompt_tokens,
        deep_cache=given.deep_cache,
        components=given.component,
    )
    sizes = given.size
    batches = given.batch
    if given.profile:
        options["profiles"] = [_profile(each, given) for each in given.profile]
        options["frames"] = given.frames if sizes or batches else []
    elif given.max_batch or given.max_prompt_tokens:
        raise InvalidArgumentError("--max-batch and --max-prompt-tokens need a --profile")
    if examples := _examples(given):
        options["requests"] = examples
        options["frames"] = []
        sizes = []
        batches = []

    def show(event: CompileResponse) -> None:
        if event.HasField("progress") and not given.dry_run:
            states(event.progress.key, output.status_text(event.progress))
        elif event.HasField("warning"):
            output.warn(event.warning)
        elif event.HasField("engine") and not given.json:
            print(output.use_text(event.engine), flush=True)

    with connection.connect(given) as kiln:
        if given.dry_run:
            statuses = kiln.compile_dry_run(sizes, batches, on_event=show, **options)
            print_engines(statuses, given.json)
            return
        with output.engine_states(sys.stderr if given.json else sys.stdout) as states:
            uses = kiln.compile(sizes, batches, on_event=show, **options)
    if given.json:
        output.print_json(uses)


def _profile(sizes: Sequence[tuple[int, int]], given: argparse.Namespace) -> Fields:
    least, best, most = ({"width": width, "height": height} for width, height in sizes)
    usual = {name: vars(given)[name] for name in ("guided", "prompt_tokens", "deep_cache")}
    largest = {"batch_size": given.max_batch, "prompt_tokens": given.max_prompt_tokens}
    usual["frames"] = min(given.frames, default=None)
    largest["frames"] = max(given.frames, default=None)
    return {"min": least, "opt": {**best, **usual}, "max": {**most, **largest}}


def _three_sizes(text: str) -> list[tuple[int, int]]:
    if text.count(":") != 2:
        raise argparse.ArgumentTypeError("give MIN:OPT:MAX, such as 512x512:768x768:1024x1024")
    return [arguments.size(each) for each in text.split(":")]


def _examples(given: argparse.Namespace) -> list[Fields]:
    """A shape cannot say that a request has an image or a second pass, so those go as requests."""
    example = {name: each for name, each in features.options(given).items() if each is not None}
    if not example:
        return []
    pieces, rest = divmod(given.prompt_tokens or _PIECE_TOKENS, _PIECE_TOKENS)
    if rest:
        raise InvalidArgumentError(f"--prompt-tokens must be a multiple of {_PIECE_TOKENS} here")
    example |= {
        "prompt": "a " * (pieces * (_PIECE_TOKENS - 2) * (pieces > 1)),  # each is one token
        "guidance_scale": {None: None, True: 2, False: 0}[given.guided],
        "deep_cache_interval": 2 * given.deep_cache,
    }
    return [
        {**example, "width": width, "height": height, "batch_size": batch, "frames": frames}
        for width, height in given.size or [(0, 0)]
        for batch in given.batch or [0]
        for frames in given.frames or [0]
    ]


def _parser() -> arguments.Parser:
    parser = arguments.Parser(
        "warmkiln compile", "Get engines ready on a running server, for each size at each batch."
    )
    add_list = parser.add_list
    add_list("--size", arguments.size, "WxH", "default: the model's")
    add_list("--batch", arguments.count, "N", "images in a request (default: 1)")
    add_list("--frames", arguments.count, "N", "lengths of a video (default: the model's)")
    add_list("--component", str, "NAME", "such as denoiser (default: all that the server compiles)")
    add_list("--profile", _three_sizes, "MIN:OPT:MAX", "one engine for a range of WxH sizes")
    add = parser.add_argument
    add("--max-batch", type=arguments.count, metavar="N", help="of each profile (default: 1)")
    add("--max-prompt-tokens", type=arguments.count, metavar="N", help="of each profile")
    add("--model", metavar="NAME", help="default: the server's first")
    add("--guided", action=argparse.BooleanOptionalAction, help="default: as the model")
    add("--prompt-tokens", type=arguments.count, metavar="N", help="77 (default), 154, ...")
    add("--deep-cache", action="store_true", help="also the engine for DeepCache's shallow steps")
    add("--dry-run", action="store_true", help="say where each engine stands, and change nothing")
    features.add_flags(parser)
    parser.add_json()
    connection.add_flags(parser)
    return parser
