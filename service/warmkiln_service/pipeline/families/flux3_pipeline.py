"""FLUX 3's modular blocks behind the constructor and the call of a classic pipeline.

Its prompt upsampler, a language model of 9B weights that rewrites the prompt, is left out.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import diffusers
import torch
from diffusers.modular_pipelines.flux3.encoders import Flux3TextEncoderStep, Flux3VaeEncoderStep
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from warmkiln_service.pipeline.families.modular import quieten

_PATCH = 2


class Flux3Pipeline:
    def __init__(
        self, scheduler: Any, vae: Any, text_encoder: Any, tokenizer: Any, transformer: Any
    ) -> None:
        self.scheduler = scheduler
        self.vae = vae
        self.text_encoder = text_encoder
        self.tokenizer = tokenizer
        self.transformer = transformer
        self.num_timesteps = 0
        is_distilled = transformer.config.flow_map
        blocks = (
            diffusers.Flux3DistilledAutoBlocks() if is_distilled else diffusers.Flux3AutoBlocks()
        )
        for name in ("prompt_upsampler", "text_encoder"):
            blocks.sub_blocks.pop(name)
        self._modular = blocks.init_pipeline()
        self.image_processor = self._modular.image_processor

    def set_progress_bar_config(self, **options: object) -> None:
        quieten(self._modular._blocks, options)

    def encode_prompt(self, prompt: str, device: torch.device) -> Any:
        # It asks only for these two of a processor.
        processor = SimpleNamespace(
            apply_chat_template=self.tokenizer.apply_chat_template, tokenizer=self.tokenizer
        )
        return Flux3TextEncoderStep._get_qwen3_vl_prompt_embeds(
            self.text_encoder, processor, prompt, device
        )

    def prepare_latents(self, size: Sequence[int], generator: Any) -> tuple[Tensor, Tensor]:
        """The noise as tokens and as a picture. The two share their memory."""
        noise = randn_tensor(size, generator, self.transformer.device, torch.float32)
        return noise.flatten(2).transpose(1, 2), noise

    def _encode_vae_image(self, image: Tensor, generator: object) -> Tensor:
        vae = self.vae
        latents = Flux3VaeEncoderStep._patchify_latents(vae.encode(image).latent_dist.mode())
        mean, variance = (
            each.view(-1, 1, 1).to(latents.device)
            for each in (vae.bn.running_mean, vae.bn.running_var)
        )
        scaled: Tensor = (latents - mean) / torch.sqrt(variance + vae.config.batch_norm_eps)
        return scaled

    def __call__(
        self,
        *,
        prompt: str,
        negative_prompt: str | None,
        image: Any,
        width: int,
        height: int,
        num_inference_steps: int,
        guidance_scale: float,
        num_images_per_prompt: int,
        generator: Any,
        output_type: str,
        callback_on_step_end: Callable[..., object],
    ) -> dict[str, Any]:
        device = self.transformer.device
        modular = copy.copy(self._modular)
        vars(modular).update(
            {name: vars(self)[name] for name in ("vae", "transformer", "image_processor")},
            scheduler=self._reporting(callback_on_step_end),
        )
        # The blocks pass only what the signature has, and a proxy's has no names.
        signature = inspect.signature(diffusers.Flux3Transformer2DModel.forward)
        vars(self.transformer.forward)["__signature__"] = signature
        given = {"prompt_embeds": self.encode_prompt(prompt=prompt, device=device)}
        if guider := vars(modular).get("guider"):  # it holds a request's state
            is_guided = negative_prompt is not None
            modular.guider = guider.new(guidance_scale=guidance_scale, enabled=is_guided)
            if negative_prompt is not None:
                negative = self.encode_prompt(prompt=negative_prompt, device=device)
                given["negative_prompt_embeds"] = negative
        token = _PATCH * modular.vae_scale_factor
        size = num_images_per_prompt, modular.num_channels_latents, height // token, width // token
        images = modular(
            **given,
            image=image,
            width=width,
            height=height,
            num_inference_steps=num_inference_steps,
            num_images_per_prompt=num_images_per_prompt,
            latents=self.prepare_latents(size, generator)[1],
            output_type=output_type,
            output="images",
        )
        return {"images": images}

    def _reporting(self, callback: Callable[..., object]) -> Any:
        """The blocks have no callback, and the scheduler is this request's own."""
        scheduler = self.scheduler
        step = scheduler.step
        done = 0

        def reported(output: Tensor, timestep: Tensor, latents: Tensor, **options: Any) -> Any:
            nonlocal done
            result = step(output, timestep, latents, **options)
            self.num_timesteps = len(scheduler.timesteps)
            callback(self, done, timestep, {"latents": result[0]})
            done += 1
            return result

        scheduler.step = reported
        return scheduler
