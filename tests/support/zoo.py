"""Every family with its add-ons, and what diffusers alone draws for a request to one."""

import inspect
from contextlib import contextmanager

import diffusers
import torch
from PIL import Image, ImageDraw

from tests.support import families, loras
from tests.support.checkpoints import tiny_vae
from tests.support.pictures import diffusers_pipeline

CONTROLNETS = {"edges": "sd", "depth": "sd", "xl-edges": "sdxl"}
LORAS = {"ink": "sd", "oil": "sd", "xl-ink": "sdxl", "sd3-ink": "sd3", "flux-ink": "flux"}
_TASKS = {"text": "Text2Image", "image": "Image2Image", "inpaint": "Inpainting"}


@contextmanager
def seeded(seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def photo(size=(64, 64), turn=0):
    bands = Image.linear_gradient("L"), Image.radial_gradient("L")
    image = Image.merge("RGB", [*bands, bands[0].rotate(90)])
    ImageDraw.Draw(image).ellipse((30, 20, 150, 110), "yellow")
    return image.rotate(turn).resize(size)


def mask(size=(64, 64)):
    image = Image.new("RGB", (8, 8))
    image.paste("white", (1, 2, 6, 7))
    return image.resize(size, Image.Resampling.NEAREST)


class Zoo:
    def __init__(self, home, device="cpu", dtype=torch.float32):
        self.home, self.device, self.dtype = home, device, dtype

    def write(self):
        home = self.home
        with seeded():
            for name, write in families.WRITERS.items():
                write(home / name)
                families.sharpen(home / name)
            for name, model in CONTROLNETS.items():
                families.write_controlnet(home / name, home / model)
            pooling = {"global_pool_conditions": True}
            families.write_controlnet(home / "shuffle", home / "sd", **pooling)
            families.alive(tiny_vae).save_pretrained(home / "sharp")
            for name, model in LORAS.items():
                tensors = loras.in_peft_style(loras.train(diffusers_pipeline(home / model)))
                loras.save(tensors, home / "loras" / f"{name}.safetensors")
        return self

    def settings(self):
        models = {name: {"source": str(self.home / name)} for name in families.WRITERS}
        for name in ("kandinsky", "cascade"):
            models[name]["prior"] = str(families.prior_of(self.home / name))
        return {
            "models": models,
            "controlnets": {name: str(self.home / name) for name in (*CONTROLNETS, "shuffle")},
            "vaes": {"sharp": str(self.home / "sharp")},
            "lora_dir": self.home / "loras",
        }

    def draw(self, *, keep_unmasked=True, **request):
        """Takes the client's options. Those with defaults of warmkiln's own must be given."""
        raw = self._raw(**request)
        if not (keep_unmasked and "mask_image" in request):
            return raw
        image, shades = (
            request[name].resize(raw.size, Image.Resampling.LANCZOS)
            for name in ("init_image", "mask_image")
        )
        return Image.composite(raw, image, shades.convert("1", dither=Image.Dither.NONE))

    def _raw(self, *, model, seed, hires=None, refiner=None, **request):
        if hires:
            size = {"width": hires["width"], "height": hires["height"]}
            small = self._pass(model, _noise(seed), **request)
            request |= size | {"strength": hires["strength"], "init_image": small}
            request |= {"again": True} if model == "kandinsky" else {}
        noise = _noise(seed)
        if not refiner:
            return self._pass(model, noise, **request)
        hand_over = {"denoising_end": refiner["start"], "output_type": "latent"}
        latents = self._pass(model, noise, **request, **hand_over)
        kept = "prompt", "negative_prompt", "steps", "guidance_scale", "width", "height"
        rest = {name: request[name] for name in (*kept, "mask_image") if name in request}
        vae = diffusers.AutoencoderKL.from_pretrained(self.home / model / "vae")
        rest |= {"image": latents[None], "denoising_start": refiner["start"]}
        task = "inpaint" if "mask_image" in rest else "image"
        return self._call(self._pipeline(refiner["model"], task, vae=vae), noise, **rest)

    def _pass(self, model, noise, init_image=None, controls=(), vae="", loras=(), **request):
        def sized(image):
            return image.resize((request["width"], request["height"]), Image.Resampling.LANCZOS)

        task = "inpaint" if "mask_image" in request else "image" if init_image else "text"
        if "mask_image" in request:
            request["mask_image"] = sized(request["mask_image"])
        if model in ("kandinsky", "cascade"):
            return self._in_two_stages(model, noise, init_image and sized(init_image), **request)
        request |= {"image": sized(init_image)} if init_image else {}
        parts = {"vae": diffusers.AutoencoderKL.from_pretrained(self.home / vae)} if vae else {}
        if controls:
            load = diffusers.ControlNetModel.from_pretrained
            parts["controlnet"] = [load(self.home / each["name"]) for each in controls]
            request["control_image" if init_image else "image"] = [
                sized(each["image"]) for each in controls
            ]
            request["controlnet_conditioning_scale"] = [each.get("scale", 1.0) for each in controls]
        request |= {"max_sequence_length": 256} if model == "schnell" else {}  # as its card says
        pipeline = self._pipeline(model, task, **parts)
        for each in loras:
            file = f"{each['name']}.safetensors"
            pipeline.load_lora_weights(self.home / "loras", each["name"], weight_name=file)
        if loras:
            pipeline.set_adapters(*([each[key] for each in loras] for key in ("name", "scale")))
        return self._call(pipeline, noise, **request)

    def _in_two_stages(self, model, noise, image, *, prior_steps, again=False, **request):
        prior = diffusers_pipeline(families.prior_of(self.home / model))
        prior.to(self.device, self.dtype)
        texts = {name: request.pop(name, None) for name in ("prompt", "negative_prompt")}
        shared = {"num_inference_steps": prior_steps, "generator": noise, **texts}
        if model == "cascade":
            own = {name: request.pop(name) for name in ("width", "height", "guidance_scale")}
            result = prior(**shared, **own, images=image and [image])
            request |= {"image_embeddings": result.image_embeddings, **texts}
            decoder = diffusers.StableCascadeDecoderPipeline(  # it cannot read its own index
                decoder=families.StableCascadeUNet.from_pretrained(self.home / model / "decoder"),
                vqgan=families.PaellaVQModel.from_pretrained(self.home / model / "vqgan"),
                **{
                    name: getattr(prior, name)
                    for name in ("tokenizer", "text_encoder", "scheduler")
                },
            )
            return self._call(decoder.to(self.dtype), noise, **request)
        shared["generator"] = [noise] * (2 if texts["negative_prompt"] else 1)
        request |= dict(prior(**shared))
        if again:  # a second pass keeps the prior's result, and starts from the seed
            noise.manual_seed(noise.initial_seed())
        decoder = diffusers_pipeline(self.home / model)
        if image:
            decoder = diffusers.KandinskyV22Img2ImgPipeline(**decoder.components)
            request |= {"image": image, "width": None, "height": None}
        return self._call(decoder.to(self.dtype), noise, **request)

    def _pipeline(self, model, task, **parts):
        kind = getattr(diffusers, f"AutoPipelineFor{_TASKS[task]}")
        pipeline = kind.from_pretrained(self.home / model, dtype=self.dtype, **parts)
        if encoder := pipeline.text_encoder:
            # For clip_skip, diffusers still looks for what transformers 4 had.
            vars(encoder).setdefault("text_model", getattr(encoder, "text_model", encoder))
        return pipeline

    def _call(self, pipeline, noise, steps, make_scheduler=None, **arguments):
        pipeline.to(self.device).set_progress_bar_config(disable=True)
        if make_scheduler:
            own = diffusers.EulerDiscreteScheduler.from_config(pipeline.scheduler.config)
            vars(pipeline)["scheduler"] = make_scheduler(own, noise)
        if "width" not in inspect.signature(pipeline.__call__).parameters:
            arguments = {k: v for k, v in arguments.items() if k not in ("width", "height")}
        if arguments.get("clip_skip"):
            arguments |= _skipping_in_the_negative(pipeline, arguments)
        return pipeline(num_inference_steps=steps, generator=noise, **arguments).images[0]


def _skipping_in_the_negative(pipeline, arguments):
    """diffusers skips layers only for the prompt."""
    text = arguments.pop("negative_prompt", "")
    if not text and pipeline.config.get("force_zeros_for_empty_prompt"):
        return {}
    given = {"prompt": text, "prompt_2": None, "prompt_3": None, "device": pipeline.device}
    given |= {"num_images_per_prompt": 1, "do_classifier_free_guidance": False}
    taken = inspect.signature(pipeline.encode_prompt).parameters
    embeds, _, *pooled = pipeline.encode_prompt(
        **{name: given[name] for name in given if name in taken}, clip_skip=arguments["clip_skip"]
    )
    made = {"negative_prompt_embeds": embeds}
    return made | ({"negative_pooled_prompt_embeds": pooled[0]} if pooled else {})


def _noise(seed):
    return torch.Generator("cpu").manual_seed(seed)
