"""The transformer models with a LoRA each, their cases, and what diffusers alone draws for one."""

import copy
import functools
import inspect
import sys
import zlib
from contextlib import ExitStack, contextmanager
from unittest import mock

import diffusers
import torch
from PIL import Image

from tests.support import controlnets, loras, transformer_models
from tests.support.cases import HIRES, IMAGE, MASK, Case
from tests.support.zoo import photo, seeded

MODELS = tuple(transformer_models.PIPELINES)
# Beside each model's own pipeline, which does text and edits.
_PIPELINES = {
    "ZImagePipeline": ("ZImageImg2ImgPipeline", "ZImageInpaintPipeline"),
    "QwenImagePipeline": ("QwenImageImg2ImgPipeline", "QwenImageInpaintPipeline"),
    "FluxPipeline": ("FluxImg2ImgPipeline", "FluxInpaintPipeline"),
    "StableDiffusion3Pipeline": (
        "StableDiffusion3Img2ImgPipeline",
        "StableDiffusion3InpaintPipeline",
    ),
    "Flux2KleinPipeline": (None, "Flux2KleinInpaintPipeline"),
    "FluxFillPipeline": (None, "FluxFillPipeline"),
    "FluxKontextPipeline": (None, "FluxKontextInpaintPipeline"),
    "QwenImageEditPipeline": (None, "QwenImageEditInpaintPipeline"),
}
UNGUIDED = {"z-image-turbo": 0.0, "krea2-turbo": 0.0, "klein": 1.0, "klein-wide": 1.0}
UNGUIDED |= {"flux3-distilled": 1.0}
EDIT_ONLY = "qwen-edit", "qwen-edit-plus"
# They enlarge a reference of other proportions than the output to a megapixel, which takes seconds.
MEGAPIXEL = (*EDIT_ONLY, "qwen-2.1", "kontext")
LONG_PROMPT = "a blue square beside a yellow triangle, " * 3
REFERENCE = {"reference_images": [photo((96, 64))]}


class TransformerZoo:
    def __init__(self, home):
        self.home = home
        self.pipeline = functools.cache(self._write)

    def _write(self, model):
        with seeded(zlib.crc32(model.encode())):
            pipeline = transformer_models.make(model)
            transformer_models.save(pipeline, self.home / model)
            tensors = loras.trained(copy.deepcopy(pipeline.transformer), ["to_q", "to_v"])
        loras.save(loras.in_peft_style({"transformer": tensors}), self.lora_file(model))
        return pipeline

    def lora_file(self, name):
        return self.home / "loras" / f"{name}.safetensors"

    def settings(self, *models, nets=()):
        for model in models:
            self.pipeline(model)
        named = {"models": {m: str(self.home / m) for m in models}, "lora_dir": self.home / "loras"}
        return named | ({"controlnets": controlnets.written(nets, self.home)} if nets else {})

    def draw(self, *, model, seed, hires=None, **request):
        """Takes the client's options, and gives the image of that seed."""
        again = hires | {"init_image": self._pass(model, seed, **request)} if hires else {}
        raw = self._pass(model, seed, **request | again)
        if "mask_image" not in request:
            return raw
        image, mask = (
            request[name].resize(raw.size, Image.Resampling.LANCZOS)
            for name in ("init_image", "mask_image")
        )
        return Image.composite(raw, image, mask.convert("1", dither=Image.Dither.NONE))

    def draw_with(self, weights, part="transformer", **request):
        """As if the part had these weights."""
        pipeline = self.pipeline(request["model"])
        own = getattr(pipeline, part)
        vars(pipeline)[part] = changed = copy.deepcopy(own)
        try:
            assert not changed.load_state_dict(weights, strict=False).unexpected_keys
            return self.draw(**request)
        finally:
            vars(pipeline)[part] = own

    def _pass(self, model, seed, *, steps, loras=(), reference_images=(), read_at=None, **request):
        """`read_at` is the size that the first reference is read at."""
        size, task = (request["width"], request["height"]), len(request.keys() & {*IMAGE, *MASK})
        pipeline = self._for_task(model, task - 1 if task else 0)
        pictures = request.keys() & {"init_image", "mask_image"}
        request |= {name: request[name].resize(size, Image.Resampling.LANCZOS) for name in pictures}
        request |= {"image": request.pop("init_image")} if task else {}
        if references := list(reference_images):
            if references[0].width * size[1] == references[0].height * size[0]:
                read_at = read_at or size
            if read_at:
                references[0] = references[0].resize(read_at, Image.Resampling.LANCZOS)
            request["image_reference" if task else "image"] = (
                references if references[1:] else references[0]
            )
        for each in loras:
            pipeline.transformer = copy.deepcopy(pipeline.transformer)
            pipeline.transformer.load_lora_adapter(self.lora_file(each["name"]), adapter_name="a")
            pipeline.transformer.set_adapters("a", each["scale"])
        request |= {"num_inference_steps": steps, "generator": torch.Generator().manual_seed(seed)}
        if controls := request.pop("controls", None):
            pipeline, request = controlnets.steered(pipeline, controls, request)
        if make_scheduler := request.pop("make_scheduler", None):
            vars(pipeline)["scheduler"] = make_scheduler(pipeline.scheduler, request["generator"])
        if isinstance(pipeline, diffusers.ModularPipeline):
            scale = request.pop("guidance_scale")
            if hasattr(pipeline, "guider"):
                pipeline.guider = pipeline.guider.new(guidance_scale=scale)
            return pipeline(**request, output="images")[0]
        request = _as_its_card_says(model, pipeline, request, task)
        with ExitStack() as changes:
            if model.startswith("qwen-edit"):
                changes.enter_context(_with_positions_in_pictures(pipeline))
            if read_at and model == "kontext":
                request["_auto_resize"] = False
            elif read_at:
                changes.enter_context(_keeping_size(model, pipeline, references[0]))
            return pipeline(**request).images[0]

    def _for_task(self, model, task):
        pipeline = copy.copy(self.pipeline(model))
        if task:
            kind = getattr(diffusers, _PIPELINES[type(pipeline).__name__][task - 1])
            given = {**pipeline.config, **pipeline.components}
            pipeline = kind(
                **{n: given[n] for n in inspect.signature(kind).parameters if n in given}
            )
        pipeline.set_progress_bar_config(disable=True)
        return pipeline


@contextmanager
def _with_positions_in_pictures(pipeline):
    """As in transformers 4, which Qwen-Image Edit was made with."""

    def add_types(encoder, arguments, keywords):
        types = pipeline.processor.create_mm_token_type_ids(keywords["input_ids"].tolist())
        return arguments, keywords | {"mm_token_type_ids": torch.tensor(types)}

    with pipeline.text_encoder.register_forward_pre_hook(add_types, with_kwargs=True):
        yield


def _keeping_size(model, pipeline, picture):
    """Changes the function with which diffusers chooses that reference's size."""
    if not model.startswith("qwen"):
        processor = pipeline.image_processor
        shrink = processor._resize_to_target_area
        return mock.patch.object(
            processor,
            "_resize_to_target_area",
            lambda image, area: image if image is picture else shrink(image, area),
        )
    module = sys.modules[type(pipeline).__module__]
    usual = module.calculate_dimensions

    def dimensions(area, ratio):
        own = usual(area, ratio)
        is_kept = area == 1024**2 and ratio == picture.width / picture.height
        return (*picture.size, *own[2:]) if is_kept else own

    if model == "qwen-edit":  # its language model still sees a megapixel
        seen = usual(1024**2, picture.width / picture.height)[:2]
        enlarged, encode = picture.resize(seen, Image.Resampling.LANCZOS), pipeline.encode_prompt
        vars(pipeline)["encode_prompt"] = lambda **given: encode(**given | {"image": enlarged})
    return mock.patch.object(module, "calculate_dimensions", dimensions)


def _as_its_card_says(model, pipeline, request, task):
    if model.startswith("qwen"):
        request["true_cfg_scale"] = request.pop("guidance_scale")
        request.setdefault("negative_prompt", " ")
    if model == "kontext":
        request |= {"max_area": request["width"] * request["height"], "_auto_resize": not task}
    if model == "klein-base" and "negative_prompt" in request:
        request["negative_prompt_embeds"] = pipeline.encode_prompt(request.pop("negative_prompt"))[
            0
        ]
    return request


def request_for(model, **options):
    usual = {
        "model": model,
        "prompt": "a red circle",
        "seed": 7,
        "steps": 3,
        "width": 64,
        "height": 64,
    }
    usual |= {"guidance_scale": UNGUIDED.get(model, 4.0)} | (
        REFERENCE if model in EDIT_ONLY else {}
    )
    return usual | (IMAGE | MASK | {"strength": 1} if model == "fill" else {}) | options


def _cases():
    def add(model, name, feature, **without):
        cases[f"{model}:{name}"] = Case(request_for(model, **without), feature)

    cases, turned = {}, photo((96, 64), turn=180)
    for model in MODELS:
        add(model, "prompt", {"prompt": LONG_PROMPT})
        add(model, "lora", {"loras": [{"name": model, "scale": 1.5}]})
        if model not in UNGUIDED:
            add(model, "guidance", {"guidance_scale": 7.0}, guidance_scale=1.0)
        if model not in (*UNGUIDED, "flux2", "flux", "kontext", "fill"):
            add(model, "negative", {"negative_prompt": LONG_PROMPT})
    for model in ("z-image", "z-image-turbo", "qwen-image", "flux", "sd3"):
        add(model, "image", IMAGE)
        add(model, "inpaint", MASK, **IMAGE)
        add(model, "hires", HIRES, steps=4)
    for model in ("flux2", "klein", "klein-base", "flux3", "flux3-distilled", *MEGAPIXEL):
        add(model, "edit", {"reference_images": [turned]}, **REFERENCE)
    for model in ("flux2", *MEGAPIXEL):
        # What 16 tokens show barely moves the tiny Edits, so there it is against a megapixel.
        other = REFERENCE if model in EDIT_ONLY else {"reference_images": [photo((96, 96))]}
        add(model, "edit-in-place", {"reference_images": [photo((96, 96), 180)]}, **other)
    for model in ("flux2", "klein", "flux3", "qwen-edit-plus", "qwen-2.1"):
        add(
            model,
            "edit-two",
            {"reference_images": [photo((96, 64)), photo((64, 80), 90)]},
            **REFERENCE,
        )
    for model in ("klein", "kontext"):
        add(model, "inpaint", IMAGE | MASK)
        add(
            model,
            "inpaint-reference",
            {"reference_images": [photo((192, 128), 90)]},
            **IMAGE,
            **MASK,
        )
    add("fill", "inpaint", {"mask_image": MASK["mask_image"].rotate(180)})
    add("fill", "hires", HIRES, steps=4)
    whole = {"width": 1024, "height": 1024, "reference_images": [], "steps": 2}
    add(
        "qwen-edit",
        "inpaint",
        {"mask_image": MASK["mask_image"].rotate(180)},
        **IMAGE,
        **MASK,
        **whole,
    )
    return cases


CASES = _cases()
QUICK_CASES = [
    name
    for name, case in CASES.items()
    if "reference_images" not in case.request or case.request["model"] not in MEGAPIXEL
]


def _control_cases():
    def add(model, name, feature, without, **request):
        usual = request_for(model, controls=without, steps=4, **request)
        cases[f"{model}:{name}"] = Case(usual, feature)

    cases, control, larger = {}, controlnets.control, {"width": 96, "height": 96}
    for name, (model, _) in controlnets.NETS.items():
        add(model, name, {"controls": [control(name)]}, [control(name, turn=0)], **larger)
    for name in ("flux-edges", "qwen-union", "z-union-2.1"):
        model, whole = controlnets.NETS[name][0], [control(name)]
        add(model, "scale", {"controls": [control(name, scale=0.4)]}, whole)
        add(model, "lora", {"loras": [{"name": model, "scale": 1.5}]}, whole)
        if model != "z-image":  # diffusers' pipeline for that has no such arguments
            add(model, "span", {"controls": [control(name, start=0.25, end=0.75)]}, whole)
            add(model, "two", {"controls": [*whole, control(name, 180, scale=0.7)]}, whole)
    depth = [control("flux-union", mode="depth")]
    add("flux", "mode", {"controls": depth}, [control("flux-union")])
    add("flux", "two-modes", {"controls": [*depth, control("flux-union", 180)]}, depth)
    return cases


CONTROL_CASES = _control_cases()
