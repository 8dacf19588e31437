"""One request's run of its stages, with the heavy calls sent to the device thread."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from warmkiln_service.backends.base import Tensors
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.memory.request_memory import RequestMemory
from warmkiln_service.memory.residency import Allocation
from warmkiln_service.models.add_ons.lora.factors import Factors, adding
from warmkiln_service.models.parts import Part
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.clock import TimedStage
from warmkiln_service.pipeline.components import SECTION
from warmkiln_service.pipeline.images.pictures import Picture, Pixels
from warmkiln_service.pipeline.images.previews import Previewer, decoded_previews, decodes_previews
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.prompts.embedding_cache import EmbeddingCache
from warmkiln_service.pipeline.proxies.modules import as_if_fp32, proxy_module
from warmkiln_service.pipeline.proxies.transfers import upload
from warmkiln_service.pipeline.stages.hooks import Hooks, Progress
from warmkiln_service.pipeline.stages.sequence import perform
from warmkiln_service.pipeline.step_caches.step_cache import StepCache
from warmkiln_service.pipeline.videos.clips import Clip
from warmkiln_service.pipeline.working_memory import whole_pipeline_bytes
from warmkiln_service.scheduling.batching import DenoiserStep, NamedRunner, denoiser_step
from warmkiln_service.scheduling.run_ahead import FiniteChecks
from warmkiln_service.scheduling.scheduler import RequestState, StepScheduler
from warmkiln_service.serving.generation.journal import Journal

T = TypeVar("T")
_WIDEST_LATENTS = 1.3  # the deviation of a finished picture's


@dataclass(frozen=True)
class SharedResources:
    """What all requests share."""

    step_scheduler: StepScheduler
    embeddings: EmbeddingCache
    previewer: Previewer


@dataclass(frozen=True)
class TunedModule:
    """A module that is no component, such as a generic model's encoder, with a request's LoRAs."""

    placed: PlacedModule  # with those that are merged
    factors: Allocation[Factors] | None


@dataclass(frozen=True)
class Run:
    job: Job
    shared: SharedResources
    state: RequestState
    memory: RequestMemory
    warn: Callable[[str], None]
    step_cache: StepCache
    journal: Journal | None = None  # for a job, which may be resumed
    tuned: dict[Part, TunedModule] = field(default_factory=dict)  # filled in with its runners
    _checks: FiniteChecks = field(default_factory=FiniteChecks)

    def pictures(
        self,
        runners: Mapping[Call, NamedRunner],
        on_step: Callable[[Progress], None],
        on_clip: Callable[[Clip], None],
    ) -> Sequence[Picture]:
        """A video model gives no pictures, and each of its videos goes to `on_clip`."""
        job = self.job
        state = self.state
        state.steps_left = job.prior_steps + sum(round(p.steps * p.strength) for p in job.passes)

        def count(at: Progress) -> None:
            state.steps_left = max(state.steps_left - 1, at.total - at.step)
            state.is_at_last_step = at.step == at.total - 1
            self.step_cache.end_step(is_last=at.step == at.total)
            if self.journal:
                self.journal.end_step(self.step_cache)
            self.stop_if_cancelled()
            on_step(at)

        with self.shared.step_scheduler.running(state):
            state.clock.enter("text")
            pictures = perform(job, replace(self._hooks(runners, count), on_clip=on_clip))
        if job.step_cache_threshold and not self.skipped_steps:
            cause = "every step changed by more than that"
            if not self.step_cache.found_blocks:
                cause = f"the denoiser of {job.model.name} did not run as a stack of blocks"
            self.warn(f"step_cache_threshold had no effect, because {cause}")
        return pictures

    @property
    def skipped_steps(self) -> float:
        """An opaque denoiser's images are drawn one after another."""
        in_turn = len(self.job.seeds) if self.job.model.family.denoiser.is_opaque else 1
        return self.step_cache.skipped_steps / in_turn

    @property
    def _owner(self) -> str:
        """Of cached prompts. Were they shared, timings would tell one caller of another's."""
        return self.state.caller.name

    def _hooks(
        self, runners: Mapping[Call, NamedRunner], on_step: Callable[[Progress], None]
    ) -> Hooks:
        model = self.job.model
        checker = model.held.get("safety_checker")
        # A runner's name has its precision, its packing and its LoRAs.
        encoders = (r.name for c, r in runners.items() if c.component.stage == "text")
        reader = self._owner, model.hash, *encoders

        def compute(call: Call, inputs: Tensors) -> Tensors:
            work = partial(self._compute, call, runners[call], inputs)
            return self.journal.call(call, inputs, work) if self.journal else work()

        return Hooks(
            compute=compute,
            device=model.device,
            with_modules=self._with_parts,
            remembered=lambda key, encode: self.shared.embeddings.remembered((reader, key), encode),
            on_stage=partial(self.step_cache.end_step, is_last=True),
            on_step=on_step,
            warn=self.warn,
            safety_checker=self._safety_checker(checker) if checker else None,
        )

    def previews(self, progress: Progress) -> list[Pixels]:
        if progress.frame:
            return [progress.frame()]
        if progress.latents is None:
            return []
        model = self.job.model
        previewer = self.shared.previewer
        vae = self.job.preview_vae or self.job.request_shape.vae
        vae = vae or model.held[model.family.decoder.part]
        config = model.vae_config(vae)
        placed = model.placed_module(vae, model.family.decoder)
        latents = progress.latents
        shape = progress.shape
        if progress.step < progress.total:  # some schedulers keep noisy ones many times too large
            latents = latents / (latents.std() / _WIDEST_LATENTS).clamp(min=1)
        if self.job.preview_vae or decodes_previews(vae, config):
            decode = partial(decoded_previews, config, latents, shape)
            working = whole_pipeline_bytes(model, shape) // 2
            return self._with_modules("denoise", [placed], decode, working)
        if not previewer.knows(vae, config):
            self._with_modules("denoise", [placed], partial(previewer.learn, vae, config))
        return previewer.preview(vae, config, latents, shape)

    def submit(
        self, stage: TimedStage, work: Callable[[], T], step: DenoiserStep | None = None
    ) -> T:
        return self.shared.step_scheduler.call(self.state, stage, work, step)

    def _compute(self, call: Call, runner: NamedRunner, inputs: Tensors) -> Tensors:
        model = call.model
        component = call.component
        may_batch = runner.batch_key and SECTION not in inputs

        def launch(inputs: Tensors) -> Tensors:
            uploaded = {
                name: upload(each, model.device) if isinstance(each, Tensor) else each
                for name, each in inputs.items()
            }
            step = denoiser_step(call, runner, uploaded) if may_batch else None
            return self.submit(component.stage, partial(runner.run, uploaded), step)

        may_skip = component.stage == "denoise" and component.blocks and not runner.is_one_graph
        if component.stage == "text" and component.is_plain:
            outputs = self.shared.embeddings.get(
                self._owner + runner.name, inputs, partial(launch, inputs)
            )
        elif self.job.step_cache_threshold and may_skip:
            rows = call.shape.batch_size * (2 if call.shape.guided else 1)
            outputs = self.step_cache.call(launch, inputs, 1 if component.is_opaque else rows)
        else:
            outputs = launch(inputs)
        self._checks.add(outputs["output"], str(call))
        if component.name in ("vae_decoder", "upscaler"):  # all that follows needs the pixels
            self.state.clock.enter("queue")
            self._checks.finish()
            self.state.clock.enter(component.stage)
        return outputs

    def _safety_checker(self, part: Part) -> nn.Module:
        def call(*arguments: object, **keywords: object) -> object:
            return self._with_parts([part], "decode", lambda module: module(*arguments, **keywords))

        return proxy_module(part.value, self.job.model.device, forward=call)

    def _with_parts(
        self, parts: Sequence[Part], stage: TimedStage, work: Callable[..., T], working: int = 0
    ) -> T:
        model = self.job.model
        own = model.placed_modules.own
        tuned = [self.tuned.get(each) or TunedModule(own[each], None) for each in parts]

        def on_device(*modules: nn.Module) -> T:
            with torch.no_grad(), ExitStack() as held:
                wide = []
                for each, module in zip(tuned, modules, strict=True):
                    if each.factors:
                        using = self.memory.using(each.placed, each.factors, 0)
                        held.enter_context(adding(module, held.enter_context(using)))
                    wide.append(as_if_fp32(module, model.device, DTYPES[each.placed.precision]))
                return work(*wide)

        return self._with_modules(stage, [each.placed for each in tuned], on_device, working)

    def _with_modules(
        self,
        stage: TimedStage,
        placed_modules: Sequence[PlacedModule],
        work: Callable[..., T],
        working: int = 0,
    ) -> T:
        return self.submit(stage, partial(self.memory.with_modules, placed_modules, working, work))

    def stop_if_cancelled(self) -> None:
        if self.state.cancelled.is_set():
            raise CancelledError
