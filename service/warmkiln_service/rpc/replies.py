"""Plain values as response messages."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import torch

from warmkiln.transport import CHUNK_BYTES
from warmkiln.v1 import engine_pb2
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.backends import EAGER
from warmkiln_service.backends.base import Backend
from warmkiln_service.engines import hardware
from warmkiln_service.engines.entries import EngineEntry, EngineOutcome, EngineUse, Notice
from warmkiln_service.engines.planning.engine_settings import EngineSettings
from warmkiln_service.memory.residency import Residency
from warmkiln_service.pipeline.clock import Clock
from warmkiln_service.pipeline.controls.modes import modes_of
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.loading.add_on_kinds import (
    ADD_ON_KINDS,
    CONTROLNET,
    UPSCALER,
    AddOnKind,
)
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.prompts.pieces import Prompt
from warmkiln_service.pipeline.shape import Profile
from warmkiln_service.rewrites.tuning import Choice
from warmkiln_service.rpc.requests.effects import takes
from warmkiln_service.rpc.requests.shapes import shape_message
from warmkiln_service.serving import events
from warmkiln_service.serving.catalog.repository import ModelRepository
from warmkiln_service.serving.generation.usage import Usage
from warmkiln_service.serving.output.encoding import EncodedImage
from warmkiln_service.serving.output.videos import EncodedVideo

MAX_LISTED_LORAS = 10_000
_Stream = pb.GenerateStreamResponse
_VERDICTS = {None: pb.SAFETY_UNSPECIFIED, False: pb.SAFETY_PASSED, True: pb.SAFETY_BLOCKED}


def image(encoded: EncodedImage) -> pb.Image:
    fields = asdict(encoded)
    return pb.Image(safety=_VERDICTS[fields.pop("blocked")], **fields)


def video(encoded: EncodedVideo) -> pb.Video:
    fields = dict(vars(encoded))
    return pb.Video(safety=_VERDICTS[fields.pop("blocked")], **fields)


def engine_use(use: EngineUse) -> engine_pb2.EngineUse:
    spec = use.spec
    return engine_pb2.EngineUse(
        component=spec.call.component.name,
        key=spec.digest,
        key_fields=spec.sized_key,
        shape=shape_message(spec.call.shape),
        backend=EAGER if use.outcome is EngineOutcome.EAGER else spec.key["backend"],
        precision=spec.key["precision"],
        outcome=engine_pb2.EngineOutcome.Value(f"ENGINE_OUTCOME_{use.outcome.name}"),
        mismatch=use.mismatch,
        reason=use.reason,
        rewrites=use.rewrites,
        model=spec.model.name,
        loras=use.loras,
        lora_method=use.lora_method,
        shared=(engine_pb2.SharedCalls(key=k, batch_size=b, calls=c) for k, b, c in use.shared),
        profile=_profile(spec.profile),
    )


def engine_status(
    entry: EngineEntry, won: Mapping[str, Choice] | None = None
) -> engine_pb2.EngineStatus:
    spec = entry.spec
    status = engine_pb2.EngineStatus(
        model=spec.model.name,
        component=spec.call.component.name,
        key=spec.digest,
        shape=shape_message(spec.call.shape),
        backend=spec.key["backend"],
        precision=spec.key["precision"],
        state=engine_pb2.EngineState.Value(f"ENGINE_STATE_{entry.state.name}"),
        state_seconds=time.monotonic() - entry.since,
        mismatch=entry.mismatch,
        error=entry.error,
        any_size=bool(spec.sizes),
        profile=_profile(spec.profile),
    )
    if engine := entry.engine:
        status.plan_bytes = engine.plan.size
        status.build_seconds = engine.plan.build_seconds
        status.relative_error = engine.relative_error
        for sample, choice in {**(won or {}), **engine.plan.choices.measured}.items():
            status.choices.add(sample=sample, chosen=choice.chosen, seconds=choice.seconds)
    return status


def _profile(profile: Profile | None) -> engine_pb2.Profile | None:
    if not profile:
        return None
    return engine_pb2.Profile(
        min=shape_message(profile.min),
        opt=shape_message(profile.opt),
        max=shape_message(profile.max),
    )


def readings(job: Job) -> dict[str, Any]:
    """The fields of a response that say how its prompts were read."""
    prompts = job.parsed or (Prompt(()),) * 2
    first, second = (
        pb.PROMPT_SYNTAX_A1111 if each.is_a1111 else pb.PROMPT_SYNTAX_LITERAL for each in prompts
    )
    hashes = {each.name: each.digest for prompt in prompts for each in prompt.embeddings}
    return {"prompt_syntax": first, "negative_prompt_syntax": second, "embedding_hashes": hashes}


def timings(clock: Clock) -> pb.Timings:
    parts = {f"{stage}_seconds": seconds for stage, seconds in clock.seconds.items()}
    return pb.Timings(total_seconds=sum(parts.values()), **parts)


def usage(used: Usage) -> pb.Usage:
    return pb.Usage(
        device_seconds=used.device_seconds,
        output_pixels=used.output_pixels,
        caller=used.caller.name,
    )


def generate_event(event: events.Event) -> _Stream:
    match event:
        case events.Queued(ahead):
            return _Stream(queued=_Stream.Queued(ahead=ahead))
        case events.Step():
            return _Stream(step=_Stream.Step(**asdict(event)))
        case events.Preview(step, images, name):
            preview = _Stream.Preview(step=step, images=map(image, images), pass_name=name)
            return _Stream(preview=preview)
        case EngineEntry():
            return _Stream(compiling=engine_status(event))
        case events.Heartbeat():
            return _Stream(heartbeat=pb.Heartbeat())
    raise TypeError(f"GenerateStream has no message for {type(event).__name__}")


def final_events(response: pb.GenerateResponse) -> Iterator[_Stream]:
    for index, each in enumerate(response.images):
        for data in _taken_from(each):
            yield _Stream(image_chunk=_Stream.ImageChunk(index=index, data=data))
    for index, clip in enumerate(response.videos):
        for data in _taken_from(clip):
            yield _Stream(video_chunk=_Stream.VideoChunk(index=index, data=data))
    yield _Stream(done=response)


def _taken_from(file: pb.Image | pb.Video) -> Iterator[bytes]:
    data = file.data
    file.data = b""
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))


def without_data(response: pb.GenerateResponse) -> pb.GenerateResponse:
    """It takes the files' bytes out of `response` itself."""
    for each in response.images:
        each.data = b""
    for clip in response.videos:
        clip.data = b""
    return response


def compile_event(event: events.Event) -> pb.CompileResponse:
    match event:
        case EngineEntry():
            return pb.CompileResponse(progress=engine_status(event))
        case EngineUse():
            return pb.CompileResponse(engine=engine_use(event))
        case Notice(text):
            return pb.CompileResponse(warning=text)
        case events.Heartbeat():
            return pb.CompileResponse(heartbeat=pb.Heartbeat())
    raise TypeError(f"Compile has no message for {type(event).__name__}")


def reload_event(event: events.Event) -> pb.ReloadResponse:
    match event:
        case EngineEntry():
            return pb.ReloadResponse(progress=engine_status(event))
        case events.Change():
            fields: Any = asdict(event) | {"outcome": f"CHANGE_OUTCOME_{event.outcome.upper()}"}
            return pb.ReloadResponse(change=pb.Change(**fields))
        case Notice(text):
            return pb.ReloadResponse(warning=text)
        case events.Heartbeat():
            return pb.ReloadResponse(heartbeat=pb.Heartbeat())
    raise TypeError(f"Reload has no message for {type(event).__name__}")


def models(repository: ModelRepository, engine_settings: EngineSettings) -> pb.ListModelsResponse:
    loras = repository.loras.names()[:MAX_LISTED_LORAS]
    offered = {each: repository.offered(each) for each in ADD_ON_KINDS}
    return pb.ListModelsResponse(
        models=(_model(e, offered, engine_settings) for e in repository.models.loaded.values()),
        upscalers=[*offered[UPSCALER]][:MAX_LISTED_LORAS],
        loras=loras,
        checkpoints=repository.checkpoints.names()[:MAX_LISTED_LORAS],
        embeddings=repository.embeddings.names()[:MAX_LISTED_LORAS],
        failures=(
            pb.LoadFailure(kind=kind, name=name, error=error)
            for kind, named in repository.by_kind.items()
            for name, error in named.failures.items()
        ),
    )


def _model(
    loaded: Model, offered: Mapping[AddOnKind, Mapping[str, Any]], engine_settings: EngineSettings
) -> pb.Model:
    family = loaded.family
    add_ons: Any = {
        kind.setting: [name for name, each in named.items() if kind.fits(loaded, name, each)]
        for kind, named in offered.items()
        if not kind.fits_all
    }
    modes = {n: modes_of(offered[CONTROLNET][n].value.config) for n in add_ons[CONTROLNET.setting]}
    found = loaded.recognition
    return pb.Model(
        name=loaded.name,
        model_hash=loaded.hash,
        family=family.name,
        defaults=pb.Model.Defaults(**asdict(loaded.defaults)),
        size_multiple=loaded.traits.size_multiple,
        schedulers=loaded.schedulers,
        components=engine_settings.components(loaded),
        tasks=loaded.traits.tasks,
        max_reference_images=loaded.traits.references,
        takes_loras=family.takes_loras,
        has_safety_checker="safety_checker" in loaded.parts,
        flavor=found.flavor if found else "",
        flavor_from=found.flavor_from if found else "",
        files=found.files if found else {},
        control_modes={name: pb.ControlModes(names=each) for name, each in modes.items() if each},
        takes_hires=bool(loaded.redrawing_task(loaded.traits.tasks[0])),
        takes_negative_prompt=loaded.traits.runs_negative and takes(loaded, "negative_prompt"),
        takes_guidance=loaded.traits.guidance != "unused",
        has_experts=bool(family.denoisers[1:]),
        **_of_its_videos(loaded),
        **add_ons,
    )


def _of_its_videos(loaded: Model) -> dict[str, Any]:
    if not (traits := loaded.traits.video):
        return {}
    return {
        "min_frames": traits.lengths.least,
        "frame_step": traits.lengths.step,
        "max_frames": traits.lengths.most,
        "has_sound": traits.has_sound,
    }


def machine(device: torch.device, threads: int) -> pb.Hardware:
    return pb.Hardware(**asdict(hardware.describe(device, threads)))


def memory(residency: Residency) -> tuple[list[pb.MemoryBudget], list[pb.Resident]]:
    residents, used = residency.residents()
    budgets = [
        pb.MemoryBudget(device=device, budget_bytes=budget, used_bytes=used[device])
        for device, budget in residency.limits.budgets.items()
    ]
    return budgets, [
        pb.Resident(**asdict(each.label), device=device, size_bytes=size, in_use=each.is_held)
        for each in residents
        for device, size in each.sizes.items()
    ]


def backends(offered: Mapping[str, Backend[Any]]) -> Iterator[pb.BackendInfo]:
    for name, backend in offered.items():
        found = backend.availability()
        yield pb.BackendInfo(
            name=name,
            can_build=not found.cannot_build,
            can_load=not found.cannot_load,
            reason=found.cannot_load or found.cannot_build,
        )
    yield pb.BackendInfo(name=EAGER, can_load=True, reason="plain PyTorch: it has nothing to build")
