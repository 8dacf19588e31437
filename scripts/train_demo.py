"""Train the bundled `demo` model: a small Stable Diffusion pipeline that draws coloured shapes.

    .venv/bin/python scripts/train_demo.py service/warmkiln_service/models/demo

With --transformer it trains a small Z-Image on the demo's VAE, to measure what lossy options cost.
All data is drawn here, and the run is seeded and counted in steps.
"""

import argparse
import itertools
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import (
    AutoencoderKL,
    DDPMScheduler,
    EulerAncestralDiscreteScheduler,
    FlowMatchEulerDiscreteScheduler,
    StableDiffusionPipeline,
    UNet2DConditionModel,
    ZImagePipeline,
    ZImageTransformer2DModel,
)
from PIL import Image, ImageDraw
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTokenizer,
    Qwen2Tokenizer,
    Qwen3Config,
    Qwen3Model,
)

from warmkiln_service.models.sources.source import DEMO_FOLDER

COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 70),
    "blue": (45, 80, 220),
    "yellow": (240, 205, 30),
}
SHAPES = ("circle", "square", "triangle")
BACKGROUND = (235, 235, 235)
SUPERSAMPLING = 3
OPENINGS = ("a", "a", "a", "", "", "the", "one", "draw a", "a picture of a", "an image of a")
ENDINGS = ("", "", "", "", ".", "!", " on a plain background", ", simple")
# (width, height, pictures). 104 gives latents of odd size, which take another path in the UNet.
SIZES = (
    (128, 128, 2400),
    (96, 96, 480),
    (104, 136, 360),
    (160, 128, 480),
    (128, 160, 480),
    (192, 128, 360),
    (128, 192, 360),
    (192, 192, 360),
)
SCHEDULE = {
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "prediction_type": "v_prediction",
    "timestep_spacing": "trailing",
    "steps_offset": 1,
}


@dataclass(frozen=True)
class Subject:
    colour: str
    shape: str
    radius: float  # as a share of the shorter side

    @staticmethod
    def at_random() -> "Subject":
        return Subject(
            random.choice(list(COLOURS)), random.choice(SHAPES), random.uniform(0.22, 0.38)
        )

    def draw(self, width: int, height: int) -> torch.Tensor:
        wide, high = width * SUPERSAMPLING, height * SUPERSAMPLING
        r = self.radius * min(wide, high)
        x, y = random.uniform(r, wide - r), random.uniform(r, high - r)
        image = Image.new("RGB", (wide, high), BACKGROUND)
        pen, fill = ImageDraw.Draw(image), COLOURS[self.colour]
        if self.shape == "triangle":
            pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], fill)
        else:
            outline = pen.ellipse if self.shape == "circle" else pen.rectangle
            outline((x - r, y - r, x + r, y + r), fill)
        pixels = np.array(image.resize((width, height), Image.Resampling.LANCZOS))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 127.5 - 1

    def describe(self) -> str:
        if random.random() < 0.1:
            return ""  # teaches the unconditional half of guidance
        size = ""
        if random.random() < 0.5:
            size = "big" if self.radius > 0.33 else "small" if self.radius < 0.27 else ""
        opening, ending = random.choice(OPENINGS), random.choice(ENDINGS)
        return f"{opening} {size} {self.colour} {self.shape}{ending}"


def make_tokenizer() -> CLIPTokenizer:
    """Any text encodes as bytes; each word of the training prompts merges into one token."""
    alphabet = sorted(ByteLevel.alphabet())
    phrases = " ".join([*COLOURS, *SHAPES, *OPENINGS, *ENDINGS, "big small"])
    merges: list[tuple[str, str]] = []
    for word in sorted({word for word in phrases.split() if word.isalpha()}):
        pieces = [*word[:-1], word[-1] + "</w>"]
        while len(pieces) > 1:
            pairs = list(itertools.pairwise(pieces))
            known = [pair for pair in merges if pair in pairs]
            if not known:
                merges.append(pairs[0])
            at = pairs.index(known[0]) if known else 0
            pieces[at : at + 2] = ["".join(pairs[at])]
    tokens = [*alphabet, *(f"{letter}</w>" for letter in alphabet), *map("".join, merges)]
    tokens = [*dict.fromkeys(tokens), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return CLIPTokenizer(vocab=vocabulary, merges=merges, model_max_length=77)


def optimise(
    name: str,
    parameters: Iterable[torch.nn.Parameter],
    next_loss: Callable[[], torch.Tensor],
    rate: float,
    steps: int,
) -> None:
    trained = list(parameters)
    optimiser = torch.optim.AdamW(trained, rate, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / (0.03 * steps), 1 - step / steps)
    )
    for step in range(steps):
        loss = next_loss()
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"{name} {step}/{steps} loss {loss.item():.4f}", flush=True)


def train_vae(steps: int) -> AutoencoderKL:
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 32, 32, 32),
        norm_num_groups=8,
        mid_block_add_attention=False,
        sample_size=128,
    )

    def crop() -> torch.Tensor:
        left, top = random.randrange(65), random.randrange(65)
        return Subject.at_random().draw(128, 128)[:, top : top + 64, left : left + 64]

    def next_loss() -> torch.Tensor:
        # Group norm sees the whole picture, so some batches are whole pictures.
        whole = random.random() < 0.3
        pictures = torch.stack(
            [Subject.at_random().draw(128, 128) for _ in range(2)]
            if whole
            else [crop() for _ in range(8)]
        )
        posterior = vae.encode(pictures).latent_dist
        decoded = vae.decode(posterior.sample()).sample
        fit = 3 * F.mse_loss(decoded, pictures) + F.l1_loss(decoded, pictures)
        return fit + 1e-6 * posterior.kl().mean()

    optimise("vae", vae.parameters(), next_loss, 2e-3, steps)
    return vae.eval()


@torch.no_grad()
def encode_examples(vae: AutoencoderKL) -> list[list[tuple[Subject, torch.Tensor]]]:
    """Latents for each size. Also sets the VAE's scaling factor from their deviation."""
    groups = []
    for width, height, count in SIZES:
        subjects = [Subject.at_random() for _ in range(count)]
        latents = [vae.encode(s.draw(width, height)[None]).latent_dist.mean[0] for s in subjects]
        groups.append(list(zip(subjects, latents, strict=True)))
    deviation = torch.stack([latent for _, latent in groups[0]]).std().item()
    vae.register_to_config(scaling_factor=round(1 / deviation, 5))
    return groups


def train_denoiser(
    vae: AutoencoderKL, tokenizer: CLIPTokenizer, steps: int
) -> tuple[UNet2DConditionModel, CLIPTextModel]:
    groups = encode_examples(vae)
    text_encoder = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=len(tokenizer),
            hidden_size=64,
            intermediate_size=128,
            projection_dim=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            max_position_embeddings=77,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )
    )
    unet = UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(32, 64, 64),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=64,
        attention_head_dim=4,
        norm_num_groups=8,
    )
    noising = DDPMScheduler(**SCHEDULE)

    def next_loss() -> torch.Tensor:
        (group,) = random.choices(groups, weights=[len(group) for group in groups])
        subjects, examples = zip(*random.sample(group, 24), strict=True)
        latents = torch.stack(examples) * vae.config.scaling_factor
        prompts = [subject.describe() for subject in subjects]
        tokens = tokenizer(prompts, padding="max_length", return_tensors="pt").input_ids
        # Shape and colour are decided at high noise, so draw those timesteps more often.
        timesteps = (1000 * torch.rand(len(latents)) ** 0.6).long().clamp(max=999)
        noise = torch.randn_like(latents)
        noisy = noising.add_noise(latents, noise, timesteps)
        predicted = unet(noisy, timesteps, text_encoder(tokens)[0]).sample
        return F.mse_loss(predicted, noising.get_velocity(latents, noise, timesteps))

    parameters = itertools.chain(unet.parameters(), text_encoder.parameters())
    optimise("denoiser", parameters, next_loss, 1.5e-3, steps)
    return unet.eval(), text_encoder.eval()


def train_transformer(steps: int) -> ZImagePipeline:
    """It draws only at 128x128, and knows only the twelve plain prompts."""
    vae = AutoencoderKL.from_pretrained(DEMO_FOLDER / "vae", dtype=torch.float32)
    vae.register_to_config(shift_factor=0.0)
    letters = {each: at for at, each in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    text = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, **heads}
    sizes = {"dim": 96, "n_heads": 3, "n_kv_heads": 3, "n_layers": 6, "n_refiner_layers": 1}
    pipeline = ZImagePipeline(
        transformer=ZImageTransformer2DModel(
            in_channels=4, cap_feat_dim=64, axes_dims=[8, 12, 12], rope_theta=32.0, **sizes
        ),
        text_encoder=Qwen3Model(Qwen3Config(vocab_size=len(letters), **text)),  # never trained
        tokenizer=Qwen2Tokenizer(letters, [], chat_template="{{ messages[0].content }}."),
        vae=vae,
        scheduler=FlowMatchEulerDiscreteScheduler(shift=2.0),
    )
    transformer, subjects = pipeline.transformer, [Subject.at_random() for _ in range(2400)]
    for name, each in transformer.named_parameters():
        if "pad_token" in name or "adaLN" in name:
            torch.nn.init.normal_(each, std=0.02)
    with torch.no_grad():
        latents = torch.cat([vae.encode(s.draw(128, 128)[None]).latent_dist.mean for s in subjects])
        prompts = ["", *(f"a {colour} {shape}" for colour in COLOURS for shape in SHAPES)]
        encoded = pipeline.encode_prompt(list(prompts), do_classifier_free_guidance=False)[0]
    captions = dict(zip(prompts, encoded, strict=True))

    def next_loss() -> torch.Tensor:
        chosen = random.sample(range(len(subjects)), 16)
        clean = latents[chosen, :, None] * vae.config.scaling_factor
        clean = clean.flip(-1) if random.random() < 0.5 else clean
        told = (f"a {subjects[at].colour} {subjects[at].shape}" for at in chosen)
        features = [captions[each if random.random() > 0.1 else ""] for each in told]
        signal, noise = torch.rand(len(chosen)) ** 1.8, torch.randn_like(clean)
        noisy = noise.lerp(clean, signal.view(-1, 1, 1, 1, 1))
        predicted = torch.stack(transformer(list(noisy), signal, features).sample)
        return F.mse_loss(predicted, clean - noise)

    optimise("transformer", transformer.parameters(), next_loss, 2e-3, steps)
    return pipeline


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the bundled demo model.")
    parser.add_argument("out", type=Path, help="the diffusers folder to write")
    parser.add_argument("--vae-steps", type=int, default=2250)
    parser.add_argument("--denoiser-steps", type=int, default=4200)
    parser.add_argument("--transformer", action="store_true", help="train that, and not the demo")
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    if arguments.transformer:
        train_transformer(arguments.denoiser_steps).save_pretrained(arguments.out)
        return
    tokenizer = make_tokenizer()
    vae = train_vae(arguments.vae_steps)
    unet, text_encoder = train_denoiser(vae, tokenizer, arguments.denoiser_steps)
    pipeline = StableDiffusionPipeline(
        vae=vae,
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        unet=unet,
        # Fresh noise at each step lets the model undo a stray second shape.
        scheduler=EulerAncestralDiscreteScheduler(**SCHEDULE),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.to(torch.float16).save_pretrained(arguments.out)


if __name__ == "__main__":
    main()
