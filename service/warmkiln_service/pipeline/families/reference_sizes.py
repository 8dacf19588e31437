"""Keeps a pipeline from resizing a first reference that has the output's size.

A denoiser matches a reference's tokens with the output's by their places. On another grid, the
edit comes out zoomed or cropped.

Each function changes one request's own pipeline, and gives further arguments for its call.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

from PIL.Image import Image

from warmkiln_service.pipeline.shape import Shape

Grid = tuple[int, int, int]  # frames, rows and columns of tokens


def for_kontext(pipeline: Any, references: Sequence[Image], shape: Shape) -> dict[str, Any]:
    return {"_auto_resize": False} if _is_on_the_grid(references, shape) else {}


def for_flux2(pipeline: Any, references: Sequence[Image], shape: Shape) -> dict[str, Any]:
    """Its makers also read a lone reference at more than diffusers' megapixel."""
    usual = pipeline.image_processor
    follows_the_output = len(references) == 1 or _is_on_the_grid(references, shape)

    def shrink(image: Image, area: int) -> Any:
        if follows_the_output and image is references[0]:
            area = max(area, shape.width * shape.height)
        return usual._resize_if_exceeds_area(image, area)

    # The request's pictures were checked as they came, and an output may be smaller.
    _change_image_processor(
        pipeline, _resize_to_target_area=shrink, check_image_input=lambda image: image
    )
    return {}


def for_klein_inpainting(pipeline: Any, task: str) -> None:
    """It would shrink the pictures that it repaints to a megapixel. Only they come as a list."""
    resize = pipeline.image_processor.resize

    def unless_repainted(image: Any, *size: int, **options: Any) -> Any:
        return image if isinstance(image, list) else resize(image, *size, **options)

    if task == "inpaint":
        _change_image_processor(pipeline, resize=unless_repainted)


def for_flux3(pipeline: Any, references: Sequence[Image], shape: Shape) -> dict[str, Any]:
    """Of several, it would shrink each to a megapixel."""
    shrink = pipeline.image_processor._resize_if_exceeds_area

    def unless_first(image: Image, area: int) -> Any:
        return image if image is references[0] else shrink(image, area)

    if _is_on_the_grid(references, shape):
        _change_image_processor(pipeline, _resize_if_exceeds_area=unless_first)
    return {}


def for_qwen_edit(pipeline: Any, references: Sequence[Image], shape: Shape) -> dict[str, Any]:
    """Its language model still sees the picture at the size that it was trained with."""
    if not _is_on_the_grid(references, shape):
        return {}
    usual = pipeline.image_processor
    (first, *others) = references

    def preprocess(image: Image, *size: int) -> Any:
        # The first Edit takes one picture, and has enlarged it by now.
        if image is first or not others:
            return usual.preprocess(first)
        return usual.preprocess(image, *size)

    _change_image_processor(pipeline, preprocess=preprocess)
    _repeat_grid(pipeline.transformer, of_output=0, of_reference=1)
    return {}


def for_qwen_21(pipeline: Any, references: Sequence[Image], shape: Shape) -> dict[str, Any]:
    """Its language model must give a token for each four latents, so both see one size."""
    if not _is_on_the_grid(references, shape):
        return {}
    usual = pipeline.image_processor
    first = references[0].convert("RGBA")

    def keeping(method: Any, image: Image, width: int, height: int) -> Any:
        if image is first:
            width, height = first.size
        return method(image, width=width, height=height)

    _change_image_processor(
        pipeline,
        resize=partial(keeping, usual.resize),
        preprocess=partial(keeping, usual.preprocess),
    )
    vars(pipeline)["processor"] = partial(pipeline.processor, do_resize=False)
    _repeat_grid(pipeline.transformer, of_output=-1, of_reference=0)
    return {"image": [first, *references[1:]]}


def _is_on_the_grid(references: Sequence[Image], shape: Shape) -> bool:
    return references[0].size == (shape.width, shape.height)


def _change_image_processor(pipeline: Any, **methods: Any) -> None:
    own = copy.copy(pipeline.image_processor)
    vars(own).update(methods)
    vars(pipeline)["image_processor"] = own


def _repeat_grid(transformer: Any, of_output: int, of_reference: int) -> None:
    """Qwen's pipelines work out a reference's grid from a megapixel, and not from its latents."""
    usual = transformer.forward

    def forward(*, img_shapes: list[list[Grid]], **others: Any) -> Any:
        rows = [list(each) for each in img_shapes]
        for grids in rows:
            grids[of_reference] = grids[of_output]
        return usual(img_shapes=rows, **others)

    vars(transformer)["forward"] = forward
