"""What is installed, found without importing it."""

from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec


def version_of(package: str) -> str:
    """Empty if it is not installed."""
    try:
        return version(package)
    except PackageNotFoundError:
        return ""


def is_installed(module: str) -> bool:
    return find_spec(module) is not None


def missing(extra: str, *modules: str) -> str:
    """Names the first of these that is not installed, and the extra that brings it."""
    absent = (name for name in modules if not is_installed(name))
    return next(
        (f"{name} is not installed: pip install 'warmkiln[{extra}]'" for name in absent), ""
    )
