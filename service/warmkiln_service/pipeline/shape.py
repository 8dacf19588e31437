"""The size of a request, or of an engine, in the caller's terms."""

import sys
from dataclasses import dataclass, replace

SIZES = "width", "height", "batch_size", "prompt_tokens", "frames"
_SMALLEST_TRACED = 9  # a latent side that is still above 1 at the bottom of a UNet


@dataclass(frozen=True)
class Shape:
    width: int
    height: int
    batch_size: int
    guided: bool | None  # None, like 0 below, for a component that does not read the prompt
    prompt_tokens: int
    deep_cache: bool = False  # whether some steps are shallow
    frames: int = 0  # of a video, and 0 for a picture

    @property
    def has_size(self) -> bool:
        """A text encoder's has none, and nor has that of an encoder of reference images."""
        return bool(self.width)


@dataclass(frozen=True)
class Profile:
    """A range of shapes. Only their SIZES differ."""

    min: Shape
    opt: Shape
    max: Shape

    @property
    def is_exact(self) -> bool:
        return self.min == self.max

    def covers(self, shape: Shape) -> bool:
        sizes = ([getattr(each, name) for each in (self.min, shape, self.max)] for name in SIZES)
        return all(least <= size <= most for least, size, most in sizes)

    def general(self, multiple: int) -> Shape:
        """A shape near `opt` whose traced graph is right for all the others.

        Export takes a size of 1 for a constant. And a UNet upsamples by plain doubling if its
        latent halves evenly, but otherwise to the size of each skip connection, which suits both.
        """

        def uneven(name: str) -> int:
            least, side, most = (getattr(each, name) for each in (self.min, self.opt, self.max))
            near = max(side, _SMALLEST_TRACED * multiple)
            choices = (each for each in range(least, most + 1, multiple) if each > multiple)
            odd = (each for each in choices if each // multiple % 2)
            return min(odd, key=lambda each: abs(each - near), default=int(most))

        batch = max(self.opt.batch_size, min(2, self.max.batch_size))
        return replace(self.opt, width=uneven("width"), height=uneven("height"), batch_size=batch)


_NO_SIZE = Shape(0, 0, 0, None, 0)
_ANY_SIZE = Shape(sys.maxsize, sys.maxsize, sys.maxsize, None, sys.maxsize, frames=sys.maxsize)
WIDEST_PROFILE = Profile(_NO_SIZE, _NO_SIZE, _ANY_SIZE)
