"""What is installed, found without importing it."""

from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec


def version_of(package: str) -> str:
    """Empty if it is not installed."""
    try:
        return version(package)
    except PackageNotFoundError:
        return ""


def missing(extra: str, *modules: str) -> str:
    """Names the first of these that is not installed, and the extra that brings it."""
    absent = (name for name in modules if find_spec(name) is None)
    return next(
        (f"{name} is not installed: pip install 'warmkiln[{extra}]'" for name in absent), ""
    )
