"""A scheduler's name is a sampler's, and then perhaps a schedule's. Other tools spell both."""

import difflib
import re
from collections.abc import Collection
from types import MappingProxyType

DEFAULT = "default"
SAMPLERS = (
    *("euler", "euler_a", "heun", "ddim", "dpmpp_2m", "dpmpp_2m_sde", "dpmpp_3m_sde"),
    *("dpmpp_sde", "unipc", "lcm", "res_multistep", "er_sde"),
)
SCHEDULES = "karras", "exponential", "beta", "simple", "sgm_uniform", "normal"
_PARTS = MappingProxyType(
    {DEFAULT: (DEFAULT, "")}
    | {
        f"{sampler}_{schedule}" if schedule else sampler: (sampler, schedule)
        for sampler in SAMPLERS
        for schedule in ("", *SCHEDULES)
    }
)
NAMES = tuple(_PARTS)

# From AUTOMATIC1111's, Forge's and ComfyUI's spellings to ours, in this order.
_RESPELLINGS = (
    (r"\+\+", "pp"),
    (r"[\W_]+", "_"),
    (r"^_|_$|_gpu", ""),
    (r"^k_", ""),
    (r"_ancestral", "_a"),
    (r"^uni_pc(_bh2)?", "unipc"),
    (r"_ka$", "_karras"),
    (r"_exp$", "_exponential"),
    (r"_sgmuniform$", "_sgm_uniform"),
    (r"(?<!_sgm)_uniform$", ""),
    # AUTOMATIC1111 has a usual schedule for some samplers, and uses the model's for the rest.
    (r"^(dpmpp_2m|dpmpp_sde)_automatic$", r"\1_karras"),
    (r"^(dpmpp_[23]m_sde)_automatic$", r"\1_exponential"),
    (r"_automatic$", ""),
)
_LONGEST = 64
# Shorter words are a letter away from other samplers' names, as ddim is from ddpm.
_LONG_WORDS = "default", "euler", "multistep", "karras", "exponential", "simple", "normal"


def canonical(name: str) -> str:
    """Our name for it, or else `name` itself."""
    ours = _respelled(name)
    return next((each for each in (ours, ours.removesuffix("_normal")) if each in _PARTS), name)


def parts_of(name: str) -> tuple[str, str]:
    """Its sampler, and its schedule or else nothing."""
    return _PARTS[name]


def advice(unknown: str, offered: Collection[str]) -> str:
    """The rest of a message about it. It mends a slip of the pen, and offers no other sampler."""
    words = _respelled(unknown).split("_")
    spellings = "".join(words), "".join(map(_mended, words))
    meant = next((name for name in offered if name.replace("_", "") in spellings), None)
    return (f"did you mean {meant!r}? " if meant else "") + f"Known: {summary(offered)}"


def summary(offered: Collection[str]) -> str:
    """In place of a list of every pair."""
    samplers = ", ".join(name for name in offered if not parts_of(name)[1])
    used = {parts_of(name)[1] for name in offered}
    schedules = ", ".join(each for each in SCHEDULES if each in used)
    return samplers + (f"; a sampler may be followed by one of {schedules}" if schedules else "")


def _respelled(name: str) -> str:
    ours = name[:_LONGEST].lower()
    for theirs, replacement in _RESPELLINGS:
        ours = re.sub(theirs, replacement, ours)
    return ours


def _mended(word: str) -> str:
    """A further letter may name another sampler, as in eulera."""
    candidates = [each for each in _LONG_WORDS if len(each) >= len(word)]
    return next(iter(difflib.get_close_matches(word, candidates, n=1, cutoff=0.8)), word)
