"""Each family with each task, and the comparison with diffusers that they must all pass."""

from dataclasses import dataclass

from tests.support.pictures import EQUAL_DB, psnr
from tests.support.zoo import mask, photo

_USUAL = {"prompt": "a red circle", "seed": 7, "steps": 4, "width": 64, "height": 64}
_BY_MODEL = {
    "turbo": {"guidance_scale": 0.0},
    "schnell": {"guidance_scale": 0.0},
    "kandinsky": {"prior_steps": 3},
    "cascade": {"prior_steps": 3, "width": 128, "height": 128},
    "pixart": {"width": 256, "height": 256},
}
IMAGE = {"init_image": photo(), "strength": 0.75}
MASK = {"mask_image": mask()}
HIRES = {"hires": {"width": 96, "height": 96, "strength": 0.5}}
REFINER = {"refiner": {"model": "refiner", "start": 0.5}}


def request_for(model, **options):
    return {"model": model, "guidance_scale": 4.0} | _USUAL | _BY_MODEL.get(model, {}) | options


def lora(name, scale=1.0):
    return {"loras": [{"name": name, "scale": scale}]}


def control(name, turn=90):
    return {"controls": [{"name": name, "image": photo(turn=turn)}]}


@dataclass(frozen=True)
class Case:
    without: dict
    feature: dict

    @property
    def request(self):
        return self.without | self.feature

    def check(self, kiln, zoo, **options):
        expected, other = zoo.draw(**self.request), zoo.draw(**self.without)
        change = psnr(expected, other.resize(expected.size))
        assert change < EQUAL_DB, "the feature does not change the image"
        result = kiln.generate(**self.request, **options)
        assert psnr(result.images[0], expected) >= EQUAL_DB + 10
        return result


def _cases():
    def add(model, name, feature, **without):
        cases[f"{model}-{name}"] = Case(request_for(model, **without), feature)

    cases, other_prompt = {}, {"prompt": "a blue square " * 12}
    for model in ("sd", "lcm", "sdxl", "turbo", "sd3", "flux", "schnell", "kandinsky", "cascade"):
        add(model, "text", other_prompt)
        add(model, "image", {"init_image": photo()} if model == "cascade" else IMAGE)
        if model not in ("kandinsky", "cascade"):
            add(model, "inpaint", MASK, **IMAGE)
    add("inpainting", "text", other_prompt, **IMAGE, **MASK)
    add("inpainting", "inpaint", {"mask_image": mask().rotate(180)}, **IMAGE, **MASK)
    add("refiner", "image", {"init_image": photo(turn=90)}, **IMAGE)
    add("refiner", "inpaint", MASK, **IMAGE)
    for model, name in {
        "sd": "ink",
        "sdxl": "xl-ink",
        "sd3": "sd3-ink",
        "flux": "flux-ink",
    }.items():
        add(model, "lora", lora(name, 0.8))
        add(model, "hires", HIRES)
        add(model, "lora-hires", lora(name), **HIRES)
    add("kandinsky", "hires", {"hires": {"width": 128, "height": 64, "strength": 0.5}})
    for model in ("sd", "sdxl", "sd3", "kandinsky", "cascade"):
        add(model, "negative", {"negative_prompt": "a blue square"})
    for model in ("sd", "sdxl", "sd3"):
        add(model, "clip-skip", {"clip_skip": 1})
    for model, name in {"sd": "edges", "sdxl": "xl-edges"}.items():
        add(model, "control", control(name), **control(name, turn=0))
        add(model, "control-image", control(name), **IMAGE)
        add(model, "control-inpaint", control(name), **IMAGE, **MASK)
    second = {"name": "depth", "image": photo((32, 32)), "scale": 0.6}
    both = {"controls": [*control("edges")["controls"], second]}
    add("sd", "two-controls", both, **control("edges"))
    add("sd", "control-hires", control("edges"), **HIRES)
    add("sd", "inpaint-hires", HIRES, **IMAGE, **MASK)
    two = {"loras": [{"name": "ink", "scale": 1.0}, {"name": "oil", "scale": -0.5}]}
    add("sd", "two-loras", two, **lora("ink"))
    add("sd", "vae", {"vae": "sharp"}, **IMAGE)
    add("sdxl", "refiner", REFINER)
    add("sdxl", "refiner-inpaint", REFINER, **IMAGE, **MASK)
    add("sdxl", "refiner-control", REFINER, **control("xl-edges"))
    add("sdxl", "refiner-hires", REFINER, hires=HIRES["hires"] | {"strength": 0.75})
    return cases


CASES = _cases()
