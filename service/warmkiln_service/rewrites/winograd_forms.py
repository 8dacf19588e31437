"""Winograd's minimal filters: a tile of output is  Aᵀ [(G w Gᵀ) ⊙ (Bᵀ d B)] A.

These tables are the one source for the weight layout, the PyTorch twin and the C++ kernel.
"""

import mmap
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

Matrix = tuple[tuple[float, ...], ...]

PANEL = 32  # output channels that the kernel computes together
_HUGE_PAGE = 2 << 20


@dataclass(frozen=True)
class Form:
    name: str
    input: Matrix  # Bᵀ
    weight: Matrix  # G
    output: Matrix  # Aᵀ
    scale: int = 1  # output pixels along a side for each input pixel

    def lay_out(self, weight: Tensor) -> Tensor:
        """[out, in, 3, 3] as [out / PANEL, points², in, PANEL]: the order the kernel reads."""
        out_channels, channels = weight.shape[:2]
        shape = (out_channels // PANEL, len(self.weight) ** 2, channels, PANEL)
        if weight.is_meta:
            return weight.new_empty(shape)
        one_side = torch.tensor(self.weight, dtype=torch.float64)
        both_sides = torch.kron(one_side, one_side).float()
        packed = _allocate(torch.Size(shape))
        for panel, source in zip(packed, weight.split(PANEL), strict=True):
            taps_last = source.transpose(0, 1).reshape(-1, 9)
            torch.mm(both_sides, taps_last.T, out=panel.flatten(1))
        return packed


def _allocate(shape: torch.Size) -> Tensor:
    """Gigabytes of 4 KiB pages take longer to fault in than to fill, so ask for huge ones."""
    size = 4 * shape.numel()
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # only advice, and a kernel without huge pages refuses it
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.float32).view(shape)


# F(2×2, 3×3): 2.25 times fewer multiplications, weights 1.8 times larger.
SMALL_TILE = Form(
    "winograd_2x2",
    input=((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
    weight=((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)),
    output=((1, 1, 1, 0), (0, 1, -1, -1)),
)

# F(4×4, 3×3) on the points 0, 1, -1, 2, -2, ∞: 4 times fewer, weights 4 times larger.
LARGE_TILE = Form(
    "winograd_4x4",
    input=(
        (4, 0, -5, 0, 1, 0),
        (0, -4, -4, 1, 1, 0),
        (0, 4, -4, -1, 1, 0),
        (0, -2, -1, 2, 1, 0),
        (0, 2, -1, -2, 1, 0),
        (0, 4, 0, -5, 0, 1),
    ),
    weight=(
        (1 / 4, 0, 0),
        (-1 / 6, -1 / 6, -1 / 6),
        (-1 / 6, 1 / 6, -1 / 6),
        (1 / 24, 1 / 12, 1 / 6),
        (1 / 24, -1 / 12, 1 / 6),
        (0, 0, 1),
    ),
    output=(
        (1, 1, 1, 1, 1, 0),
        (0, 1, -1, 2, -2, 0),
        (0, 1, 1, 4, 4, 0),
        (0, 1, -1, 8, -8, 1),
    ),
)


def _on_doubled_pixels(form: Form) -> Form:
    """After nearest 2× upsampling a tile's row reads a, b, b, c, c, d.

    So four pixels stand for six, and the point -1 is always zero and can be dropped.
    """
    folded = [(row[0], row[1] + row[2], row[3] + row[4], row[5]) for row in form.input]
    kept = [point for point, row in enumerate(folded) if any(row)]
    return Form(
        f"{form.name}_upsampled",
        input=tuple(folded[point] for point in kept),
        weight=tuple(form.weight[point] for point in kept),
        output=tuple(tuple(row[point] for point in kept) for row in form.output),
        scale=2,
    )


# 25 multiplications for 16 output pixels: 5.76 times fewer, weights 2.8 times larger.
UPSAMPLING_TILE = _on_doubled_pixels(LARGE_TILE)

FORMS = (SMALL_TILE, LARGE_TILE, UPSAMPLING_TILE)


def cpp_header() -> str:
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
            array("kInput", form.input),
            array("kOutput", form.output),
            "};",
        ]
    lines.append("template <typename Use> AOTITorchError with_form(int64_t form, Use use) {")
    lines += [f"  if (form == {at}) return use({form.name}{{}});" for at, form in enumerate(FORMS)]
    return "\n".join([*lines, "  return AOTI_TORCH_FAILURE;", "}", ""])
