"""What people bring from AUTOMATIC1111 and ComfyUI, and references that share no code with ours."""

import diffusers
import torch
import transformers
from safetensors.torch import save_file

from tests.support.pictures import diffusers_pipeline
from tests.support.zoo import photo, seeded

IMAGE_WIDTH, PATCH_WIDTH = 24, 32


def weighted_arguments(pipeline, start, pieces, restores=lambda factor: 0.5 <= factor <= 2):
    """The published formula. Each piece is a list of texts with their weights."""
    is_xl, encoded, made = hasattr(pipeline, "text_encoder_2"), [], {}
    for end in ("", "_2")[: 1 + is_xl]:
        tokenizer, encoder = (getattr(pipeline, n + end) for n in ("tokenizer", "text_encoder"))
        length, rows = tokenizer.model_max_length, []
        for piece in pieces:
            pairs = [(n, w) for text, w in piece for n in tokenizer(text).input_ids[1:-1]]
            pairs = [(tokenizer.bos_token_id, 1), *pairs, (tokenizer.eos_token_id, 1)]
            ids, weights = zip(
                *pairs, *[(tokenizer.pad_token_id, 1)] * (length - len(pairs)), strict=True
            )
            result = encoder(torch.tensor([ids]), output_hidden_states=True)
            plain = result.hidden_states[-2] if is_xl else result.last_hidden_state
            scaled = plain * torch.tensor(weights)[:, None]
            factor = plain.mean() / scaled.mean()
            rows.append(scaled * factor if restores(factor) else scaled)
            if end:
                made.setdefault(f"{start}pooled_prompt_embeds", result.text_embeds)
        encoded.append(torch.cat(rows, 1))
    return made | {f"{start}prompt_embeds": torch.cat(encoded, -1)}


def drawn(pipeline, request, **arguments):
    sizes = {name: request[name] for name in ("width", "height", "guidance_scale")}
    noise = torch.Generator().manual_seed(request["seed"])
    steps = request["steps"]
    return pipeline(**sizes, num_inference_steps=steps, generator=noise, **arguments).images[0]


def tiny_autoencoder(like):
    """Fresh weights give a flat picture, so they are made larger."""
    levels = len(like.config.block_out_channels)
    widths = {f"{each}_block_out_channels": (32,) * levels for each in ("encoder", "decoder")}
    depths = {f"num_{each}_blocks": (1,) * levels for each in ("encoder", "decoder")}
    with seeded():
        vae = diffusers.AutoencoderTiny(
            latent_channels=like.config.latent_channels, **widths, **depths
        )
    for each in vae.parameters():
        each.data *= 1.7
    vae.decoder.layers[-1].bias.data += 0.5
    return vae


def write_image_encoder(folder):
    sizes = {"hidden_size": PATCH_WIDTH, "intermediate_size": 32, "projection_dim": IMAGE_WIDTH}
    config = transformers.CLIPVisionConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=2, image_size=32, patch_size=8
    )
    with seeded():
        transformers.CLIPVisionModelWithProjection(config).save_pretrained(folder)


def write_ip_adapter(path, unet, is_plus):
    """In its makers' names: a safetensors file is flat, and a pickle has two tables."""
    width = unet.config.cross_attention_dim
    sizes = {"proj.weight": (4 * width, IMAGE_WIDTH), "proj.bias": (4 * width,)}
    norms = {"norm": width}
    if is_plus:
        sizes = {"latents": (1, 16, 64), "proj_in.weight": (64, PATCH_WIDTH), "proj_in.bias": (64,)}
        sizes |= {"proj_out.weight": (width, 64), "proj_out.bias": (width,)}
        norms = {"norm_out": width}
        for at in (f"layers.{each}" for each in range(4)):
            norms |= dict.fromkeys([f"{at}.0.norm1", f"{at}.0.norm2", f"{at}.1.0"], 64)
            linear = {"0.to_q": (128, 64), "0.to_kv": (256, 64), "0.to_out": (64, 128)}
            linear |= {"1.1": (256, 64), "1.3": (64, 256)}
            sizes |= {f"{at}.{name}.weight": each for name, each in linear.items()}
    sizes |= {
        f"{name}.{end}": (each,) for name, each in norms.items() for end in ("weight", "bias")
    }
    crossing = (
        (at, unet.get_submodule(name.removesuffix(".processor")))
        for at, name in enumerate(unet.attn_processors)
        if "attn2" in name
    )
    layers = {
        f"{at}.to_{n}_ip.weight": each.to_k.weight.shape for at, each in crossing for n in "kv"
    }
    with seeded(len(path.name)):
        tables = {
            name: {
                key: torch.randn(size) / (size[-1] ** 0.5 if size[1:] else 1)
                for key, size in own.items()
            }
            for name, own in {"image_proj": sizes, "ip_adapter": layers}.items()
        }
    if path.suffix == ".bin":
        torch.save(tables, path)
    else:
        save_file(
            {f"{n}.{key}": t for n, table in tables.items() for key, t in table.items()}, path
        )


class Brought:
    """Embeddings, IP-Adapters and a tiny VAE for the zoo's `sd` and `sdxl`."""

    def __init__(self, zoo, home):
        self.zoo, self.home = zoo, home
        (home / "embeddings" / "styles").mkdir(parents=True)
        write_image_encoder(home / "models" / "image_encoder")
        (home / "sdxl_models").mkdir()
        self.adapters = {
            "sd": home / "models/plain.bin",
            "sd-plus": home / "models/plus.safetensors",
            "sdxl": home / "sdxl_models/plain.safetensors",
            "sdxl-plus": home / "sdxl_models/the-plus.bin",
        }
        pipelines = {name: diffusers_pipeline(zoo.home / name) for name in ("sd", "sdxl")}
        for name, path in self.adapters.items():
            write_ip_adapter(path, pipelines[name.removesuffix("-plus")].unet, "plus" in name)
        tiny_autoencoder(pipelines["sd"].vae).save_pretrained(home / "tiny")
        encoders = (
            pipelines["sd"].text_encoder,
            pipelines["sdxl"].text_encoder,
            pipelines["sdxl"].text_encoder_2,
        )
        with seeded():
            ours, *xl = (torch.randn(3, each.config.hidden_size) for each in encoders)
        self.vectors = {"sd": [ours], "sdxl": xl}
        held = {"string_to_token": {"*": 265}, "string_to_param": {"*": torch.nn.Parameter(ours)}}
        torch.save(held | {"name": "x", "step": 5}, home / "embeddings/styles/Bad-Hands_v2.pt")
        save_file(
            dict(zip(("clip_l", "clip_g"), xl, strict=True)), home / "embeddings/xl neg.safetensors"
        )

    def settings(self, *models):
        usual = self.zoo.settings()
        return {
            "models": {name: usual["models"][name] for name in models},
            "controlnets": {"edges": usual["controlnets"]["edges"]},
            "lora_dir": usual["lora_dir"],
            "embedding_dir": self.home / "embeddings",
            "ip_adapters": {name: str(path) for name, path in self.adapters.items()},
            "vaes": {"tiny": str(self.home / "tiny"), "sharp": usual["vaes"]["sharp"]},
        }

    def with_embedding(self, model):
        """diffusers' pipeline, which knows it as <e>."""
        pipeline = diffusers_pipeline(self.zoo.home / model)
        for end, vectors in zip(("", "_2"), self.vectors[model], strict=False):
            parts = {n: getattr(pipeline, n + end) for n in ("tokenizer", "text_encoder")}
            pipeline.load_textual_inversion({"<e>": vectors}, **parts)
        return pipeline

    def with_image_prompts(self, request, task=diffusers.AutoPipelineForText2Image, **arguments):
        given = request["image_prompts"]
        paths = [self.adapters[each["name"]] for each in given]
        encoder = transformers.CLIPVisionModelWithProjection.from_pretrained(
            self.home / "models/image_encoder"
        )
        processor = transformers.CLIPImageProcessorPil(size=32, crop_size=32)
        pipeline = task.from_pretrained(
            self.zoo.home / request["model"], image_encoder=encoder, feature_extractor=processor
        )
        pipeline.set_progress_bar_config(disable=True)
        pipeline.load_ip_adapter(
            str(self.home), [p.parent.name for p in paths], [p.name for p in paths]
        )
        pipeline.set_ip_adapter_scale([each.get("scale", 1.0) for each in given])
        images = [each["image"] for each in given]
        return drawn(
            pipeline, request, prompt=request["prompt"], ip_adapter_image=images, **arguments
        )


def image_prompts(model):
    return [
        {"name": model, "image": photo((80, 48)), "scale": 0.7},
        {"name": f"{model}-plus", "image": photo(turn=90)},
    ]
