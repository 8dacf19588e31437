"""Numbers of bytes, as people read them."""

_UNITS = (1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")


def size_text(size: int) -> str:
    scale, unit = next((each for each in _UNITS if size >= each[0]), _UNITS[-1])
    return f"{size / scale:.2f} {unit}"
