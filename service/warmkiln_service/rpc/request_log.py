"""What a finished request leaves in the log and in its span."""

import logging

from opentelemetry.trace import get_current_span

from warmkiln.v1 import inference_pb2 as pb
from warmkiln_hosting.logs import fields
from warmkiln_service.serving.generation.generator import Result
from warmkiln_service.serving.generation.usage import Usage

log = logging.getLogger(__name__)


def log_prompts(request: pb.GenerateRequest) -> None:
    texts = fields(prompt=request.prompt, negative_prompt=request.negative_prompt)
    log.info("prompt", extra=texts)


def log_served(result: Result, usage: Usage) -> None:
    job = result.job
    clock = result.clock
    shape = job.request_shape.shape
    uses = result.uses
    image = job.passes[0].image  # all that Upscale has
    size = image.size if image and not shape.has_size else (shape.width, shape.height)
    facts: dict[str, str | float] = {
        "model": job.model.name,
        "model_hash": job.model.hash[:12],
        "size": "{}x{}".format(*size),
        **({"upscaled": "{}x{}".format(*job.upscaled_size)} if job.request_shape.upscaler else {}),
        **({"frames": shape.frames} if shape.frames else {}),
        "batch_size": shape.batch_size,
        "steps": job.passes[0].steps,
        "loras": ",".join(dict.fromkeys(p.name for each in job.patches.values() for p in each)),
        "engines": ",".join(f"{use.spec.call.component.name}:{use.outcome.name}" for use in uses),
        "mismatch": ",".join(dict.fromkeys(name for use in uses for name in use.mismatch)),
        "shared_calls": sum(calls for use in uses for *_, calls in use.shared),
        **usage.figures,
        "total_seconds": round(sum(clock.seconds.values()), 4),
        **{f"{stage}_seconds": round(each, 4) for stage, each in clock.seconds.items() if each},
    }
    log.info("served", extra=fields(**facts))
    get_current_span().set_attributes({f"warmkiln.{name}": each for name, each in facts.items()})
