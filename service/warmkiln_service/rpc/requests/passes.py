"""A request's task and its passes: the input images, ControlNets, hires and the refiner."""

from dataclasses import dataclass, replace

from PIL import Image

from warmkiln.errors import FailedPreconditionError, InvalidArgumentError
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.config.settings import Settings
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.components.image_attention import MAX_IMAGE_PROMPTS
from warmkiln_service.pipeline.controls.base import Control
from warmkiln_service.pipeline.families.base import Task
from warmkiln_service.pipeline.images.image_prompts import ImagePrompt, LoadedAdapter
from warmkiln_service.pipeline.images.unmasked import WHITE_FROM
from warmkiln_service.pipeline.job import Pass
from warmkiln_service.pipeline.loading.add_on_kinds import CONTROLNET, IP_ADAPTER
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.schedulers import Sampling
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.stages.pipelines import arguments_of
from warmkiln_service.rpc.requests import images, references, shapes, steps, videos
from warmkiln_service.rpc.requests.checks import check_count, check_range, inside
from warmkiln_service.rpc.requests.controls import MAX_CONTROL_SCALE, ignores_its_mode, read_control
from warmkiln_service.rpc.requests.input_images import FlatImage, InputImages
from warmkiln_service.rpc.requests.lazy import lazy_property
from warmkiln_service.rpc.requests.shapes import Size
from warmkiln_service.serving.catalog.repository import ModelRepository

USUAL_REFINER_START = 0.8
_USUAL_HIRES_STRENGTH = 0.5
_RGBA = 4


@dataclass(frozen=True)
class PassReader:
    """Pictures are decoded only when needed, so that other mistakes are refused at once."""

    request: pb.GenerateRequest
    model: Model
    repository: ModelRepository
    limits: Settings
    images: InputImages
    warnings: list[str]

    @lazy_property
    def task(self) -> Task:
        request = self.request
        model = self.model
        if model.traits.video:
            return videos.read_task(request, model)
        if request.mask_image and not request.init_image:
            raise InvalidArgumentError(
                "mask_image needs an init_image: send both", field="mask_image"
            )
        task: Task = (
            "image" if request.init_image else "edit" if request.reference_images else "text"
        )
        references.check_references(request, model, "inpaint" if request.init_image else task)
        task = "inpaint" if self.images.has_mask else task
        if task in model.traits.tasks:
            return task
        if "edit" in model.traits.tasks:
            field = "mask_image" if task == "inpaint" else references.FIELD
            unset = {"text": "", "image": ", and not as init_image", "inpaint": ", with no mask"}
            fix = f"edits from reference_images: send the picture there{unset[task]}"
        elif model.traits.tasks == ("inpaint",):
            field = "mask_image" if request.init_image else "init_image"
            fix = "is an inpainting model: send init_image and mask_image"
        elif task == "text":
            field = "model"
            fix = "is a refiner: name it in refiner.model, or send init_image"
        else:
            field = "mask_image" if "image" in model.traits.tasks else "init_image"
            fix = f"is a {model.family.name} model that takes no {field}: leave it unset"
        raise InvalidArgumentError(f"{model.name} {fix}", field=field)

    @lazy_property
    def size(self) -> Size:
        """Zero for a side that is the model's."""
        given = self.request.width, self.request.height
        if self.task in ("text", "video") or all(given):
            return given
        if self.model.traits.video:  # a photo is far larger than any video that a model knows
            frame = self.images.image if self.request.init_image else self.images.last_image
            return shapes.of_a_video(self.model, given, (frame.size[0], frame.size[1]))
        # A model that only edits also inpaints at the size that it would edit at.
        if self.task == "edit" or (
            "text" not in self.model.traits.tasks and self.model.traits.references
        ):
            like = (self.references[0] if self.task == "edit" else self.images.image).size
            if not any(given):
                return references.size_like(self.model, like, self.limits)
            return shapes.following(self.model, given, (like[0], like[1]), self.limits, [])
        if not any(given):  # its header is enough to refuse one that is too large
            shapes.following(self.model, given, self.images.stored_size, self.limits, [])
        width, height = self.images.image.size
        return shapes.following(self.model, given, (width, height), self.limits, self.warnings)

    @lazy_property
    def references(self) -> tuple[Image.Image, ...]:
        vae = self.model.parts.get("vae") if self.request.reference_images else None
        return self.images.references(bool(vae and vae.config.get("in_channels") == _RGBA))

    @lazy_property
    def controls(self) -> list[tuple[Part, Control]]:
        check_count("controls", len(self.request.controls), self.limits.max_controls)
        found = []
        for index, given in enumerate(self.request.controls):
            with inside(f"controls[{index}]"):
                net = self.repository.add_on(CONTROLNET, given.name, self.model, "name")
                if self.model.family.controlled:
                    self._check_guidance_reaches_the_unet()
                found.append((net, read_control(given, net)))
            if ignores_its_mode(given, net):
                self.warnings.append(
                    f"controls[{index}].mode had no effect, because {given.name} takes none"
                )
        return found

    @lazy_property
    def ip_adapters(self) -> tuple[LoadedAdapter, ...]:
        check_count("image_prompts", len(self.request.image_prompts), MAX_IMAGE_PROMPTS)
        found = []
        for index, given in enumerate(self.request.image_prompts):
            with inside(f"image_prompts[{index}]"):
                found.append(self.repository.add_on(IP_ADAPTER, given.name, self.model, "name"))
                check_range("scale", given.scale, -MAX_CONTROL_SCALE, MAX_CONTROL_SCALE)
        return tuple(found)

    def image_prompts(self) -> tuple[ImagePrompt, ...]:
        scales = (e.scale if e.HasField("scale") else 1.0 for e in self.request.image_prompts)
        return tuple(
            ImagePrompt(loaded, loaded.pixels_of(self.images.image_prompt(index)), scale)
            for index, (loaded, scale) in enumerate(zip(self.ip_adapters, scales, strict=True))
        )

    def _check_guidance_reaches_the_unet(self) -> None:
        kind = self.model.pipeline_class(self._last_task, controlled=True)
        is_embedded = self.model.traits.guidance == "embedded"
        if is_embedded and not hasattr(kind, "get_guidance_scale_embedding"):
            raise InvalidArgumentError(
                f"{self.model.name} is an LCM model, for which diffusers has ControlNets only in "
                "text to image: leave out the controls, or init_image and hires"
            )

    @property
    def _last_task(self) -> Task:
        again = self.model.redrawing_task(self.task) if self.request.HasField("hires") else None
        return again or self.task

    def first(self, count: int) -> Pass:
        is_set = self.request.HasField("strength")
        strength = self.request.strength
        usual = arguments_of(self.model.pipeline_class(self.task)).get("strength")
        if self.task == "text" or usual is None:
            return Pass(count)
        each = Pass(count, strength if is_set else usual.default)
        steps.check_strength(each.strength, count)
        return each

    def hires(self, first: Size, count: int, sampling: Sampling) -> tuple[Size, Pass]:
        hires = self.request.hires
        model = self.model
        with inside("hires"):
            if not model.redrawing_task(self.task):
                raise InvalidArgumentError(
                    f"a {model.family.name} model cannot redraw an image: leave hires unset"
                )
            size = shapes.hires_size(model, first, hires, self.warnings)
            shapes.check_size(model, size, self.limits)
            strength = hires.strength if hires.HasField("strength") else _USUAL_HIRES_STRENGTH
            each = Pass(hires.steps or count, strength)
            check_range("steps", each.steps, 1, self.limits.max_steps)
            steps.check_sampling(model, sampling, each.steps)
            steps.check_strength(each.strength, each.steps)
        return size, each

    def refiner(self, last: Pass, sampling: Sampling) -> tuple[Model, float]:
        given = self.request.refiner
        base = self.model
        task = self._last_task
        with inside("refiner"):
            refiner = self.repository.model(given.model)
            if "denoising_end" not in arguments_of(base.pipeline_class(task)):
                raise FailedPreconditionError(
                    f"{base.name} is not SDXL, so it cannot have a refiner: leave it unset"
                )
            if self.request.controls and "denoising_end" not in arguments_of(
                base.pipeline_class(task, True)
            ):
                raise InvalidArgumentError(
                    "diffusers cannot hand an image-to-image or hires pass with controls over to a "
                    "refiner: leave one of them out"
                )
            ours, theirs = (
                (each.family, each.latent_scale, each.traits.runs_negative)
                for each in (base, refiner)
            )
            if (
                ours != theirs
                or ("inpaint" if task == "inpaint" else "image") not in refiner.traits.tasks
            ):
                raise FailedPreconditionError(
                    f"{refiner.name} cannot finish what {base.name} began: name an SDXL refiner",
                    field="model",
                )
            start = given.start if given.HasField("start") else USUAL_REFINER_START
            steps.check_hand_over(base, refiner, sampling, last, start)
        return refiner, start

    def with_pictures(self, each: Pass, shape: Shape, is_first: bool, is_last: bool) -> Pass:
        size = (shape.width, shape.height)
        given = self.images
        request = self.request

        def sized(picture: FlatImage) -> Image.Image:
            if is_first and images.is_stretched(picture.size, size):
                self.warnings.append(
                    "{} is {}x{}, and was stretched to {}x{}".format(
                        picture.field, *picture.size, *size
                    )
                )
            return images.resized(picture.pixels, size)

        mask = sized(given.mask) if self.task == "inpaint" and given.mask else None
        if is_first and mask and not any(mask.convert("L").histogram()[WHITE_FROM:]):
            self.warnings.append("mask_image has no white in it, so nothing was repainted")
        is_set = request.HasField("keep_unmasked")
        usual = self.model.defaults.keep_unmasked
        keeps = bool(mask and is_last and (request.keep_unmasked if is_set else usual))
        image = sized(given.image) if keeps or (is_first and request.init_image) else None
        nets = zip((net for net, _ in self.controls), given.controls, strict=True)
        return replace(
            each,
            image=image if is_first else None,
            mask=mask,
            controls=tuple(_as_read_by(net, sized(picture)) for net, picture in nets),
            kept=image if keeps else None,
            references=references.fitted_to(size, self.references, self.model, self.limits),
            last_image=sized(given.last_image) if request.last_image else None,
        )


def _as_read_by(net: Part, picture: Image.Image) -> Image.Image:
    is_grey = net.value.config.get("conditioning_channels") == 1
    return picture.convert("L").convert("RGB") if is_grey else picture
