"""What is fixed when a job is submitted, so that every start of it makes the same picture."""

import hashlib

import diffusers

from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.pipeline.job import Job


def pinned(request: pb.GenerateRequest, job: Job) -> pb.GenerateRequest:
    copy = pb.GenerateRequest()
    copy.CopyFrom(request)
    copy.model = job.model.name
    copy.seed = job.seed
    return copy


def weights_of(job: Job) -> str:
    """A digest of every model, add-on, LoRA and embedding that it runs on."""
    shape = job.request_shape
    adapters = (part for each in shape.ip_adapters for part in (each.adapter, each.encoder))
    models = shape.model, shape.refiner, shape.hires_upscaler, shape.upscaler
    hashes = [each.hash if each else "" for each in (*models, shape.vae)]
    hashes += (each.hash for each in (*shape.controlnets, *adapters))
    hashes += sorted({f"{p.name} {p.digest}" for each in job.patches.values() for p in each})
    hashes += (each.digest for prompt in job.parsed or () for each in prompt.embeddings)
    return hashlib.sha256("\n".join(hashes).encode()).hexdigest()


def run_of(job: Job) -> str:
    """A digest of its weights, and of its values with this replica's defaults filled in."""
    values = [
        (name, value)
        for holder in (job, job.request_shape, *job.passes, *job.request_shape.shapes)
        for name, value in vars(holder).items()
        if isinstance(value, int | float | str)
    ]
    return hashlib.sha256(
        repr((weights_of(job), diffusers.__version__, values)).encode()
    ).hexdigest()
