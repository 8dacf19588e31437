"""Winograd's minimal filters: a tile of output is  Aᵀ [(G w Gᵀ) ⊙ (Bᵀ d B)] A.

These tables are the one source for the PyTorch reference and the C++ kernel.
"""

from dataclasses import dataclass, replace
from operator import add

import numpy as np

Matrix = tuple[tuple[float, ...], ...]

PANEL = 32  # output channels that the kernel computes together


@dataclass(frozen=True)
class Form:
    name: str
    input: Matrix  # Bᵀ
    weight: Matrix  # G
    output: Matrix  # Aᵀ
    scale: int = 1  # output pixels along a side for each input pixel
    paired: bool = False  # it multiplies in bf16, so it is only for bf16 tensors


def _matrix(values: np.ndarray) -> Matrix:
    return tuple(map(tuple, values.round(12).tolist()))  # rounding makes the zeros exact


def _from_points(*points: float) -> Form:
    """Cook and Toom's construction: evaluate at these points and at infinity, and interpolate."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    side = len(points) - 1
    return Form(
        f"tile_{side}",
        input=_matrix(np.linalg.inv(evaluation(side + 2)).T),
        weight=_matrix(evaluation(3)),
        output=_matrix(evaluation(side).T),
    )


# 2.25, 4 and 5.06 times fewer multiplications than a plain convolution. A larger tile spends more
# on transforms, and wastes more at a small picture's edges.
TILE_2 = _from_points(0, 1, -1)
TILE_4 = _from_points(0, 1, -1, 2, -2)
TILE_6 = _from_points(0, 1, -1, 2, -2, 0.5, -0.5)


def _on_doubled_pixels(form: Form) -> Form:
    """After nearest 2× upsampling a tile's row reads a, b, b, c, c, d.

    So fewer pixels stand for the row, and the point -1 is always zero and can be dropped.
    """
    folded = [(row[0], *map(add, row[1:-1:2], row[2:-1:2]), row[-1]) for row in form.input]
    kept = [point for point, row in enumerate(folded) if max(map(abs, row)) > 1e-9]
    return Form(
        f"{form.name}_upsampled",
        input=tuple(folded[point] for point in kept),
        weight=tuple(form.weight[point] for point in kept),
        output=tuple(tuple(row[point] for point in kept) for row in form.output),
        scale=2,
    )


# Upsampled, they need 5.76 and 6.61 times fewer.
_IN_FP32 = TILE_4, TILE_6, TILE_2, _on_doubled_pixels(TILE_4), _on_doubled_pixels(TILE_6)
# In bf16, a tile of 2 has 2.5 times the error of a plain convolution. A tile of 4 has 14 times, or
# 6 with the points ±5/8 and ±3/2, and even that takes SD's VAE to the limit of its check.
_PAIRED = TILE_2, _on_doubled_pixels(TILE_2)
FORMS = _IN_FP32 + tuple(replace(e, name=f"{e.name}_in_bf16", paired=True) for e in _PAIRED)


def cpp_header(narrow: bool) -> str:
    """The tables as C++ constants, so that the compiler can fold them into the transforms."""

    def array(name: str, matrix: Matrix) -> str:
        rows = ", ".join("{" + ", ".join(map(str, row)) + "}" for row in matrix)
        return f"  static constexpr float {name}[{len(matrix)}][{len(matrix[0])}] = {{{rows}}};"

    lines = [f"constexpr int kPanel = {PANEL};"]
    for form in FORMS:
        lines += [
            f"struct {form.name} {{",
            f"  static constexpr int kIn = {len(form.input[0])}, kPoints = {len(form.input)},",
            f"                       kOut = {len(form.output)}, kScale = {form.scale};",
            f"  static constexpr bool kPaired = {str(form.paired).lower()};",
            array("kInput", form.input),
            array("kWeight", form.weight),
            array("kOutput", form.output),
            "};",
        ]
    lines.append("template <typename Use> auto with_form(int64_t form, Use use) {")
    offered = ((at, form) for at, form in enumerate(FORMS) if narrow or not form.paired)
    lines += [f"  if (form == {at}) return use({form.name}{{}});" for at, form in offered]
    return "\n".join([*lines, "  throw Refusal{};", "}", ""])
