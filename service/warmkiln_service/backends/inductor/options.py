"""What an operator can tune in inductor. All but `cuda_graphs` are part of a plan's key."""

from warmkiln_service.backends.base import Options


class InductorOptions(Options, frozen=True):
    max_autotune: bool = False  # also time Triton's own matrix multiplications and convolutions
    coordinate_descent: bool = False  # search further for each Triton kernel's block sizes
    conv_1x1_as_mm: bool = True
    cuda_graphs: bool = True
