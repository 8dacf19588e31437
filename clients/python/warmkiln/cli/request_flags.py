"""The flags that make a request, for `generate` and `jobs submit`."""

import argparse
from collections.abc import Collection
from typing import cast

from warmkiln.calls import GenerateOptions
from warmkiln.cli import arguments, features, formats, parameter_files, parameters
from warmkiln.cli.described import described
from warmkiln.client import Client


def add_flags(parser: arguments.Parser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?")
    add(
        "--from",
        dest="source",
        metavar="FILE",
        help="prompts, JSON requests or a CSV table, or - for standard input",
    )
    add(
        "--parameters",
        metavar="FILE",
        help="AUTOMATIC1111's parameters as text or in a picture, or one of our PNGs; flags win",
    )
    add("--model", metavar="NAME", help="default: the server's first")
    add("--model-hash", metavar="HASH", help="fail unless the model has this hash")
    add("--negative-prompt", metavar="TEXT", help="what to steer away from")
    add("--size", type=arguments.size, metavar="WxH", help="in pixels")
    add("--batch", type=arguments.count, metavar="N", help="how many images or videos")
    add("--steps", type=arguments.count, metavar="N", help="denoising steps")
    add("--guidance-scale", type=float, metavar="X", help="1 or less turns guidance off")
    add("--seed", type=int, metavar="N", help="default: a random one")
    add("--scheduler", metavar="NAME", help="such as euler or 'DPM++ 2M Karras'")
    add("--timestep-spacing", metavar="NAME", help="leading, trailing, linspace or simple")
    add("--flow-shift", type=float, metavar="X", help="in place of a flow model's own shift")
    add("--guidance-rescale", type=float, metavar="X", help="from 0 to 1, against overexposure")
    add(
        "--skip-default",
        action="append",
        metavar="FIELD",
        help="do without the model's default for it, such as negative_prompt; repeat it for more",
    )
    add("--png-text", action=argparse.BooleanOptionalAction, help="write the prompt into the PNG")
    add("--deep-cache-interval", type=int, metavar="N", help="lossy: one full step in every N")
    add("--step-cache-threshold", type=float, metavar="SHARE", help="lossy: skip alike steps")
    add("--miss-policy", choices=("eager", "wait", "fail"), help="when an engine must be built")
    add = parser.add_argument_group("videos").add_argument
    add("--frames", type=arguments.count, metavar="N", help="see `warmkiln models` for the lengths")
    add("--fps", type=float, metavar="X", help="frames per second, from 1 to 120")
    add("--guidance-scale-2", type=float, metavar="X", help="of a low-noise expert")
    add("--video-format", choices=("mp4", "lossless"), help="default: that of --out, or mp4")
    features.add_flags(parser)


def check(parser: arguments.Parser, given: argparse.Namespace) -> None:
    if given.prompt is not None and given.source is not None:
        parser.error("give either a prompt or --from")
    if given.prompt is None and given.source is None and given.parameters is None:
        parser.error("give a prompt, --from or --parameters")
    if given.out and given.source is None:
        of_out = formats.asked_by(given.out).get("video_format")
        if given.video_format not in (None, of_out):
            parser.error("--video-format and the ending of --out differ: leave --video-format out")


def one_request(
    given: argparse.Namespace, kiln: Client, *, for_a_job: bool = False
) -> tuple[str, GenerateOptions]:
    """In the format of --out, which must be one that the model makes."""
    prompt, options = request(given, kiln, for_a_job=for_a_job)
    if given.out:
        model, _ = described(kiln, options.get("model") or "", given.timeout, for_a_job=for_a_job)
        formats.check_medium(given.out, model)
        options |= formats.asked_by(given.out)
    return prompt, options


def request(
    given: argparse.Namespace, kiln: Client, *, for_a_job: bool = False
) -> tuple[str, GenerateOptions]:
    if given.parameters is None:
        return given.prompt, _options(given)
    stored = parameter_files.read_parameters(given.parameters)
    flags = {"prompt": given.prompt, **_options(given, parameters.passes_in(stored))}
    fields = parameters.under_flags(stored, flags, kiln, given.timeout, for_a_job=for_a_job)
    return fields.pop("prompt"), cast(GenerateOptions, fields)


def _options(given: argparse.Namespace, has_passes: Collection[str] = ()) -> GenerateOptions:
    width, height = given.size or (None, None)
    return features.options(given, has_passes) | GenerateOptions(
        model=given.model,
        model_hash=given.model_hash,
        negative_prompt=given.negative_prompt,
        width=width,
        height=height,
        batch_size=given.batch,
        steps=given.steps,
        guidance_scale=given.guidance_scale,
        seed=given.seed,
        scheduler=given.scheduler,
        timestep_spacing=given.timestep_spacing,
        flow_shift=given.flow_shift,
        guidance_rescale=given.guidance_rescale,
        skip_defaults=given.skip_default,
        png_text=given.png_text,
        deep_cache_interval=given.deep_cache_interval,
        step_cache_threshold=given.step_cache_threshold,
        miss_policy=given.miss_policy,
        frames=given.frames,
        fps=given.fps,
        guidance_scale_2=given.guidance_scale_2,
        video_format=given.video_format,
    )
