"""A request's task and its passes: the input images, ControlNets, hires and the refiner."""

from dataclasses import dataclass, replace
from functools import cached_property

from PIL import Image

from warmkiln.errors import FailedPreconditionError, InvalidArgumentError
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.families.base import Task
from warmkiln_service.pipeline.fit import check_controlnet
from warmkiln_service.pipeline.job import Pass
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.script import arguments_of
from warmkiln_service.rpc import images, shapes, steps
from warmkiln_service.rpc.checks import check_count, check_range, inside
from warmkiln_service.rpc.shapes import Size
from warmkiln_service.serving.catalogue import Catalogue
from warmkiln_service.settings import Settings

MAX_CONTROL_SCALE = 10
USUAL_REFINER_START = 0.8
_USUAL_HIRES_STRENGTH = 0.5


@dataclass(frozen=True)
class PassReader:
    """Pictures are decoded only when needed, so that other mistakes are refused at once."""

    request: pb.GenerateRequest
    model: Model
    catalogue: Catalogue
    limits: Settings
    warnings: list[str]

    @cached_property
    def task(self) -> Task:
        request, model = self.request, self.model
        if request.mask_image and not request.init_image:
            raise InvalidArgumentError(
                "mask_image needs an init_image: send both", field="mask_image"
            )
        task: Task = "inpaint" if request.mask_image else "image" if request.init_image else "text"
        if task in model.traits.tasks:
            return task
        if model.traits.tasks == ("inpaint",):
            field = "mask_image" if request.init_image else "init_image"
            fix = "is an inpainting model: send init_image and mask_image"
        elif task == "text":
            field, fix = "model", "is a refiner: name it in refiner.model, or send init_image"
        else:
            field = "mask_image" if "image" in model.traits.tasks else "init_image"
            fix = f"is a {model.family.name} model that takes no {field}: leave it unset"
        raise InvalidArgumentError(f"{model.name} {fix}", field=field)

    @cached_property
    def size(self) -> Size:
        """Zero for a side that is the model's."""
        given = self.request.width, self.request.height
        if self.task == "text" or all(given):
            return given
        return shapes.following(self.model, given, self._image.size, self.limits, self.warnings)

    def controlnets(self) -> tuple[tuple[Part, ...], tuple[float, ...]]:
        check_count("controls", len(self.request.controls), self.limits.max_controls)
        nets, scales = [], []
        for index, control in enumerate(self.request.controls):
            with inside(f"controls[{index}]"):
                nets.append(self.catalogue.controlnets.get(control.name, "name"))
                check_controlnet(self.model, control.name, nets[-1])
                self._check_guidance_reaches_the_unet()
                scales.append(control.scale if control.HasField("scale") else 1.0)
                check_range("scale", scales[-1], -MAX_CONTROL_SCALE, MAX_CONTROL_SCALE)
        return tuple(nets), tuple(scales)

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
        return "image" if self.request.HasField("hires") and self.task == "text" else self.task

    def first(self, count: int) -> Pass:
        is_set, strength = self.request.HasField("strength"), self.request.strength
        usual = arguments_of(self.model.pipeline_class(self.task)).get("strength")
        if self.task == "text" or usual is None:
            if is_set:
                self.warnings.append("strength had no effect, because no image is being changed")
            return Pass(count)
        each = Pass(count, strength if is_set else usual.default)
        steps.check_strength(each.strength, count)
        return each

    def hires(self, first: Size, count: int, scheduler: str) -> tuple[Size, Pass]:
        hires, model = self.request.hires, self.model
        with inside("hires"):
            task: Task = "inpaint" if self.task == "inpaint" else "image"
            if task not in model.traits.tasks or "strength" not in arguments_of(
                model.pipeline_class(task)
            ):
                raise InvalidArgumentError(
                    f"a {model.family.name} model cannot redraw an image: leave hires unset"
                )
            size = shapes.hires_size(model, first, hires, self.warnings)
            shapes.check_size(model, size, self.limits)
            strength = hires.strength if hires.HasField("strength") else _USUAL_HIRES_STRENGTH
            each = Pass(hires.steps or count, strength)
            check_range("steps", each.steps, 1, self.limits.max_steps)
            steps.check_scheduler(model, scheduler, each.steps)
            steps.check_strength(each.strength, each.steps)
        return size, each

    def refiner(self, last: Pass, scheduler: str) -> tuple[Model, float]:
        given, base = self.request.refiner, self.model
        task = self._last_task
        with inside("refiner"):
            refiner = self.catalogue.models.get(given.model, "model")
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
                (each.family, each.latent_scale, each.traits.doubles_rows)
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
            steps.check_hand_over(base, refiner, scheduler, last, start)
        return refiner, start

    def with_pictures(self, each: Pass, size: Size, is_first: bool) -> Pass:
        def sized(field: str, image: Image.Image) -> Image.Image:
            if is_first and images.is_stretched(image, size):
                self.warnings.append(
                    f"{field} is {image.width}x{image.height}, and was stretched to "
                    f"{size[0]}x{size[1]}"
                )
            return images.resized(image, size)

        return replace(
            each,
            image=sized("init_image", self._image) if is_first and self.task != "text" else None,
            mask=sized("mask_image", self._mask) if self.task == "inpaint" else None,
            controls=tuple(sized(field, image) for field, image in self._controls.items()),
        )

    @cached_property
    def _image(self) -> Image.Image:
        return self._open("init_image", self.request.init_image).decoded("white", is_photo=True)

    @cached_property
    def _mask(self) -> Image.Image:
        mask = self._open("mask_image", self.request.mask_image).decoded("black", is_photo=False)
        if not any(mask.convert("L").histogram()[128:]):
            self.warnings.append("mask_image has no white in it, so nothing was repainted")
        return mask

    @cached_property
    def _controls(self) -> dict[str, Image.Image]:
        given = {
            f"controls[{at}].image": each.image for at, each in enumerate(self.request.controls)
        }
        return {
            f: self._open(f, data).decoded("black", is_photo=False) for f, data in given.items()
        }

    def _open(self, field: str, data: bytes) -> images.InputImage:
        return images.open_image(field, data, self.limits.max_input_pixels)
