"""Why a call runs in eager PyTorch."""


class EagerError(Exception):
    """`cause` is warned of once, whatever the number of layers that it is true of."""

    def __init__(self, cause: str, layer: str = "", *, is_quiet: bool = False) -> None:
        super().__init__(f"{cause} ({layer})" if layer else cause)
        self.cause = cause
        self.is_quiet = is_quiet  # it passes by itself, as a build does
